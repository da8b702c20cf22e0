"""What all solvers over cliques share: their interface, their blocks, and ways to read their state.

`PlainSolver` gives that interface to solvers that know nothing of blocks: users' own, and `ScalarIDAL`.
"""

import math
from collections.abc import Callable, Iterable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from dalcrf._data.arrays import Count, NodeRows, Seed, Tables, Tensor, cliques_first, cliques_last
from dalcrf._data.pytree import static
from dalcrf._kernels.platforms import runs_on_accelerator
from dalcrf._method.certificate import Audit, certify
from dalcrf._method.lagrangian import Objective
from dalcrf._method.linear_maps import send_to_nodes
from dalcrf._method.problem import Problem, State
from dalcrf._planning.blocks import Blocks, Layout
from dalcrf._planning.task import Group, Task, bucket, buckets
from dalcrf._runtime.driver import Solver
from dalcrf._runtime.engine import Multipliers

# With at most so many labels, and entries in all edge tables, a solve is brief beside its compiling.
_FEW_LABELS = 8
_FEW_ENTRIES = 2**20

# The numbers in one block. On CPU a block's temporaries should stay in the cache; an accelerator wants the
# largest blocks whose temporaries are still small beside its memory.
_CPU_BLOCK = 100_000
_ACCELERATOR_BLOCK = 30_000_000
_SMALL = 1024  # So few cliques take longer to compile than to solve, and are always padded.
_FEW_NUMBERS = 1 << 21  # A problem with up to so many numbers can afford many spare blocks.
_LARGE_TABLE = 2_000  # Tables with more entries are not padded, if there are only a few of them.


AllTables = tuple[Tables, ...]
"""The tables of the nodes, and then those of each group."""


class CliqueSolver(Solver[Problem, State]):
    """A solver that works on the problem as it is stored: in blocks, with the clique axis last.

    Attributes:
        kept: R, the number of labels that each node keeps if edge tables are held in slots.
    """

    kept: int | None = static(default=None, kw_only=True)

    def layout(self, task: Task, *, bucketed: bool) -> Layout:
        """Choose the blocks. If they are `bucketed`, problems of nearly one size share a compiled program."""
        return Layout.whole(task)

    def init(self, problem: Problem, state: State) -> State:
        """Give a starting state its memory."""
        raise NotImplementedError

    def certify(self, problem: Problem, state: State) -> Audit:
        return certify(problem, state)

    def brief(self, problem: Problem) -> bool:
        labels = problem.nodes.features.shape[-1]
        return labels <= _FEW_LABELS and problem.edges.weight.size * labels**2 <= _FEW_ENTRIES


