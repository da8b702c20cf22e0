"""A(θ) and its gradient, as each engine finds them. Scores are in float64, and in units of γ."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from dalcrf._data.arrays import as_array
from dalcrf._data.devices import current_device
from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import Tensor
from dalcrf._elimination import passes
from dalcrf._elimination.engine import ExactEngine, marginals_plan
from dalcrf._kernels.pair_scores import Tabled
from dalcrf._kernels.scores import max_normalise
from dalcrf._kernels.tables import cliques_last
from dalcrf._method.task import Task, inference_task
from dalcrf._runtime.backends import HOST
from dalcrf._runtime.engine import Engine, Request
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
        nodes: The marginals times their weights, which are A's gradient.
        tables: Likewise for the edges, added up if they share their scores.
    """

    value: float
    gap: float
    rounding: float
    nodes: np.ndarray
    tables: np.ndarray


Oracle = Callable[[np.ndarray, np.ndarray, float], Expected]
"""Takes scores [nodes, K], then [K, K] or [edges, K, K], and the gap that it may leave for each clique."""


def make_oracle(engine: Engine, task: Task) -> Oracle:
    """Return the quickest oracle that gives this engine's answer."""
    if isinstance(engine, ExactEngine):
        return _by_elimination(task)
    general, weight = _by_inference(engine, task), task.edge_weight()
    first, second = task.graph.edges[weight > 0].T
    if not isinstance(engine, TreeEngine) or (second != first + 1).any() or (np.diff(first) <= 0).any():
        return general
    incoming, on_nodes = sum_by(second, weight[weight > 0], len(task.weight)), task.weight.astype(np.float64)

    def on_chains(nodes: np.ndarray, pairs: np.ndarray, tolerance: float) -> Expected:
        if pairs.ndim > 2 or not (found := forward_backward(nodes, pairs, incoming)):
            return general(nodes, pairs, tolerance)
        rounding = on_nodes @ (FORGOTTEN + 8 * _EPSILON * np.abs(found.bounds))
        return Expected(on_nodes @ found.bounds, 0, rounding, on_nodes[:, None] * found.nodes, found.pairs)

    return on_chains


def labelled(task: Task, shared: bool) -> Oracle:
    """Return the oracle of a problem whose nodes are all held: the score of their labels."""
    labels, count, edge_weight = task.labels.clip(0), task.num_labels, task.edge_weight().astype(np.float64)
    on_nodes = task.weight.astype(np.float64)[:, None] * (labels[:, None] == np.arange(count))
    live = np.flatnonzero(edge_weight)
    on_edges = np.zeros((1 if shared else len(edge_weight), count, count))
    entries: Tensor = (0 if shared else live, *labels[task.graph.edges[live]].T)
    np.add.at(on_edges, entries, edge_weight[live])
    on_edges, true = on_edges[0] if shared else on_edges, on_nodes.nonzero()

    def score(nodes: np.ndarray, pairs: np.ndarray, tolerance: float) -> Expected:
        return Expected(nodes[true] @ on_nodes[true] + np.vdot(pairs, on_edges), 0, 0, on_nodes, on_edges)

    return score


def _by_elimination(task: Task) -> Oracle:
    weight, shape = task.weight.astype(np.float64), (task.graph.num_edges, *[task.num_labels] * 2)
    plan = marginals_plan(task, np.ones((len(weight), task.num_labels), bool), EVALUATIONS)

    def oracle(nodes: np.ndarray, pairs: np.ndarray, tolerance: float) -> Expected:
        values, (on_nodes, on_edges) = passes.marginals(plan, (nodes, np.broadcast_to(pairs, shape)), weight)
        rounding = 8 * _EPSILON * (weight @ np.abs(values) + weight.sum())
        return Expected(
            weight @ values, 0, rounding, on_nodes, on_edges if pairs.ndim > 2 else on_edges.sum(0)
        )

    return oracle


def _by_inference(engine: Engine, task: Task) -> Oracle:
    """Each call starts from the multipliers of the last."""
    planned, multipliers = None, None

    def oracle(nodes: np.ndarray, pairs: np.ndarray, tolerance: float) -> Expected:
        nonlocal planned, multipliers
        dtype: Tensor = np.dtype(np.float32 if current_device().platform == "tpu" else np.float64)
        weight, edge_weight = task.weight.astype(dtype), task.edge_weight().astype(dtype)
        tables = cliques_last(pairs if pairs.ndim > 2 else pairs[None])
        (nodes, best), (tables, best_pairs) = max_normalise(nodes.T), max_normalise(tables)
        entropy = jax.tree.map(lambda leaf: np.array(leaf, dtype), task.entropy.replace(strength=1))
        own = inference_task(
            nodes.T.astype(dtype), Tabled(tables.astype(dtype)), task.graph.edges, weight, entropy
        )
        request = Request(
            np.array(tolerance, dtype), np.int32(_MOST_EPOCHS), np.zeros(2, np.uint32), multipliers
        )
        with jax.enable_x64(dtype == np.float64):
            planned = planned or engine.plan_inference(HOST, own, True)
            found = jax.tree.map(as_array, planned.maximum(HOST, own, request, np.int32(RUNNING), True))
        multipliers, on_edges = found.multipliers, edge_weight[:, None, None] * found.edges
        value = float(found.value) + weight @ best + (edge_weight * best_pairs).sum()
        rounding = 8 * np.finfo(dtype).eps * (abs(float(found.value)) + weight.sum())
        gap = float(found.gap) if found.unrepaired <= tolerance else np.inf
        on_edges = on_edges if pairs.ndim > 2 else on_edges.sum(0)
        return Expected(value, gap, rounding, weight[:, None] * found.nodes, on_edges)

    return oracle
