"""What the driver asks of a solver, and an adapter for solvers that know nothing of blocks."""

from collections.abc import Callable
from typing import Protocol

import jax
from jax import Array

from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import Count, Flag
from dalcrf._kernels.tables import cliques_first, cliques_last
from dalcrf._method.certificate import Audit, certify
from dalcrf._method.layout import Layout, Sizes
from dalcrf._method.objective import Objective
from dalcrf._method.problem import Problem, State
from dalcrf._method.task import Task


class Solver(Protocol):
    """A user's solver, or `ScalarIDAL`. Its state has the clique axis first."""

    def init(self, objective: Objective, state: State) -> State:
        """Return the starting state."""

    def step(self, objective: Objective, state: State, key: Array) -> State:
        """Run the inner loop, and take one multiplier step."""


class BlockSolver(Pytree):
    """A solver that works on the problem as it is stored: in blocks, with the clique axis last."""

    @property
    def passes(self) -> float:
        """The epochs that one `step` takes."""
        return 1

    @property
    def _kept(self) -> int | None:
        """The number of labels that each node keeps, if edge tables are held in slots."""
        return None

    def _roomier(self, labels: int) -> "BlockSolver | None":
        """Return the solver that takes over when the slots are crowded, if any may."""
        return None

    def _layout(self, sizes: Sizes) -> Layout:
        """Choose the blocks."""
        return Layout.whole(sizes.nodes, sizes.edges)

    def _memory(self, sizes: Sizes, copies: int) -> int:
        """Estimate the peak bytes of a fit that holds this many copies of the state."""
        return sizes.memory(copies, self._kept)

    def _before_trace(self, task: Task) -> "BlockSolver":
        """Use what is concrete in a task, before all of it is traced."""
        return self

    def init(self, problem: Problem, state: State) -> State:
        """Give a starting state its memory."""
        raise NotImplementedError

    def _resume(self, state: State) -> State:
        """Bring the memory in line with edge tables that have changed between two steps."""
        return state

    def step(self, problem: Problem, state: State, key: Array) -> State:
        """Run the inner loop, and take one multiplier step."""
        raise NotImplementedError

    def _chunk(self, problem: Problem, state: State, steps: Callable[[Problem, State], State]) -> State:
        """Take the `steps` between two certificates."""
        return steps(problem, state)

    def _pause(self, steps: Count, ahead: Count) -> Count:
        """Say how many of the steps `ahead` to take before the next certificate."""
        return ahead

    def _crowded(self, problem: Problem, state: State, audit: Audit, steps: Count) -> Flag:
        """Say whether the gap cannot fall much more without more slots."""
        return False

    def _certify(self, problem: Problem, state: State) -> Audit:
        """Bound the optimum. A solver whose problem is not a `Problem` brings its own bounds."""
        return certify(problem, state)

    def _review(self, problem: Problem, state: State, audit: Audit, steps: Count) -> State:
        """Learn from the certificate after `steps` steps in all."""
        return state


class PlainSolver(BlockSolver):
    """Runs a `Solver` on the problem as one block."""

    inner: Solver

    @property
    def passes(self) -> float:
        return getattr(self.inner, "passes", 1)

    def init(self, problem: Problem, state: State) -> State:
        return _to_block(self.inner.init(Objective(problem), _from_block(state)))

    def step(self, problem: Problem, state: State, key: Array) -> State:
        return _to_block(self.inner.step(Objective(problem), _from_block(state), key))


def as_block_solver(solver: Solver | BlockSolver) -> BlockSolver:
    """Wrap any object with `init` and `step`. One that is no pytree is compiled in, with its settings."""
    if isinstance(solver, BlockSolver):
        return solver
    return PlainSolver(_Constant(solver) if jax.tree_util.all_leaves([solver]) else solver)


@jax.tree_util.register_static
class _Constant:
    """Hides an object from tracing. Each instance compiles afresh, since the object may have changed."""

    def __init__(self, solver: Solver) -> None:
        self.init, self.step, self.passes = solver.init, solver.step, getattr(solver, "passes", 1)


def _from_block(state: State) -> State:
    return state.map_tables(lambda blocks: cliques_first(blocks[0]))


def _to_block(state: State) -> State:
    return state.map_tables(lambda tables: cliques_last(tables)[None])
