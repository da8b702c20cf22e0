"""The engine for `Exact` on graphs with loops, and for small forests on the host."""

from functools import partial
from typing import Self

import jax
import numpy as np

from dalcrf._data.arrays import (
    FORBIDDEN,
    Labels,
    Tensor,
    as_array,
    cliques_first,
    namespace,
    pad_axis,
    pad_rows,
    possibly,
    scale,
)
from dalcrf._data.pytree import static
from dalcrf._data.segments import at_nodes, sum_by
from dalcrf._elimination.passes import log_marginals, log_partition, marginals
from dalcrf._elimination.plan import EliminationPlan, plan_elimination
from dalcrf._kernels.platforms import runs_on_accelerator
from dalcrf._method.pair_scores import Tabled
from dalcrf._method.roundoff import accurate_sum
from dalcrf._planning.task import TABLE_COPIES, Group, Task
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
        components: The component of each node, and of each partial sum, under the same edges.
        evaluations: About how often the plan will be used.
        on_device: Whether the host compiles the plan for an accelerator.
    """

    plan: EliminationPlan = None  # type: ignore[assignment]
    components: Labels = None
    evaluations: int = static(default=1)
    on_device: bool = static(default=False)

    def plan_inference(self, backend: Backend, task: Task, wanted: Wanted) -> Self:
        _require_room(task, 0, "Pass fewer examples at a time, or use fewer labels.", on_host=backend is HOST)
        most_live = task.with_weight(possibly(task.weight > 0).astype(task.dtype))
        most_allowed = np.where(possibly(task.node_scores > FORBIDDEN), 0, -np.inf)
        widest = with_partial_sums(most_live.with_node_scores(most_allowed))
        plan_for = partial(plan_elimination, widest, passes=_MARGINALS * self.evaluations)
        plan = plan_for(in_waves=backend is HOST and wanted is not Wanted.LOGARITHMS)
        work = plan.work()
        on_device = backend is HOST and sum(work) > _WORTH_A_DEVICE * len(work) and runs_on_accelerator()
        if on_device and plan.waves is not None:
            plan = plan_for(in_waves=False)
        return self.replace(plan=plan, components=widest.by_component().components, on_device=on_device)

    def maximum(self, backend: Backend, task: Task, request: Request) -> Solution:
        xp = backend.xp
        count = task.num_nodes
        cliques = task.cliques
        task = with_partial_sums(task)
        scores = scores_of(backend, task)
        solve = {Wanted.VALUE: log_partition, Wanted.LOGARITHMS: log_marginals}.get(request.wanted, marginals)
        if self.on_device:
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
            tables=[
                rows[: len(group), *map(slice, group.table)].astype(task.dtype, copy=False)
                for rows, group in zip(tables, cliques, strict=False)
            ],
            components=self.components[:count],
            infeasible=infeasible[:count],
            status=status,
        )


def with_partial_sums(task: Task) -> Task:
    """Put the partial sums of a task's counts after its nodes, and their links after its groups.

    All nodes get as many labels as the largest sum has values, and those that they gain are forbidden.
    """
    labels = task.num_labels
    for sums in task.partial_sums:
        width = max(task.num_labels, sums.largest)
        _require_room(
            task,
            len(sums.links) * labels * sums.largest**2 + (task.num_nodes + sums.sizes.size) * width,
            f"The partial sums of a Count take up to {sums.largest:,} values. Divide its weights and bounds "
            "by a common factor, or use dalcrf.Shearer() for approximate marginals.",
            on_host=True,
        )
        xp = namespace(task.cliques[0], sums)
        row_weight = at_nodes(task.weight, sums.nodes).max(1)
        weight = xp.append(task.weight, row_weight.repeat(sums.sizes.shape[1]))
        sum_scores = xp.where(np.arange(width) < sums.sizes.reshape(-1, 1), 0, -np.inf)
        scores = xp.vstack([pad_axis(task.node_scores, 1, width, -np.inf), sum_scores])
        nodes = Group.of_scores(np.arange(len(weight))[:, None], Tabled(scores.T), weight)

        # A link stays live beside a masked node, and passes its sum on.
        scopes = sums.scopes(task.num_nodes)
        link_weight, node_weight, _ = at_nodes(weight, scopes.T)
        tables = xp.where(sums.allowed(node_weight > 0, labels), 0, -np.inf)
        links = Group.of_scores(scopes, Tabled(tables), weight).replace(weight=link_weight)
        task = task.replace(cliques=(nodes, *task.groups, links), labels=pad_rows(task.labels, len(weight)))
    return task.replace(counts=None, partial_sums=())


def _require_room(task: Task, more_entries: int, advice: str, *, on_host: bool) -> None:
    """Refuse tables that do not fit. Each entry is held in float64, and has its position beside it."""
    entries = task.num_entries + more_entries
    task.require_memory(16 / task.dtype.itemsize * TABLE_COPIES * entries, advice, on_host=on_host)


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
