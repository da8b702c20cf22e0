"""The contraction tree of an order: which two tables each step adds, and how it lays them out.

Both operands of a step have four axes. The first is the node that it eliminates. The others hold the nodes
that both tables have, those of the smaller alone, and those of the larger alone. The members of a batch count
as one more node, which every table has.
"""

import bisect
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

MEMBERS = -1
"""The node that stands for the members of a batch, and also its size in a shape."""

_PARTNERS = 24  # A table is added to one of so many of the smallest in its bucket.
_SMALLEST_MATRICES = 512  # With fewer multiplications, a matrix product costs more to call than it saves.

Scope = tuple[int, ...]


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
        sizes: Each node's number of labels, and last `MEMBERS`.
        shapes: Each table's, with an axis for each node.
    """

    sizes: tuple[int, ...]
    leaves: int
    shapes: tuple[tuple[int, ...], ...]
    steps: tuple[Step, ...]

    def stored(self) -> int:
        """Count the entries that a member needs: the tables that a pass back reads, and working copies."""
        read = [operand.table for step in self.steps if step.node is not None for operand in step.operands]
        entries = [-math.prod(shape) for shape in self.shapes]
        return sum(entries[table] for table in read) + 4 * max(entries) + 4 * sum(entries[: self.leaves])


def contraction_tree(factors: list[Scope], labels: list[int], order: list[int], members: int) -> Tree:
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
    return Tree(sizes=sizes, leaves=zero, shapes=shapes, steps=tuple(steps))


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
