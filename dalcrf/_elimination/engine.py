"""The engine for `Exact` on graphs with loops, and for small forests on the host."""

from typing import Self

import jax
import numpy as np

from dalcrf._data.arrays import FORBIDDEN, Labels, Tensor, as_array, cliques_first, possibly, scale
from dalcrf._data.pytree import static
from dalcrf._data.segments import sum_by
from dalcrf._elimination.passes import log_marginals, log_partition, marginals
from dalcrf._elimination.plan import EliminationPlan, plan_elimination
from dalcrf._kernels.platforms import runs_on_accelerator
from dalcrf._method.roundoff import accurate_sum
from dalcrf._planning.task import TABLE_COPIES, Task
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import HOST, Backend, Engine, Request, Solution, Wanted

_MARGINALS = 4  # Finding all marginals takes as long as so many passes for the best labelling.
_WORTH_A_DEVICE = 1 << 20  # The mean entries in a step, from which an accelerator repays compiling it.
_SMALL_NODES = 500  # A forest this small is eliminated on the host in a tenth of the time of compiling.
_SMALL_ENTRIES = 1 << 17


class ExactEngine(Engine):
    """Infers by variable elimination: in the caller's trace, in NumPy, or if tables are large on a device.

    Attributes:
        plan: It covers every edge that a traced mask might keep.
        components: Each node's component under the same edges.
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
        most_live = task.with_weight(possibly(task.weight > 0).astype(task.dtype))
        return self.replace(
            plan=plan_elimination(task, passes=_MARGINALS * self.evaluations),
            components=most_live.by_component().components,
        )

    def maximum(self, backend: Backend, task: Task, request: Request) -> Solution:
        xp = backend.xp
        scores = scores_of(backend, task)
        solve = {Wanted.VALUE: log_partition, Wanted.LOGARITHMS: log_marginals}.get(request.wanted, marginals)
        work = self.plan.work()
        if backend is HOST and sum(work) > _WORTH_A_DEVICE * len(work) and runs_on_accelerator():
            values, tables = jax.tree.map(as_array, backend.call(solve, self.plan, scores))
        else:
            values, tables = solve(self.plan, scores)

        def on_component(values: Tensor) -> Tensor:
            return sum_by(self.components, values.astype(scores[0].dtype), task.num_nodes)[self.components]

        weight = task.weight
        status = np.int32(Status.CONVERGED)
        if backend is not HOST:
            # A traced mask may cut what was planned as one component into parts, which must weigh the same.
            live = weight > 0
            weight = on_component(weight) / xp.maximum(on_component(live), 1)
            uneven = (live & ~xp.isclose(task.weight, weight, 1e-4, 0)).any()
            status = xp.where(uneven, np.int32(Status.INVALID), status)
        infeasible = on_component(values < FORBIDDEN / 2) > 0
        value = task.entropy.strength * accurate_sum(weight * xp.where(infeasible, 0, values))[0]
        return Solution(
            value=value.astype(task.dtype),
            tables=[rows.astype(task.dtype, copy=False) for rows in tables],
            components=self.components,
            infeasible=infeasible,
            status=status,
        )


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
