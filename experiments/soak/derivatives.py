"""One trial of a row of the table of derivatives, against central differences in float64.

A row is an entropy, a kind of pair scores, a graph, how the call is transformed, and which arguments are
differentiated: one that is left out takes another path through JAX.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

import dalcrf
from experiments.soak import draws
from experiments.soak.draws import Form, Verdict

ENTROPIES = ("Gini", "QuadraticTRW", "Shannon", "TreeReweighted", "Exact")
KINDS = ("tables", "shared", "Potts", "Linear", "Scaled", "layer")
RUNNERS = ("eager", "jit", "vmap")
ARGUMENTS = {"nodes": (0,), "pairs": (1,), "strength": (2,), "all": (0, 1, 2)}
_GRAPHS = {"tree": np.array([[0, 1], [2, 1], [1, 3]]), "loops": np.array([[0, 1], [2, 1], [1, 3], [3, 0]])}
_LABELS, _STEP, _TIGHT = np.array([0, 2, 1, 1]), 1e-4, {"tolerance": 1e-13, "max_epochs": 20_000}


def forms() -> list[Form]:
    """List the rows. `ties` names the graph, and `store` the arguments."""
    options = np.array(np.meshgrid(ENTROPIES, RUNNERS, KINDS, list(_GRAPHS), list(ARGUMENTS))).reshape(5, -1)
    return [Form("derivative", "float64", *own) for own in options.T.tolist()]


def trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Compare forward mode with differences for every output, and reverse mode with forward mode."""
    count, chosen = len(_GRAPHS[form.ties]), ARGUMENTS[form.store]
    shape = {"tables": (count, 3, 3), "shared": (3, 3), "layer": (3, 3)}.get(form.storage, (count,))
    point = [rng.normal(size=(4, 3)), rng.normal(size=shape), np.array(rng.uniform(0.5, 1.5))]
    tangents = tuple(rng.normal(size=point[at].shape) for at in chosen)
    outputs, derivatives = _programs(form)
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


def _programs(form: Form) -> tuple[Callable[..., Any], Callable[..., Any]]:
    edges, chosen = _GRAPHS[form.ties], ARGUMENTS[form.store]
    kinds = {
        "Potts": dalcrf.pairs.Potts,
        "Linear": lambda weight: dalcrf.pairs.Linear(weight, 1.5),
        "Scaled": lambda weight: dalcrf.pairs.Scaled(weight, np.arange(9.0).reshape(3, 3) % 4 / 2),
    }

    def outputs(nodes: Any, pairs: Any, strength: Any) -> jax.Array:
        entropy = getattr(dalcrf, form.entropy)(strength)
        if form.storage == "layer":
            layer = dalcrf.nn.CRF(3, param_dtype=float, rngs=nnx.Rngs(0))
            layer.kernel[...] = pairs[None, None]
            loss, out = layer.loss_with_info(
                nodes[None], _LABELS[None], edges=edges, entropy=entropy, **_TIGHT
            )
        else:
            pairs = kinds.get(form.storage, lambda own: own)(pairs)
            loss, out = dalcrf.loss_with_info(nodes, pairs, edges, _LABELS, entropy=entropy, **_TIGHT)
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
