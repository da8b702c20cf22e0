"""Small groups of factors, joined. Each group costs a second to compile, and a network may have forty.

Tables are widened with zeros. That changes nothing, since each node forbids the labels past a table's end.
"""

import math
from collections.abc import Sequence

import numpy as np

from dalcrf._data.arrays import namespace
from dalcrf._data.factors import Learned
from dalcrf._data.shapes import Tensor
from dalcrf._kernels.pair_scores import Tabled
from dalcrf._method.task import Task

_FEW_ENTRIES = 1 << 20  # The most that a bundle of several groups may have.


def bundled(task: Task) -> Task:
    """Return an inference task with one group of factors for each bundle."""
    factors = []
    offsets = [task.offsets[0]]
    for bundle in _bundles(task):
        nodes = _joined([task.graph.factors[index].nodes for index in bundle], 0)
        factors.append(Learned._assemble(nodes=nodes, features=np.zeros((len(nodes), 0), task.weight.dtype)))
        offsets.append(task.offsets[1 + bundle[0]] if len(bundle) == 1 else _widened_tables(task, bundle))
    return task.replace(graph=task.graph.replace(factors=tuple(factors)), offsets=tuple(offsets))


def rows_by_bundle(task: Task, groups: Sequence[Tensor]) -> list[Tensor]:
    """Join arrays that have a row for each factor of each group."""
    return [_joined([groups[index] for index in bundle], 0) for bundle in _bundles(task)]


def rows_by_group(task: Task, bundles: Sequence[Tensor]) -> list[Tensor]:
    """Undo `rows_by_bundle`, and drop any further rows."""
    groups = {}
    for bundle, rows in zip(_bundles(task), bundles, strict=True):
        for index in bundle:
            count = len(task.graph.factors[index].nodes)
            groups[index] = rows[:count]
            rows = rows[count:]
    return [groups[index] for index in sorted(groups)]


def tables_by_group(task: Task, bundles: Sequence[Tensor]) -> list[Tensor]:
    """Return each group's tables in their own shape, with the clique axis first."""
    groups = zip(rows_by_group(task, bundles), _shapes(task), strict=True)
    return [tables[:, *map(slice, shape)] for tables, shape in groups]


def _bundles(task: Task) -> list[list[int]]:
    """Put each group with the first others of as many nodes that have room for it."""
    shapes = _shapes(task)
    counts = [len(group.nodes) for group in task.graph.factors]

    def fits(bundle: list[int]) -> bool:
        if len({len(shapes[index]) for index in bundle}) > 1:
            return False
        entries = math.prod(_widest(shapes, bundle))
        return entries * sum(counts[index] for index in bundle) <= _FEW_ENTRIES

    bundles: list[list[int]] = []
    for index in range(len(shapes)):
        if bundle := next((bundle for bundle in bundles if fits([*bundle, index])), None):
            bundle.append(index)
        else:
            bundles.append([index])
    return bundles


def _widened_tables(task: Task, bundle: list[int]) -> Tabled:
    xp = namespace(task.offsets)
    shapes = _shapes(task)
    widest = _widest(shapes, bundle)
    parts = []
    for index in bundle:
        count = len(task.graph.factors[index].nodes)
        tables = xp.broadcast_to(task.offsets[1 + index].tables(), (*shapes[index], count))
        parts.append(xp.pad(tables, [(0, more) for more in np.subtract((*widest, count), tables.shape)]))
    return Tabled(_joined(parts, -1))


def _shapes(task: Task) -> list[tuple[int, ...]]:
    return [shape[2:] for shape in task.weight_shapes()[2:]]


def _widest(shapes: list[tuple[int, ...]], bundle: list[int]) -> tuple[int, ...]:
    return tuple(max(lengths) for lengths in zip(*(shapes[index] for index in bundle), strict=True))


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return namespace(parts).concatenate(parts, axis)
