"""What the driver asks of an iteration."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import Count, Flag, Seed
from dalcrf._method.certificate import Audit

Problem = TypeVar("Problem")
State = TypeVar("State")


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
