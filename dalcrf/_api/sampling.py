"""Several labellings from raw scores: samples, and the k best."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, Options, as_count, as_seed, marked
from dalcrf._api.decode import allowed_labelling
from dalcrf._api.engines import is_short_chain, plan_sampling
from dalcrf._api.inference_task import Posed, as_scores, pose
from dalcrf._data.arrays import (
    FORBIDDEN,
    Count,
    Labels,
    Seed,
    Tensor,
    as_array,
    cliques_first,
    constant,
    finite,
    namespace,
    pad_lanes,
    pad_rows,
)
from dalcrf._data.environment import entry_point
from dalcrf._data.memory import require_memory
from dalcrf._data.pytree import Pytree, public
from dalcrf._elimination import passes
from dalcrf._elimination.engine import scores_of, with_partial_sums
from dalcrf._elimination.plan import EliminationPlan
from dalcrf._forests.host_chains import k_best_on_chains
from dalcrf._forests.labellings import draw_on_forest, k_best, list_best
from dalcrf._forests.schedule import Schedule, ordered_scores
from dalcrf._kernels.platforms import if_any
from dalcrf._messages.conditionals import gibbs
from dalcrf._messages.engine import MessageEngine
from dalcrf._method.entropies import Bethe, Exact
from dalcrf._planning.scores import Scores
from dalcrf._planning.task import Task, bucket
from dalcrf._runtime.driver import RUNNING, Status
from dalcrf._runtime.engine import HOST, Backend, Wanted, backend_for


@public()
class TopK(Pytree):
    """The best labellings, best first.

    Attributes:
        labels: [k, nodes], with -1 for masked nodes, and in every row past the last labelling. For
            segments it is a tuple (labels, starts).
        scores: [k], with -inf past the last labelling.
    """

    labels: Any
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
    options = Options(**locals())
    count = as_count(num_samples, "num_samples", 0)
    seed = _given_seed(key)
    posed = pose(Checks(), as_scores(options), Exact() if sweeps is None else Bethe()).judged()
    task = posed.task
    drawn = with_partial_sums(task)
    _require_room(drawn, count, 4 * drawn.num_labels, "num_samples")
    if sweeps is not None:
        steps = np.int32(as_count(sweeps, "sweeps", 1))
        posed = constant(posed)
        return by_conditionals(_gibbs, posed, _starts(posed, seed, count), seed, steps)
    backend = backend_for(posed, seed)
    plan = plan_sampling(task)
    if plan is None:
        return backend.enter(_sample, *_forest(backend, posed), seed, count=count)
    return backend.enter(_sample, posed, None, plan, seed, count=count)


@public()
@entry_point
def top_k(
    node_scores: Any, edge_scores: Any, edges: Any, k: int, *, factors: Any = None, node_mask: Any = None
) -> TopK:
    """Find the k labellings with the highest scores, in time proportional to k.

    It is exact on any graph that `Exact` takes, and works under `jit` and `vmap`. There, bad input and loops
    among traced edges give labels of -1 and scores of NaN. The scores have derivatives. The arguments are
    those of `infer`.

    Example:
        >>> best = top_k([[1.0, 0.0], [0.0, 0.0]], [[0.0, 5.0], [3.0, 0.0]], [[0, 1]], 2)
        >>> best.labels.tolist(), best.scores.tolist()
        ([[0, 1], [1, 0]], [6.0, 3.0])
    """
    options = Options(**locals())
    count = as_count(k, "k", 1)
    posed = pose(Checks(), as_scores(options), Exact()).judged()
    listed = with_partial_sums(posed.task)
    _require_room(listed, count, max(12, listed.num_labels), "k")
    backend = backend_for(posed)
    plan = plan_sampling(posed.task)
    if plan is None:
        return backend.enter(_top_k, *_forest(backend, posed), count=count)
    return backend.enter(_top_k, posed, None, plan, count=count)


def as_key(key: Any) -> Array:
    """Check the key of a draw, and return one of the kind that `gumbel_noise` uses."""
    return jax.random.wrap_key_data(_given_seed(key), impl="threefry2x32")


def _given_seed(key: Any) -> Seed:
    if key is None:
        raise TypeError("key must be a JAX key, such as jax.random.key(0), not None.")
    return as_seed(key)


def _forest(backend: Backend, posed: Posed) -> tuple[Posed, Scores, Schedule]:
    """Order the scores. A loop among traced edges makes the input invalid."""
    checks = Checks()
    scores, plan = backend.prepare(ordered_scores, constant(posed.task))
    checks.refuse(plan.parents() > 1)
    return posed._replace(verdict=checks.verdict(posed.verdict)), scores, plan


def _require_room(task: Task, count: int, numbers: int, name: str) -> None:
    """Refuse `count` labellings that do not fit, if each takes so many `numbers` for each padded node."""
    size = count * max(2 * task.num_nodes, 32) * numbers * task.dtype.itemsize
    require_memory(size, f"Finding {count:,} labellings of {task.num_nodes:,} nodes", f"Lower {name}.")


def _sample(
    backend: Backend, posed: Posed, scores: Any, plan: Schedule | EliminationPlan, seed: Seed, *, count: int
) -> Tensor:
    """Draw exactly: by elimination, or on a forest from its ordered `scores`."""
    task = posed.task
    if isinstance(plan, EliminationPlan):
        drawn = with_partial_sums(task)
        noise = _noise(backend, drawn, seed, count)[:count, : drawn.num_nodes]
        labels = passes.draw(plan, scores_of(backend, drawn), noise)[1][:, : task.num_nodes]
    else:
        noise = _noise(backend, task, seed, count, len(scores.nodes))
        drawn = backend.call(draw_on_forest, plan, finite(scores.nodes), scores.pairs.finite(), noise)
        labels = as_array(drawn)[:count, : task.num_nodes]
    allowed = task.score(labels) > FORBIDDEN
    posed.status(posed.verdict, ~allowed)  # This raises if the cause is that scores are out of range.
    return _shown(posed, labels, allowed)


def by_conditionals(function: Callable[..., Array], posed: Posed, *arguments: Any) -> Array:
    """Run Gibbs sampling or mean field, which visit the nodes in the order of belief propagation."""
    posed = posed.under(Bethe())
    backend = backend_for(posed, arguments)
    plan = MessageEngine().plan_inference(backend, posed.task, Wanted.VALUE)
    return backend.enter(function, posed, plan, *arguments)


def _starts(posed: Posed, seed: Seed, count: int) -> Tensor:
    """Draw each node alone. A component whose draw is forbidden gets an allowed labelling in its place."""
    task = posed.task
    size = task.num_nodes
    backend = backend_for(posed, seed)
    xp = backend.xp
    drawn = (task.node_scores + _noise(backend, task, ~seed, count)[:count, :size]).argmax(2).astype(np.int32)
    if not task.forbids:
        return drawn
    forbidden = xp.concatenate(task.terms(drawn), 1) <= FORBIDDEN

    def repaired() -> Tensor:
        # Each draw's components have numbers of their own.
        components = task.by_component().components + size * np.arange(count, dtype=np.int32)[:, None]
        firsts = xp.concatenate([group.nodes[:, 0].clip(0) for group in task.cliques])
        broken = marked(xp.asarray(components)[:, firsts], forbidden, count * size)
        return xp.where(broken[components], allowed_labelling(posed, seed), drawn)

    return if_any(forbidden.any(), repaired, lambda: drawn)


def _gibbs(
    backend: Backend, posed: Posed, plan: MessageEngine, starts: Labels, seed: Seed, sweeps: Count
) -> Tensor:
    task = posed.task
    starts = pad_lanes(starts, len(plan.timetable.root))
    ends = backend.update(gibbs, starts, plan.potentials(task), plan.timetable, as_key(seed), sweeps)
    labels = as_array(ends)[:, : task.num_nodes]
    return _shown(posed, labels, task.score(labels) > FORBIDDEN)


def _noise(backend: Backend, task: Task, seed: Seed, count: int, nodes: int | None = None) -> Tensor:
    """Return Gumbel noise [samples, nodes, K]. Counts above 1 are rounded up, to share programs."""
    samples = np.arange(bucket(count) if backend.bucketed and count > 1 else count, dtype=np.int32)
    like = np.zeros((nodes or bucket(task.num_nodes), task.num_labels), task.dtype)
    return as_array(backend.call(gumbel_noise, seed, samples, like))


def gumbel_noise(seed: Seed, samples: Tensor, like: Tensor) -> Tensor:
    """Return noise for each number in `samples`. Rows that are added at the end change no other."""
    key = as_key(seed)
    noise = jax.vmap(
        lambda number: jax.random.gumbel(jax.random.fold_in(key, number), (like.size,), like.dtype)
    )(samples)
    return jax.lax.optimization_barrier(noise).reshape(len(samples), *like.shape)


def _k_best_on_forest(backend: Backend, task: Task, scores: Scores, plan: Schedule, count: int) -> Tensor:
    # Masked nodes and padding keep one label, so that they repeat no labelling.
    free = pad_rows(task.weight > 0, len(scores.nodes))[:, None] | (np.arange(task.num_labels) == 0)
    nodes = backend.xp.where(free, finite(scores.nodes), FORBIDDEN)
    if backend is HOST and is_short_chain(task, count):
        edges = task.groups[0]
        tables = cliques_first(np.where(edges.weight > 0, edges.scores.tables(), 0))
        incoming = np.pad(tables, [(1, 0), (0, 0), (0, 0)])
        return k_best_on_chains(nodes[: task.num_nodes], incoming, np.array([task.num_nodes]), count)[0]
    ranks = backend.xp.arange(count, dtype=np.int32)
    return as_array(backend.call(k_best, plan, nodes, scores.pairs.finite(), ranks))


def _top_k(
    backend: Backend, posed: Posed, scores: Any, plan: Schedule | EliminationPlan, *, count: int
) -> TopK:
    """List the best exactly: by elimination, or on a forest from its ordered `scores`."""
    xp = backend.xp
    task = posed.task
    if isinstance(plan, EliminationPlan):
        tables = scores_of(backend, with_partial_sums(constant(task)))
        padded = list_best(backend, *passes.completion(plan, tables), tables[0], count)
    else:
        padded = _k_best_on_forest(backend, task, scores, plan, count)
    labels = padded[:, : task.num_nodes]
    totals = task.score(labels.clip(0))
    totals = xp.where(
        (padded[:, 0] >= 0) & (totals > FORBIDDEN) & (posed.verdict == RUNNING), totals, -np.inf
    )
    order = xp.argsort(-totals, stable=True)
    totals = totals[order]
    status = posed.status(posed.verdict, totals[0] == -np.inf)
    return TopK(
        labels=_shown(posed, labels[order], totals > -np.inf),
        scores=xp.where(status == int(Status.INVALID), np.nan, totals + posed.shift),
    )


def _shown(posed: Posed, labels: Tensor, allowed: Tensor) -> Tensor:
    """Put -1 at masked nodes, in the rows that are not `allowed`, and everywhere if the input failed."""
    wanted = allowed[:, None] & (posed.task.weight > 0) & (posed.verdict == RUNNING)
    return namespace(wanted, labels).where(wanted, labels, -1)
