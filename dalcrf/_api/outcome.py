"""What every solve reports, and the warning when it falls short."""

import sys
import warnings
from typing import Any

import numpy as np
from jax import Array

from dalcrf._data.arrays import as_array, is_traced
from dalcrf._data.public import public
from dalcrf._data.pytree import Pytree
from dalcrf._solvers.status import Status


@public()
class ConvergenceWarning(UserWarning):
    """A solve stopped before it met its tolerance."""


class Outcome(Pytree):
    """The part of a result that says how the solve ended.

    Attributes:
        gap: The upper bound less the lower bound.
        residual: max |Aμ|: how far the solver's edge tables disagree with their nodes.
        epochs: Passes over the cliques.
    """

    gap: Array
    residual: Array
    epochs: Array
    _code: Array

    @property
    def status(self) -> Any:
        """A `Status`, or an array of their codes if the result is traced or batched."""
        return self._code if is_traced(self._code) or np.ndim(self._code) else Status(int(self._code))

    @property
    def converged(self) -> Any:
        """Whether the gap met the tolerance."""
        converged = as_array(self._code) == int(Status.CONVERGED)
        return converged if is_traced(converged) or np.ndim(converged) else bool(converged)

    def _describe(self, *fields: str) -> str:
        name = type(self).__name__
        if is_traced(self) or np.shape(self._code) != () or not hasattr(self._code, "dtype"):
            return f"{name}(...)"
        numbers = "".join(f"{field}={float(getattr(self, field)):.6g}, " for field in fields)
        return f"{name}({self.status} after {int(self.epochs)} epochs, {numbers}gap={float(self.gap):.3g})"


def warn_unless_converged(outcome: Outcome, name: str, advice: dict[Status, str]) -> None:
    """Warn, outside a trace, and say what to try. `advice` replaces the general advice."""
    if is_traced(outcome._code, outcome.gap) or outcome.converged:
        return
    general = {
        Status.OUT_OF_EPOCHS: "Raise max_epochs or tolerance.",
        Status.STALLED: "Raise tolerance or the entropy's strength, or use float64 (jax_enable_x64).",
        Status.NON_FINITE: "The numbers overflowed: scale the input down, or use float64 (jax_enable_x64).",
        Status.INFEASIBLE: "The scores of -inf leave no labelling.",
        Status.INVALID: "Call it on concrete arrays to get an error that names the cause.",
    }
    warn(
        f"{name} did not converge: {outcome.status} after {int(outcome.epochs)} epochs, with a gap of "
        f"{float(outcome.gap):.3g}. {(general | advice)[outcome.status]}",
        ConvergenceWarning,
    )


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's own line, however deep in the package or in JAX the cause was found."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("dalcrf", "jax"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
