"""What every solve reports, the warning when it falls short, and the results of a fit."""

import math
from typing import Any

import numpy as np
from jax import Array

from dalcrf._data.arrays import Count, Flag, as_array, constant, surely
from dalcrf._data.environment import for_caller, warn
from dalcrf._data.pytree import Pytree, public, static
from dalcrf._method.model import Model
from dalcrf._method.problem import State
from dalcrf._planning.blocks import Layout, Snapshot
from dalcrf._runtime.checkpoint import in_graph_order, stored_position
from dalcrf._runtime.driver import Status


@public()
class ConvergenceWarning(UserWarning):
    """A solve stopped before it met its tolerance."""


class Outcome(Pytree):
    """The part of a result that says how the solve ended."""

    gap: Array
    """The upper bound less the lower bound."""
    epochs: Array
    """Passes over the cliques."""
    _code: Array

    @property
    def status(self) -> Status | Count:
        """A `Status`, or an array of their codes if the result is traced or batched."""
        return Status(int(self._code)) if self._readable() else self._code

    @property
    def converged(self) -> Flag:
        """Whether the gap met the tolerance."""
        converged = as_array(self._code) == int(Status.CONVERGED)
        return bool(converged) if self._readable() else converged

    def _readable(self) -> bool:
        """Say whether this is one concrete result: not traced or batched, nor a placeholder of JAX's."""
        return hasattr(self._code, "dtype") and self._code.shape == () and surely(as_array(self._code) >= 0)

    def _describe(self, *fields: str) -> str:
        name = type(self).__name__
        if not self._readable():
            return f"{name}(...)"
        numbers = "".join(f"{field}={self._number(field):.6g}, " for field in fields)
        return (
            f"{name}({self.status} after {int(self.epochs)} epochs, {numbers}gap={self._number('gap'):.3g})"
        )

    def _number(self, field: str) -> float:
        return float(constant(getattr(self, field, math.nan)))


def warn_unless_converged(outcome: Outcome, name: str, advice: dict[Status, str], first: str = "") -> None:
    """Warn, outside a trace, and say what to try: `first`, and then `advice` or else the general advice."""
    if not outcome._readable() or outcome.converged:
        return
    refit = "A fit with more regularization has smaller scores, which are easier to solve."
    general = {
        Status.OUT_OF_EPOCHS: for_caller("Raise max_epochs or tolerance.", estimator=refit),
        Status.STALLED: for_caller(
            "Raise tolerance or the entropy's strength, or use float64 (jax_enable_x64).", estimator=refit
        ),
        Status.NON_FINITE: "The numbers overflowed: scale the input down, or use float64 (jax_enable_x64).",
        Status.INFEASIBLE: "The scores of -inf leave no labelling.",
        Status.INVALID: "Call it on concrete arrays to get an error that names the cause.",
    }
    measure = "residual" if math.isnan(outcome._number("gap")) else "gap"
    warn(
        f"{name} did not converge: {outcome.status} after {int(outcome.epochs)} epochs, with a {measure} of "
        f"{outcome._number(measure):.3g}. {first}{(general | advice)[outcome.status]}",
        ConvergenceWarning,
    )


@public()
class FitResult(Outcome):
    """A learned model and its certificate: dual ≤ the optimum ≤ the model's objective ≤ primal.

    The bounds hold whether or not the fit converged, and allow for their own rounding. A result keeps the
    solver's tables, so that it can be passed as `init`; keep `result.model` alone to free them.

    Attributes:
        model: The weights.
        primal: An upper bound on the model's objective.
        gap: A bound on how far that is above the best: primal - dual, before they are rounded outwards.
        dual: A lower bound on the best objective.
        residual: max |Aμ|: how far the solver's edge tables disagree with their nodes.
        history: One entry per certificate of `epoch`, `primal`, `dual`, `gap`, `residual`, `violation`
            (‖Aμ‖²) and `inner_gap`. Traced fits have spare entries, which `valid` marks False.
    """

    model: Model
    primal: Array
    dual: Array
    residual: Array
    history: dict[str, Array]
    _state: State
    _layout: Layout = static()

    def __repr__(self) -> str:
        return self._describe("primal", "dual")

    def __getstate__(self) -> dict[str, Any]:
        state, layout = in_graph_order(Snapshot(self._state, self._layout))
        return vars(self) | {"_state": state, "_layout": layout}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        state, layout = in_graph_order(Snapshot(fields["_state"], fields["_layout"]), stored_position)
        super().__setstate__(fields | {"_state": state, "_layout": layout})


@public()
class LatentResult(FitResult):
    """The result of `fit_latent`. With labels missing, it says nothing about the objective's global minimum.

    `primal` bounds the model's objective from above. `dual` and `gap` are about the convex problem in which
    the missing labels keep their marginals under this model: no step of EM gains more than `gap`.

    Attributes:
        labels: [nodes], each node's most likely label given the known ones, with -1 for masked nodes.
    """

    labels: Array | np.ndarray

    def __repr__(self) -> str:
        return self._describe("primal")


@public()
class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `fit`. Its `result` is certified like any other, and can be passed as `init`."""

    def __init__(self, result: FitResult) -> None:
        resume = for_caller("Pass it as init to resume.", estimator="Pass its model as init to resume.")
        super().__init__(
            f"fit stopped after {int(result.epochs)} epochs. The result so far is this exception's `result`, "
            f"which in a notebook or prompt is sys.last_value.result. {resume}"
        )
        self.result = result
