"""The boundary between the host and a trace. A call chooses its backend once, here."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import is_traced
from dalcrf._data.shapes import Flag, Mask, Namespace, Tensor
from dalcrf._kernels.platforms import compiled
from dalcrf._runtime import derivatives, driver, loops
from dalcrf._runtime.callbacks import call_back
from dalcrf._runtime.sharding import as_on_one_device
from dalcrf._runtime.solver import AnySolver

Tree = TypeVar("Tree")

_FOLDED = 10_000  # XLA may fold the constants of a problem whose arrays have at most so many entries.


class Host:
    """Prepares with NumPy, and calls compiled programs one after another. Nothing has a derivative.

    Attributes:
        xp: `numpy` or `jax.numpy`, for the work between compiled calls.
        bucketed: Whether sizes are padded to one of a few, so that problems share compiled programs.
    """

    xp: Namespace = np
    bucketed = True

    def enter(self, function: Callable[..., Tree], *arguments: object, **static: object) -> Tree:
        """Return `function(self, *arguments, **static)`, with its arrays on the device."""
        return self.put(function(self, *arguments, **static))

    def prepare(self, function: Callable[..., Tree], *arguments: object) -> Tree:
        """Return `function(self, *arguments)`. Even in a trace, the arguments that are concrete stay so."""
        return function(self, *arguments)

    def put(self, tree: Tree) -> Tree:
        """Move arrays to the device."""
        return jax.device_put(tree)

    def call(self, function: Callable[..., Tree], *arguments: object) -> Tree:
        """Run a pure function, compiled."""
        return compiled(function)(*arguments)

    def update(self, function: Callable[..., Tree], state: object, *arguments: object) -> Tree:
        """Run a loop of small steps, compiled. It uses up `state`, whose memory its results take."""
        return compiled(function, blockwise=True, donate=(0,))(state, *arguments)

    def in_numpy(self, function: Callable[..., Tree], state: Tree, *arguments: object) -> Tree:
        """Run a function that only NumPy can, and that returns a new `state`. A trace calls back for it."""
        return function(state, *arguments)

    def solve(self, problem: Any, solver: AnySolver, goal: driver.Goal, state: Any) -> driver.Run:
        """Run the driver, which uses up `state`."""
        return driver.solve_on_host(problem, solver, goal, state)[0]

    def repeat(self, going: Callable[[Tree], Flag], body: Callable[[Tree], Tree], carry: Tree) -> Tree:
        """Apply `body` while `going`. Under `vmap`, it must `freeze` what a finished member should keep."""
        while going(carry):
            carry = body(carry)
        return carry

    def freeze(self, done: Flag, old: Tree, new: Tree) -> Tree:
        """Return `old` for the members of a batch that are done, and otherwise `new`."""
        return new

    def positions(self, wanted: Mask) -> Tensor:
        """Return increasing indices that include the wanted ones, and where shapes are free, no others."""
        return np.flatnonzero(wanted)

    def diagnostic(self, outputs: Tree, inputs: object) -> Tree:
        """Return outputs that have no derivative in these inputs."""
        return outputs


class Trace:
    """Stages everything into the caller's program, and attaches derivatives. The methods are `Host`'s."""

    xp: Namespace = jnp
    bucketed = False
    repeat = staticmethod(loops.repeat)
    freeze = staticmethod(loops.freeze)
    diagnostic = staticmethod(derivatives.diagnostic)

    def enter(self, function: Callable[..., Tree], *arguments: object, **static: object) -> Tree:
        return as_on_one_device(_staged(function, *static.items()), *arguments)

    def prepare(self, function: Callable[..., Tree], *arguments: object) -> Tree:
        return as_on_one_device(functools.partial(function, self), *arguments)

    def put(self, tree: Tree) -> Tree:
        # XLA would otherwise work out what follows from constant arrays, which can take minutes.
        large = any(np.size(array) > _FOLDED for array in jax.tree.leaves(tree))
        return jax.lax.optimization_barrier(tree) if large else tree

    def call(self, function: Callable[..., Tree], *arguments: object) -> Tree:
        return jax.jit(function)(*arguments)

    def update(self, function: Callable[..., Tree], state: object, *arguments: object) -> Tree:
        return self.call(function, state, *arguments)

    def in_numpy(self, function: Callable[..., Tree], state: Tree, *arguments: object) -> Tree:
        return call_back(function, state, *arguments)

    def solve(self, problem: Any, solver: AnySolver, goal: driver.Goal, state: Any) -> driver.Run:
        return driver.solve_in_trace(problem, solver, goal, state)[0]

    def positions(self, wanted: Mask) -> Tensor:
        return np.arange(len(wanted))


Backend = Host | Trace
HOST, TRACE = Host(), Trace()


def backend_for(*arguments: object) -> Host | Trace:
    """Choose `TRACE` if an operation on these arguments would give tracers, as any does under `jit`."""
    return TRACE if is_traced(arguments) or is_traced(jax.device_put(0)) else HOST


@functools.cache
def _staged(function: Callable[..., Tree], *static: tuple[str, object]) -> Callable[..., Tree]:
    return jax.jit(functools.partial(function, TRACE, **dict(static)))
