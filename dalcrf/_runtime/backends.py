"""The boundary between the host and a trace. A call chooses its backend once, here."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._autodiff import beliefs, optimum, unsupported
from dalcrf._data.arrays import is_traced
from dalcrf._data.shapes import (
    EdgeRows,
    Flag,
    Mask,
    Namespace,
    NodeRows,
    PerClique,
    Scalar,
    Seed,
    Tensor,
    Weights,
)
from dalcrf._kernels.compiling import compiled
from dalcrf._messages.reweighted import Field
from dalcrf._method.problem import Problem, State
from dalcrf._method.task import Task
from dalcrf._runtime.sharding import as_on_one_device
from dalcrf._solvers import driver, loops
from dalcrf._solvers.solver import BlockSolver

Tree = TypeVar("Tree")


class Host:
    """Prepares with NumPy, and calls compiled programs one after another. Nothing has a derivative."""

    xp: Namespace = np
    bucketed = True

    def enter(self, function: Callable[..., Tree], *arguments: object, **static: object) -> Tree:
        """Return `function(self, *arguments, **static)`, with its arrays on the device."""
        return self.put(function(self, *arguments, **static))

    def prepare(self, function: Callable[..., Tree], *arguments: object) -> Tree:
        """Return `function(self, *arguments)`. Even in a trace, the arguments that are concrete stay so."""
        return function(self, *arguments)

    def put(self, tree: Tree) -> Tree:
        return jax.device_put(tree)

    def call(self, function: Callable[..., Tree], *arguments: object) -> Tree:
        return compiled(function)(*arguments)

    def update(self, function: Callable[..., Tree], state: object, *arguments: object) -> Tree:
        return compiled(function, blockwise=True, donate=(0,))(state, *arguments)

    def solve(
        self, problem: Problem, solver: BlockSolver, goal: driver.Goal, seed: Seed, state: State
    ) -> driver.Run:
        return driver.solve_on_host(problem, solver, goal, seed, state)[0]

    def repeat(self, going: Callable[[Tree], Flag], body: Callable[[Tree], Tree], carry: Tree) -> Tree:
        while going(carry):
            carry = body(carry)
        return carry

    def freeze(self, done: Flag, old: Tree, new: Tree) -> Tree:
        return new

    def positions(self, wanted: Mask) -> Tensor:
        return np.flatnonzero(wanted)

    def optimum(self, task: Task, state: State) -> tuple[NodeRows, EdgeRows, Weights]:
        """Return a solved state's tables and weights, as functions of the task."""
        return state.nodes, state.edges, state.weights

    def optimal_value(self, task: Task, state: State, bound: Tensor) -> Tensor:
        """Return a bound on the optimal value, as a function of the task."""
        return bound

    def bound(self, field: Field, weight: PerClique, solution: beliefs.Solution) -> Scalar:
        """Return the weighted tree-reweighted bound, as a function of the field and the weights."""
        return (weight * solution[0].bounds).sum()

    def marginals(self, field: Field, solution: beliefs.Solution, tables: Tensor) -> tuple[NodeRows, Tensor]:
        """Return the marginals of the nodes and of the slots, as functions of the field."""
        return solution[0].nodes.T, tables

    def diagnostic(self, outputs: Tree, inputs: object) -> Tree:
        """Return outputs that have no derivative in these inputs."""
        return outputs


class Trace:
    """Stages everything into the caller's program, and attaches derivatives. The methods are `Host`'s."""

    xp: Namespace = jnp
    bucketed = False
    repeat, freeze = staticmethod(loops.repeat), staticmethod(loops.freeze)
    optimum, optimal_value = staticmethod(optimum.optimum), staticmethod(optimum.optimal_value)
    bound, marginals = staticmethod(beliefs.bound), staticmethod(beliefs.marginals)
    diagnostic = staticmethod(unsupported.diagnostic)

    def enter(self, function: Callable[..., Tree], *arguments: object, **static: object) -> Tree:
        return as_on_one_device(_staged(function, *static.items()), *arguments)

    def prepare(self, function: Callable[..., Tree], *arguments: object) -> Tree:
        return as_on_one_device(functools.partial(function, self), *arguments)

    def put(self, tree: Tree) -> Tree:
        return tree

    def call(self, function: Callable[..., Tree], *arguments: object) -> Tree:
        return jax.jit(function)(*arguments)

    def update(self, function: Callable[..., Tree], state: object, *arguments: object) -> Tree:
        return self.call(function, state, *arguments)

    def solve(
        self, problem: Problem, solver: BlockSolver, goal: driver.Goal, seed: Seed, state: State
    ) -> driver.Run:
        return driver.solve_in_trace(problem, solver, goal, seed, state)[0]

    def positions(self, wanted: Mask) -> Tensor:
        return np.arange(len(wanted))


HOST, TRACE = Host(), Trace()


def backend_for(*arguments: object) -> Host | Trace:
    """Choose `TRACE` if an operation on these arguments would give tracers, as any does under `jit`."""
    return TRACE if is_traced(arguments) or is_traced(jax.device_put(0)) else HOST


@functools.cache
def _staged(function: Callable[..., Tree], *static: tuple[str, object]) -> Callable[..., Tree]:
    return jax.jit(functools.partial(function, TRACE, **dict(static)))
