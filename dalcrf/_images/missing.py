"""Arrays of integer labels in which some are missing."""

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
        array = np.array(np.where(is_missing(array), -1, array).tolist())
    if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
        raise TypeError(f"{name} must hold integers, but has dtype {array.dtype}.")
    xp = namespace(array, void)
    absent = ~(array >= 0) | np.ma.getmask(labels)
    if void is not None:
        absent |= xp.isin(array, as_array(void))
    return xp.where(absent, -1, as_integers(xp.where(absent, xp.zeros_like(array), array), name))


def is_missing(labels: np.ndarray) -> Bool[np.ndarray, "..."]:
    """Mark None, NaN and `pandas.NA` among labels of any type."""
    return np.vectorize(_is_missing, [bool])(labels) if labels.dtype == object else labels != labels


def _is_missing(label: object) -> bool:
    # NaN differs from itself, and comparing pandas.NA gives pandas.NA.
    same = label == label
    return label is None or not isinstance(same, bool | np.bool_) or not same
