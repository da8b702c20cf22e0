"""Sparse features as a pytree."""

from typing import Any, TypeAlias

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from dalcrf._data.arrays import Tensor, as_floats, namespace, pad_lanes, take_rows
from dalcrf._data.memory import require_memory
from dalcrf._data.pytree import Pytree, public, static

# Rows are all padded to the longest unless that takes this many entries, and this many for each non-zero.
_MANY = 1 << 20
_WASTE = 2
_PIECE_COST = 4  # A piece of a long row costs as much as so many rows.


@public()
class Overflow(Pytree):
    """What does not fit in the rows of `SparseRows`, cut into pieces.

    Attributes:
        owners: The row of each piece, in increasing order.
        most: The largest number of pieces that a row has.
    """

    columns: Int[Tensor, "pieces entries"]
    values: Float[Tensor, "pieces entries"]
    owners: Int[Tensor, " pieces"]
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

    columns: Int[Tensor, "rows entries"]
    values: Float[Tensor, "rows entries"]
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
        return self.replace(columns=pad_lanes(self.columns, entries), values=pad_lanes(self.values, entries))

    def tocsr(self) -> scipy.sparse.csr_array:
        """Return the matrix in SciPy's form."""

        def matrix(padded: SparseRows | Overflow) -> scipy.sparse.csr_array:
            rows, entries = padded.values.shape
            starts = np.arange(rows + 1) * entries
            stored = scipy.sparse.csr_array(
                (np.array(padded.values).ravel(), np.array(padded.columns).ravel(), starts),
                (rows, self.width),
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
    sparse = SparseRows(columns=columns, values=padded, width=matrix.shape[1])
    if len(owners) == rows:
        return sparse
    later = before > 0
    most = int(pieces.max()) - 1
    overflow = Overflow(columns=columns[later], values=padded[later], owners=owners[later], most=most)
    return sparse.replace(columns=columns[first], values=padded[first], overflow=overflow)


def stack_rows(matrices: list[Rows], name: str) -> Rows:
    """Stack feature matrices of one width. The result is sparse if any of them is."""
    xp = namespace(matrices)
    if not any(isinstance(rows, SparseRows) for rows in matrices):
        return xp.concatenate(matrices)
    matrices = [rows if isinstance(rows, SparseRows) else from_scipy(rows, name) for rows in matrices]
    lengths = np.repeat([rows.values.shape[1] for rows in matrices], [*map(len, matrices)])
    if xp is np and (_is_wasteful(lengths) or any(map(overflow_of, matrices))):
        return from_scipy(scipy.sparse.vstack([rows.tocsr() for rows in matrices]), name)
    matrices = [*map(without_overflow, matrices)]
    longest = max(rows.values.shape[1] for rows in matrices)
    _require_room(len(lengths), longest, name)
    return jax.tree.map(lambda *arrays: xp.concatenate(arrays), *(rows.widened(longest) for rows in matrices))


def stored_values(features: Rows) -> Tensor:
    """Return the numbers that dense or sparse features store in one row per clique, without any overflow."""
    return features.values if isinstance(features, SparseRows) else features


def overflow_of(features: Rows) -> Overflow | None:
    """Return the overflow of dense or sparse features, if they have any."""
    return features.overflow if isinstance(features, SparseRows) else None


def without_overflow(features: Rows) -> Rows:
    """Pad all rows to the longest, for code that takes them one at a time."""
    overflow = overflow_of(features)
    if overflow is None:
        return features
    _require_room(
        len(features), features.values.shape[1] + overflow.most * overflow.values.shape[1], "features"
    )
    xp = namespace(features)
    first, count = overflow.spans(len(features))
    rank = np.arange(overflow.most)
    pieces = xp.where(rank < count[:, None], first[:, None] + rank, len(overflow.owners))

    def joined(start: Tensor, rest: Tensor) -> Tensor:
        return xp.hstack([start, take_rows(rest, pieces, 0).reshape(len(start), -1)])

    columns = joined(features.columns, overflow.columns)
    return SparseRows(columns=columns, values=joined(features.values, overflow.values), width=features.width)


def _is_wasteful(lengths: np.ndarray) -> bool:
    """Say whether padding rows of these lengths to the longest would take too many entries."""
    return len(lengths) * int(lengths.max(initial=1)) > max(_MANY, _WASTE * lengths.sum())


def _row_length(lengths: np.ndarray) -> int:
    """Choose the number of entries in a row."""
    if not _is_wasteful(lengths):
        return int(lengths.max(initial=1))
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
