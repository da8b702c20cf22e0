"""`Features` for a fit that runs in NumPy: one matrix, whose products are BLAS's or SciPy's."""

import math
from typing import Any

import numpy as np
import scipy.sparse

from dalcrf._data.arrays import Tensor
from dalcrf._data.sparse import SparseRows
from dalcrf._planning.task import Group

_SPARSE = 0.05  # Dense features with a smaller share of non-zeros are stored as sparse ones.


def design_matrix(group: Group) -> Any:
    """Return a group's features in its weight's type, with a column for each type and feature."""
    types, width = group.shape[:2]
    features = group.features
    if isinstance(features, SparseRows):
        stored = features.tocsr()
    elif types > 1 or np.count_nonzero(features) < _SPARSE * features.size:
        stored = scipy.sparse.csr_array(features)
    else:
        return features.astype(group.weight.dtype, copy=False)
    columns = stored.indices + width * np.repeat(group.types, np.diff(stored.indptr))
    shape = len(group), types * width
    return scipy.sparse.csr_array((stored.data, columns, stored.indptr), shape, group.weight.dtype)


class HostFeatures:
    """`Features` for a fit that runs in NumPy: one of the `design_matrices`, multiplied by BLAS or SciPy.

    Attributes:
        shape: The shape of the weights.
        used: If it is `narrowed`, the columns that it keeps. Its weights are then those rows, [1, used, K].
    """

    def __init__(self, matrix: Any, shape: tuple[int, ...], used: Tensor = None) -> None:
        self.matrix = matrix
        self.transposed = matrix.T
        self.shape = shape
        self.size = math.prod(shape[2:])
        self.used = used

    def narrowed(self) -> "HostFeatures":
        """Keep only the columns that are used, if these are sparse features of nodes."""
        matrix = self.matrix
        if not scipy.sparse.issparse(matrix):
            return self
        used, columns = np.unique(matrix.indices, return_inverse=True)
        stored = matrix.data, columns.astype(np.int32), matrix.indptr.astype(np.int32)
        matrix = scipy.sparse.csr_array(stored, (matrix.shape[0], len(used)))
        return HostFeatures(matrix, (1, len(used), self.size), used)

    def times(self, weights: np.ndarray) -> np.ndarray:
        """Multiply each clique's features by its type's weights, giving a table per clique."""
        return (self.matrix @ weights.reshape(-1, self.size)).T.reshape(*self.shape[2:], -1)

    def moments(self, tables: np.ndarray) -> np.ndarray:
        """Sum features ⊗ table over each type's cliques."""
        rows = np.ascontiguousarray(tables.reshape(self.size, -1).T, self.matrix.dtype)
        return (self.transposed @ rows).reshape(self.shape)


def design_matrices(group: Group, blocks: np.ndarray) -> list:
    """Return each block's rows of the `design_matrix`. Padding has weight 0, so it may repeat any row."""
    matrix = design_matrix(group) if len(group) else np.zeros((1, math.prod(group.shape[:2])))
    if np.array_equal(blocks, [np.arange(matrix.shape[0])]):
        return [matrix]
    return [matrix[rows] for rows in blocks.clip(max=matrix.shape[0] - 1)]
