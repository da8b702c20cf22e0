"""The engine that infers on graphs with loops, under `Shannon`, `Shearer`, `TreeReweighted` and `Bethe`."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import (
    NodeRows,
    PerClique,
    Tables,
    Tensor,
    as_array,
    cliques_first,
    cliques_last,
    constant,
    is_traced,
    pad_lanes,
    pad_rows,
    scale,
)
from dalcrf._data.pytree import static
from dalcrf._kernels.fusion import unfused
from dalcrf._kernels.tables import lanes
from dalcrf._messages.annealing import anneal
from dalcrf._messages.bundles import Bundles, bundled, choose_bundles, rows_by_group
from dalcrf._messages.certificate import Findings
from dalcrf._messages.derivative import clique_tables, fixed_point, fixed_point_value
from dalcrf._messages.solver import Iterate, Kind, MessageProblem, Search, Sweeps
from dalcrf._messages.sweep import DEAD, Potentials, TemperedCliques
from dalcrf._messages.timetable import Scope, Timetable, appearances, by_colours, by_levels, in_slots
from dalcrf._method.entropies import Bethe, Shannon, Shearer, TreeReweighted
from dalcrf._method.entropy import Entropy
from dalcrf._method.roundoff import accurate_sum, forbidden_below
from dalcrf._planning.task import TABLE_COPIES, Group, Task
from dalcrf._runtime.driver import Run
from dalcrf._runtime.engine import Backend, Engine, Multipliers, Request, Solution, Wanted

KINDS: dict[type[Entropy], Kind] = {
    Shannon: Kind.DESCENT,
    Shearer: Kind.DESCENT,
    TreeReweighted: Kind.REWEIGHTED,
    Bethe: Kind.PROPAGATION,
}

_WIDEST_START = 1e4  # A warm start drops larger messages, since what they forbade may be allowed now.
_NEGLIGIBLE = 100.0  # A probability of exp(-this) may as well be 0.
_MESSAGE_COPIES = 12  # A solve holds so many arrays of the messages' size at once.


class MessageEngine(Engine):
    """Infers by sweeps of messages. Its fields are its plan, whose arrays may be padded.

    Attributes:
        temperatures: The temperatures of the nodes and of each bundle, as `Potentials` has them.
        sizes: At its root, the weight of each component's cliques, each counted by its share of the entropy.
        anneals: Whether the temperatures are `Shearer`'s, on a graph that is known to have hubs.
    """

    timetable: Timetable = None  # type: ignore[assignment]
    temperatures: tuple[PerClique, ...] = ()
    sizes: PerClique = None
    bundles: Bundles = static(default=())
    anneals: bool = static(default=False)

    def plan_inference(self, backend: Backend, task: Task, wanted: Wanted) -> "MessageEngine":
        messages = task.num_labels * sum(group.nodes.size for group in task.cliques)
        tables = sum(array.size for group in task.groups for array in jax.tree.leaves(group.scores))
        task.require_memory(
            _MESSAGE_COPIES * messages
            + TABLE_COPIES * (task.num_entries if wanted is Wanted.TABLES else tables),
            "Pass fewer examples at a time, or use fewer labels or smaller tables.",
        )
        return backend.prepare(_plan, constant(task))

    def maximum(self, backend: Backend, task: Task, request: Request) -> Solution:
        timetable = self.timetable
        is_bound = not isinstance(task.entropy, Bethe)
        potentials = backend.put(self.potentials(task))
        run = self._solve(backend, *constant((task, potentials, request)))
        messages = run.state.search.messages
        findings = jax.tree.map(as_array, run.state.findings)
        value, rounding = accurate_sum(findings.values)
        rounding = is_bound * (rounding + findings.rounding.sum())
        tables = []
        multipliers = None
        if request.wanted is not Wanted.VALUE:
            read = backend.call(_read, potentials, timetable, messages, request.replace(multipliers=None))
            nodes, by_bundle, sent = jax.tree.map(as_array, read)
            tables = [nodes[: task.num_nodes]]
            for rows, group in zip(rows_by_group(task, self.bundles, by_bundle), task.groups, strict=False):
                tables.append(rows[:, *map(slice, group.table)])
            multipliers = Multipliers(tuple(rows_by_group(task, self.bundles, sent)))
        strength = task.entropy.strength
        components = timetable.root[: task.num_nodes]
        return Solution(
            value=strength * fixed_point_value(potentials, timetable, messages, value + rounding),
            tables=tables,
            components=components,
            infeasible=run.at_nodes(components),
            status=run.status,
            multipliers=multipliers,
            is_bound=is_bound,
            gap=constant(strength) * (findings.gaps.sum() + 2 * rounding if is_bound else np.nan),
            residual=run.certificate.residual,
            unrepaired=run.certificate.unrepaired,
            epochs=run.steps,
        )

    def potentials(self, task: Task) -> Potentials:
        """Put a task's scores in units of γ, and pad them to the plan."""
        inverse = 1 / task.entropy.strength
        num_nodes = len(self.timetable.root)

        def cliques(group: Group, slots: Tensor, temperature: PerClique) -> TemperedCliques:
            count = slots.shape[1]
            return TemperedCliques(
                nodes=pad_rows(group.nodes.clip(0), count).T,
                scores=group.scores.scaled(inverse).finite().map_edges(lambda array: pad_lanes(array, count)),
                weight=pad_rows(group.weight, count),
                temperature=temperature,
            )

        lowest = None
        if task.forbids and isinstance(task.entropy, Bethe):
            # No ratio of true probabilities is lower, in logarithms.
            worst = sum((group.scores.worst() * (group.weight > 0)).sum() for group in task.cliques)
            lowest = constant(worst * inverse) - _NEGLIGIBLE - task.num_nodes * math.log(task.num_labels)
        groups = bundled(task, self.bundles).groups
        return Potentials(
            scores=pad_lanes(scale(task.node_scores, inverse).T, num_nodes),
            weight=pad_rows(task.weight, num_nodes),
            temperature=self.temperatures[0],
            groups=tuple(map(cliques, groups, self.timetable.slots, self.temperatures[1:])),
            forbidden=constant(forbidden_below(task.entropy.strength) * inverse) if task.forbids else None,
            lowest=lowest,
        )

    def _solve(self, backend: Backend, task: Task, potentials: Potentials, request: Request) -> Run:
        solve = partial(self._solve_from, backend, task)
        messages = self._first_messages(backend, task, request)
        if not self.anneals or request.multipliers is not None:
            return solve(potentials, request, messages)
        start = anneal(backend, solve, potentials, self.timetable, request, messages)
        run = solve(potentials, request.replace(max_epochs=request.max_epochs - start.epochs), start.messages)
        return run._replace(steps=start.epochs + run.steps)

    def _first_messages(self, backend: Backend, task: Task, request: Request) -> Tables:
        """Return zeros, or the messages of a warm start."""
        xp = backend.xp
        if request.multipliers is None:
            return xp.zeros((task.num_labels, len(self.timetable.receivers)), task.dtype)
        by_bundle = []
        for bundle, slots in zip(self.bundles, self.timetable.slots, strict=True):
            rows = xp.concatenate([request.multipliers.groups[place] for place in bundle])
            by_bundle.append(cliques_last(pad_rows(rows, slots.shape[1])))
        messages = in_slots(self.timetable.routes, by_bundle)
        return xp.where(abs(messages) < _WIDEST_START, messages, 0)

    def _solve_from(
        self, backend: Backend, task: Task, potentials: Potentials, request: Request, messages: Tables
    ) -> Run:
        xp = backend.xp
        root = self.timetable.root
        kind = KINDS[type(task.entropy)]
        tolerance = request.tolerance
        allowed = tolerance * self.sizes
        floors = xp.full(len(root), DEAD * 1e-5, task.dtype)
        if kind is Kind.PROPAGATION:
            allowed = xp.where(self.sizes > 0, tolerance, 0)
        else:
            rooted = task.replace(components=root[: task.num_nodes])
            floors = xp.maximum(floors, rooted.floors(len(root)) / task.entropy.strength)
        problem = backend.put(MessageProblem(potentials, self.timetable, allowed, tolerance))
        goal = request.goal(problem.allowed, backend.put(floors))
        goal = goal._replace(leniency=xp.asarray(request.leniency, task.dtype))

        first_steps = np.int32(1)
        if request.multipliers is None and kind is not Kind.REWEIGHTED:
            # An easy problem gains a digit in each step.
            first_steps = xp.round(-xp.log10(xp.clip(tolerance, 1e-5, 0.1))).astype(np.int32)
        state = Iterate(
            Search.at(messages, xp.full_like(floors, kind.relaxation)),
            Findings(*(xp.zeros_like(floors) for _ in Findings._fields)),
        )
        return backend.solve(problem, Sweeps(first_steps, kind), goal, backend.put(state))


