"""Ordering a task's edges, and running the message engine where it is quickest."""

from collections.abc import Callable
from typing import TypeVar

import jax

from dalcrf._data.arrays import as_array, pad_rows, surely
from dalcrf._data.shapes import NodeRows
from dalcrf._kernels.blocks import bucket, buckets
from dalcrf._method.scores import Scores
from dalcrf._method.task import Task
from dalcrf._runtime.backends import Backend
from dalcrf._trees.schedule import Schedule, schedule

Tree = TypeVar("Tree")

# NumPy passes messages sooner than XLA compiles them, up to this many scores. A chunk counts as so many.
_NUMPY_SCORES, _SCORES_PER_CHUNK = 1e8, 2e4
_MANY_LABELS, _FEW_SCORES = 100, 1 << 19


def quicker_than_compiling(cliques: int, labels: int) -> bool:
    """Say whether passing messages takes so little time that coarse padding, which shares programs, pays."""
    return cliques * labels**2 <= _FEW_SCORES


def _few_huge_tables(task: Task) -> bool:
    """Padding these to share programs would take many times their own memory."""
    return task.num_labels > _MANY_LABELS and task.graph.num_edges <= bucket(1)


def padded_scores(backend: Backend, task: Task) -> Scores:
    """Return a max-normalised task's scores, with at least one node and one edge."""
    sizes = [max(size, 1) for size in task.sizes()[:2]]
    if backend.bucketed and not _few_huge_tables(task):
        small = quicker_than_compiling(sum(sizes), task.num_labels)
        sizes = buckets(*sizes) if small else [*map(bucket, sizes)]
    return Scores.of(task).padded(*sizes)


def prepare(backend: Backend, task: Task) -> tuple[Scores, Schedule]:
    """Pad and order a max-normalised task. Concrete edges are ordered on the host, even for a trace."""
    scores = padded_scores(backend, task)
    edges = pad_rows(task.graph.edges, len(scores.ends), -1)
    live = edges[:, 0] >= 0 if surely(task.weight.all()) else scores.live
    width = 2 if _few_huge_tables(task) else None
    return scores, schedule(edges, live, len(scores.nodes), shared=backend.bucketed, width=width)


def pass_messages(
    backend: Backend,
    function: Callable[..., Tree],
    plan: Schedule,
    scores: NodeRows,
    *rest: object,
    passes: int = 2,
) -> Tree:
    """Return `function(plan, scores, *rest)`, which takes about so many passes, from NumPy or from XLA."""
    work = len(plan.slot) * scores.shape[1] ** 2 + _SCORES_PER_CHUNK * plan.chunks
    if surely(passes * work < _NUMPY_SCORES):
        return function(plan, scores, *rest)
    return jax.tree.map(as_array, backend.call(function, plan, scores, *rest))
