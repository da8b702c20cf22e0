"""The result of `fit`."""

from typing import Any

from jax import Array

from dalcrf._api.outcome import Outcome
from dalcrf._data.environment import for_caller
from dalcrf._data.shapes import public, static
from dalcrf._method.model import Model
from dalcrf._method.problem import State
from dalcrf._planning.blocks import Layout, Snapshot
from dalcrf._runtime.archive import in_graph_order, stored_position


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
        history: One entry per certificate of `epoch`, `primal`, `dual`, `gap`, `residual`, `violation`
            (‖Aμ‖²) and `inner_gap`. Traced fits have spare entries, which `valid` marks False.
    """

    model: Model
    primal: Array
    dual: Array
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
class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `fit`. Its `result` is certified like any other, and can be passed as `init`."""

    def __init__(self, result: FitResult) -> None:
        resume = for_caller("Pass it as init to resume.", estimator="Pass its model as init to resume.")
        super().__init__(
            f"fit stopped after {int(result.epochs)} epochs. The result so far is this exception's `result`, "
            f"which in a notebook or prompt is sys.last_value.result. {resume}"
        )
        self.result = result
