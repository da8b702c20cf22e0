"""What an estimator keeps of its fit. This module stands apart so that `load` needs no scikit-learn."""

from dataclasses import dataclass

import numpy as np

from dalcrf._data.pytree import public
from dalcrf._runtime.driver import Status


@public()
@dataclass(frozen=True, eq=False)
class FitCertificate:
    """The fields of a `FitResult` without the solver's tables. `dalcrf.plot.convergence` draws it."""

    status: Status
    primal: float
    dual: float
    gap: float
    residual: float
    epochs: int
    history: dict[str, np.ndarray]

    @property
    def converged(self) -> bool:
        """Whether the gap met the tolerance."""
        return self.status == Status.CONVERGED

    def __repr__(self) -> str:
        return (
            f"Certificate({self.status} after {self.epochs} epochs, primal={self.primal:.6g}, "
            f"dual={self.dual:.6g}, gap={self.gap:.3g})"
        )
