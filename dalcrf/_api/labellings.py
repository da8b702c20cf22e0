"""Samples, and the k best labellings."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, as_count, as_seed
from dalcrf._api.decode import allowed_labelling
from dalcrf._api.engines import needs_elimination
from dalcrf._api.inference_task import Posed, as_scores, pose
from dalcrf._data.environment import entry_point, require_memory
from dalcrf._data.shapes import (
    FORBIDDEN,
    Count,
    Labels,
    Pytree,
    Seed,
    Tensor,
    as_array,
    constant,
    finite,
    is_traced,
    namespace,
    pad_rows,
    public,
)
from dalcrf._elimination import passes
from dalcrf._elimination.engine import ExactEngine, scores_of
from dalcrf._elimination.plan import EliminationPlan
from dalcrf._forests.labellings import draw_on_forest, k_best
from dalcrf._forests.schedule import Schedule, ordered_scores
from dalcrf._messages.conditionals import gibbs
from dalcrf._messages.engine import MessageEngine
from dalcrf._method.entropies import Bethe, Exact, Gini
from dalcrf._planning.scores import Scores
from dalcrf._planning.task import Task, bucket
from dalcrf._runtime.driver import RUNNING, Status
from dalcrf._runtime.engine import Backend, Wanted, backend_for


@public()
class TopK(Pytree):
    """The best labellings, best first.

    Attributes:
        labels: [k, nodes], with -1 for masked nodes, and in every row past the last labelling.
        scores: [k], with -inf past the last labelling.
    """

    labels: Array
    scores: Array


@public()
@entry_point
def sample(
    node_scores: Any,
    edge_scores: Any = None,
    edges: Any = None,
    *,
    key: Any,
    factors: Any = None,
    num_samples: int = 1,
    node_mask: Any = None,
    sweeps: int | None = None,
) -> Array:
    """Draw labellings, each with a probability proportional to the exponential of its score.

    It is exact on any graph that `Exact` takes, and works under `jit` and `vmap`. There, bad input and loops
    among traced edges give labels of -1.

    Args:
        key: A JAX key.
        num_samples: How many to draw.
        sweeps: If given, each sample is instead the end of its own chain of so many Gibbs sweeps, on any
            graph. That is approximate. One node changes at a time, so strong scores slow a chain, and hard
            constraints can keep it from ever leaving its start.

    The other arguments are those of `infer`.

    Returns:
        [num_samples, nodes], with -1 for masked nodes, and everywhere if no labelling is allowed.

    Example:
        >>> import jax
        >>> nodes, table = [[0.0, 50.0], [0.0, 0.0]], [[0.0, 0.0], [50.0, 0.0]]
        >>> sample(nodes, table, [[0, 1]], key=jax.random.key(0)).tolist()
        [[1, 0]]
    """
    if key is None:
        raise TypeError("key must be a JAX key, such as jax.random.key(0), not None.")
    count = as_count(num_samples, "num_samples", 0)
    seed = as_seed(key)
    checks = Checks()
    scores = as_scores(node_scores, edge_scores, edges, node_mask, factors)
    posed = pose(checks, scores, scores.mask.astype(scores.nodes.dtype), Exact())
    backend = backend_for(posed, seed)
    task = posed.task
    _require_room(posed, count, 4 * task.num_labels, "num_samples")
    if sweeps is not None:
        return _by_gibbs(posed, seed, count, as_count(sweeps, "sweeps", 1))
    if (task.is_pairwise and is_traced(task.edges)) or not needs_elimination(task):
        return backend.enter(_sample, *_forest("sample", backend, checks, posed), seed, count=count)
    plan = ExactEngine().plan_inference(backend_for(task), task, Wanted.VALUE).plan
    return backend.enter(
        _sample,
        posed._replace(verdict=posed.status(posed.verdict, posed.dead)),
        None,
        plan,
        seed,
        count=count,
    )


@public()
@entry_point
def top_k(node_scores: Any, edge_scores: Any, edges: Any, k: int, *, node_mask: Any = None) -> TopK:
    """Find the k labellings of a forest with the highest scores, in time k times that of `decode`.

    It works under `jit` and `vmap`. There, loops and bad input give labels of -1 and scores of NaN, where
    otherwise they raise. The scores have derivatives. The arguments are those of `infer`.

    Example:
        >>> best = top_k([[1.0, 0.0], [0.0, 0.0]], [[0.0, 5.0], [3.0, 0.0]], [[0, 1]], 2)
        >>> best.labels.tolist(), best.scores.tolist()
        ([[0, 1], [1, 0]], [6.0, 3.0])
    """
    count = as_count(k, "k", 1)
    checks = Checks()
    scores = as_scores(node_scores, edge_scores, edges, node_mask)
    posed = pose(checks, scores, scores.mask.astype(scores.nodes.dtype), Gini(1.0))
    _require_room(posed, count, 12, "k")
    backend = backend_for(posed)
    return backend.enter(_top_k, *_forest("top_k", backend, checks, posed), count=count)


def _forest(name: str, backend: Backend, checks: Checks, posed: Posed) -> tuple[Posed, Scores, Schedule]:
    """Order the scores, and refuse loops."""
    scores, plan = backend.prepare(ordered_scores, constant(posed.task))
    checks.refuse(
        plan.parents() > 1,
        lambda node: (
            f"{name} is exact on chains and trees, and refuses loops, but node {node} lies on one. A "
            "repeated edge is a loop too: add up its scores. For loops, use decode or infer."
        ),
    )
    return posed._replace(verdict=checks.verdict(posed.status(posed.verdict, posed.dead))), scores, plan


def _require_room(posed: Posed, count: int, numbers: int, name: str) -> None:
    nodes = posed.task.num_nodes
    size = count * max(2 * nodes, 32) * numbers * posed.task.dtype.itemsize
    require_memory(size, f"Finding {count:,} labellings of {nodes:,} nodes", f"Lower {name}.")


def _sample(
    backend: Backend,
    posed: Posed,
    scores: Scores | None,
    plan: Schedule | EliminationPlan,
    seed: Seed,
    *,
    count: int,
) -> Tensor:
    size = posed.task.num_nodes
    noise = _noise(backend, posed, seed, count)
    if isinstance(plan, EliminationPlan):
        found = passes.draw(plan, scores_of(backend, posed.task), noise[:, :size])[1]
    else:
        assert scores is not None
        arguments = (
            finite(scores.nodes),
            scores.pairs.finite(),
            pad_rows(noise[:, : len(scores.nodes)], bucket(count) if backend.bucketed else count),
        )
        found = as_array(backend.call(draw_on_forest, plan, *arguments))[:count, :size]
    allowed = _totals(posed, found) > FORBIDDEN
    posed.status(posed.verdict, ~allowed)  # Raises if that comes from scores out of range.
    return _shown(posed, found, allowed)


def _by_gibbs(posed: Posed, seed: Seed, count: int, sweeps: int) -> Array:
    posed = posed._replace(verdict=posed.status(posed.verdict, posed.dead))
    allowed = allowed_labelling(posed, seed) if posed.task.forbids else None
    posed, backend = constant(posed.under(Bethe())), backend_for(posed, seed)
    plan = MessageEngine().plan_inference(backend, posed.task, Wanted.VALUE)
    return backend.enter(_gibbs, posed, plan, allowed, seed, np.int32(sweeps), count=count)


def _gibbs(
    backend: Backend,
    posed: Posed,
    plan: MessageEngine,
    allowed: Labels | None,
    seed: Seed,
    sweeps: Count,
    *,
    count: int,
) -> Tensor:
    """Start from draws of the nodes alone, or from the `allowed` labelling where a draw is forbidden."""
    xp = backend.xp
    task = posed.task
    timetable = plan.timetable
    size = task.num_nodes
    root = timetable.root[: task.num_nodes]
    starts = (task.node_scores + _noise(backend, posed, ~seed, count)[:, :size]).argmax(2)
    starts = starts.astype(np.int32)
    if allowed is not None:
        rooted = task.replace(components=root)

        def repaired(labels: Labels) -> Labels:
            forbidden = (score <= FORBIDDEN for score in rooted.terms(labels))
            return xp.where(rooted.per_component(forbidden, size)[root] > 0, allowed, labels)

        starts = _each_row(repaired, starts, task)
    starts = xp.pad(starts, [(0, 0), (0, len(timetable.root) - size)])
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    found = as_array(backend.call(gibbs, plan.potentials(task), timetable, starts, key, sweeps))[:, :size]
    return _shown(posed, found, _totals(posed, found) > FORBIDDEN)


def _noise(backend: Backend, posed: Posed, seed: Seed, count: int) -> Tensor:
    """Return Gumbel noise [count, at least the nodes, K]. Counts that are alike share a program."""
    samples = np.arange(bucket(count) if backend.bucketed else count, dtype=np.int32)
    like = np.zeros((bucket(posed.task.num_nodes), posed.task.num_labels), posed.task.dtype)
    return as_array(backend.call(_gumbel, seed, samples, like))[:count]


def _gumbel(seed: Seed, samples: Tensor, like: Tensor) -> Tensor:
    """Return noise for each number in `samples`. Rows that are added at the end change no other."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(
        jax.random.wrap_key_data(seed, impl="threefry2x32"), samples
    )
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (like.size,), like.dtype))(keys)
    return jax.lax.optimization_barrier(noise).reshape(len(samples), *like.shape)


