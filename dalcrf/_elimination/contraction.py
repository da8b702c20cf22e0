"""The contraction tree of an order, and the arithmetic of one step on two tables of logarithms.

Both operands of a step have four axes. The first is the node that it eliminates. The others hold the nodes
that both tables have, those of the smaller alone, and those of the larger alone. The members of a batch count
as one more node, which every table has.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import FORBIDDEN, Namespace, Tensor, constant, namespace

MEMBERS = -1
"""The node that stands for the members of a batch, and also its size in a shape."""

_PARTNERS = 24  # A table is added to one of so many of the smallest in its bucket.
_SMALLEST_MATRICES = 512  # With fewer multiplications, a matrix product costs more to call than it saves.

Scope = tuple[int, ...]
AddUp = Callable[[Tensor, Scope], Tensor]

_PIECE = 1 << 16  # NumPy adds the operands in pieces of so many entries, which stay in the cache.
_TINY = 1e-280  # Underflow takes nothing that matters from a sum above this.


class Operand(NamedTuple):
    """The number of a table, the transposition of its axes, and its four-axis shape after that."""

    table: int
    axes: tuple[int, ...]
    shape: tuple[int, ...]


class Step(NamedTuple):
    """Adds two tables, and eliminates a `node` unless that is None.

    Attributes:
        result: The number of the table that it makes.
        kept: The nodes on each of the result's three axes.
        shape: The lengths of those axes.
        matrices: Whether its sums are best taken as matrix products. The shared nodes then come first.
        entries: Those of the sum of the two tables, for one member.
    """

    operands: tuple[Operand, ...]
    node: int | None
    result: int
    kept: tuple[Scope, ...]
    shape: tuple[int, ...]
    matrices: bool
    entries: int


class Tree(NamedTuple):
    """Tables are numbered: the `leaves` factors, a table of one zero, and then each step's result.

    Attributes:
        sizes: Each node's number of labels.
        factors: The nodes of each factor. The nodes' own scores come first.
        order: The nodes, as they are eliminated.
        shapes: Each table's, with an axis for each node.
        stored: The entries that a member needs: the tables that a pass back reads, and working copies.
    """

    sizes: tuple[int, ...]
    factors: tuple[Scope, ...]
    order: Scope
    shapes: tuple[tuple[int, ...], ...]
    steps: tuple[Step, ...]
    stored: int

    @property
    def leaves(self) -> int:
        return len(self.factors)


def contraction_tree(factors: tuple[Scope, ...], labels: Scope, order: Scope, members: int) -> Tree:
    """Put each table in the bucket of its first node, and empty the buckets in order, small tables first."""
    sizes = (*labels, MEMBERS)
    place = {node: at for at, node in enumerate([*order, MEMBERS])}
    scopes = [(*scope, MEMBERS) for scope in (*factors, ())]
    zero = len(factors)
    buckets: list[list[tuple[int, int]]] = [[] for _ in place]
    steps = []

    def size(nodes: Iterable[int]) -> int:
        return abs(math.prod([sizes[node] for node in nodes]))

    def file(table: int) -> None:
        bucket = buckets[min(map(place.__getitem__, scopes[table]))]
        bisect.insort(bucket, (-size(scopes[table]), table))

    for table in range(zero):
        file(table)
    for node, bucket in zip(order, buckets, strict=False):
        while bucket:
            _, smallest = bucket.pop()
            tables = zero, smallest
            if bucket:
                scope = set(scopes[smallest])
                partner = min(
                    bucket[: -_PARTNERS - 1 : -1], key=lambda filed: size(scope.union(scopes[filed[1]]))
                )
                del bucket[bisect.bisect_left(bucket, partner)]
                tables = smallest, partner[1]
            step = _step(tables, scopes, size, None if bucket else node, members)
            steps.append(step)
            scopes.append(sum(step.kept, ()))
            file(step.result)
    shapes = tuple(tuple(sizes[node] for node in scope) for scope in scopes)
    entries = [*map(size, scopes)]
    read = [operand.table for step in steps if step.node is not None for operand in step.operands]
    return Tree(
        sizes=labels,
        factors=factors,
        order=order,
        shapes=shapes,
        steps=tuple(steps),
        stored=sum(entries[table] for table in read) + 4 * max(entries) + 4 * sum(entries[:zero]),
    )


def _step(
    tables: tuple[int, int], scopes: list[Scope], size: Callable[[Scope], int], node: int | None, members: int
) -> Step:
    """Lay out a step so that its last axis is long, since NumPy's inner loops run along that."""
    small = scopes[tables[0]]
    large = scopes[tables[1]]
    axes = [
        () if node is None else (node,),
        (*[v for v in large if v in small and v not in (node, MEMBERS)], MEMBERS),
        tuple([v for v in small if v not in large and v != node]),
        tuple([v for v in large if v not in small and v != node]),
    ]
    summed, shared, rows, columns = lengths = [*map(size, axes)]
    matrices = summed > 1 and rows > 1 and summed * rows * columns >= _SMALLEST_MATRICES
    lengths[1] = MEMBERS
    if not matrices and shared * members > columns:
        axes.append(axes.pop(1))
        lengths.append(lengths.pop(1))

    def operand(table: int) -> Operand:
        scope = scopes[table]
        order = [scope.index(v) for nodes in axes for v in nodes if v in scope]
        shape = [
            length if nodes and nodes[0] in scope else 1 for nodes, length in zip(axes, lengths, strict=True)
        ]
        return Operand(table, tuple(order), tuple(shape))

    return Step(
        operands=tuple(map(operand, tables)),
        node=node,
        result=len(scopes),
        kept=tuple(axes[1:]),
        shape=tuple(lengths[1:]),
        matrices=matrices,
        entries=summed * shared * rows * columns,
    )


