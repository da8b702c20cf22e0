"""What an estimator keeps of its fit."""

import dataclasses

import numpy as np

from dalcrf._api.results import FitResult
from dalcrf._data.shapes import public
from dalcrf._runtime.driver import Status


@public()
@dataclasses.dataclass(frozen=True, eq=False)
class FitCertificate:
    """The fields of a `FitResult` without the solver's tables. `dalcrf.plot.convergence` draws it."""

    status: Status
    primal: float
    dual: float
    gap: float
    residual: float
    epochs: int
    history: dict[str, np.ndarray]

    @classmethod
    def of(cls, result: FitResult) -> "FitCertificate":
        """Copy them to the host."""
        bounds = {name: float(getattr(result, name)) for name in ("primal", "dual", "gap", "residual")}
        history = {name: np.asarray(column) for name, column in result.history.items()}
        return cls(result.status, **bounds, epochs=int(result.epochs), history=history)

    @property
    def converged(self) -> bool:
        """Whether the gap met the tolerance."""
        return self.status == Status.CONVERGED

    def __repr__(self) -> str:
        return (
            f"Certificate({self.status} after {self.epochs} epochs, primal={self.primal:.6g}, "
            f"dual={self.dual:.6g}, gap={self.gap:.3g})"
        )