def choose_layout(
    task: Task,
    blocks: int | None = None,
    kept: int | None = None,
    *,
    bucketed: bool = False,
) -> Layout:
    """Cut the nodes and each group into `blocks` blocks each, or choose how many. `kept` is R, with slots."""
    accelerator = runs_on_accelerator()

    def entries(group: Group) -> int:
        return kept ** len(group.table) if kept else group.entries

    def cut(group: Group, slots: int) -> Blocks:
        """Choose the number of blocks for so many of a group's cliques."""
        numbers = slots * entries(group)
        number = min(
            math.ceil(numbers / (_ACCELERATOR_BLOCK if accelerator else _CPU_BLOCK)), max(slots // 64, 1)
        )
        weights = math.prod(group.shape)
        if weights:
            # Blocks that share weights take longer steps the more of them there are, but each step also
            # touches every weight, and on an accelerator it waits for the launch of some dozens of kernels.
            number = max(number, min(slots // 32, 2 if accelerator else 16))
            number = min(number, max(numbers * group.width // (4 * weights), 4))
        return Blocks.of(slots, blocks or number)

    def blocks_of(group: Group, room: int) -> Blocks:
        """Cut a group, which is padded to its `room` if problems of nearly its size are to share a shape."""
        count = len(group)
        if count == 0 or (entries(group) > _LARGE_TABLE and count < bucket(1)):
            room = max(count, 1)
        elif not bucketed or blocks:
            room = bucket(count) if count <= _SMALL else count
        elif cut(group, room).number > 1 and not accelerator:
            # All problems with this room get one shape, whose blocks suit those that fill the usual share.
            usual = cut(group, int(room * (0.7 if few else 0.96)))
            number = math.ceil(count / usual.size)
            return usual._replace(cliques=count, number=number, spare=math.ceil(room / usual.size) - number)
        return cut(group, room)._replace(cliques=count)

    counts = [*map(len, task.cliques)]
    few = sum(len(group) * (entries(group) + group.width) for group in task.cliques) <= _FEW_NUMBERS
    rooms = buckets(*counts) if few else [bucket(count, bits=4) for count in counts]
    return Layout.of(map(blocks_of, task.cliques, rooms))


class UserSolver(Protocol):
    """A user's solver, or `ScalarIDAL`. Its state has the clique axis first."""

    def init(self, objective: Objective, state: State) -> State:
        """Return the starting state."""

    def step(self, objective: Objective, state: State, key: Array) -> State:
        """Run the inner loop, and take one multiplier step."""


class PlainSolver(CliqueSolver):
    """Runs a `UserSolver` on the problem as one block."""

    inner: UserSolver

    @property
    def passes(self) -> float:
        return getattr(self.inner, "passes", 1)

    def init(self, problem: Problem, state: State) -> State:
        return _on_rows(self.inner.init, problem, state)

    def step(self, problem: Problem, state: State, seed: Seed) -> State:
        return _on_rows(self.inner.step, problem, state, jax.random.wrap_key_data(seed, impl="threefry2x32"))

    def review(self, problem: Problem, state: State, audit: Audit, steps: Count) -> State:
        return state.replace(weights=audit.weights)


def plain_solver(solver: UserSolver) -> PlainSolver:
    """Wrap any object with `init` and `step`. One that is no pytree is compiled in, with its settings."""
    return PlainSolver(_Constant(solver) if jax.tree_util.all_leaves([solver]) else solver)


@jax.tree_util.register_static
class _Constant:
    """Hides an object from tracing. Each instance compiles afresh, since the object may have changed."""

    def __init__(self, solver: UserSolver) -> None:
        self.init = solver.init
        self.step = solver.step
        self.passes = getattr(solver, "passes", 1)


def _on_rows(method: Callable[..., State], problem: Problem, state: State, *key: Array) -> State:
    """Call a method of a user's solver, whose state has the clique axis first and no blocks."""
    state = state.map_cliques(lambda blocks, _: cliques_first(blocks[0]), problem.cliques)
    state = method(Objective(problem), state, *key)
    return state.map_cliques(lambda rows, _: cliques_last(rows)[None], problem.cliques)


def tables_of(state: State) -> AllTables:
    """Return μ of the nodes, and then of each group."""
    return state.nodes, *(tables for tables, _ in state.groups)


def multipliers_of(state: State) -> Multipliers:
    """Return ξ of each group, and of any hard constraints."""
    return Multipliers(tuple(multipliers for _, multipliers in state.groups), state.counts)


def with_tables(state: State, tables: Iterable[Tensor]) -> State:
    """Replace μ of the nodes, and then of each group."""
    nodes, *groups = tables
    return state.replace(nodes=nodes).with_groups(zip(groups, multipliers_of(state).groups, strict=True))


def received_by_nodes(
    problem: Problem, multipliers: Multipliers, send: Callable[..., NodeRows] = send_to_nodes
) -> NodeRows:
    """Sum at each node the multipliers of its groups, each of which `send` adds, and of its constraints."""
    weight = problem.nodes.weight
    received = jnp.zeros((weight.size, *problem.nodes.features.table), weight.dtype)
    for group, at_ends in zip(problem.groups, multipliers.groups, strict=True):
        received = send(group, at_ends, received)
    if problem.counts is not None:
        received -= problem.counts.adjoint(multipliers.counts, received.shape)
    return received