def _top_k(backend: Backend, posed: Posed, scores: Scores, plan: Schedule, *, count: int) -> TopK:
    xp = backend.xp
    size = posed.task.num_nodes
    # Masked nodes and padding keep one label, so that they repeat no labelling.
    free = xp.pad(posed.task.weight > 0, (0, len(scores.nodes) - size))[:, None] | (
        np.arange(scores.nodes.shape[1]) == 0
    )
    nodes = xp.where(free, finite(scores.nodes), FORBIDDEN)
    turns = xp.arange(count, dtype=np.int32)
    found = as_array(backend.call(k_best, plan, nodes, scores.pairs.finite(), turns))
    totals = _totals(posed, found[:, :size].clip(0))
    totals = xp.where((found[:, 0] >= 0) & (totals > FORBIDDEN) & (posed.verdict == RUNNING), totals, -np.inf)
    order = xp.argsort(-totals, stable=True)
    status = posed.status(posed.verdict, totals.max() == -np.inf)
    labels = _shown(posed, found[order, :size], totals[order] > -np.inf)
    return TopK(labels, xp.where(status == int(Status.INVALID), np.nan, totals[order] + posed.shift))


def _totals(posed: Posed, labels: Tensor) -> Tensor:
    """Score each row of labels, less the task's shift."""
    return _each_row(posed.task.score, labels, posed.task)


def _each_row(function: Callable[[Labels], Tensor], rows: Tensor, task: Task) -> Tensor:
    if namespace(task, rows) is np and len(rows):
        return np.stack([function(row) for row in rows])
    return as_array(jax.vmap(function)(rows))


def _shown(posed: Posed, labels: Tensor, allowed: Tensor) -> Tensor:
    wanted = allowed[:, None] & (posed.task.weight > 0) & (posed.verdict == RUNNING)
    return namespace(wanted, labels).where(wanted, labels, -1)
