"""The engine that infers on graphs with loops, under `Shannon`, `Shearer`, `TreeReweighted` and `Bethe`."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import as_array, constant, is_traced, namespace, pad_lanes, pad_rows
from dalcrf._data.graph import at_nodes
from dalcrf._data.memory import require_memory
from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import Count, Mask, PerClique, Scalar, Tables, Tensor
from dalcrf._kernels.blocks import bucket, buckets
from dalcrf._kernels.ends import lanes
from dalcrf._kernels.fusion import unfused
from dalcrf._kernels.pair_scores import PairScores, Tabled, scale
from dalcrf._kernels.scores import worst
from dalcrf._kernels.tables import cliques_first
from dalcrf._messages.anderson import Kind
from dalcrf._messages.bundles import bundled, rows_by_bundle, rows_by_group, tables_by_group
from dalcrf._messages.derivative import clique_tables, optimal_value, solution
from dalcrf._messages.potentials import DEAD, Cliques, Potentials
from dalcrf._messages.solver import Problem, Sweeps
from dalcrf._messages.timetable import Scope, Timetable, appearances, by_colours, by_levels
from dalcrf._method.entropies import Bethe, Shannon, Shearer, TreeReweighted
from dalcrf._method.entropy import Entropy
from dalcrf._method.layout import TABLE_COPIES, require_factor_room, require_room
from dalcrf._method.roundoff import accurate_sum, forbidden_below
from dalcrf._method.task import Group, Task
from dalcrf._runtime.backends import Backend
from dalcrf._runtime.driver import Goal, Run
from dalcrf._runtime.engine import Engine, Maximum, Multipliers, Request, Wanted

KINDS: dict[type[Entropy], Kind] = {
    Shannon: Kind.DESCENT,
    Shearer: Kind.DESCENT,
    TreeReweighted: Kind.REWEIGHTED,
    Bethe: Kind.PROPAGATION,
}

_WIDEST_START = 1e4  # A warm start drops larger messages, since what they forbade may be allowed now.
_NEGLIGIBLE = 100.0  # A probability of exp(-this).
_MESSAGE_COPIES = 12  # That a solve holds at once.
_FEW_ENTRIES = 1 << 19  # Tables this small in all are padded coarsely, so that they share programs.


class Plan(Pytree):
    """All of an inference that its scores do not change. Its arrays may be padded.

    Attributes:
        temperatures: Those of the nodes and of each group, as `Potentials` has them.
        sizes: At its root, the weight of each component's cliques, each counted by its share of the entropy.
    """

    timetable: Timetable
    temperatures: tuple[PerClique | None, ...]
    sizes: PerClique


class MessageEngine(Engine):
    """Infers by sweeps of messages. A `LikelihoodEngine` learns with it."""

    plan: Plan | None = None

    def plan_inference(self, backend: Backend, task: Task, wanted: Wanted) -> "MessageEngine":
        sizes = task.sizes()
        ends = sum(scopes.size for scopes in task.graph.scopes)
        scores = sum(array.size for array in jax.tree.leaves(task.offsets))
        require_memory(
            sizes.itemsize * (_MESSAGE_COPIES * sizes.labels * (ends + sizes.nodes) + TABLE_COPIES * scores),
            f"Passing {ends:,} messages with {sizes.labels:,} labels",
            "Pass fewer examples at a time, or use fewer labels or smaller tables.",
        )
        if wanted is Wanted.TABLES:
            require_room(sizes.edges, sizes.labels, task.weight.dtype)
            require_factor_room(sizes)
        return MessageEngine(backend.prepare(make_plan, constant(task)))

    def maximum(
        self, backend: Backend, task: Task, request: Request, verdict: Count, wanted: Wanted
    ) -> Maximum:
        assert self.plan is not None
        xp = backend.xp
        timetable = self.plan.timetable
        kind = KINDS[type(task.entropy)]
        strength = task.entropy.strength
        count = task.graph.num_nodes
        potentials = backend.put(potentials_of(task, self.plan))
        run = _solve(backend, *constant((task, potentials, self.plan, request)), verdict)
        messages = run.state.search.messages
        found = jax.tree.map(as_array, run.state.findings)

        is_bound = kind is not Kind.PROPAGATION
        value, rounding = accurate_sum(found.values)
        rounding = is_bound * (rounding + found.rounding.sum())
        value = backend.differentiable(optimal_value)(potentials, timetable, messages, value + rounding)
        nodes = None
        edges = None
        factors = []
        multipliers = Multipliers(xp.zeros((0, 2, task.num_labels), value.dtype))
        if wanted is not Wanted.VALUE:
            read = partial(backend.call, _read_tables if wanted is Wanted.TABLES else _read_nodes)
            nodes, by_clique, tables = jax.tree.map(as_array, read(potentials, timetable, messages))
            nodes = nodes[:count]
            multipliers = Multipliers(
                edges=by_clique[0][: task.graph.num_edges], factors=tuple(rows_by_group(task, by_clique[1:]))
            )
            if tables:
                edges = tables[0][: task.graph.num_edges]
                factors = tables_by_group(task, tables[1:])
        return Maximum(
            nodes=nodes,
            edges=edges,
            factors=tuple(factors),
            multipliers=multipliers,
            value=strength * value,
            is_bound=is_bound,
            gap=constant(strength) * (found.gaps.sum() + 2 * rounding if is_bound else np.nan),
            residual=run.certificate.residual,
            unrepaired=run.certificate.unrepaired,
            epochs=run.steps,
            status=run.status,
            components=timetable.root[:count],
            infeasible=run.at_nodes(timetable.root)[:count],
        )


def make_plan(backend: Backend, task: Task) -> Plan:
    """Order the messages, and give the cliques their temperatures. Concrete edges are ordered on the host."""
    task = bundled(task)
    kind = KINDS[type(task.entropy)]
    groups = task.groups()
    # Rows that are a multiple of a page long would collide in the cache.
    num_nodes, *counts = (size + 16 * (size % 256 == 0) for size in _padded_sizes(task, backend.bucketed))
    scopes = [
        Scope(
            nodes=pad_rows(group.nodes.clip(0), count),
            live=pad_rows(_may_be_live(group, kind), count),
            entries=math.prod(group.shape[2:]),
        )
        for group, count in zip(groups, counts, strict=True)
    ]
    temperatures: list[PerClique | None] = [None] * (1 + len(groups))
    shares: list[Any] = [1] * (1 + len(groups))
    if kind is Kind.REWEIGHTED:
        timetable = by_levels(scopes[0], num_nodes, shared=backend.bucketed)
        temperatures[1] = appearances(timetable, task.weight.dtype)
    else:
        timetable = by_colours(scopes, num_nodes, shared=backend.bucketed)
    if isinstance(task.entropy, Shearer):
        shares = [task.entropy._share(degrees.T) for degrees in task.degrees()]
        temperatures = [
            pad_rows(own, count, 1) for own, count in zip(shares, (num_nodes, *counts), strict=True)
        ]
    elif isinstance(task.entropy, Shannon):
        temperatures[0] = np.ones(num_nodes, task.weight.dtype)
    rooted = task.replace(components=timetable.root[: task.graph.num_nodes])
    return Plan(
        timetable=timetable, temperatures=tuple(temperatures), sizes=rooted.per_component(shares, num_nodes)
    )


def _may_be_live(group: Group, kind: Kind) -> Mask:
    """A traced mask leaves the colours valid, but changes the breadth-first order."""
    return (
        group.weight > 0 if kind is Kind.REWEIGHTED or not is_traced(group.weight) else group.nodes[:, 0] >= 0
    )


def potentials_of(task: Task, plan: Plan) -> Potentials:
    """Put a task's scores in units of γ, and pad them to its plan."""
    task = bundled(task)
    inverse = 1 / task.entropy.strength
    num_nodes = len(plan.timetable.root)

    def cliques(group: Group, scores: PairScores, slots: Tensor, temperature: PerClique | None) -> Cliques:
        count = slots.shape[1]
        if not len(group.nodes):
            scores = Tabled(np.zeros((*group.shape[2:], 1), task.weight.dtype))
        return Cliques(
            nodes=pad_rows(group.nodes.clip(0), count).T,
            scores=scores.scaled(inverse).finite().map_edges(lambda own: pad_lanes(own, count)),
            weight=pad_rows(group.weight, count),
            temperature=temperature,
        )

    return Potentials(
        scores=pad_lanes(scale(task.graph.node_offsets, inverse).T, num_nodes),
        weight=pad_rows(task.weight, num_nodes),
        temperature=plan.temperatures[0],
        groups=tuple(map(cliques, task.groups(), task.offsets, plan.timetable.slots, plan.temperatures[1:])),
        forbidden=constant(forbidden_below(task.entropy.strength) * inverse) if task.forbids else None,
        lowest=constant(_lowest_message(task) * inverse)
        if task.forbids and type(task.entropy) is Bethe
        else None,
    )


