"""The functions on raw scores, and those that first take the same scores from a model."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.optimize

import dalcrf
from experiments.benchmark.matrix import plain
from experiments.benchmark.matrix.cells import BOTH, EVERY, TRACED, VARIANT, Work
from experiments.benchmark.matrix.inputs import Scores, chain, grid, hubs, matching, molecules, strip

ON_LOOPS = ("Gini", "QuadraticTRW", "Shannon", "Shearer", "TreeReweighted", "Bethe")
BEST = 4  # The k of `top_k`.
KEY = np.array([0, 1], np.uint32)
_SWEEPS = 100

# `TreeReweighted` and `Bethe` on a chain are `Exact`, and the others solve it as they solve a grid.
_SOLVES = [(grid, name) for name in ON_LOOPS] + [(chain, "Gini"), (chain, "Exact"), (strip, "Exact")]
_MARGINALS = {
    grid: ("plain belief propagation", "infer grid Bethe"),
    chain: ("plain marginals",),
    strip: ("pyAgrum", "infer strip Exact"),
}
_BEST_LABELS = {grid: ("α-expansion",), chain: ("plain Viterbi",), strip: _MARGINALS[strip]}


def _infer(entropy: dalcrf.Entropy, given: Scores) -> jax.Array:
    return dalcrf.infer(*given[:3], entropy=entropy).nodes


def _loss(entropy: dalcrf.Entropy, given: Scores) -> jax.Array:
    return dalcrf.loss(*given[:4], entropy=entropy)


def _through_model(function: Callable, entropy: dalcrf.Entropy, given: Scores) -> Any:
    """Call a function on the model and the graph that have the given scores."""
    identity = np.eye(len(given.table), dtype=np.float32)
    model = dalcrf.Model(identity[None], given.table[None, None], entropy)
    return function(model, dalcrf.Graph(given.nodes, given.edges))


def _with_pairs(function: Callable, pairs: Callable[[Any], Any], given: Scores) -> Any:
    return function(given.nodes, pairs(given.table), given.edges)


def _with_factors(function: Callable, factors: Callable[[Scores], Any], given: Scores, **options: Any) -> Any:
    return function(*given[:3], factors=[factors(given)], **options)


def _all_different(given: Scores) -> dalcrf.factors.AllDifferent:
    return dalcrf.factors.AllDifferent([np.arange(len(given.nodes))])


def _counts(given: Scores) -> dalcrf.factors.Count:
    """Allow label 0 twice in each row of a grid."""
    return dalcrf.factors.Count(np.arange(len(given.nodes)).reshape(given.shape), 0, upper=2)


def _triples(given: Scores) -> dalcrf.factors.Table:
    """Favour runs of three equal labels, with about as many entries in all as a grid's edges have."""
    count = len(given.table)
    starts = np.arange(0, len(given.nodes) - 2, count // 2)
    equal = np.einsum("ij,jk->ijk", *[np.eye(count, dtype=np.float32)] * 2)
    return dalcrf.factors.Table(starts[:, None] + np.arange(3), equal)


def works() -> Iterator[Work]:
    for inputs, name in _SOLVES:
        entropy = getattr(dalcrf, name)()
        case = f"{inputs.__name__} {name}"
        infer = f"infer {case}"
        yield Work(infer, inputs, partial(_infer, entropy), _MARGINALS[inputs], EVERY)
        # A loss under `jit` is a part of its gradient's program. With loops, it is mapped as `infer` is.
        doors = ("eager", "vmap", "grad") if inputs is chain else ("eager", "grad")
        sizes = BOTH if name in ("Gini", "Exact") else VARIANT
        value = ("plain log Z",) if case == "chain Exact" else (infer,)
        yield Work(f"loss {case}", inputs, partial(_loss, entropy), value, doors, sizes)
        marginals = partial(_through_model, dalcrf.marginals, entropy)
        yield Work(f"marginals {case}", inputs, marginals, (infer,), sizes=sizes)

    for inputs, name in (molecules, "Exact"), (hubs, "Shearer"):
        case = f"infer {inputs.__name__}"
        call = partial(_infer, getattr(dalcrf, name)())
        yield Work(f"{case} {name}", inputs, call, (f"{case} Bethe",), sizes=VARIANT)

    for inputs, against in _BEST_LABELS.items():
        decode = f"decode {inputs.__name__}"
        yield Work(decode, inputs, lambda given: dalcrf.decode(*given[:3]).labels, against, TRACED)
        predict = partial(_through_model, dalcrf.predict, dalcrf.Gini())
        yield Work(f"predict {inputs.__name__}", inputs, predict, (decode,))
    scores = partial(_through_model, dalcrf.scores, dalcrf.Gini())
    yield Work("scores grid", grid, scores, ("plain scores",), EVERY)

    def sample(given: Scores, **options: int) -> jax.Array:
        return dalcrf.sample(*given[:3], key=KEY, **options)

    def top_k(given: Scores) -> dalcrf.TopK:
        return dalcrf.top_k(*given[:3], BEST)

    def bounds(given: Scores) -> tuple[jax.Array, jax.Array]:
        return dalcrf.log_partition_bounds(*given[:3])

    yield Work("sample chain", chain, sample, ("plain sample",), TRACED)
    yield Work("sample strip", strip, sample, _MARGINALS[strip], TRACED)
    yield Work("sample grid", grid, partial(sample, sweeps=_SWEEPS), ("plain Gibbs",), TRACED)
    yield Work("top_k chain", chain, top_k, ("plain top scores",), TRACED)
    yield Work("top_k strip", strip, top_k, _MARGINALS[strip], TRACED)
    yield Work("log_partition_bounds strip", strip, bounds, ("loss strip Exact",))
    yield Work("log_partition_bounds grid", grid, bounds, ("infer grid TreeReweighted",), EVERY)

    for name, pairs in {
        "Potts": lambda table: dalcrf.pairs.Potts(table[0, 0]),
        "Linear": lambda table: dalcrf.pairs.Linear(table[0, 0], 1),
        "Scaled": lambda table: dalcrf.pairs.Scaled(1.0, table),
    }.items():
        for function, sibling in (dalcrf.infer, "infer grid Gini"), (dalcrf.decode, "decode grid"):
            call = partial(_with_pairs, function, pairs)
            yield Work(f"pairs.{name} {function.__name__} grid", grid, call, (sibling,), sizes=VARIANT)

    for name, factors in {"Count": _counts, "Table": _triples}.items():
        infer = partial(_with_factors, dalcrf.infer, factors, entropy=dalcrf.Shearer())
        yield Work(f"factors.{name} infer grid Shearer", grid, infer, ("infer grid Shearer",), sizes=VARIANT)
        decode = partial(_with_factors, dalcrf.decode, factors)
        yield Work(f"factors.{name} decode grid", grid, decode, ("decode grid",), sizes=VARIANT)
    assign = partial(_with_factors, dalcrf.decode, _all_different)
    yield Work("factors.AllDifferent decode", matching, assign, ("SciPy's assignment",), TRACED)


def _expansion(given: Scores) -> np.ndarray:
    from maxflow.fastmin import aexpansion_grid

    costs = -given.nodes.reshape(*given.shape, -1).astype(float)
    return aexpansion_grid(costs, (given.table.max() - given.table).astype(float))


def _as_pyagrum(size: str) -> Any:
    import pyagrum

    given = strip(size)
    model = pyagrum.MarkovRandomField()
    for node, scores in enumerate(given.nodes):
        model.add(pyagrum.RangeVariable(str(node), "", 0, len(scores) - 1))
        model.addFactor([str(node)]).fillWith(np.exp(scores - scores.max()).tolist())
    for edge in given.edges:
        model.addFactor([*map(str, edge)]).fillWith(np.exp(given.table - given.table.max()).ravel().tolist())
    return model


def _junction_tree(model: Any) -> None:
    import pyagrum

    inference = pyagrum.ShaferShenoyMRFInference(model)
    inference.setNumberOfThreads(1)
    inference.makeInference()
    for node in model.nodes():
        inference.posterior(node)


def on_scores(function: Callable[[jax.Array, jax.Array], Any]) -> Callable[[Any], Any]:
    """Compile a plain function of an input's first two fields."""
    compiled = jax.jit(function)
    return lambda given: compiled(*given[:2])


def yardsticks() -> Iterator[Work]:
    for graph in molecules, hubs:
        yield Work(f"infer {graph.__name__} Bethe", graph, partial(_infer, dalcrf.Bethe()))
    mapped = ("eager", "vmap")
    differentiated = (*mapped, "grad")
    yield Work("plain log Z", chain, on_scores(plain.log_partition), doors=differentiated)
    yield Work("plain marginals", chain, on_scores(plain.marginals), doors=differentiated)
    yield Work("plain Viterbi", chain, on_scores(plain.viterbi), doors=mapped)
    yield Work("plain sample", chain, on_scores(plain.sample), doors=mapped)
    yield Work("plain top scores", chain, on_scores(partial(plain.top_scores, k=BEST)), doors=mapped)
    yield Work(
        "plain belief propagation",
        grid,
        lambda given: plain.belief_propagation(*given[:3]),
        doors=differentiated,
    )
    yield Work("plain Gibbs", grid, lambda given: plain.gibbs(*given[:2], given.shape, _SWEEPS), doors=mapped)
    yield Work("plain scores", grid, lambda given: np.tile(given.table, (len(given.edges), 1, 1)))
    yield Work("α-expansion", grid, _expansion)
    yield Work("pyAgrum", _as_pyagrum, _junction_tree)
    yield Work(
        "SciPy's assignment", matching, lambda given: scipy.optimize.linear_sum_assignment(-given.nodes)
    )
