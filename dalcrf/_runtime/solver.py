"""What the driver asks of a solver, and why it may stop one."""

import enum
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from dalcrf._data.pytree import Pytree, public
from dalcrf._data.shapes import Count, Flag, Seed
from dalcrf._method.certificate import Audit

RUNNING = -1

Problem = TypeVar("Problem")
State = TypeVar("State")


@public()
class Status(enum.IntEnum):
    """Why a solve stopped. It equals its integer code, which is what a traced result holds, and its text.

    A status hashes as its integer, so to look one up in a set or dict of texts, use `str(status)`.

    Example:
        >>> str(Status.OUT_OF_EPOCHS), Status.CONVERGED == "converged"
        ('out of epochs', True)
        >>> str(Status.CONVERGED) in {"converged", "stalled"}
        True
    """

    CONVERGED = 0
    OUT_OF_EPOCHS = 1
    STALLED = 2
    NON_FINITE = 3
    INFEASIBLE = 4
    INVALID = 5

    def __str__(self) -> str:
        return self.name.lower().replace("non_", "non-").replace("_", " ")

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __eq__(self, other: object) -> bool:
        return str(self) == other if isinstance(other, str) else int(self).__eq__(other)

    def __ne__(self, other: object) -> bool:
        return str(self) != other if isinstance(other, str) else int(self).__ne__(other)

    __hash__ = int.__hash__


class Solver(Pytree, Generic[Problem, State]):
    """Steps on a problem and a state of its own kinds. It must define `step` and `certify`."""

    first_rate = 0.5  # The guess, before any is measured, at how much a step lowers the logarithm of the gap.
    certificate_cost = 3  # An extra certificate must promise to save this many steps.

    @property
    def passes(self) -> float:
        """The epochs that one `step` takes."""
        return 1

    def opening(self) -> Count:
        """Return the number of steps to take before the first certificate."""
        return np.int32(0)

    def step(self, problem: Problem, state: State, seed: Seed) -> State:
        """Take one outer step."""
        raise NotImplementedError

    def certify(self, problem: Problem, state: State) -> Audit:
        """Bound the optimum, trusting nothing about the state."""
        raise NotImplementedError

    def review(self, problem: Problem, state: State, audit: Audit, steps: Count) -> State:
        """Adopt the weights that the certificate is about, and learn from it, after `steps` steps in all."""
        return state

    def chunk(self, problem: Problem, state: State, steps: Callable[[Problem, State], State]) -> State:
        """Take the `steps` between two certificates."""
        return steps(problem, state)

    def pause(self, steps: Count, ahead: Count) -> Count:
        """Say how many of the steps `ahead` to take before the next certificate."""
        return ahead

    def saturated(self, problem: Problem, state: State, audit: Audit, steps: Count) -> Flag:
        """Say whether the gap cannot fall much more in the room that the state has."""
        return False

    def enlarged(self, problem: Problem) -> "Solver[Problem, State] | None":
        """Return the solver that takes over from a saturated one, if any may."""
        return None

    def adopt(self, problem: Problem, state: State) -> State:
        """Take over the state of the solver that this one was `enlarged` from."""
        return state

    def brief(self, problem: Problem) -> bool:
        """Say whether a solve takes a small part of the time that compiling it does."""
        return False


AnySolver = Solver[Any, Any]
