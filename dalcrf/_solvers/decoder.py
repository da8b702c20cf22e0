"""The search for the best labelling: max-product on forests, and the relaxation in stages with loops."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import as_array, namespace, pad_rows
from dalcrf._kernels.blocks import bucket, scramble
from dalcrf._messages.forest import best_on_forest, peel
from dalcrf._messages.rounding import Scores, round_labels, search
from dalcrf._method.entropies import Gini
from dalcrf._method.task import Task
from dalcrf._solvers import driver
from dalcrf._solvers.control import compiled, freeze, repeat
from dalcrf._solvers.idal import IDAL
from dalcrf._solvers.start import start_inference
from dalcrf._solvers.status import RUNNING, Status

_FIRST_STRENGTH = 0.25  # γ in the first stage, in units of the typical score.
_COOLING = 0.2  # γ in each stage, over γ in the one before.
_STAGE_TOLERANCE = 0.05  # A stage's gap per clique, in units of its γ.
_SEARCH_WORK, _SEARCH_ROUNDS = 4e7, 20_000  # Annealing reads at most this many scores, in this many rounds.
_ATTEMPTS = 8  # It spreads them over this many attempts.
_HEAT = 0.5  # Its first temperature, in units of what a typical node would lose by changing.
_HUGE = 1e8  # A larger difference of scores stands for -inf, and says nothing of their scale.
_CONVERGED = np.int32(Status.CONVERGED)


class Request(NamedTuple):
    """An inference task, the `floor` and `verdict` of its `Goal`, and the options of `decode`."""

    task: Task
    floor: Any
    verdict: Any
    tolerance: Any
    max_epochs: Any
    seed: Any


class Best(NamedTuple):
    """The best labelling and the lowest bound so far. The labels may have padding at their end."""

    labels: Any
    score: Any
    bound: Any
    residual: Any
    epochs: Any
    status: Any


def find_best(request: Request, *, forest: bool | None, traced: bool) -> Best:
    """Decode. If it is not known whether the graph is a `forest`, that is found out on the way."""
    sizes = request.task.sizes()[:2]
    scores = Scores.of(request.task).padded(*(max(size, 1) if traced else bucket(size) for size in sizes))
    scores = scores if traced else jax.device_put(scores)
    if forest is False:
        return _with_loops(request, scores, traced)
    exact, acyclic = _on_forest(scores, request.verdict)
    if forest:
        return exact
    # A verdict ends the relaxation before its first step, which `lax.cond` would not do under `vmap`.
    relaxed = _with_loops(
        request._replace(verdict=jnp.where(acyclic, _CONVERGED, request.verdict)), scores, traced
    )
    return jax.tree.map(lambda a, b: jnp.where(acyclic, a, b), exact, relaxed)


@compiled
def _on_forest(scores: Scores, verdict: Any) -> tuple[Best, Array]:
    order = peel(scores.ends, scores.live, len(scores.nodes))
    labels = best_on_forest(scores.nodes, scores.edges, scores.ends, order)
    score = scores.total(labels)
    status = jnp.where(score > -jnp.inf, _CONVERGED, np.int32(Status.INFEASIBLE))
    status = jnp.where(verdict == RUNNING, status, verdict)
    return Best(
        labels, score, score, jnp.zeros_like(score), jnp.int32(0), status
    ), order.active.sum() == scores.live.sum()


def _with_loops(request: Request, scores: Scores, traced: bool) -> Best:
    """Lower γ in stages, each starting where the last one ended, until the bound is close or is reached."""
    task, seed, solver, xp = request.task, request.seed, IDAL(), jnp if traced else np
    layout = solver._layout(task.sizes()._replace(bucketed=not traced))
    problem = task.problem(layout) if traced else jax.device_put(task.problem(layout))
    solve = driver.solve_in_trace if traced else driver.solve_on_host
    scale, cliques = _typical_lead(task), task.weight.sum() + task.edge_weight().sum()
    zero, close, wanted = 0 * scale, request.tolerance * scale, request.verdict == RUNNING
    # A labelling this near the bound ends the search. The bound's own error grows with the graph.
    near = close * cliques**0.5

    def stage(carry: Any) -> Any:
        going, best, state, strength = carry
        allowed, epochs = _STAGE_TOLERANCE * strength * cliques, request.max_epochs - best.epochs
        goal = driver.Goal(zero, allowed, zero + _STAGE_TOLERANCE, request.floor, epochs, request.verdict)
        run, _ = solve(problem.replace(entropy=Gini(strength)), solver, goal, seed, state)
        multipliers = pad_rows(layout.edges.collect(as_array(run.state.multipliers)), len(scores.ends))
        preference = pad_rows(
            2 * strength * layout.nodes.collect(as_array(run.state.nodes)), len(scores.nodes)
        )
        labels, score, bound = map(as_array, _round(scores, multipliers, preference, seed))

        labels = xp.where(score >= best.score, labels, best.labels)
        score, bound = xp.maximum(score, best.score), xp.minimum(bound, best.bound)
        proven = wanted & (bound <= score + near)
        status = xp.where(proven, _CONVERGED, run.status)
        again = wanted & ~proven & (status == _CONVERGED) & (strength > close)
        new = again, Best(labels, score, bound, run.certificate.residual, best.epochs + run.steps, status)
        return *(freeze(~going, (going, best), new) if traced else new), run.state, strength * _COOLING

    strength = scale * _FIRST_STRENGTH
    state = start_inference(problem.replace(entropy=Gini(strength)), solver, None)
    labels = np.zeros(len(scores.nodes), np.int32)
    nothing = Best(labels, zero - np.inf, zero + np.inf, zero, np.int32(0), np.int32(RUNNING))
    best = repeat(lambda carry: carry[0], stage, (np.True_, nothing, state, strength), traced=traced)[1]

    rounds = xp.minimum(_SEARCH_WORK / (cliques * task.num_labels), _SEARCH_ROUNDS).astype(np.int32)
    rounds = rounds * (wanted & (best.bound > best.score + near))
    labels, score = best.labels, best.score
    if traced or rounds:
        labels, score = map(as_array, _anneal(scores, labels, rounds, seed))
    lost = (score == -np.inf) & (best.status == _CONVERGED)
    return best._replace(
        labels=labels, score=score, status=xp.where(lost, np.int32(Status.STALLED), best.status)
    )


@compiled
def _round(scores: Scores, multipliers: Array, preference: Array, seed: Array) -> tuple[Array, Array, Array]:
    labels = search(scores, round_labels(scores, multipliers, preference, seed[1]), 0.0, 0, seed[1])
    return labels, scores.total(labels), scores.bound(multipliers)


@compiled
def _anneal(scores: Scores, labels: Array, rounds: Array, seed: Array) -> tuple[Array, Array]:
    """Heat the labelling several times, enough to shake a typical node loose, and keep the best."""
    local = scores.given(labels, jnp.ones(len(labels), bool))
    losses = local.max(1, keepdims=True) - local
    grip = losses.min(1, where=losses > 0, initial=jnp.inf)
    heat = jnp.nan_to_num(jnp.nanmedian(jnp.where(grip < _HUGE, grip, jnp.nan))) * _HEAT

    def attempt(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        found = search(
            scores, best[0], heat, rounds // _ATTEMPTS, scramble(seed[1] + index.astype(np.uint32))
        )
        score = scores.total(found)
        return jnp.where(score > best[1], found, best[0]), jnp.maximum(score, best[1])

    return lax.fori_loop(0, _ATTEMPTS * (rounds >= 10 * _ATTEMPTS), attempt, (labels, scores.total(labels)))


def _typical_lead(task: Task) -> Any:
    """Return the median lead of a table's best score over its next, which huge penalties do not move."""
    xp, dtype = namespace(task), task.weight.dtype

    def leads(tables: Any, size: int, weight: Any) -> Any:
        flat = tables.reshape(-1, size)
        return xp.where(weight > 0, -flat.max(1, where=flat < 0, initial=-np.inf), np.inf)

    on_nodes = leads(task.graph.node_offsets, task.num_labels, task.weight)
    on_edges = leads(task.edge_offsets, task.num_labels**2, task.edge_weight())
    ordered = xp.sort(xp.concatenate([on_nodes, on_edges, np.array([np.inf], dtype)]))
    usable = (ordered < _HUGE).sum()
    return xp.where(usable > 0, ordered[usable // 2], 1).astype(dtype)
