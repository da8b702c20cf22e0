"""The engine for `Exact` on graphs with loops."""

import numpy as np

from dalcrf._data.arrays import as_array, possibly
from dalcrf._data.graph import edge_weight
from dalcrf._data.segments import components, sum_by
from dalcrf._data.shapes import Count, EdgeList, Labels, Mask, Tensor
from dalcrf._elimination import passes
from dalcrf._elimination.plan import MARGINALS, Group, Plan, is_affordable, make_plan
from dalcrf._kernels.pair_scores import scale
from dalcrf._kernels.tables import FORBIDDEN, cliques_first
from dalcrf._method.layout import require_room
from dalcrf._method.task import Task
from dalcrf._runtime.backends import HOST, Backend
from dalcrf._runtime.engine import Engine, Maximum, Request
from dalcrf._runtime.status import RUNNING, Status


class ExactEngine(Engine):
    """Infers by elimination. A `LikelihoodEngine` learns with it.

    Attributes:
        plan: That of an inference. It covers every edge that a traced mask might keep.
        components: Those of the same edges.
    """

    plan: Plan | None = None
    components: Labels | None = None

    def plan_inference(self, backend: Backend, task: Task, with_tables: bool) -> "ExactEngine":
        assert task.graph.node_offsets is not None
        plan = marginals_plan(task, possibly(task.graph.node_offsets > FORBIDDEN), 1)
        edges = live_edges(task.graph.edges, possibly(task.weight > 0))
        return ExactEngine(plan, components(edges, edges[:, 0] >= 0, len(task.weight)))

    def maximum(
        self, backend: Backend, task: Task, request: Request, verdict: Count, with_tables: bool
    ) -> Maximum:
        assert self.plan is not None
        xp, dtype, live, count = backend.xp, task.weight.dtype, task.weight > 0, len(task.weight)
        scores, nodes, edges = scores_of(backend, task), None, None
        if with_tables:
            values, tables = passes.marginals(self.plan, scores)
            nodes, edges = (own.astype(dtype) for own in tables)
        else:
            values = passes.log_partition(self.plan, scores)

        def on_component(values: Tensor) -> Tensor:
            return sum_by(self.components, values.astype(scores[0].dtype), count)[self.components]

        weight = on_component(task.weight) / xp.maximum(on_component(live), 1)
        infeasible = on_component(values < FORBIDDEN / 2) > 0
        value = task.entropy.strength * (weight * xp.where(infeasible, 0, values)).sum()
        # A traced mask may cut what was planned as one component into parts, which cannot be weighed apart.
        uneven = (live & ~xp.isclose(task.weight, weight, 1e-4, 0)).any()
        status = xp.where(uneven, np.int32(Status.INVALID), np.int32(Status.CONVERGED))
        zero, shape = np.zeros((), dtype), (task.graph.num_edges * with_tables, 2, task.num_labels)
        report = zero, zero, zero, np.int32(0), xp.where(verdict == RUNNING, status, verdict)
        return Maximum(
            nodes,
            edges,
            xp.zeros(shape, dtype),
            value.astype(dtype),
            False,
            *report,
            self.components,
            infeasible,
        )


def scores_of(backend: Backend, task: Task) -> list[Tensor]:
    """Return an inference task's scores in units of γ, with each masked node held to label 0."""
    assert task.edge_offsets is not None
    xp, live = backend.xp, task.weight[:, None] > 0
    nodes = xp.where(live | (np.arange(task.num_labels) == 0), task.graph.node_offsets, FORBIDDEN)
    pairs = xp.where(task.edge_weight()[:, None, None] > 0, cliques_first(task.edge_offsets.tables()), 0)
    dtype = np.float64 if backend is HOST else nodes.dtype
    return [
        scale(own.astype(dtype), 1 / as_array(task.entropy.strength).astype(dtype)) for own in (nodes, pairs)
    ]


def marginals_plan(task: Task, allowed: Mask, evaluations: int) -> Plan:
    """Plan to find the marginals so many times, or refuse a graph that is too wide."""
    live = possibly(task.weight > 0)
    require_room(2 * task.graph.num_edges, task.num_labels, np.float64)  # Each entry also has its position.
    problem = _problem(allowed, live, live_edges(task.graph.edges, live))
    return make_plan(*problem, passes=MARGINALS * evaluations)


def fits_within(edges: EdgeList, live: Mask, labels: int, evaluations: int, seconds: float) -> bool:
    """Say whether finding the marginals so many times would take no longer than that, and fit in memory."""
    allowed, groups = _problem(np.ones((len(live), labels), bool), live, live_edges(edges, live))
    return is_affordable(allowed, groups, passes=MARGINALS * evaluations, seconds=seconds)


def live_edges(edges: EdgeList, live: Mask) -> EdgeList:
    """Turn the edges of masked nodes into padding."""
    return np.where(edge_weight(edges, live.astype(np.float32))[:, None] > 0, edges, -1)


def _problem(allowed: Mask, live: Mask, edges: EdgeList) -> tuple[Mask, list[Group]]:
    labels = allowed.shape[1]
    return np.where(live[:, None], allowed, np.arange(labels) == 0), [
        Group(edges, (len(edges), labels, labels))
    ]
