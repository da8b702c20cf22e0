"""What `infer` asks of an engine, and the backend on which the engine runs: the host or a trace.

A call chooses its backend once, with `backend_for`. `_api.engines` picks the engine.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import (
    Count,
    Flag,
    Labels,
    Mask,
    Namespace,
    PerClique,
    Scalar,
    Seed,
    Tensor,
    Tree,
    is_traced,
)
from dalcrf._data.pytree import Pytree, static
from dalcrf._kernels.platforms import compiled
from dalcrf._planning.task import Task
from dalcrf._runtime.derivatives import diagnostic
from dalcrf._runtime.driver import RUNNING, Goal, Run, Status, solve_in_trace, solve_on_host
from dalcrf._runtime.tracing import as_on_one_device, call_back, freeze, repeat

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

    def solve(self, *arguments: Any) -> Run:
        """Run the driver on a problem, a solver, a goal and a state, which it uses up."""
        return solve_on_host(*arguments, call=self.call)[0]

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
    repeat = staticmethod(repeat)
    freeze = staticmethod(freeze)
    diagnostic = staticmethod(diagnostic)
    in_numpy = staticmethod(call_back)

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

    update = call

    def solve(self, *arguments: Any) -> Run:
        return solve_in_trace(*arguments)[0]

    def positions(self, wanted: Mask) -> Tensor:
        return np.arange(len(wanted))


Backend = Host | Trace
HOST = Host()
TRACE = Trace()


def backend_for(*arguments: object) -> Backend:
    """Choose `TRACE` if an operation on these arguments would give tracers, as any does under `jit`."""
    return TRACE if is_traced(arguments) or is_traced(jax.device_put(0)) else HOST


@functools.cache
def _staged(function: Callable[..., Tree], *static: tuple[str, object]) -> Callable[..., Tree]:
    return jax.jit(functools.partial(function, TRACE, **dict(static)))


class Multipliers(NamedTuple):
    """ξ of each of a task's groups, [cliques, ends, K], and of any hard constraints."""

    groups: tuple[Tensor, ...]
    counts: Tensor | None = None


class Wanted(enum.Enum):
    """How much of an inference's solution is asked for. An engine may give more."""

    VALUE = enum.auto()
    NODES = enum.auto()
    TABLES = enum.auto()
    LOGARITHMS = enum.auto()  # Those of the nodes' marginals, in their place. Only exact engines have them.


class Request(Pytree):
    """What is asked of an inference.

    Attributes:
        verdict: `RUNNING`, or the status that the input has already decided.
        multipliers: Those to start from, if any.
        leniency: That of a `Goal`, which only messages heed.
    """

    tolerance: Scalar
    max_epochs: Count
    seed: Seed
    wanted: Wanted = static(default=Wanted.TABLES)
    verdict: Count = np.int32(RUNNING)
    multipliers: Multipliers | None = None
    leniency: Scalar | float = 1.0

    def goal(self, allowed: PerClique, floor: PerClique) -> Goal:
        """Return the driver's goal, given the gap that each component is `allowed` and its `floor`."""
        return Goal(
            relative=0 * self.tolerance,
            absolute=allowed,
            residual=self.tolerance,
            floor=floor,
            max_steps=self.max_epochs,
            verdict=self.verdict,
            seed=self.seed,
        )


class Solution(NamedTuple):
    """The maximum of a max-normalised inference task. In a trace, its tables and value have derivatives.

    The defaults are those of an exact engine.

    Attributes:
        tables: The marginals of as many of the task's cliques as are wanted, with the clique axis first.
        components: A number below the count of nodes for each node, which no live edge changes.
        infeasible: Marks a node or more of each component that allows nothing. The others are solved.
        is_bound: Whether `value` is an upper bound that has to stay one, and not an exact value.
        unrepaired: As in a `Certificate`.
    """

    value: Scalar
    tables: Sequence[Tensor]
    components: Labels
    infeasible: Mask
    status: Count = np.int32(Status.CONVERGED)
    multipliers: Multipliers | None = None
    is_bound: bool = False
    gap: Scalar | float = 0.0
    residual: Scalar | float = 0.0
    unrepaired: Scalar | float = 0.0
    epochs: Count = np.int32(0)


class Engine(Pytree):
    """Infers under one family of entropies."""

    def plan_inference(self, backend: Backend, task: Task, wanted: Wanted) -> Self:
        """Return the engine with its plan for a max-normalised task, or raise `MemoryError`.

        This runs before anything is staged, so arrays that the caller left concrete still are.
        """
        raise NotImplementedError

    def maximum(self, backend: Backend, task: Task, request: Request) -> Solution:
        """Maximise ⟨θ, μ⟩ + h(μ)."""
        raise NotImplementedError
