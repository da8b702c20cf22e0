"""Sparse features as a pytree."""

from typing import Any, TypeAlias

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from dalcrf._data.arrays import as_floats, is_traced, namespace, take_rows
from dalcrf._data.memory import require_memory
from dalcrf._data.pytree import Pytree, public, static
from dalcrf._data.shapes import Tensor

# Rows are all padded to the longest unless that takes this many entries, and this many for each non-zero.
_MANY, _WASTE = 1 << 20, 2
_PIECE_COST = 4  # Of a piece of a long row, in rows.


@public()
class Overflow(Pytree):
    """What does not fit in the rows of `SparseRows`, cut into pieces.

    Attributes:
        owners: The row of each piece, in increasing order.
        most: The largest number of pieces that a row has.
    """

    columns: Int[Array, "pieces entries"]
    values: Float[Array, "pieces entries"]
    owners: Int[Array, " pieces"]
    most: int = static()

    def spans(self, rows: int) -> tuple[Tensor, Tensor]:
        """Give each row its first piece, and its number of pieces."""
        xp = namespace(self)
        bounds = xp.searchsorted(self.owners, np.arange(rows + 1, dtype=np.int32)).astype(np.int32)
        return bounds[:-1], xp.diff(bounds)


@public()
class SparseRows(Pytree):
    """A sparse matrix whose rows are padded with zeros to one length, so that they move like dense rows.

    Where a few rows are far longer than the others, they go on in the `overflow`.
    """

    columns: Int[Array, "rows entries"]
    values: Float[Array, "rows entries"]
    width: int = static()
    overflow: Overflow | None = None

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
        xp = namespace(self)
        widths = [(0, 0), (0, entries - self.values.shape[1])]
        return self.replace(columns=xp.pad(self.columns, widths), values=xp.pad(self.values, widths))

    def tocsr(self) -> scipy.sparse.csr_array:
        """Return the matrix in SciPy's form."""

        def matrix(part: SparseRows | Overflow) -> scipy.sparse.csr_array:
            rows, entries = part.values.shape
            starts = np.arange(rows + 1) * entries
            stored = scipy.sparse.csr_array(
                (np.array(part.values).ravel(), np.array(part.columns).ravel(), starts), (rows, self.width)
            )
            stored.eliminate_zeros()
            return stored

        if self.overflow is None:
            return matrix(self)
        pieces = matrix(self.overflow).tocoo()
        rows = np.asarray(self.overflow.owners)[pieces.row]
        return matrix(self) + scipy.sparse.csr_array((pieces.data, (rows, pieces.col)), self.shape)


Rows: TypeAlias = Tensor
"""Features with a row per clique: a dense matrix, or `SparseRows`."""


def from_scipy(matrix: Any, name: str) -> SparseRows:
    """Convert anything that `scipy.sparse.csr_array` takes."""
    matrix = scipy.sparse.csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    values = as_floats(matrix.data, name)
    lengths = np.diff(matrix.indptr)
    rows = len(lengths)
    length = _row_length(lengths)
    pieces = np.maximum(-(-lengths // length), 1)
    _require_room(int(pieces.sum()), length, name)
    first = np.cumsum(pieces) - pieces
    owners = np.repeat(np.arange(rows, dtype=np.int32), pieces)
    before = length * (np.arange(len(owners)) - first[owners])
    filled = np.arange(length) < (lengths[owners] - before)[:, None]
    columns = np.zeros(filled.shape, np.int32)
    padded = np.zeros(filled.shape, values.dtype)
    columns[filled] = matrix.indices
    padded[filled] = values
    if len(owners) == rows:
        return SparseRows(columns, padded, matrix.shape[1])  # type: ignore[arg-type]
    later = before > 0
    overflow = Overflow(columns[later], padded[later], owners[later], int(pieces.max()) - 1)  # type: ignore[arg-type]
    return SparseRows(columns[first], padded[first], matrix.shape[1], overflow)  # type: ignore[arg-type]


def stack_rows(parts: list[Rows], name: str) -> Rows:
    """Stack feature matrices of one width. The result is sparse if any part is."""
    xp = namespace(parts)
    if not any(isinstance(part, SparseRows) for part in parts):
        return xp.concatenate(parts)
    parts = [part if isinstance(part, SparseRows) else from_scipy(part, name) for part in parts]
    starts = np.cumsum([0, *map(len, parts)])
    longest = max(part.values.shape[1] for part in parts)
    wasteful = starts[-1] * longest > max(_MANY, _WASTE * sum(part.values.size for part in parts))
    if not is_traced(parts) and (wasteful or any(map(overflow_of, parts))):
        return from_scipy(scipy.sparse.vstack([part.tocsr() for part in parts]), name)
    parts = [without_overflow(part) for part in parts]
    longest = max(part.values.shape[1] for part in parts)
    _require_room(int(starts[-1]), longest, name)
    return jax.tree.map(lambda *arrays: xp.concatenate(arrays), *(part.widened(longest) for part in parts))


def stored_values(features: Rows) -> Tensor:
    """Return the numbers that dense or sparse features store in one row per clique, without any overflow."""
    return features.values if isinstance(features, SparseRows) else features


def overflow_of(features: Rows) -> Overflow | None:
    """Return the overflow of dense or sparse features, if they have any."""
    return features.overflow if isinstance(features, SparseRows) else None


def without_overflow(features: Rows) -> Rows:
    """Pad all rows to the longest, for code that takes them one at a time."""
    if (overflow := overflow_of(features)) is None:
        return features
    _require_room(
        len(features), features.values.shape[1] + overflow.most * overflow.values.shape[1], "features"
    )
    xp = namespace(features)
    first, count = overflow.spans(len(features))
    rank = np.arange(overflow.most)
    pieces = xp.where(rank < count[:, None], first[:, None] + rank, len(overflow.owners))

    def joined(own: Tensor, more: Tensor) -> Tensor:
        return xp.concatenate([own, take_rows(more, pieces, 0).reshape(len(own), -1)], 1)

    columns = joined(features.columns, overflow.columns)
    values = joined(features.values, overflow.values)
    return SparseRows(columns, values, features.width)


def _row_length(lengths: np.ndarray) -> int:
    """Choose the number of entries in a row."""
    longest = int(lengths.max(initial=1))
    if len(lengths) * longest <= max(_MANY, _WASTE * int(lengths.sum())):
        return longest
    distinct, counts = np.unique(lengths, return_counts=True)
    choices = np.unique(np.append(np.quantile(lengths, np.linspace(0, 1, 33), method="higher"), [4]).clip(1))
    pieces = np.maximum(-(-distinct // choices[:, None]) - 1, 0) @ counts
    return int(choices[np.argmin(choices * (len(lengths) + _PIECE_COST * pieces.astype(float)))])


def _require_room(rows: int, length: int, name: str) -> None:
    require_memory(
        9 * rows * length,
        f"Padding the {rows:,} sparse rows of {name} to {length:,} entries",
        "Drop entries from the longest rows.",
        on_host=True,
    )