def eliminate(xp: Namespace, step: Step, small: Tensor, large: Tensor, *, maximum: bool) -> Tensor:
    """Return log Σ exp(small + large) over the first axis, or the maximum."""
    if xp is np and step.matrices and not maximum and (matrices := _matrix_product(small, large)):
        with np.errstate(divide="ignore"):
            logs = np.log(matrices.product, out=matrices.product)
        for peak in matrices.peaks:
            logs += peak
        return logs

    def piece(small: Tensor, large: Tensor) -> list[Tensor]:
        if maximum:
            return [(small + large).max(0, keepdims=True)]
        _, total, peak = _softmax(xp, small + large)
        return [xp.log(total) + peak]

    return _in_pieces(xp, piece, [(1, *map(max, small.shape[1:], large.shape[1:]))], small, large)[0]


def marginalise(xp: Namespace, step: Step, small: Tensor, large: Tensor, marginal: Tensor) -> list[Tensor]:
    """Return the marginals of the operands of `eliminate`, given that of its result."""
    if xp is np and step.matrices and (matrices := _matrix_product(small, large)):
        left, right, product, _ = matrices
        ratio = np.divide(marginal[0], np.maximum(product, _TINY, out=product), out=product)
        small = left * (ratio @ right.mT)
        right *= left.mT @ ratio
        return [small.transpose(2, 0, 1), right.transpose(1, 0, 2)]

    def piece(small: Tensor, large: Tensor, marginal: Tensor) -> list[Tensor]:
        weights, total, _ = _softmax(xp, small + large)
        weights *= marginal / total
        return sum_to_operands(step, weights)

    return _in_pieces(xp, piece, [small.shape, large.shape], small, large, marginal)


def _sum(table: Tensor, axes: Scope) -> Tensor:
    return table.sum(axes, keepdims=True)


def sum_to_operands(step: Step, table: Tensor, add_up: AddUp = _sum) -> list[Tensor]:
    """Sum a table of four axes over those that each of a step's operands lacks."""
    sums = []
    for operand in step.operands:
        axes = tuple(axis for axis, length in enumerate(operand.shape) if length == 1 != table.shape[axis])
        sums.append(add_up(table, axes) if axes else table)
    return sums


def log_softmax(table: Tensor, axes: Scope) -> tuple[Tensor, Tensor]:
    """Take log Σ exp over some axes from a table. Return the rest, and that with its axes kept."""
    xp = namespace(table)
    peak = constant(table).max(axes, keepdims=True, initial=FORBIDDEN)
    below = table - peak
    total = xp.exp(below).sum(axes, keepdims=True)
    log_total = xp.log(xp.where(total > 0, total, 1))
    return below - log_total, peak + log_total


def _softmax(xp: Namespace, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return exp(scores - peak), its sum over the first axis, and the peak. NumPy overwrites the scores."""
    peak = scores.max(0, keepdims=True, initial=FORBIDDEN)
    if xp is np:
        scores -= peak
        weights = np.exp(scores, out=scores)
    else:
        peak = constant(peak)
        weights = xp.exp(scores - peak)
    total = weights.sum(0, keepdims=True)
    return weights, xp.where(total > 0, total, 1), peak


class _Product(NamedTuple):
    """exp(operand - its peak over the first axis) as two stacks of matrices, their product, and the peaks."""

    left: np.ndarray
    right: np.ndarray
    product: np.ndarray
    peaks: list[np.ndarray]


def _matrix_product(*operands: np.ndarray) -> _Product | None:
    """Multiply the exponentials, unless that loses an allowed entry to underflow."""
    peaks = [operand.max(0, initial=FORBIDDEN) for operand in operands]
    left, right = map(np.subtract, operands, peaks)
    left = np.exp(left, out=left)[..., 0].transpose(1, 2, 0)
    right = np.exp(right, out=right)[:, :, 0].transpose(1, 0, 2)
    product = left @ right
    if product.min() < _TINY:
        lowest = sum(
            (operand - peak).min(where=operand > FORBIDDEN / 2, initial=0)
            for operand, peak in zip(operands, peaks, strict=True)
        )
        if lowest < math.log(_TINY):
            return None
    return _Product(left, right, product, peaks)


def _in_pieces(
    xp: Namespace, function: Callable[..., list[Tensor]], shapes: list[tuple[int, ...]], *arrays: Tensor
) -> list[Tensor]:
    """Apply a function of arrays that broadcast. Its results add up along axes on which their shape is 1."""
    whole = [*map(max, arrays[0].shape, arrays[1].shape)]
    if xp is not np or math.prod(whole) <= _PIECE:
        return function(*arrays)

    # All axes but the first are cut, the last one least.
    room = _PIECE // whole[0]
    slices = [[slice(None)]]
    for length in whole[:0:-1]:
        stride = min(max(room, 1), length)
        slices.insert(1, [slice(first, first + stride) for first in range(0, length, stride)])
        room //= stride

    def piece(array: np.ndarray) -> np.ndarray:
        return array[
            *[cut if length > 1 else slice(None) for cut, length in zip(cuts, array.shape, strict=True)]
        ]

    results = [*map(np.zeros, shapes)]
    for cuts in itertools.product(*slices):  # noqa: B007
        for result, term in zip(map(piece, results), function(*map(piece, arrays)), strict=True):
            result += term
    return results
