"""The engine for `Exact` on graphs with loops, and for small forests on the host."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from dalcrf._data.segments import components, edge_weight, links, sum_by
from dalcrf._data.shapes import (
    FORBIDDEN,
    Labels,
    Mask,
    Scopes,
    Tensor,
    as_array,
    cliques_first,
    possibly,
    scale,
    static,
)
from dalcrf._elimination import passes
from dalcrf._elimination.plan import MARGINALS, EliminationPlan, Factors, make_plan
from dalcrf._kernels.platforms import runs_on_accelerator
from dalcrf._method.roundoff import accurate_sum
from dalcrf._planning.task import TABLE_COPIES, Task
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import HOST, Backend, Engine, Request, Solution, Wanted

_WORTH_A_DEVICE = 1 << 20  # The mean entries in a step, from which an accelerator repays compiling it.

_SMALL_NODES = 500  # A forest this small is eliminated on the host in a tenth of the time of compiling.

_SMALL_ENTRIES = 1 << 20


class ExactEngine(Engine):
    """Infers by variable elimination.

    Attributes:
        plan: It covers every edge that a traced mask might keep.
        components: Those of the same edges.
        evaluations: About how often the plan will be used.
    """

    plan: EliminationPlan = None  # type: ignore[assignment]
    components: Labels = None
    evaluations: int = static(default=1)

    def plan_inference(self, backend: Backend, task: Task, wanted: Wanted) -> Self:
        # Each entry is held in float64, and has its position beside it.
        numbers = 16 / task.dtype.itemsize * TABLE_COPIES * task.num_entries
        task.require_memory(
            numbers, "Pass fewer examples at a time, or use fewer labels.", on_host=backend is HOST
        )
        allowed, groups = structure(task)
        pairs = links(*(group.nodes for group in groups))
        return self.replace(
            plan=make_plan(allowed, groups, passes=MARGINALS * self.evaluations),
            components=components(pairs, pairs[:, 0] >= 0, task.num_nodes),
        )

    def maximum(self, backend: Backend, task: Task, request: Request) -> Solution:
        xp = backend.xp
        live = task.weight > 0
        scores = scores_of(backend, task)
        if request.wanted is Wanted.VALUE:
            values, tables = self._run(backend, passes.log_partition, scores), []
        else:
            values, tables = self._run(backend, passes.marginals, scores)

        def on_component(values: Tensor) -> Tensor:
            return sum_by(self.components, values.astype(scores[0].dtype), task.num_nodes)[self.components]

        weight = on_component(task.weight) / xp.maximum(on_component(live), 1)
        infeasible = on_component(values < FORBIDDEN / 2) > 0
        value = task.entropy.strength * accurate_sum(weight * xp.where(infeasible, 0, values))[0]
        # A traced mask may cut what was planned as one component into parts, which cannot be weighed apart.
        uneven = (live & ~xp.isclose(task.weight, weight, 1e-4, 0)).any()
        return Solution(
            value=value.astype(task.dtype),
            tables=[rows.astype(task.dtype, copy=False) for rows in tables],
            components=self.components,
            infeasible=infeasible,
            status=xp.where(uneven, np.int32(Status.INVALID), np.int32(Status.CONVERGED)),
        )

    def _run(self, backend: Backend, function: Callable[..., Any], scores: list[Tensor]) -> Any:
        """Run passes in the caller's trace, or in NumPy, or if their tables are large on an accelerator."""
        batches = self.plan.batches
        work = [step.entries * batch.nodes.shape[1] for batch in batches for step in batch.tree.steps]
        if backend is HOST and sum(work) > _WORTH_A_DEVICE * len(work) and runs_on_accelerator():
            return jax.tree.map(as_array, backend.call(function, self.plan, scores))
        return function(self.plan, scores)


def is_small(task: Task) -> bool:
    """Say whether NumPy would eliminate a forest of this size well before XLA had compiled its messages."""
    return task.num_nodes <= _SMALL_NODES and task.num_entries <= _SMALL_ENTRIES


def scores_of(backend: Backend, task: Task) -> list[Tensor]:
    """Return an inference task's scores in units of γ, with each masked node held to label 0."""
    xp = backend.xp
    scores = [
        xp.where((task.weight[:, None] > 0) | (np.arange(task.num_labels) == 0), task.node_scores, FORBIDDEN)
    ]
    scores += [cliques_first(xp.where(group.weight > 0, group.scores.tables(), 0)) for group in task.groups]
    dtype = np.float64 if backend is HOST else task.dtype
    return [scale(rows.astype(dtype), 1 / as_array(task.entropy.strength).astype(dtype)) for rows in scores]


def structure(task: Task) -> tuple[Mask, list[Factors]]:
    """Return what a plan is made from: the labels that may be allowed, and the cliques that may be live."""
    live = possibly(task.weight > 0)
    offsets = task.node_scores
    allowed = True if offsets is None else possibly(offsets > FORBIDDEN)
    groups = [Factors(live_edges(own.nodes, live), (len(own), *own.table)) for own in task.groups]
    return np.where(live[:, None], allowed, np.arange(task.num_labels) == 0), groups


def live_edges(edges: Scopes, live: Mask) -> Scopes:
    """Turn the edges or factors of masked nodes into padding."""
    return np.where(edge_weight(edges, live.astype(np.float32))[:, None] > 0, edges, -1)
