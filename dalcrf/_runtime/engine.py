"""What `fit` and `infer` ask of an engine and of a learner. `_api.engines` picks them."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array

from dalcrf._data.pytree import Pytree, static
from dalcrf._data.shapes import Count, Labels, Mask, PerClique, Scalar, Seed, Tensor, Weights
from dalcrf._kernels.platforms import runs_on_accelerator
from dalcrf._planning.blocks import Snapshot
from dalcrf._planning.task import Task
from dalcrf._runtime.backends import Backend
from dalcrf._runtime.driver import Goal, Run
from dalcrf._runtime.placement import Placement
from dalcrf._runtime.solver import RUNNING, AnySolver, Status


class Start(NamedTuple):
    """A fit that is ready for the driver.

    Attributes:
        snapshot: Gives what a result or a checkpoint keeps of one of the solver's states.
        advance: Runs `driver.advance` from the host, or the same steps in NumPy.
    """

    solver: AnySolver
    problem: Any
    state: Any
    snapshot: Callable[[Any], Snapshot]
    advance: Callable[..., Run]


class Multipliers(NamedTuple):
    """ξ of each of a task's groups, [cliques, ends, K], and of any hard constraints."""

    groups: tuple[Tensor, ...]
    counts: Tensor | None = None


class Wanted(enum.Enum):
    """How much of an inference's solution is asked for. An engine may give more."""

    VALUE = enum.auto()
    NODES = enum.auto()
    TABLES = enum.auto()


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


class Learner(Pytree):
    """Starts a fit, and differentiates its optimum."""

    whitens = True  # Whether dense features are rotated before it starts.

    @property
    def passes(self) -> float:
        """The epochs in one step."""
        return 1

    def platforms(self, task: Task) -> tuple[bool, ...]:
        """Say of each form that a traced solve takes whether it is for an accelerator."""
        return (runs_on_accelerator(),)

    def plan_fit(self, task: Task, placement: Placement, warm: Snapshot | None, copies: int) -> Self:
        """Prepare a fit that holds so many `copies` of its state, as `Engine.plan_inference` does."""
        raise NotImplementedError

    def start(self, task: Task, placement: Placement, warm: Snapshot | None) -> Start:
        """Put a whitened task and its first state on the devices."""
        raise NotImplementedError

    def optimum(
        self, task: Task, state: Any, snapshot: Snapshot, bounds: Array, spare_epochs: Count
    ) -> tuple[Array, Weights]:
        """Give a traced fit's bounds, and its snapshot's weights, the derivatives of the exact optimum.

        With several `platforms`, whose states differ in shape, `state` is None. The derivatives may take
        the `spare_epochs` to come closer to the optimum.
        """
        raise NotImplementedError
