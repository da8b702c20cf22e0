"""What `fit` and `infer` ask of an engine. `_api.engines.choose_engine` picks one."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import (
    Count,
    EdgeRows,
    EndRows,
    Flag,
    Labels,
    Mask,
    NodeRows,
    Scalar,
    Seed,
    Tensor,
    Weights,
)
from dalcrf._kernels.platforms import runs_on_accelerator
from dalcrf._kernels.slots import SlotTables
from dalcrf._method.layout import Snapshot
from dalcrf._method.task import Task
from dalcrf._runtime.backends import Backend
from dalcrf._runtime.driver import Run
from dalcrf._runtime.placement import Placement
from dalcrf._runtime.solver import AnySolver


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
    """ξ of the edges, of each group of factors, and of any counts. An engine may give the first alone."""

    edges: EndRows
    factors: tuple[Tensor, ...] = ()
    counts: Tensor | None = None


class Wanted(enum.Enum):
    """How much of an inference's solution is asked for. An engine may give more."""

    VALUE = enum.auto()
    NODES = enum.auto()
    TABLES = enum.auto()


class Request(NamedTuple):
    """The options of `infer` or `decode`, checked.

    Attributes:
        multipliers: Those to start from, if any.
        leniency: That of a `Goal`, which only messages heed.
    """

    tolerance: Scalar
    max_epochs: Count
    seed: Seed
    multipliers: Multipliers | None = None
    leniency: Scalar | float = 1.0


class Maximum(NamedTuple):
    """The solution of a max-normalised inference task. In a trace, its tables and value have derivatives.

    Attributes:
        is_bound: Whether `value` is an upper bound that has to stay one, and not an exact value.
        unrepaired: As in a `Certificate`.
        components: A number below the count of nodes for each node, which no live edge changes.
        infeasible: Marks a node or more of each component that allows nothing. The others are solved.
        factors: The tables of each group of factors, if tables are wanted.
    """

    nodes: NodeRows | None
    edges: EdgeRows | SlotTables | None
    multipliers: Multipliers
    value: Scalar
    is_bound: Flag
    gap: Scalar
    residual: Scalar
    unrepaired: Scalar
    epochs: Count
    status: Count
    components: Labels
    infeasible: Mask
    factors: tuple[Tensor, ...] = ()


class Engine(Pytree):
    """Learns and infers under one family of entropies.

    The two `plan_` methods run before anything is staged, so arrays that the caller left concrete still
    are. They raise `MemoryError` for what would not fit, and return the engine with its plan.
    """

    whitens = True  # Whether a fit's dense features are rotated before it starts.

    @property
    def passes(self) -> float:
        """The epochs in one step of a fit."""
        return 1

    def platforms(self, task: Task) -> tuple[bool, ...]:
        """Say of each form that a traced solve takes whether it is for an accelerator."""
        return (runs_on_accelerator(),)

    def plan_fit(self, task: Task, placement: Placement, warm: Snapshot | None, copies: int) -> "Engine":
        """Prepare a fit that holds so many `copies` of its state."""
        raise NotImplementedError

    def start(self, task: Task, placement: Placement, warm: Snapshot | None) -> Start:
        """Put a whitened task and its first state on the devices."""
        raise NotImplementedError

    def optimum(
        self, task: Task, state: Any, snapshot: Snapshot, bounds: Tensor, spare_epochs: Count
    ) -> tuple[Tensor, Weights]:
        """Give a traced fit's bounds, and its snapshot's weights, the derivatives of the exact optimum.

        With several `platforms`, whose states differ in shape, `state` is None. The derivatives may take
        the `spare_epochs` to come closer to the optimum.
        """
        raise NotImplementedError

    def plan_inference(self, backend: Backend, task: Task, wanted: Wanted) -> "Engine":
        """Prepare inference on a max-normalised task."""
        raise NotImplementedError

    def maximum(
        self, backend: Backend, task: Task, request: Request, verdict: Count, wanted: Wanted
    ) -> Maximum:
        """Maximise ⟨θ, μ⟩ + h(μ). A `verdict` other than `RUNNING` is the status that the input decided."""
        raise NotImplementedError
