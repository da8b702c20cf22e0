"""An adapter for solvers that know nothing of blocks: users' own, and `ScalarIDAL`."""

from typing import Protocol

import jax
from jax import Array

from dalcrf._data.shapes import Seed, cliques_first, cliques_last
from dalcrf._idal.base import CliqueSolver
from dalcrf._method.lagrangian import Objective
from dalcrf._method.problem import Problem, State


class UserSolver(Protocol):
    """A user's solver, or `ScalarIDAL`. Its state has the clique axis first."""

    def init(self, objective: Objective, state: State) -> State:
        """Return the starting state."""

    def step(self, objective: Objective, state: State, key: Array) -> State:
        """Run the inner loop, and take one multiplier step."""


class PlainSolver(CliqueSolver):
    """Runs a `Solver` on the problem as one block."""

    inner: UserSolver

    @property
    def passes(self) -> float:
        return getattr(self.inner, "passes", 1)

    def init(self, problem: Problem, state: State) -> State:
        return _to_block(self.inner.init(Objective(problem), _from_block(state)))

    def step(self, problem: Problem, state: State, seed: Seed) -> State:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return _to_block(self.inner.step(Objective(problem), _from_block(state), key))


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


def _from_block(state: State) -> State:
    return state.map_cliques(lambda blocks, _: cliques_first(blocks[0]), range(2))


def _to_block(state: State) -> State:
    return state.map_cliques(lambda rows, _: cliques_last(rows)[None], range(2))
