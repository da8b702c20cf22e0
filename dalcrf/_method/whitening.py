"""Rotating dense features so that M = Σ a x xᵀ is diagonal for each type.

A rotation changes neither the objective nor ‖w‖. It only lets a diagonal stand in for M, so an inexact one
costs speed and never correctness. On the host it is found in float64.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from dalcrf._data.arrays import is_traced, namespace, sum_by
from dalcrf._data.sparse import SparseRows

_EIGEN_BUDGET = 1e10  # types · features³ beyond which the plain diagonal of M has to do.
_ROWS_AT_ONCE = 1 << 16


def worth_rotating(features: Any, num_types: int) -> bool:
    """Say whether these features are dense, and narrow enough to rotate."""
    width = features.shape[1]
    return not isinstance(features, SparseRows) and width > 1 and num_types * width**3 <= _EIGEN_BUDGET


def gram(features: Any, types: Any, weight: Any, num_types: int) -> Any:
    """Return M as [types, features, features]."""
    if is_traced(features, types, weight):
        shares = jax.nn.one_hot(types, num_types, dtype=features.dtype) * weight[:, None]
        return jnp.einsum("ct,ci,cj->tij", shares, features, features, precision="highest")
    matrices = np.zeros((num_types, features.shape[1], features.shape[1]))
    for kind, rows in _groups(types):
        chunk = features[rows] * np.sqrt(weight[rows, None], dtype=np.float64)
        matrices[kind] += chunk.T @ chunk
    return matrices


def gram_diagonal(features: Any, types: Any, weight: Any, num_types: int) -> Any:
    """Return the diagonal of M as [types, features]."""
    width = features.shape[1]
    if isinstance(features, SparseRows):
        slots, squares = types[:, None] * width + features.columns, weight[:, None] * features.values**2
        return sum_by(slots, squares, num_types * width).reshape(num_types, width)
    if is_traced(features, types, weight):
        return jax.ops.segment_sum(weight[:, None] * features**2, types, num_types)
    by_type = scipy.sparse.coo_array((weight, (types, np.arange(len(types)))), (num_types, len(types)))
    return (by_type @ features**2).reshape(num_types, width)


def eigenbasis(matrices: Any, ties: tuple[str, ...]) -> Any:
    """Return a rotation per type, which mixes only features that are tied alike."""
    xp = namespace(matrices)
    if len(set(ties)) == 1:
        return xp.linalg.eigh(matrices)[1]
    basis = 0
    for name in sorted(set(ties)):
        members = np.array(ties) == name
        own, place = xp.linalg.eigh(matrices[:, members][:, :, members])[1], np.cumsum(members) - 1
        basis += own[:, place][:, :, place] * np.outer(members, members)
    return basis


def rotate_features(features: Any, types: Any, basis: Any) -> Any:
    """Express each clique's features in its type's basis."""
    if is_traced(features, types, basis):
        chosen = jax.nn.one_hot(types, len(basis), dtype=features.dtype)
        return jnp.einsum(
            "ct,ci,tij->cj", chosen, features, basis.astype(features.dtype), precision="highest"
        )
    rotated = np.empty_like(features)
    for kind, rows in _groups(types):
        rotated[rows] = features[rows] @ basis[kind]
    return rotated


def rotate_weights(weights: Any, basis: Any, *, back: bool = False) -> Any:
    """Express weights in the basis, or bring them back from it. A basis of None changes nothing."""
    if basis is None:
        return weights
    subscripts = "tij,tj...->ti..." if back else "tji,tj...->ti..."
    if is_traced(weights, basis):
        return jnp.einsum(subscripts, basis.astype(weights.dtype), weights, precision="highest")
    return np.einsum(subscripts, basis, weights, optimize=True).astype(weights.dtype)


def _groups(types: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each type with the indices of its cliques, a bounded number at a time."""
    order = np.argsort(types, kind="stable")
    for kind, rows in enumerate(np.split(order, np.cumsum(np.bincount(types))[:-1])):
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            yield kind, rows[first : first + _ROWS_AT_ONCE]
