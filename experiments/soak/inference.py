"""One trial of `infer` and its loss, of `log_partition_bounds` or of `decode`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import dalcrf
from experiments.soak import draws, oracle
from experiments.soak.draws import EDGES, LABELS, NODES, Form, Verdict

_UNDER_JIT = {
    dalcrf.loss_with_info: jax.jit(dalcrf.loss_with_info, static_argnames="slots"),
    dalcrf.decode: jax.jit(dalcrf.decode),
    dalcrf.log_partition_bounds: jax.jit(dalcrf.log_partition_bounds),
}


class _Scores(NamedTuple):
    """The arguments of a call. `tables` are what `pairs` stands for, in float64."""

    nodes: np.ndarray
    pairs: Any
    edges: np.ndarray
    tables: np.ndarray

    def parts(self, mask: np.ndarray) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, ...], bool]]:
        """Give each component's nodes, its own scores and edges, and whether it is a tree."""
        live = (self.edges >= 0).all(1) & mask[self.edges].all(1)
        numbers = oracle.components(self.edges[live], NODES)
        for number in np.unique(numbers[mask]):
            own = numbers == number
            rows = live & own[self.edges[:, 0]]
            scores = self.nodes[own], self.tables[rows], np.cumsum(own)[self.edges[rows]] - 1
            yield own, scores, rows.sum() < own.sum()


def infer_trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Solve random scores, perhaps from one of the `earlier` results, to which a well-scaled one is added."""
    (scale, well_scaled), stretched = draws.scale(rng), rng.choice(["scores", "all", "constant"])
    scores = _scores(rng, form, *((1, 1, scale) if stretched == "constant" else (scale, scale, 0)))
    entropy, mask = draws.entropy(rng, form, scale if stretched == "all" else 1), draws.mask(rng)
    weight = draws.weights(rng, form, scores.edges).astype(form.dtype)
    labels = rng.integers(LABELS, size=NODES)
    options = {"entropy": entropy, "node_mask": mask, "sample_weight": weight, "slots": form.slots}
    short = form.runner != "jit" and rng.random() < 0.1
    if form.runner != "jit":
        place, options["max_epochs"] = rng.random(), int(rng.integers(4)) if short else 1000
        options["init"] = earlier[int(place * len(earlier))] if rng.random() < 0.3 and earlier else None
    _, out = _call(dalcrf.loss_with_info, form)(*scores[:3], labels, **options)
    if well_scaled:
        earlier.append(out)

    best, value, strength = _maximum(scores, entropy, weight, mask), float(out.value), float(entropy.strength)
    # On trees the value is log Z itself, rounded to the nearest float and not outwards.
    exact = form.entropy == "Exact" or (
        form.entropy == "TreeReweighted" and any(tree for *_, tree in scores.parts(mask))
    )
    slack = best.accuracy + exact * weight.max() * _rounding(scores, form, 3 * strength)
    claims = {"value": (best.value - slack, value)}
    if out.converged and best.value == -np.inf:
        claims["feasible"] = value, best.value
    elif out.converged:
        # A gap of g puts the tables within √(2g / curvature) of the optimum. Twice that allows for the
        # edges that could not be repaired, whose gap is an estimate.
        gap = 1e-5 * strength * 3 * (NODES + EDGES) + best.accuracy
        error = np.abs(np.asarray(out.nodes)[mask] - best.nodes).max()
        claims["marginals"] = error, 2 * np.sqrt(2 * gap / (weight.min() * strength))
    if np.ptp(np.nan_to_num(scores.tables, neginf=-1e30), axis=(1, 2)).max() < 5e3 and best.value > -np.inf:
        claims["gap"] = value - float(out.gap), best.value + slack
    solved = out.converged or (out.status == "infeasible" and best.value == -np.inf)
    return Verdict(
        well_scaled and not short and form.holds(best.nodes), solved, draws.faults(out.converged, **claims)
    )


def bounds_trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Bound log Z. The edges are traced, so no component is solved by elimination."""
    (scale, well_scaled), constant = draws.scale(rng), rng.random() < 0.3
    scores, mask = _scores(rng, form, *((1, 1, scale) if constant else (scale, scale, 0))), draws.mask(rng)
    lower, upper = map(float, _call(dalcrf.log_partition_bounds, form)(*scores[:3], node_mask=mask))
    true = _maximum(scores, dalcrf.Exact(), np.ones(NODES), mask)
    slack = true.accuracy if true.value > -np.inf else 0
    claims = {"lower": (lower, true.value + slack), "upper": (true.value - slack, upper)}
    return Verdict(well_scaled, lower > -np.inf or true.value == -np.inf, draws.faults(True, **claims))


