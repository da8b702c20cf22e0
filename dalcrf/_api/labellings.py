"""Samples, and the k best labellings."""

from typing import Any

import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, as_count, as_seed
from dalcrf._api.inference_task import Posed, as_scores, pose
from dalcrf._data.arrays import as_array, constant, namespace
from dalcrf._data.memory import require_memory
from dalcrf._data.public import public
from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import Seed, Tensor
from dalcrf._kernels.scores import finite
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._method.entropies import Gini
from dalcrf._method.scores import Scores
from dalcrf._runtime.backends import Backend, backend_for
from dalcrf._runtime.status import RUNNING, Status
from dalcrf._trees.labellings import draw, k_best
from dalcrf._trees.passing import pass_messages, prepare
from dalcrf._trees.schedule import Schedule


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
def sample(
    node_scores: Any, edge_scores: Any, edges: Any, *, key: Any, num_samples: int = 1, node_mask: Any = None
) -> Array:
    """Draw labellings of a forest, each with a probability proportional to the exponential of its score.

    It works under `jit` and `vmap`. There, loops and bad input give labels of -1, where otherwise they raise.

    Args:
        key: A JAX key.
        num_samples: How many to draw.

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
    count, seed = as_count(num_samples, "num_samples", 0), as_seed(key)
    backend, forest = _forest("sample", (node_scores, edge_scores, edges, node_mask), seed)
    _require_room(forest[0], count, 4 * forest[0].task.num_labels, "num_samples")
    return backend.enter(_sample, *forest, seed, count=count)


@public()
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
    backend, forest = _forest("top_k", (node_scores, edge_scores, edges, node_mask), None)
    _require_room(forest[0], count, 12, "k")
    return backend.enter(_top_k, *forest, count=count)


def _forest(name: str, arguments: tuple, seed: Seed | None) -> tuple[Backend, tuple[Posed, Scores, Schedule]]:
    """Check and order the scores. Return the backend, and the arguments to enter it with."""
    checks = Checks()
    nodes, pairs, edges, mask = as_scores(*arguments)
    posed = pose(checks, nodes, pairs, edges, mask.astype(nodes.dtype), Gini(1.0))
    backend = backend_for(posed, seed)
    scores, plan = backend.prepare(prepare, constant(posed.task))
    checks.refuse(
        plan.parents() > 1,
        lambda node: (
            f"{name} is exact on chains and trees, and refuses loops, but node {node} lies on one. A "
            "repeated edge is a loop too: add up its scores. For loops, use decode or infer."
        ),
    )
    return backend, (
        posed._replace(verdict=checks.verdict(posed.status(posed.verdict, posed.dead))),
        scores,
        plan,
    )


def _require_room(posed: Posed, count: int, numbers: int, name: str) -> None:
    nodes = posed.task.graph.num_nodes
    size = count * max(2 * nodes, 32) * numbers * posed.task.weight.dtype.itemsize
    require_memory(size, f"Finding {count:,} labellings of {nodes:,} nodes", f"Lower {name}.")


def _sample(
    backend: Backend, posed: Posed, scores: Scores, plan: Schedule, seed: Seed, *, count: int
) -> Tensor:
    arguments = plan, finite(scores.nodes), scores.pairs.finite(), seed, np.arange(count, dtype=np.int32)
    labels = as_array(backend.call(draw, *arguments))[:, : posed.task.graph.num_nodes]
    return _shown(posed, labels, _totals(posed, labels) > FORBIDDEN)


def _top_k(backend: Backend, posed: Posed, scores: Scores, plan: Schedule, *, count: int) -> TopK:
    xp, size = backend.xp, posed.task.graph.num_nodes
    # Masked nodes and padding keep one label, so that they repeat no labelling.
    free = xp.pad(posed.task.weight > 0, (0, len(scores.nodes) - size))[:, None] | (
        np.arange(scores.nodes.shape[1]) == 0
    )
    nodes, turns = xp.where(free, finite(scores.nodes), FORBIDDEN), xp.arange(count, dtype=np.int32)
    found = pass_messages(backend, k_best, plan, nodes, scores.pairs.finite(), turns, passes=count + 1)
    totals = _totals(posed, found[:, :size].clip(0))
    totals = xp.where((found[:, 0] >= 0) & (totals > FORBIDDEN) & (posed.verdict == RUNNING), totals, -np.inf)
    order = xp.argsort(-totals, stable=True)
    labels = _shown(posed, found[order, :size], totals[order] > -np.inf)
    return TopK(labels, xp.where(posed.verdict == int(Status.INVALID), np.nan, totals[order] + posed.shift))


def _totals(posed: Posed, labels: Tensor) -> Tensor:
    """Score each row of labels, less the task's shift."""
    scores, xp = Scores.of(posed.task), namespace(posed, labels)
    if xp is np:
        return np.array([scores.total(row) for row in labels], scores.nodes.dtype)
    return xp.vectorize(scores.total, signature="(n)->()")(labels)


def _shown(posed: Posed, labels: Tensor, allowed: Tensor) -> Tensor:
    wanted = allowed[:, None] & (posed.task.weight > 0) & (posed.verdict == RUNNING)
    return namespace(wanted, labels).where(wanted, labels, -1)
