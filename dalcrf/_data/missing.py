"""Integer labels, and the marks that say that one is missing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from dalcrf._data.arrays import Flag, Mask, Tensor, as_array, as_integers, namespace

SIGNS = (
    "Every label is -1 or 1. If those are two classes, pass labels > 0. If -1 marks nodes with no label, "
    "mark them with None or -100, or leave them out by the mask."
)


def as_codes(labels: Any, name: str, void: Any = None) -> Int[Tensor, "..."]:
    """Convert to int32, with -1 for None, NaN, `pandas.NA`, `void`, and masked or negative entries."""
    array = _filled(labels, -1)
    if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
        raise TypeError(f"{name} must hold integers, but has dtype {array.dtype}.")
    xp = namespace(array, void)
    absent = ~(array >= 0) | np.ma.getmask(labels)
    if void is not None:
        absent |= xp.isin(array, as_array(void))
    return xp.where(absent, -1, as_integers(xp.where(absent, xp.zeros_like(array), array), name))


def are_signs(labels: Any, mask: Mask) -> Flag:
    """Say whether the labels that a mask keeps are -1 and 1, and so could be two classes."""
    array = _filled(labels, 0)
    present = mask & ~np.ma.getmask(labels)
    minus = present & (array == -1)
    plus = present & (array == 1)
    return minus.any() & plus.any() & (~mask | minus | plus).all()


def is_missing(value: Any) -> bool:
    """Say whether a value is None, or unequal to itself as NaN and pandas' NA and NaT are."""
    same = value == value  # Comparing pandas.NA gives pandas.NA.
    return value is None or not isinstance(same, bool | np.bool_) or not same


def _filled(labels: Any, fill: int) -> Tensor:
    """Return an array. Objects get the type of what they hold, with `fill` for the missing ones."""
    array = as_array(labels)
    if array.dtype != object:
        return array
    return np.array(np.where(np.vectorize(is_missing, [bool])(array), fill, array).tolist())
