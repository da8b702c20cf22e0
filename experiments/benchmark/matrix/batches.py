"""The methods of the distributions and of the layer, which take batches."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import dalcrf
from experiments.benchmark.matrix import plain
from experiments.benchmark.matrix.cells import BATCHED, BOTH, EAGER, EVERY, VARIANT, Work
from experiments.benchmark.matrix.inference import BEST, KEY, ON_LOOPS, on_scores
from experiments.benchmark.matrix.inputs import Scores, Segments, chains, grid, segments

_DISCRETE = ("eager", "jit")
_SMOOTH = ("eager", "grad")

# Each method's arguments, the plain function that it stands beside, and its doors. An eager call on a batch
# is one compiled program already, so most need no cell under `jit`.
_METHODS = {
    "log_partition": ((), "log Z", EVERY),
    "log_prob": (("labelling",), "log Z", BATCHED),
    "marginals": ((), "marginals", _SMOOTH),
    "log_marginals": ((), "marginals", _SMOOTH),
    "edge_marginals": ((), "edge marginals", _SMOOTH),
    "entropy": ((), "marginals", _SMOOTH),
    "cross_entropy": (("other",), "marginals", EAGER),  # It shares its program with the divergence.
    "kl_divergence": (("other",), "marginals", _SMOOTH),
    "relaxed_sample": (("key",), "marginals", _SMOOTH),
    "argmax": ((), "Viterbi", EAGER),
    "top_k": (("k",), "top scores", EAGER),
    "sample": (("key",), "sample", EAGER),
    "given": (("allowed",), "log Z", EAGER),
}


class Layered(NamedTuple):
    logits: np.ndarray
    layer: dalcrf.nn.CRF
    labels: np.ndarray


def _method(name: str, arguments: tuple[str, ...], given: Scores | Segments) -> Any:
    """Build a distribution, and call one of its methods."""
    scores = given[0]
    if isinstance(given, Segments):
        build = partial(dalcrf.SegmentDistribution, transition_scores=given.table)
        labelling = given.labelling
    else:
        build = partial(dalcrf.Distribution, edge_scores=given.table, edges=given.edges)
        labelling = given.labels
    makers = {
        "labelling": lambda: labelling,
        "other": lambda: build(scores / 2),
        "key": lambda: KEY,
        "k": lambda: BEST,
        "allowed": lambda: np.indices((*scores.shape[:2], scores.shape[-1])).sum(0) % 3 > 0,
    }
    return getattr(build(scores), name)(*(makers[argument]() for argument in arguments))


def _approximate(name: str, given: Scores) -> jax.Array:
    return getattr(dalcrf.Distribution(*given[:3], approximation=dalcrf.Bethe()), name)()


def _layered(inputs: Callable[[str], Scores], size: str) -> Layered:
    given = inputs(size)
    count = len(given.table)
    layer = dalcrf.nn.CRF(count, kernel_init=lambda *_: given.table[None, None], rngs=nnx.Rngs(0))
    return Layered(
        given.nodes.reshape(-1, *given.shape, count), layer, given.labels.reshape(-1, *given.shape)
    )


def _layer_loss(given: Layered, **options: Any) -> jax.Array:
    return given.layer.loss(given.logits, given.labels, **options)


def works() -> Iterator[Work]:
    for name, (arguments, function, doors) in _METHODS.items():
        call = partial(_method, name, arguments)
        sizes = BOTH if name in ("log_partition", "log_prob", "marginals", "argmax") else VARIANT
        against = (f"plain {function} of chains",)
        yield Work(f"Distribution.{name} chains", chains, call, against, doors, sizes)
        against = (f"plain {function if function in ('log Z', 'Viterbi') else 'marginals'} of segments",)
        yield Work(f"SegmentDistribution.{name}", segments, call, against, doors, sizes)
    call = partial(_method, "segment_marginals", ())
    yield Work(
        "SegmentDistribution.segment_marginals", segments, call, ("plain marginals of segments",), _SMOOTH
    )
    for name in "marginals", "entropy":
        yield Work(
            f"Distribution.{name} grid Bethe",
            grid,
            partial(_approximate, name),
            ("infer grid Bethe",),
            sizes=VARIANT,
        )

    on_chains = partial(_layered, chains)
    on_grid = partial(_layered, grid)
    for name, call, function, sibling, doors in [
        ("loss", _layer_loss, "log Z", "infer grid Shearer", BATCHED),
        ("marginals", lambda given: given.layer(given.logits), "marginals", "infer grid Shearer", BATCHED),
        ("decode", lambda given: given.layer.decode(given.logits), "Viterbi", "decode grid", _DISCRETE),
    ]:
        yield Work(f"nn.CRF.{name} chains", on_chains, call, (f"plain {function} of chains",), doors)
        yield Work(f"nn.CRF.{name} grid", on_grid, call, (sibling,), doors)
    for name in ON_LOOPS:
        if name != "Shearer":  # That is the default.
            call = partial(_layer_loss, entropy=getattr(dalcrf, name)())
            yield Work(f"nn.CRF.loss grid {name}", on_grid, call, (f"loss grid {name}",), ("grad",))
    yield Work(
        "nn.CRF.distribution chains",
        on_chains,
        lambda given: given.layer.distribution(given.logits).log_partition(),
        ("plain log Z of chains",),
        BATCHED,
    )


def yardsticks() -> Iterator[Work]:
    for name, inputs, function, doors in [
        ("log Z", chains, plain.log_partition, _SMOOTH),
        ("marginals", chains, plain.marginals, _SMOOTH),
        ("edge marginals", chains, plain.edge_marginals, _SMOOTH),
        ("Viterbi", chains, plain.viterbi, EAGER),
        ("top scores", chains, partial(plain.top_scores, k=BEST), EAGER),
        ("sample", chains, plain.sample, EAGER),
        ("log Z", segments, plain.segment_total, _SMOOTH),
        ("marginals", segments, jax.grad(plain.segment_total), _SMOOTH),
        ("Viterbi", segments, jax.grad(partial(plain.segment_total, total=jnp.max)), EAGER),
    ]:
        call = on_scores(jax.vmap(function, (0, None)))
        yield Work(f"plain {name} of {inputs.__name__}", inputs, call, doors=doors)
