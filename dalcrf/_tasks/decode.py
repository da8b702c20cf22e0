"""The best labelling, with a bound on all of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import as_array, is_traced, namespace, pad_rows
from dalcrf._data.graph import components
from dalcrf._maths.assembly import Task, edge_weight
from dalcrf._maths.blocks import bucket
from dalcrf._maths.entropies import Gini
from dalcrf._maths.forest import best_on_forest, peel
from dalcrf._maths.rounding import Scores, round_labels, search
from dalcrf._maths.unsupported import diagnostic
from dalcrf._solvers import driver
from dalcrf._solvers.control import compiled, freeze, repeat, staged
from dalcrf._solvers.idal import IDAL
from dalcrf._solvers.status import RUNNING, Status
from dalcrf._tasks.checks import Checks, as_count, as_seed
from dalcrf._tasks.infer import compiled_start
from dalcrf._tasks.inference_task import Posed, as_scores, pose
from dalcrf._tasks.outcome import Outcome, warn_unless_converged

_FIRST_STRENGTH = 0.25  # γ in the first stage, in units of the typical score.
_COOLING = 0.2  # γ in each stage, over γ in the one before.
_SEARCH_WORK, _SEARCH_ROUNDS = 2e7, 10_000  # Annealing reads at most this many scores, in this many rounds.


class Decoding(Outcome):
    """A labelling, and how far from the best it can be. `gap` is `bound - score`.

    `converged` says that the relaxation was solved. Where it is not tight, a gap remains even so.

    Attributes:
        labels: [nodes], with -1 for masked nodes.
        score: The labelling's score.
        bound: No labelling scores more.
    """

    labels: Array
    score: Array
    bound: Array

    def __repr__(self) -> str:
        return self._describe("score", "bound")


class _Best(NamedTuple):
    labels: Any
    score: Any
    bound: Any
    residual: Any
    epochs: Any
    status: Any


def decode(
    node_scores: Any,
    edge_scores: Any,
    edges: Any,
    *,
    node_mask: Any = None,
    tolerance: Any = 1e-3,
    max_epochs: int = 5000,
    key: Any = None,
) -> Decoding:
    """Find a labelling with a high score, and bound the score of every labelling.

    On a forest this is exact, by max-product. With loops it solves the relaxation at ever smaller entropy,
    rounds each solution, and searches near the best. It works under `jit` and `vmap`.

    Args:
        tolerance: How close `bound` comes to the relaxation's value, per clique and in units of the median
            lead of a table's best score over its next.
        max_epochs: The most passes over the cliques, over all stages.

    The other arguments are those of `infer`.

    Example:
        >>> best = decode([[0.0, 0.0], [0.0, 0.0]], [[0.0, 5.0], [0.0, 0.0]], [[0, 1]])
        >>> best.labels.tolist(), float(best.score), float(best.bound)
        ([0, 1], 5.0, 5.0)
    """
    checks = Checks()
    nodes, pairs, edges, mask = as_scores(node_scores, edge_scores, edges, node_mask)
    tolerance = checks.number(tolerance, "tolerance", nodes.dtype)
    posed = pose(checks, nodes, pairs, edges, mask.astype(nodes.dtype), Gini(1.0))
    settings = tolerance, np.int32(as_count(max_epochs, "max_epochs", 0)), as_seed(key)
    forest = _is_forest(edges, mask)
    if staged(posed, settings):
        best = _solve_in_trace(lax.stop_gradient((posed, *settings)), forest)
    else:
        best = jax.tree.map(np.asarray, _solve(posed, *settings, forest=forest, traced=False))

    xp, labels = namespace(best), best.labels[: len(nodes)]
    failed = {status: best.status == int(status) for status in (Status.INVALID, Status.INFEASIBLE)}
    score = Scores.of(posed.task).total(labels) + posed.shift
    score, bound = (
        xp.where(failed[Status.INVALID], np.nan, xp.where(failed[Status.INFEASIBLE], -np.inf, value))
        for value in (score, xp.maximum(best.bound + posed.shift, score))
    )
    gap = xp.where(failed[Status.INFEASIBLE], np.inf, bound) - xp.where(failed[Status.INFEASIBLE], 0, score)
    report = (
        diagnostic((bound, gap, best.residual), posed.task)
        if is_traced(best)
        else (bound, gap, best.residual)
    )
    result = Decoding(
        labels=xp.where(mask & ~failed[Status.INVALID], labels, -1),
        score=score,
        bound=report[0],
        gap=report[1],
        residual=report[2],
        epochs=best.epochs,
        _code=best.status,
    )
    stalled = (
        "It found no allowed labelling." if not is_traced(score) and score == -np.inf else "The bound holds."
    )
    warn_unless_converged(result, "decode", {Status.STALLED: f"{stalled} Try another tolerance or key."})
    return result if is_traced(result) else jax.device_put(result)


@jax.jit(static_argnums=1)
def _solve_in_trace(arguments: Any, forest: bool | None) -> _Best:
    return _solve(*arguments, forest=forest, traced=True)


def _solve(
    posed: Posed, tolerance: Any, max_epochs: Any, seed: Any, *, forest: bool | None, traced: bool
) -> _Best:
    scores = Scores.of(posed.task).padded(
        *(max(n, 1) if traced else bucket(n) for n in posed.task.sizes()[:2])
    )
    scores = scores if traced else jax.device_put(scores)
    if forest is False:
        return _with_loops(posed, scores, tolerance, max_epochs, seed, traced)
    exact, acyclic = _on_forest(scores, posed.verdict)
    if forest:
        return exact
    # A verdict ends the relaxation before its first step, which `lax.cond` would not do under `vmap`.
    posed = posed._replace(verdict=jnp.where(acyclic, np.int32(Status.CONVERGED), posed.verdict))
    relaxed = _with_loops(posed, scores, tolerance, max_epochs, seed, traced)
    return jax.tree.map(lambda a, b: jnp.where(acyclic, a, b), exact, relaxed)


@compiled
def _on_forest(scores: Scores, verdict: Any) -> tuple[_Best, Array]:
    order = peel(scores.ends, scores.live, len(scores.nodes))
    labels = best_on_forest(scores.nodes, scores.edges, scores.ends, order)
    score = scores.total(labels)
    status = jnp.where(score > -jnp.inf, np.int32(Status.CONVERGED), np.int32(Status.INFEASIBLE))
    best = _Best(
        labels,
        score,
        score,
        jnp.zeros_like(score),
        jnp.int32(0),
        jnp.where(verdict == RUNNING, status, verdict),
    )
    return best, order.active.sum() == scores.live.sum()


def _with_loops(
    posed: Posed, scores: Scores, tolerance: Any, max_epochs: Any, seed: Any, traced: bool
) -> _Best:
    """Lower γ in stages, each starting where the last one ended."""
    task, solver, xp = posed.task, IDAL(), jnp if traced else np
    layout = solver._layout(task.sizes()._replace(bucketed=not traced))
    scale, cliques = _typical_lead(task), task.weight.sum() + task.edge_weight().sum()
    problem = task.problem(layout) if traced else jax.device_put(task.problem(layout))
    solve = driver.solve_in_trace if traced else driver.solve_on_host

    def stage(carry: Any) -> Any:
        best, state, strength, _ = carry
        smoothed = problem.replace(entropy=Gini(strength))
        goal = driver.Goal(
            0 * scale,
            strength * cliques / 20,
            0 * scale + 1e-2,
            posed.floor,
            max_epochs - best.epochs,
            posed.verdict,
        )
        run, _ = solve(smoothed, solver, goal, seed, state)
        solved = layout.collect(jax.tree.map(as_array, run.state.replace(edges=None, memory=None)))
        point = (
            pad_rows(solved.multipliers, len(scores.ends)),
            pad_rows(strength * solved.nodes, len(scores.nodes)),
        )
        labels, score, bound = jax.tree.map(as_array, _round(scores, *point, seed))
        better = score >= best.score
        new = _Best(
            xp.where(better, labels, best.labels),
            xp.where(better, score, best.score),
            xp.minimum(bound, best.bound),
            as_array(run.certificate.residual),
            best.epochs + as_array(run.steps),
            as_array(run.status),
        )
        proven = (new.bound - new.score <= tolerance * scale) & (posed.verdict == RUNNING)
        new = new._replace(status=xp.where(proven, np.int32(Status.CONVERGED), new.status))
        going = (
            (new.status == int(Status.CONVERGED))
            & ~proven
            & (strength > tolerance * scale)
            & (posed.verdict == RUNNING)
        )
        new, going = freeze(~carry[3], (best, carry[3]), (new, going)) if traced else (new, going)
        return new, run.state, strength * _COOLING, going

    strength = scale * _FIRST_STRENGTH
    state = compiled_start(problem.replace(entropy=Gini(strength)), solver, None)
    nothing = _Best(
        np.zeros(len(scores.nodes), np.int32),
        *np.array([-np.inf, np.inf, 0], scale.dtype),
        np.int32(0),
        np.int32(RUNNING),
    )
    best = repeat(lambda carry: carry[3], stage, (nothing, state, strength, np.True_), traced=traced)[0]

    unproven = (best.bound - best.score > tolerance * scale) & (posed.verdict == RUNNING)
    rounds = xp.where(
        unproven, xp.minimum(_SEARCH_WORK / (cliques * task.num_labels), _SEARCH_ROUNDS), 0
    ).astype(np.int32)
    labels, score = _anneal(scores, best.labels, scale, rounds, seed)
    lost = (score == -np.inf) & (best.status == int(Status.CONVERGED))
    return best._replace(
        labels=labels, score=score, status=xp.where(lost, np.int32(Status.STALLED), best.status)
    )


@compiled
def _round(scores: Scores, multipliers: Array, preference: Array, seed: Array) -> tuple[Array, Array, Array]:
    labels = round_labels(scores, multipliers, 2 * preference, seed[1])
    labels = search(scores, labels, 0.0, 0, seed[1])
    return labels, scores.total(labels), scores.bound(multipliers)


@compiled
def _anneal(
    scores: Scores, labels: Array, temperature: Array, rounds: Array, seed: Array
) -> tuple[Array, Array]:
    found = search(scores, labels, temperature, rounds, seed[1])
    before, after = scores.total(labels), scores.total(found)
    return jnp.where(after > before, found, labels), jnp.maximum(before, after)


def _is_forest(edges: Any, mask: Any) -> bool | None:
    """Say whether the live edges form a forest, or None if that depends on traced values."""
    if is_traced(edges):
        return None
    nodes = len(mask)
    if is_traced(mask):
        return _is_forest(edges, np.ones(nodes, bool)) or None
    live = edges[edge_weight(edges, mask.astype(np.float32)) > 0]
    return len(live) == nodes - components(live, nodes)[0]


def _typical_lead(task: Task) -> Any:
    """Return the median lead of a table's best score over its next, which huge penalties do not move."""
    xp, leads = namespace(task), []
    for tables, weight in ((task.graph.node_offsets, task.weight), (task.edge_offsets, task.edge_weight())):
        flat = tables.reshape(-1, task.num_labels ** (1 if weight is task.weight else 2))
        leads.append(xp.where(weight > 0, -flat.max(1, where=flat < 0, initial=-np.inf), np.inf))
    leads = xp.sort(xp.concatenate([*leads, np.array([np.inf], task.weight.dtype)]))
    usable = (leads < 1e8).sum()
    return xp.where(usable > 0, leads[usable // 2], 1).astype(task.weight.dtype)
