"""`Features` for a fit that runs in NumPy: one matrix, whose products are BLAS's or SciPy's."""

import math

import numpy as np
import scipy.sparse

from dalcrf._data.shapes import Tensor
from dalcrf._kernels.features import Features


class HostFeatures:
    """The same products as `Features`, as a matrix with a row per clique and a column per type and feature.

    Args:
        narrow: Whether sparse features keep only the columns that they use.

    Attributes:
        used: Those columns. The products then take and give those rows of the weights alone, [1, used, ...].
    """

    def __init__(self, features: Features, *, narrow: bool) -> None:
        types, width, *table = features.shape
        entries, cliques = features.values.shape
        self.used = None
        self.shape = features.shape
        if features.columns is None and types == 1:
            self.matrix = np.ascontiguousarray(features.values.T)
        else:
            own = np.arange(width) if features.columns is None else features.columns.T
            values = np.ravel(features.values.T)
            columns = np.ravel(features.types[:, None] * width + own)
            lengths = np.full(cliques, entries)
            if features.pieces is not None:
                pieces: Tensor = features.pieces
                owners = np.append(
                    np.repeat(np.arange(cliques), entries),
                    np.tile(np.asarray(features.owners), len(pieces.values)),
                )
                order = np.argsort(owners, kind="stable")
                lengths = np.bincount(owners)
                values = np.append(values, pieces.values)[order]
                columns = np.append(columns, pieces.types * width + pieces.columns)[order]
            if narrow and features.columns is not None:
                self.used, columns = np.unique(columns, return_inverse=True)
                self.shape = (1, len(self.used), *table)
            rows = values, columns.astype(np.int32), np.append(0, np.cumsum(lengths)).astype(np.int32)
            self.matrix = scipy.sparse.csr_array(rows, (cliques, self.shape[0] * self.shape[1]))
        self.transposed = self.matrix.T

    def times(self, weights: np.ndarray) -> np.ndarray:
        """Multiply each clique's features by its type's weights, giving a table per clique."""
        flat = self.matrix @ weights.reshape(self.matrix.shape[1], math.prod(self.shape[2:]))
        return flat.T.reshape(*self.shape[2:], -1)

    def outer_sum(self, tables: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Sum factor · features ⊗ table over each type's cliques."""
        rows = np.multiply(
            tables.reshape(-1, len(factors)).T, factors[:, None], dtype=self.matrix.dtype, order="C"
        )
        return (self.transposed @ rows).reshape(self.shape)
