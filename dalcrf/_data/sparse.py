"""Sparse features as a pytree."""

from typing import Any, TypeAlias

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from dalcrf._data.arrays import as_floats, namespace
from dalcrf._data.memory import require_memory
from dalcrf._data.public import public
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.shapes import Tensor


@public()
class SparseRows(Pytree):
    """A sparse matrix whose rows are padded with zeros to one length, so that they move like dense rows."""

    columns: Int[Array, "rows entries"]
    values: Float[Array, "rows entries"]
    width: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.width

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.values)

    def widened(self, entries: int) -> "SparseRows":
        """Pad the rows to `entries` stored values."""
        if entries == self.values.shape[1]:
            return self
        widths = [(0, 0), (0, entries - self.values.shape[1])]
        return jax.tree.map(lambda array: namespace(array).pad(array, widths), self)

    def tocsr(self) -> scipy.sparse.csr_array:
        """Return the matrix in SciPy's form."""
        rows, slots = np.nonzero(self.values)
        values, columns = np.asarray(self.values), np.asarray(self.columns)
        return scipy.sparse.csr_array((values[rows, slots], (rows, columns[rows, slots])), self.shape)


Rows: TypeAlias = Tensor
"""Features with a row per clique: a dense matrix, or `SparseRows`."""


def from_scipy(matrix: Any, name: str) -> SparseRows:
    """Convert anything that `scipy.sparse.csr_array` takes."""
    matrix = scipy.sparse.csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    values = as_floats(matrix.data, name)
    lengths = np.diff(matrix.indptr)
    longest = int(lengths.max(initial=1))
    _require_room(len(lengths), longest, name)
    filled = np.arange(longest) < lengths[:, None]
    columns, padded = np.zeros(filled.shape, np.int32), np.zeros(filled.shape, values.dtype)
    columns[filled], padded[filled] = matrix.indices, values
    return SparseRows(columns, padded, matrix.shape[1])  # type: ignore[arg-type]


def stack_rows(parts: list[Rows], name: str) -> Rows:
    """Stack feature matrices of one width. The result is sparse if any part is."""
    xp = namespace(parts)
    if not any(isinstance(part, SparseRows) for part in parts):
        return xp.concatenate(parts)
    parts = [part if isinstance(part, SparseRows) else from_scipy(part, name) for part in parts]
    longest = max(part.values.shape[1] for part in parts)
    _require_room(sum(map(len, parts)), longest, name)
    return jax.tree.map(lambda *arrays: xp.concatenate(arrays), *(part.widened(longest) for part in parts))


def stored_values(features: Rows) -> Tensor:
    """Return the numbers that dense or sparse features store, one row per clique."""
    return features.values if isinstance(features, SparseRows) else features


def _require_room(rows: int, longest: int, name: str) -> None:
    require_memory(
        9 * rows * longest,
        f"Padding the {rows:,} sparse rows of {name} to the longest, which has {longest:,} entries,",
        "Drop entries from the longest rows.",
    )