def _lowest_message(task: Task) -> Scalar:
    """Return a number below any ratio of true probabilities, in logarithms."""
    assert task.graph.node_offsets is not None
    worsts = worst(task.graph.node_offsets.T), *(scores.worst() for scores in task.offsets)
    weights = task.weight, *(group.weight for group in task.groups())
    total = sum((own * (weight > 0)).sum() for own, weight in zip(worsts, weights, strict=True))
    return total - task.entropy.strength * (_NEGLIGIBLE + len(task.weight) * math.log(task.num_labels))


def _padded_sizes(task: Task, bucketed: bool) -> list[int]:
    """Return the numbers of nodes and of each group's cliques, at least 1, rounded up to share programs."""
    sizes = [max(size, 1) for size in task.sizes().whole().cliques]
    if not bucketed:
        return sizes
    entries = [math.prod(shape[2:]) for shape in task.weight_shapes()]
    if task.is_pairwise and np.dot(sizes, entries) + 32 * entries[1] <= _FEW_ENTRIES:
        return buckets(*sizes)
    # A few huge tables would take many times their own memory.
    return [
        size if size < 16 and 32 * own > _FEW_ENTRIES else bucket(size)
        for size, own in zip(sizes, entries, strict=True)
    ]


def _solve(
    backend: Backend, task: Task, potentials: Potentials, plan: Plan, request: Request, verdict: Count
) -> Run:
    xp = backend.xp
    timetable = plan.timetable
    solver = Sweeps.of(KINDS[type(task.entropy)], request.tolerance, warm=request.multipliers is not None)
    num_nodes = len(timetable.root)
    dtype = task.weight.dtype
    allowed = request.tolerance * plan.sizes
    floors = np.array(-np.inf, dtype)
    if solver.kind is Kind.PROPAGATION:
        allowed = xp.where(plan.sizes > 0, request.tolerance, 0)
    elif task.forbids:
        rooted = task.replace(components=timetable.root[: task.graph.num_nodes])
        floors = rooted.floors(num_nodes) / task.entropy.strength
    floors = xp.maximum(floors, xp.full(num_nodes, DEAD * 1e-5, dtype))
    problem = backend.put(Problem(potentials, timetable, allowed, request.tolerance))
    goal = Goal(
        relative=np.zeros((), dtype),
        absolute=problem.allowed,
        residual=request.tolerance,
        floor=backend.put(floors),
        max_steps=request.max_epochs,
        verdict=verdict,
        leniency=xp.asarray(request.leniency, dtype),
    )
    state = solver.start(_first_messages(task, timetable, request.multipliers), xp.zeros(num_nodes, dtype))
    return backend.solve(problem, solver, goal, request.seed, backend.put(state))


