"""Small groups of factors, joined. Each group costs a second to compile, and a network may have forty.

Tables are widened with zeros. That changes nothing, since each node forbids the labels past a table's end.
"""

import math
from collections.abc import Sequence

import numpy as np

from dalcrf._data.arrays import Tensor, namespace
from dalcrf._method.pair_scores import Tabled
from dalcrf._planning.task import Group, Task

_FEW_ENTRIES = 1 << 20  # The most that a bundle of several groups may have.

Bundles = tuple[tuple[int, ...], ...]
"""The places among a task's groups of those that are joined. The edges stay alone, and first."""


def choose_bundles(task: Task) -> Bundles:
    """Put each group of factors with the first others of as many nodes that have room for it."""

    def fits(bundle: list[int]) -> bool:
        groups = [task.groups[place] for place in bundle]
        alike = len(groups[0].table) == len(groups[-1].table)
        return alike and math.prod(_widest(groups)) * sum(map(len, groups)) <= _FEW_ENTRIES

    bundles: list[list[int]] = []
    for place in range(1, len(task.groups)):
        for bundle in bundles:
            if fits([*bundle, place]):
                bundle.append(place)
                break
        else:
            bundles.append([place])
    return (0,), *map(tuple, bundles)


def bundled(task: Task, bundles: Bundles) -> Task:
    """Return an inference task with one group for each bundle."""

    def joined(groups: list[Group]) -> Group:
        if len(groups) == 1:
            return groups[0]
        xp = namespace(groups)
        tables = []
        for group in groups:
            spare = [(0, more) for more in np.subtract(_widest(groups), group.table)]
            tables.append(
                xp.pad(xp.broadcast_to(group.scores.tables(), (*group.table, len(group))), [*spare, (0, 0)])
            )
        nodes = [group.nodes for group in groups]
        return Group.of_scores(
            namespace(nodes).concatenate(nodes), Tabled(xp.concatenate(tables, -1)), task.weight
        )

    groups = (joined([task.groups[place] for place in bundle]) for bundle in bundles)
    return task.replace(cliques=(task.cliques[0], *groups))


def rows_by_group(task: Task, bundles: Bundles, by_bundle: Sequence[Tensor]) -> list[Tensor]:
    """Split arrays that have a row for each clique of each bundle, and drop any further rows."""
    by_group = {}
    for bundle, rows in zip(bundles, by_bundle, strict=False):
        for place in bundle:
            count = len(task.groups[place])
            by_group[place] = rows[:count]
            rows = rows[count:]
    return [by_group[place] for place in sorted(by_group)]


def _widest(groups: list[Group]) -> list[int]:
    return np.max([group.table for group in groups], 0).tolist()
