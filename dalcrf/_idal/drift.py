"""How `IDAL` allows for what the certificate's repair will do to Ψμ.

The repair moves a little mass on every edge, mostly the same way, so Ψμ drifts by a δ that grows with the
graph. The dual bound pays ‖δ‖²/2λ for that, which on images is most of the gap. So the steps see Ψ(μ - y)
plus a forecast of the next δ, and it is the repaired tables that come to match the weights. δ vanishes with
Aμ, so the optimum stays where it is.
"""

from typing import NamedTuple

import jax.numpy as jnp

from dalcrf._data.shapes import Flag, Scalar, Weights, divide
from dalcrf._method.certificate import Audit

_FIRST, _MOST = 0.15, 0.9  # The share of δ that is expected to last: with no trend to go by, and at most.
_TRUST = 0.55  # Acting on all of the forecast would stir up as much Aμ as it saves.


class Drift(NamedTuple):
    """The `last` δ of each group's weights, and the `share` of it that the steps allow for."""

    last: Weights
    share: Scalar

    def updated(self, audit: Audit, due: Flag) -> "Drift":
        """If it is `due`, expect the new δ to shrink as the last one did."""
        drift = tuple(new - own for new, own in zip(audit.repaired[1:], audit.errors[1:], strict=True))
        pairs = list(zip(drift, self.last, strict=True))
        kept = sum((new * old).sum() for new, old in pairs)
        before = sum((old**2).sum() for _, old in pairs)
        share = _TRUST * jnp.clip(divide(kept, jnp.asarray(before), _FIRST), 0, _MOST)
        return Drift(tuple(jnp.where(due, *pair) for pair in pairs), jnp.where(due, share, self.share))

    def added(self, errors: Weights) -> Weights:
        """Add the forecast to Ψ(μ - y)."""
        return errors[0], *(own + self.share * last for own, last in zip(errors[1:], self.last, strict=True))
