"""A(θ) and its gradient, as each engine finds them. Scores are in float64, and in units of γ."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from dalcrf._data.arrays import as_array
from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import Tensor
from dalcrf._elimination import passes
from dalcrf._elimination.engine import ExactEngine, marginals_plan, structure
from dalcrf._kernels.pair_scores import Tabled
from dalcrf._kernels.platforms import runs_on_accelerator
from dalcrf._kernels.scores import max_normalise
from dalcrf._kernels.tables import cliques_last
from dalcrf._method.task import Task, inference_task
from dalcrf._runtime.backends import HOST
from dalcrf._runtime.engine import Engine, Request, Wanted
from dalcrf._runtime.status import RUNNING
from dalcrf._trees.engine import TreeEngine
from dalcrf._trees.forward_backward import FORGOTTEN, forward_backward

EVALUATIONS = 50
"""About how often a fit needs the marginals."""
_MOST_EPOCHS = 200  # Of one inference. The next goes on from it.
_EPSILON = np.finfo(np.float64).eps


class Expected(NamedTuple):
    """What an oracle finds. Each clique counts with its weight.

    Attributes:
        value: An upper bound on A, but for `rounding`.
        gap: How far below that the tables are worth.
        tables: The marginals times their weights, which are A's gradient: the nodes', then each group's.
    """

    value: float
    gap: float
    rounding: float
    tables: Sequence[np.ndarray]


Oracle = Callable[[Sequence[np.ndarray], float], Expected]
"""Takes the scores of the nodes and of each group, and the gap that it may leave for each clique.

A group's first axis has length 1 if its cliques share their scores. Their marginals are then added up.
"""


def make_oracle(engine: Engine, task: Task, precision: np.dtype) -> Oracle:
    """Return the quickest oracle that gives this engine's answer. `precision` is the caller's float type."""
    if isinstance(engine, ExactEngine):
        return _by_elimination(task)
    general = _by_inference(engine, task, precision)
    weight = task.edge_weight()
    first, second = task.graph.edges[weight > 0].T
    if not isinstance(engine, TreeEngine) or (second != first + 1).any() or (np.diff(first) <= 0).any():
        return general
    incoming = sum_by(second, weight[weight > 0], len(task.weight))
    on_nodes = task.weight.astype(np.float64)

    def on_chains(scores: Sequence[np.ndarray], tolerance: float) -> Expected:
        nodes, pairs = scores
        if len(pairs) != 1 or not (found := forward_backward(nodes, pairs[0], incoming)):
            return general(scores, tolerance)
        rounding = on_nodes @ (FORGOTTEN * (task.num_labels > 1) + 8 * _EPSILON * np.abs(found.bounds))
        tables = on_nodes[:, None] * found.nodes, found.pairs[None]
        return Expected(on_nodes @ found.bounds, 0, rounding, tables)

    return on_chains


def labelled(task: Task, counts: Sequence[int]) -> Oracle:
    """Return the score of the task's labels as an oracle, for so many tables in each group."""
    labels = task.labels.clip(0)
    tables = []
    sides = [(np.arange(len(labels))[:, None], task.weight), *(own[:2] for own in task.groups())]
    for (nodes, weight), count in zip(sides, counts, strict=True):
        live = np.flatnonzero(weight)
        tables.append(np.zeros((count, *[task.num_labels] * nodes.shape[1])))
        np.add.at(tables[-1], (live % max(count, 1), *labels[nodes[live]].T), weight[live])
    true = [np.flatnonzero(own) for own in tables]

    def score(scores: Sequence[np.ndarray], tolerance: float) -> Expected:
        value = sum(
            own.take(at) @ table.take(at) for own, table, at in zip(scores, tables, true, strict=True)
        )
        return Expected(value, 0, 0, tables)

    return score


def _by_elimination(task: Task) -> Oracle:
    weight = task.weight.astype(np.float64)
    allowed, groups = structure(task)
    plan = marginals_plan(allowed, groups, EVALUATIONS, on_host=True)
    shapes = [allowed.shape, *(own.shape for own in groups)]

    def oracle(scores: Sequence[np.ndarray], tolerance: float) -> Expected:
        values, tables = passes.marginals(plan, list(map(np.broadcast_to, scores, shapes)), weight)
        rounding = 8 * _EPSILON * (weight @ np.abs(values) + weight.sum())
        return Expected(weight @ values, 0, rounding, list(map(_like, scores, tables)))

    return oracle


def _by_inference(engine: Engine, task: Task, precision: np.dtype) -> Oracle:
    """Each call starts from the multipliers of the last."""
    planned = None
    multipliers = None
    groups = task.groups()

    def oracle(scores: Sequence[np.ndarray], tolerance: float) -> Expected:
        nonlocal planned, multipliers
        # An accelerator is slow in float64, if it has it at all.
        dtype: Tensor = precision if runs_on_accelerator() else np.dtype(np.float64)
        weights = [own.astype(dtype) for own in (task.weight, *(group.weight for group in groups))]
        (nodes, *tables), bests = zip(*(max_normalise(cliques_last(own)) for own in scores), strict=True)
        entropy = jax.tree.map(lambda leaf: np.array(leaf, dtype), task.entropy.replace(strength=1))
        fixed = [(group.nodes, Tabled(own.astype(dtype))) for group, own in zip(groups, tables, strict=True)]
        own = inference_task(nodes.T.astype(dtype), fixed, weights[0], entropy)
        request = Request(
            np.array(tolerance, dtype), np.int32(_MOST_EPOCHS), np.zeros(2, np.uint32), multipliers
        )
        with jax.enable_x64(dtype == np.float64):
            planned = planned or engine.plan_inference(HOST, own, Wanted.TABLES)
            found = jax.tree.map(
                as_array, planned.maximum(HOST, own, request, np.int32(RUNNING), Wanted.TABLES)
            )
        multipliers = found.multipliers
        marginals = (found.nodes, found.edges, *found.factors)
        value = float(found.value) + sum(
            (weight * best).sum() for weight, best in zip(weights, bests, strict=True)
        )
        rounding = 8 * np.finfo(dtype).eps * (abs(float(found.value)) + weights[0].sum())
        gap = float(found.gap) if found.unrepaired <= tolerance else np.inf
        weighted = ((weight * own.T).T for weight, own in zip(weights, marginals, strict=True))
        return Expected(value, gap, rounding, list(map(_like, scores, weighted)))

    return oracle


def _like(scores: np.ndarray, tables: np.ndarray) -> np.ndarray:
    return tables if len(scores) == len(tables) else tables.sum(0, keepdims=True)
