"""What every solve reports, and the warning when it falls short."""

from jax import Array

from dalcrf._data.environment import for_caller, warn
from dalcrf._data.shapes import Count, Flag, Pytree, as_array, constant, public, surely
from dalcrf._runtime.driver import Status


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
        numbers = "".join(f"{field}={float(constant(getattr(self, field))):.6g}, " for field in fields)
        gap = float(constant(self.gap))
        return f"{name}({self.status} after {int(self.epochs)} epochs, {numbers}gap={gap:.3g})"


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
    gap = float(constant(outcome.gap))
    shortfall = (
        f"a gap of {gap:.3g}" if gap == gap else f"a residual of {float(constant(outcome.residual)):.3g}"
    )
    warn(
        f"{name} did not converge: {outcome.status} after {int(outcome.epochs)} epochs, with {shortfall}. "
        f"{first}{(general | advice)[outcome.status]}",
        ConvergenceWarning,
    )
