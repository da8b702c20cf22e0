"""Ψ and its adjoint for one group of cliques, in float64, on the features as they were given."""

import math

import numpy as np
import scipy.sparse

from dalcrf._data.shapes import Tensor
from dalcrf._data.sparse import Rows, SparseRows
from dalcrf._method.whitening import eigenbasis, worth_rotating

_SPARSE = 0.05  # Dense features with a smaller share of non-zeros are stored as sparse ones.


class Design:
    """A matrix of features for each type. Tables and weights are flat in their last axes.

    Args:
        weight: Each clique's. Those of weight 0 score 0.
        ties: For each feature, or one for all. Only features that are tied alike are rotated together.
        share: Whether live cliques that are all alike may be given one table.
        rotate: Whether dense features are whitened in `precondition`.

    Attributes:
        count: The number of tables, which is 1 if they are `shared`.
    """

    def __init__(
        self,
        features: Rows,
        types: Tensor,
        weight: np.ndarray,
        shape: tuple[int, ...],
        *,
        ties: tuple[str, ...],
        share: bool,
        rotate: bool,
    ) -> None:
        live = np.flatnonzero(weight)
        self.shape = shape
        self.size = math.prod(shape[2:])
        sparse = isinstance(features, SparseRows)
        matrix = features.tocsr() if sparse else features
        self.shared = share and len(live) > 0 and _alike(matrix[live], types[live])
        if self.shared:
            matrix = matrix[live[:1]]
            types = types[live[:1]]
            live = np.zeros(1, int)
        if not sparse and np.count_nonzero(matrix) < _SPARSE * matrix.size:
            matrix = scipy.sparse.csr_array(matrix)
            sparse = True
        rotate = rotate and not sparse and worth_rotating(*shape[:2])
        self.count = len(types)
        self.parts = []
        by_type = live[np.argsort(types[live], kind="stable")]
        for kind, rows in enumerate(np.split(by_type, np.cumsum(np.bincount(types[live]))[:-1])):
            if len(rows):
                own = matrix[rows].astype(np.float64)
                basis = eigenbasis((own.T @ own)[None], ties)[0] if rotate else None
                squares = (own if basis is None else own @ basis) ** 2
                self.parts.append(
                    (kind, slice(None) if len(rows) == self.count else rows, own, squares, basis)
                )

    def scores(self, weights: np.ndarray) -> np.ndarray:
        """Apply Ψᵀ."""
        scores = np.zeros((self.count, self.size))
        for kind, rows, matrix, _, _ in self.parts:
            scores[rows] = matrix @ weights[kind].reshape(-1, self.size)
        return scores.reshape(self.count, *self.shape[2:])

    def moments(self, tables: np.ndarray, *, squared: bool = False) -> np.ndarray:
        """Apply Ψ, or the same map with the squares of the whitened features."""
        moments = np.zeros((*self.shape[:2], self.size))
        tables = tables.reshape(self.count, self.size)
        for kind, rows, matrix, squares, _ in self.parts:
            moments[kind] = (squares if squared else matrix).T @ tables[rows]
        return moments.reshape(self.shape)

    def precondition(self, gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Divide by a curvature that is diagonal in the whitened features."""
        step = gradient / curvature
        for kind, _, _, _, basis in self.parts:
            if basis is not None:
                own, scale = (array[kind].reshape(-1, self.size) for array in (gradient, curvature))
                step[kind] = (basis @ (basis.T @ own / scale)).reshape(self.shape[1:])
        return step


def _alike(matrix: Tensor, types: np.ndarray) -> bool:
    return bool((types == types[0]).all() and not (matrix[1:] != matrix[:-1]).sum())