def _first_messages(task: Task, timetable: Timetable, warm: Multipliers | None) -> Tables:
    if warm is None:
        return np.zeros((task.num_labels, len(timetable.receivers)), task.weight.dtype)
    xp = namespace(timetable, warm)
    groups = (warm.edges, *rows_by_bundle(task, warm.factors))
    parts = [
        at_nodes(pad_rows(groups[route.group][:, route.axis], len(route.cliques)), route.cliques).T
        for route in timetable.routes
    ]
    messages = xp.concatenate(parts, 1)
    return xp.where(abs(messages) < _WIDEST_START, messages, 0)


def _read_nodes(potentials: Potentials, timetable: Timetable, messages: Tables) -> tuple:
    """Return the nodes' marginals, each group's messages and no tables, all with the clique axis first."""
    return solution(potentials, timetable, messages).nodes.T, _by_clique(timetable, messages), []


def _read_tables(potentials: Potentials, timetable: Timetable, messages: Tables) -> tuple:
    found = solution(potentials, timetable, messages)
    tables = [cliques_first(unfused(own)) for own in clique_tables(potentials, timetable, found)]
    return found.nodes.T, _by_clique(timetable, messages), tables


def _by_clique(timetable: Timetable, messages: Tables) -> list[Tensor]:
    """Return each group's messages as [cliques, ends, K], with 0 for dead labels."""
    finite = jnp.where(messages > DEAD, messages, 0)
    return [lanes(finite, slots).transpose(2, 1, 0) for slots in timetable.slots]