def _plan(backend: Backend, task: Task) -> MessageEngine:
    """Order the messages, and give the cliques their temperatures. Concrete edges are ordered on the host."""
    bundles = choose_bundles(task)
    task = bundled(task, bundles)
    reweighted = isinstance(task.entropy, TreeReweighted)
    # Rows that are a multiple of a page long would collide in the cache.
    sizes = [size + 16 * (size % 256 == 0) for size in task.padded_sizes(backend.bucketed)]

    scopes = []
    for group, size in zip(task.groups, sizes[1:], strict=True):
        # A traced mask leaves the colours valid, but changes the breadth-first order.
        live = group.nodes[:, 0] >= 0 if is_traced(group.weight) and not reweighted else group.weight > 0
        scopes.append(Scope(pad_rows(group.nodes.clip(0), size), pad_rows(live, size), group.entries))

    shares: list[PerClique] = [1] * len(sizes)
    temperatures: list[PerClique] = [np.ones(1, task.dtype)] * len(sizes)
    if isinstance(task.entropy, Shearer):
        shares = task.shares()
        temperatures = [pad_rows(share, size, 1) for share, size in zip(shares, sizes, strict=True)]
    elif not isinstance(task.entropy, Shannon):
        temperatures[0] = None
    if reweighted:
        timetable = by_levels(scopes[0], sizes[0], shared=backend.bucketed)
        temperatures[1] = appearances(timetable, task.dtype)
    else:
        timetable = by_colours(scopes, sizes[0], shared=backend.bucketed)
    return MessageEngine(
        timetable=timetable,
        temperatures=tuple(temperatures),
        sizes=task.replace(components=timetable.root[: task.num_nodes]).per_component(shares, sizes[0]),
        bundles=bundles,
        anneals=isinstance(task.entropy, Shearer) and timetable.hubs and not is_traced(task.scopes),
    )


def _read(
    potentials: Potentials, timetable: Timetable, messages: Tables, request: Request
) -> tuple[NodeRows, list[Tables], list[Tables]]:
    """Return the nodes' marginals, each bundle's tables if they are wanted, and each bundle's messages.

    The clique axis is first. Messages are [cliques, ends, K], with 0 for dead labels.
    """
    point = fixed_point(potentials, timetable, messages)
    by_bundle = clique_tables(potentials, timetable, point) if request.wanted is Wanted.TABLES else []
    finite = jnp.where(messages > DEAD, messages, 0)
    sent = [lanes(finite, slots).T for slots in timetable.slots]
    return point.nodes.T, [cliques_first(unfused(tables)) for tables in by_bundle], sent
