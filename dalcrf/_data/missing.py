"""Labels that are missing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from dalcrf._data.shapes import Flag, Mask, Tensor, as_array, as_integers, namespace

SIGNS = (
    "Every label is -1 or 1. If those are two classes, pass labels > 0. If -1 marks nodes with no label, "
    "mark them with None or -100, or leave them out by the mask."
)


def as_codes(labels: Any, name: str, void: Any = None) -> Int[Tensor, "..."]:
    """Convert to int32, with -1 for None, NaN, `pandas.NA`, `void`, and masked or negative entries."""
    array = as_array(labels)
    if array.dtype == object:
        array = np.array(np.where(missing(array), -1, array).tolist())
    if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
        raise TypeError(f"{name} must hold integers, but has dtype {array.dtype}.")
    xp = namespace(array, void)
    absent = ~(array >= 0) | np.ma.getmask(labels)
    if void is not None:
        absent |= xp.isin(array, as_array(void))
    return xp.where(absent, -1, as_integers(xp.where(absent, xp.zeros_like(array), array), name))


def are_signs(labels: Any, mask: Mask) -> Flag:
    """Say whether the labels that a mask keeps are -1 and 1, and so could be two classes."""
    array = as_array(labels)
    array = np.where(missing(array), 0, array) if array.dtype == object else array
    present = mask & ~np.ma.getmask(labels)
    minus = present & (array == -1)
    plus = present & (array == 1)
    return minus.any() & plus.any() & (~mask | minus | plus).all()


def missing(labels: np.ndarray) -> Bool[np.ndarray, "..."]:
    """Mark None, NaN and `pandas.NA` among labels of any type."""
    return np.vectorize(is_missing, [bool])(labels) if labels.dtype == object else labels != labels


def is_missing(value: Any) -> bool:
    """Say whether a value is None, or unequal to itself as NaN and pandas' NA and NaT are."""
    same = value == value  # Comparing pandas.NA gives pandas.NA.
    return value is None or not isinstance(same, bool | np.bool_) or not same
