"""Labels that are missing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from dalcrf._data.arrays import as_array, as_integers, namespace
from dalcrf._data.shapes import Tensor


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


def missing(labels: np.ndarray) -> Bool[np.ndarray, "..."]:
    """Mark None, NaN and `pandas.NA` among labels of any type."""
    return np.vectorize(is_missing, [bool])(labels) if labels.dtype == object else labels != labels


def is_missing(value: Any) -> bool:
    """Say whether a value is None, or unequal to itself as NaN and pandas' NA and NaT are."""
    same = value == value  # Comparing pandas.NA gives pandas.NA.
    return value is None or not isinstance(same, bool | np.bool_) or not same
