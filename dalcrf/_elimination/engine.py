"""The engine for `Exact` on graphs with loops."""

import math

import numpy as np

from dalcrf._data.arrays import as_array, possibly
from dalcrf._data.graph import edge_weight, links
from dalcrf._data.memory import require_memory
from dalcrf._data.segments import components, sum_by
from dalcrf._data.shapes import Count, Labels, Mask, Scopes, Tensor
from dalcrf._elimination import passes
from dalcrf._elimination.plan import MARGINALS, Group, Plan, make_plan
from dalcrf._kernels.pair_scores import scale
from dalcrf._kernels.tables import FORBIDDEN, cliques_first
from dalcrf._method.layout import TABLE_COPIES
from dalcrf._method.roundoff import accurate_sum
from dalcrf._method.task import Task
from dalcrf._runtime.backends import HOST, Backend
from dalcrf._runtime.engine import Engine, Maximum, Multipliers, Request, Wanted
from dalcrf._runtime.status import RUNNING, Status


class ExactEngine(Engine):
    """Infers by elimination. A `LikelihoodEngine` learns with it.

    Attributes:
        plan: That of an inference. It covers every edge that a traced mask might keep.
        components: Those of the same edges.
    """

    plan: Plan | None = None
    components: Labels | None = None

    def plan_inference(self, backend: Backend, task: Task, wanted: Wanted) -> "ExactEngine":
        allowed, groups = structure(task)
        pairs = links(*(group.nodes for group in groups))
        return ExactEngine(
            marginals_plan(allowed, groups, 1, on_host=backend is HOST),
            components(pairs, pairs[:, 0] >= 0, len(allowed)),
        )

    def maximum(
        self, backend: Backend, task: Task, request: Request, verdict: Count, wanted: Wanted
    ) -> Maximum:
        assert self.plan is not None
        xp = backend.xp
        dtype = task.weight.dtype
        live = task.weight > 0
        count = len(task.weight)
        scores = scores_of(backend, task)
        nodes = None
        edges = None
        factors = []
        if wanted is not Wanted.VALUE:
            values, tables = passes.marginals(self.plan, scores)
            nodes, edges, *factors = (own.astype(dtype) for own in tables)
        else:
            values = passes.log_partition(self.plan, scores)

        def on_component(values: Tensor) -> Tensor:
            return sum_by(self.components, values.astype(scores[0].dtype), count)[self.components]

        weight = on_component(task.weight) / xp.maximum(on_component(live), 1)
        infeasible = on_component(values < FORBIDDEN / 2) > 0
        value = task.entropy.strength * accurate_sum(weight * xp.where(infeasible, 0, values))[0]
        # A traced mask may cut what was planned as one component into parts, which cannot be weighed apart.
        uneven = (live & ~xp.isclose(task.weight, weight, 1e-4, 0)).any()
        status = xp.where(uneven, np.int32(Status.INVALID), np.int32(Status.CONVERGED))
        zero = np.zeros((), dtype)
        shape = (task.graph.num_edges * (wanted is not Wanted.VALUE), 2, task.num_labels)
        report = zero, zero, zero, np.int32(0), xp.where(verdict == RUNNING, status, verdict)
        multipliers = Multipliers(xp.zeros(shape, dtype))
        marks = (self.components, infeasible)
        return Maximum(nodes, edges, multipliers, value.astype(dtype), False, *report, *marks, tuple(factors))


def scores_of(backend: Backend, task: Task) -> list[Tensor]:
    """Return an inference task's scores in units of γ, with each masked node held to label 0."""
    xp = backend.xp
    live = task.weight[:, None] > 0
    scores = [xp.where(live | (np.arange(task.num_labels) == 0), task.graph.node_offsets, FORBIDDEN)]
    for group, own in zip(task.groups(), task.offsets, strict=True):
        scores.append(cliques_first(xp.where(group.weight > 0, own.tables(), 0)))
    dtype = np.float64 if backend is HOST else task.weight.dtype
    return [scale(own.astype(dtype), 1 / as_array(task.entropy.strength).astype(dtype)) for own in scores]


def structure(task: Task) -> tuple[Mask, list[Group]]:
    """Return what a plan is made from: the labels that may be allowed, and the cliques that may be live."""
    live = possibly(task.weight > 0)
    offsets = task.graph.node_offsets
    allowed = True if offsets is None else possibly(offsets > FORBIDDEN)
    groups = [Group(live_edges(own.nodes, live), (len(own.nodes), *own.shape[2:])) for own in task.groups()]
    return np.where(live[:, None], allowed, np.arange(task.num_labels) == 0), groups


def marginals_plan(allowed: Mask, groups: list[Group], evaluations: int, *, on_host: bool) -> Plan:
    """Plan to find the marginals so many times, or refuse a graph that is too wide."""
    entries = sum(math.prod(group.shape) for group in groups)
    purpose = f"Exact inference on tables of {entries:,} entries in all"
    # Each entry also has its position.
    require_memory(
        2 * 8 * TABLE_COPIES * entries,
        purpose,
        "Pass fewer examples at a time, or use fewer labels.",
        on_host=on_host,
    )
    return make_plan(allowed, groups, passes=MARGINALS * evaluations)


def live_edges(edges: Scopes, live: Mask) -> Scopes:
    """Turn the edges or factors of masked nodes into padding."""
    return np.where(edge_weight(edges, live.astype(np.float32))[:, None] > 0, edges, -1)
