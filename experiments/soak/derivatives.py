"""One trial of a row of the table of derivatives.

In float64 it is a tight solve of four nodes, against central differences. In float32 it has the default
tolerances and a few hundred nodes, against the tight solve in float64.

A row is a float type, an entropy, a kind of pair scores, a graph, how the call is transformed, and which
arguments are differentiated: one that is left out takes another path through JAX.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

import dalcrf
from experiments.soak import draws
from experiments.soak.draws import Form, Verdict

ENTROPIES = ("Gini", "QuadraticTRW", "Shannon", "Shearer", "TreeReweighted", "Bethe", "Exact")
KINDS = ("tables", "shared", "Potts", "Linear", "Scaled", "layer")
RUNNERS = ("eager", "jit", "vmap")
ARGUMENTS = {"nodes": (0,), "pairs": (1,), "strength": (2,), "all": (0, 1, 2)}
_GRAPHS = {"tree": np.array([[0, 1], [2, 1], [1, 3]]), "loops": np.array([[0, 1], [2, 1], [1, 3], [3, 0]])}
_LARGE_GRAPHS = {
    "tree": np.stack([np.arange(1, 256) // 2, np.arange(1, 256)], 1),
    "loops": dalcrf.grid_edges(16, 16),
    "narrow loops": np.concatenate([dalcrf.grid_edges(2, 4) + 8 * copy for copy in range(32)]),
}
_STEP, _TIGHT = 1e-4, {"tolerance": 1e-13, "max_epochs": 20_000}
_KINK = 1e-6  # An entry with less mass is at a kink, as far as float32 can tell.


def forms() -> list[Form]:
    """List the rows. `ties` names the graph, and `store` the arguments."""
    options = np.array(np.meshgrid(ENTROPIES, RUNNERS, KINDS, list(_GRAPHS), list(ARGUMENTS))).reshape(5, -1)
    return [Form("derivative", dtype, *row) for dtype in ("float64", "float32") for row in options.T.tolist()]


def trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Check the derivatives of every output."""
    return _against_differences(rng, form) if form.dtype == "float64" else _against_float64(rng, form)


def _draw(rng: np.random.Generator, form: Form, edges: np.ndarray) -> tuple[list[Any], tuple[Any, ...]]:
    """Draw the three arguments, and tangents for those that are differentiated."""
    shape = {"tables": (len(edges), 3, 3), "shared": (3, 3), "layer": (3, 3)}.get(form.storage, (len(edges),))
    point = [rng.normal(size=(edges.max() + 1, 3)), rng.normal(size=shape), np.array(rng.uniform(0.5, 1.5))]
    return point, tuple(rng.normal(size=point[at].shape) for at in ARGUMENTS[form.store])


def _against_float64(rng: np.random.Generator, form: Form) -> Verdict:
    """Ask for both modes within 2% of those of a tight solve."""
    edges = _LARGE_GRAPHS["narrow loops" if (form.entropy, form.ties) == ("Exact", "loops") else form.ties]
    point, tangents = _draw(rng, form, edges)
    arguments = point, tangents, rng.normal(size=2 + point[0].size + 9 * len(edges))
    arguments = jax.tree.map(np.float32, arguments)
    forward, reverse = _programs(form, edges)[1](*arguments)
    with jax.enable_x64(True):
        outputs, derivatives = _programs(form._replace(runner="jit"), edges, **_TIGHT)
        arguments = jax.tree.map(np.float64, arguments)
        true_forward, true_reverse = jax.device_get(derivatives(*arguments))
        masses = np.asarray(outputs(*arguments[0]))[2:]
    if form.entropy in ("Gini", "QuadraticTRW") and ((masses > 1e-10) & (masses < _KINK)).any():
        return Verdict(False, True, [])

    def error(found: Any, true: Any) -> tuple[float, float]:
        found, true = np.concatenate(found, axis=None), np.concatenate(true, axis=None)
        # A gradient that is one sum of many terms may cancel, so it is measured by their size.
        return np.linalg.norm(found - true), 0.02 * max(
            np.linalg.norm(true), np.linalg.norm(true_forward[2:])
        )

    claims = {"forward": error([forward[2:]], [true_forward[2:]]), "reverse": error(reverse, true_reverse)}
    return Verdict(True, True, draws.faults(True, **claims))


def _against_differences(rng: np.random.Generator, form: Form) -> Verdict:
    """Compare forward mode with differences, and reverse mode with forward mode."""
    edges, chosen = _GRAPHS[form.ties], ARGUMENTS[form.store]
    point, tangents = _draw(rng, form, edges)
    outputs, derivatives = _programs(form, edges, **_TIGHT)
    ends = (
        outputs(*(x + step * tangents[chosen.index(at)] if at in chosen else x for at, x in enumerate(point)))
        for step in (_STEP, -_STEP)
    )
    differences = np.subtract(*ends) / (2 * _STEP)
    weights = rng.normal(size=differences.shape)
    forward, reverse = derivatives(point, tangents, weights)
    claims = {
        "forward": (np.abs(forward - differences).max(), 2e-3 * np.abs(differences).max()),
        "reverse": (
            abs(sum(map(np.vdot, reverse, tangents)) - weights @ forward),
            1e-5 * np.abs(forward).sum(),
        ),
    }
    return Verdict(True, True, draws.faults(True, **claims))


def _programs(form: Form, edges: np.ndarray, **options: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    chosen, labels = ARGUMENTS[form.store], np.resize([0, 2, 1, 1], edges.max() + 1)
    kinds = {
        "Potts": dalcrf.pairs.Potts,
        "Linear": lambda weight: dalcrf.pairs.Linear(weight, 1.5),
        "Scaled": lambda weight: dalcrf.pairs.Scaled(weight, np.arange(9.0).reshape(3, 3) % 4 / 2),
    }

    def outputs(nodes: Any, pairs: Any, strength: Any) -> jax.Array:
        entropy = getattr(dalcrf, form.entropy)(strength)
        if form.storage == "layer":
            layer = dalcrf.nn.CRF(3, param_dtype=pairs.dtype, rngs=nnx.Rngs(0))
            layer.kernel[...] = pairs[None, None]
            loss, out = layer.loss_with_info(
                nodes[None], labels[None], edges=edges, entropy=entropy, **options
            )
        else:
            pairs = kinds.get(form.storage, lambda own: own)(pairs)
            loss, out = dalcrf.loss_with_info(nodes, pairs, edges, labels, entropy=entropy, **options)
        return jax.numpy.concatenate([own.ravel() for own in (loss, out.value, out.nodes, out.edges)])

    def derivatives(point: list[Any], tangents: tuple[Any, ...], weights: Any) -> tuple[Any, Any]:
        def partly(*given: Any) -> jax.Array:
            return outputs(*(given[chosen.index(at)] if at in chosen else x for at, x in enumerate(point)))

        given = tuple(point[at] for at in chosen)
        return jax.jvp(partly, given, tangents)[1], jax.vjp(partly, *given)[1](weights)

    def batched(*arguments: Any) -> Any:
        stacked = jax.tree.map(lambda own: np.stack([own * 0.5, own]), arguments)
        return jax.tree.map(lambda own: own[1], jax.jit(jax.vmap(derivatives))(*stacked))

    return outputs, {"eager": derivatives, "jit": jax.jit(derivatives), "vmap": batched}[form.runner]
