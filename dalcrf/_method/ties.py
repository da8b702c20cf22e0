"""Ties, which confine the edge weights to a subspace."""

from typing import Any

import numpy as np

from dalcrf._data.arrays import namespace
from dalcrf._data.shapes import Tensor

TIES = ("full", "symmetric", "antisymmetric", "potts")


def tie(weights: Tensor, ties: tuple[str, ...]) -> Tensor:
    """Project edge weights onto the subspace that their ties allow."""
    xp = namespace(weights)
    tied = weights
    for name in sorted(set(ties) - {"full"}):
        if name == "potts":
            labels = weights.shape[-1]
            mean = xp.trace(weights, axis1=2, axis2=3)[..., None, None] / labels
            projected = mean * xp.eye(labels, dtype=weights.dtype)
        else:
            projected = (weights + (1 if name == "symmetric" else -1) * weights.swapaxes(2, 3)) / 2
        tied = xp.where((np.array(ties) == name)[:, None, None], projected, tied)
    return tied


def movable(change: Tensor, ties: tuple[str, ...] = ("full",)) -> Tensor:
    """Project onto the changes that optimal weights can make: inside the ties, with no constant in a table.

    Only λ resists a constant. In a derivative's solve one would dwarf the rest, and drown it in rounding.
    """
    tied = tie(change, ties)
    table = tuple(range(2, change.ndim))
    holds_constants = np.array([name != "potts" for name in ties]).reshape(-1, *[1] * len(table))
    return tied - holds_constants * tied.mean(table, keepdims=True)


def as_ties(pairwise: Any, width: int) -> tuple[str, ...]:
    """Return one tie for all edge features, or one for each."""
    ties = (pairwise,) if isinstance(pairwise, str) or not np.iterable(pairwise) else tuple(pairwise)
    if unknown := [tie for tie in ties if tie not in TIES]:
        raise ValueError(f"pairwise must be one of {', '.join(map(repr, TIES))}, not {unknown[0]!r}.")
    if not isinstance(pairwise, str) and len(ties) != width:
        raise ValueError(f"pairwise has {len(ties)} entries, but there are {width} edge features.")
    return tuple(map(str, ties if len(set(ties)) > 1 else ties[:1])) or ("full",)
