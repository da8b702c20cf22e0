"""One trial of `infer` and its loss, or of `decode`."""

from typing import Any

import jax
import numpy as np
import scipy.sparse.csgraph

import dalcrf
from experiments.soak import draws, oracle
from experiments.soak.draws import EDGES, LABELS, NODES, Form, Verdict

_UNDER_JIT = {function: jax.jit(function) for function in (dalcrf.loss_with_info, dalcrf.decode)}


def infer_trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Solve random scores, perhaps from one of the `earlier` results, to which a well-scaled one is added."""
    (scale, well_scaled), stretched = draws.scale(rng), rng.choice(["scores", "all", "constant"])
    nodes, pairs, edges = _scores(rng, form, *((1, scale) if stretched == "constant" else (scale, 0)))
    entropy, mask = draws.entropy(rng, form, scale if stretched == "all" else 1), draws.mask(rng)
    weight, labels = draws.weights(rng).astype(form.dtype), rng.integers(LABELS, size=NODES)
    options = {"entropy": entropy, "node_mask": mask, "sample_weight": weight}
    short = form.runner == "host" and rng.random() < 0.1
    if form.runner == "host":
        init = earlier[rng.integers(len(earlier))] if earlier and rng.random() < 0.3 else None
        options |= {"init": init, "max_epochs": int(rng.integers(4)) if short else 1000}
    _, out = _call(dalcrf.loss_with_info, form)(nodes, pairs, edges, labels, **options)
    if well_scaled:
        earlier.append(out)

    best, value = oracle.infer(nodes, pairs, edges, entropy, weight * mask), float(out.value)
    claims = {"value": (best.value - best.accuracy, value)}
    if out.converged and best.value == -np.inf:
        claims["feasible"] = value, best.value
    elif out.converged:
        # A gap of g puts the tables within √(2g / curvature) of the optimum. Twice that allows for the
        # edges that could not be repaired, whose gap is an estimate.
        gap = 1e-5 * float(entropy.strength) * 3 * (NODES + EDGES) + best.accuracy
        error = np.abs(np.asarray(out.nodes)[mask] - best.nodes).max()
        claims["marginals"] = error, 2 * np.sqrt(2 * gap / (weight.min() * float(entropy.strength)))
    if np.ptp(np.nan_to_num(pairs, neginf=-1e30), axis=(-2, -1)).max() < 5e3:
        claims["gap"] = value - float(out.gap), best.value + best.accuracy
    solved = out.converged or (out.status == "infeasible" and best.value == -np.inf)
    return Verdict(well_scaled and not short, solved, draws.faults(**claims))


def decode_trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Decode random scores, whose nodes may have a scale of their own."""
    (scale, well_scaled), stretched = draws.scale(rng), rng.choice(["scores", "nodes", "constant"])
    nodes, pairs, edges = _scores(
        rng, form, scale if stretched == "scores" else 1, scale * (stretched == "constant")
    )
    nodes, mask = nodes * nodes.dtype.type(scale if stretched == "nodes" else 1), draws.mask(rng)
    best = _call(dalcrf.decode, form)(nodes, pairs, edges, node_mask=mask)

    live = (edges >= 0).all(1) & mask[edges].all(1)
    kept = nodes[mask], pairs[live] if pairs.ndim == 3 else pairs, np.cumsum(mask)[edges[live]] - 1
    optimum, score = oracle.best_score(*kept), oracle.scores_of(*kept, np.asarray(best.labels)[mask])
    rounding = 4 * np.finfo(form.dtype).eps * (_size(nodes) + _size(pairs, EDGES))
    adjacency = scipy.sparse.coo_array((np.ones(live.sum()), tuple(edges[live].T)), (NODES, NODES))
    forest = live.sum() == NODES - scipy.sparse.csgraph.connected_components(adjacency, directed=False)[0]
    # On a forest the bound is the score itself, rounded like it. The oracle's own sum is rounded too.
    claims = {"bound": (optimum - (rounding if forest else 1e-15 * abs(optimum)), float(best.bound))}
    if best.status != "infeasible":
        claims |= {
            "score": (abs(float(best.score) - score), rounding),
            "order": (float(best.score), float(best.bound)),
        }
    if forest:
        claims["exact"] = optimum - rounding, score
    solved = best.converged or optimum == -np.inf
    return Verdict(well_scaled, solved, draws.faults(**claims))


def _call(function: Any, form: Form) -> Any:
    return _UNDER_JIT[function] if form.runner == "jit" else function


def _scores(rng: np.random.Generator, form: Form, scale: float, constant: float) -> tuple[np.ndarray, ...]:
    """Draw node scores, pair scores and edges. Some entries may be forbidden, but never a whole table."""

    def tables(*shape: int, axes: int) -> np.ndarray:
        values = scale * rng.normal(size=shape) + constant * rng.normal(size=shape[:-axes] + (1,) * axes)
        forbidden = rng.random(shape) < rng.choice([0, 0, 0.15])
        forbidden &= values < values.max(tuple(range(-axes, 0)), keepdims=True)
        return np.where(forbidden, -np.inf, values).astype(form.dtype)

    rows = (EDGES,) if form.storage == "tables" else ()
    return tables(NODES, LABELS, axes=1), tables(*rows, LABELS, LABELS, axes=2), draws.edges(rng)


def _size(scores: np.ndarray, cliques: int = NODES) -> float:
    return cliques * float(np.abs(scores[np.isfinite(scores)]).max())