def decode_trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Decode random scores, whose nodes may have a scale of their own."""
    (scale, well_scaled), stretched = draws.scale(rng), rng.choice(["scores", "nodes", "constant"])
    scales = {"scores": (scale, scale, 0), "nodes": (scale, 1, 0), "constant": (1, 1, scale)}[stretched]
    scores, mask = _scores(rng, form, *scales), draws.mask(rng)
    best = _call(dalcrf.decode, form)(*scores[:3], node_mask=mask)

    labels, rounding, claims = np.asarray(best.labels), _rounding(scores, form), {}
    optimum = score = allowed = 0.0
    for own, part, tree in scores.parts(mask):
        highest, found = oracle.best_score(*part), oracle.scores_of(*part, labels[own])
        optimum, score = optimum + highest, score + found
        if tree:
            claims[f"tree of node {own.argmax()}"] = highest - rounding, found
        else:
            allowed += 2e-3 * _spread(*part[:2])
    # On a forest the bound is the score itself, rounded like it. The oracle's own sum is rounded too.
    forest = all(tree for *_, tree in scores.parts(mask))
    claims["bound"] = optimum - (rounding if forest else 1e-15 * abs(optimum)), float(best.bound)
    if best.status == "infeasible":
        return Verdict(well_scaled, True, draws.faults(True, infeasible=(optimum, -np.inf)))
    claims["score"] = abs(float(best.score) - score), rounding
    claims["order"] = float(best.score), float(best.bound)
    if best.converged:
        claims["converged"] = float(best.gap), allowed + 4 * rounding
    if best.optimal:
        claims["optimal"] = optimum - 8 * rounding, score
    # Under `jit` the bound is the relaxation's, which may be loose. The labelling must still be the best.
    solved = best.converged or optimum == -np.inf or (form.runner == "jit" and score >= optimum - rounding)
    return Verdict(well_scaled, solved, draws.faults(best.converged, **claims))


def _call(function: Any, form: Form) -> Any:
    return _UNDER_JIT[function] if form.runner == "jit" else function


def _maximum(scores: _Scores, entropy: Any, weight: np.ndarray, mask: np.ndarray) -> oracle.Solution:
    """Ask cvxpy, or enumerate where the entropy is the model's own."""
    if not isinstance(entropy, dalcrf.TreeReweighted | dalcrf.Exact):
        return oracle.infer(scores.nodes, scores.tables, scores.edges, entropy, weight * mask)
    totals, nodes = np.zeros(2), np.zeros((NODES, LABELS))
    for own, part, tree in scores.parts(mask):
        exact = tree or isinstance(entropy, dalcrf.Exact)
        found = (
            oracle.log_partition(*part, float(entropy.strength)) if exact else oracle.infer(*part, entropy)
        )
        totals += float(weight[own][0]) * np.array(found[:2])
        nodes[own] = found.nodes if found.value > -np.inf else 0
    return oracle.Solution(*totals, nodes[mask], np.zeros(0))


def _scores(
    rng: np.random.Generator, form: Form, on_nodes: float, on_edges: float, constant: float
) -> _Scores:
    """Draw scores of these scales, and edges. Some entries may be forbidden, but never a whole table."""

    def draw(scale: float, *shape: int, axes: int) -> np.ndarray:
        values = scale * rng.normal(size=shape) + constant * rng.normal(size=shape[:-axes] + (1,) * axes)
        forbidden = rng.random(shape) < rng.choice([0, 0, 0.15])
        forbidden &= values < values.max(tuple(range(-axes, 0)), keepdims=True)
        return np.where(forbidden, -np.inf, values).astype(form.dtype)

    nodes, rows = draw(on_nodes, NODES, LABELS, axes=1), (EDGES,) if form.storage == "tables" else ()
    pairs = tables = draw(on_edges, *rows, LABELS, LABELS, axes=2)
    weight = rng.normal(size=EDGES).astype(form.dtype)
    weight = np.abs(weight) if rng.random() < 0.5 else weight
    if form.storage == "Scaled":
        # Powers of two keep the products exact, so that the oracle has the same scores.
        weight = np.sign(weight) * 2 ** np.round(weight)
        pairs = dalcrf.pairs.Scaled(weight, tables)
        tables = np.where(tables > -np.inf, weight[:, None, None] * tables, -np.inf)
    elif form.storage in ("Potts", "Linear"):
        weight, limit = weight * weight.dtype.type(on_edges), weight.dtype.type(rng.choice([0.5, 1, 2, 4]))
        distance = np.abs(np.subtract.outer(range(LABELS), range(LABELS)))
        potts = form.storage == "Potts"
        pairs = dalcrf.pairs.Potts(weight) if potts else dalcrf.pairs.Linear(weight, limit)
        tables = weight[:, None, None] * (distance == 0 if potts else -np.minimum(distance, limit))
    return _Scores(
        nodes, pairs, draws.edges(rng), np.broadcast_to(tables, (EDGES, LABELS, LABELS)).astype(float)
    )


def _rounding(scores: _Scores, form: Form, entropy: float = 0.0) -> float:
    """Return a few units in the last place of the largest sum of scores."""
    sizes = (len(own) * np.abs(own[np.isfinite(own)]).max() for own in (scores.nodes, scores.tables))
    return 4 * float(np.finfo(form.dtype).eps) * (float(sum(sizes)) + NODES * entropy)


def _spread(*scores: np.ndarray) -> float:
    """Return the number of tables, times the widest range of any."""
    rows = [np.ma.masked_invalid(own.reshape(len(own), -1)) for own in scores]
    return sum(map(len, rows)) * max(float(own.ptp(1).max()) for own in rows)
