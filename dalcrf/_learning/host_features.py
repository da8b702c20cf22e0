"""`Features` for a fit that runs in NumPy: one matrix, whose products are BLAS's or SciPy's."""

import math
from typing import Any

import numpy as np
import scipy.sparse

from dalcrf._data.sparse import SparseRows
from dalcrf._planning.task import Group

_SPARSE = 0.05  # Dense features with a smaller share of non-zeros are stored as sparse ones.


def design_matrix(group: Group) -> Any:
    """Return a group's features in its weight's type, with a column for each type and feature."""
    types, width = group.shape[:2]
    matrix = group.features.tocsr() if isinstance(group.features, SparseRows) else group.features
    if types > 1 or scipy.sparse.issparse(matrix) or np.count_nonzero(matrix) < _SPARSE * matrix.size:
        matrix = scipy.sparse.csr_array(matrix)
        columns = matrix.indices + width * np.repeat(group.types, np.diff(matrix.indptr))
        matrix = scipy.sparse.csr_array((matrix.data, columns, matrix.indptr), (len(group), types * width))
    return matrix.astype(group.weight.dtype, copy=False)


class HostFeatures:
    """The products of `Features`, for some rows of a `design_matrix`.

    Args:
        shape: That of the weights.
        narrow: Whether a sparse matrix keeps only the columns that it uses.

    Attributes:
        used: Those columns. The products then take and give those rows of the weights alone, [1, used, ...].
    """

    def __init__(self, matrix: Any, shape: tuple[int, ...], *, narrow: bool = False) -> None:
        self.used = None
        if narrow and scipy.sparse.issparse(matrix):
            self.used, columns = np.unique(matrix.indices, return_inverse=True)
            shape = 1, len(self.used), *shape[2:]
            matrix = scipy.sparse.csr_array(
                (matrix.data, columns.astype(np.int32), matrix.indptr.astype(np.int32)),
                (matrix.shape[0], shape[1]),
            )
        self.matrix = matrix
        self.transposed = matrix.T
        self.shape = shape

    def times(self, weights: np.ndarray) -> np.ndarray:
        """Multiply each clique's features by its type's weights, giving a table per clique."""
        flat = self.matrix @ weights.reshape(self.matrix.shape[1], math.prod(self.shape[2:]))
        return flat.T.reshape(*self.shape[2:], -1)

    def moments(self, tables: np.ndarray) -> np.ndarray:
        """Sum features ⊗ table over each type's cliques."""
        rows = tables.reshape(math.prod(self.shape[2:]), -1).T
        return (self.transposed @ np.ascontiguousarray(rows, self.matrix.dtype)).reshape(self.shape)
