"""What the solvers ask of the place where they run. `_runtime.backends` has the host's and a trace's."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from dalcrf._data.shapes import Flag, Mask, Namespace, Seed, Tensor
from dalcrf._method.problem import Problem, State
from dalcrf._solvers.driver import Goal, Run
from dalcrf._solvers.solver import BlockSolver

Tree = TypeVar("Tree")


class Backend(Protocol):
    """Runs the same code step by step on the host, or as part of the caller's program.

    Attributes:
        xp: `numpy` or `jax.numpy`, for the work between compiled calls.
        bucketed: Whether sizes are padded to one of a few, so that problems share compiled programs.
    """

    xp: Namespace
    bucketed: bool

    def put(self, tree: Tree) -> Tree:
        """Move arrays to the device."""

    def call(self, function: Callable[..., Tree], *arguments: object) -> Tree:
        """Run a pure function, compiled."""

    def update(self, function: Callable[..., Tree], state: object, *arguments: object) -> Tree:
        """Run a loop of small steps, compiled. It uses up `state`, whose memory its results take."""

    def solve(self, problem: Problem, solver: BlockSolver, goal: Goal, seed: Seed, state: State) -> Run:
        """Run the driver, which uses up `state`."""

    def repeat(self, going: Callable[[Tree], Flag], body: Callable[[Tree], Tree], carry: Tree) -> Tree:
        """Apply `body` while `going`. Under `vmap`, it must `freeze` what a finished member should keep."""

    def freeze(self, done: Flag, old: Tree, new: Tree) -> Tree:
        """Return `old` for the members of a batch that are done, and otherwise `new`."""

    def positions(self, wanted: Mask) -> Tensor:
        """Return increasing indices that include the wanted ones, and where shapes are free, no others."""
