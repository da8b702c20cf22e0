"""The orders in which the writers of UAI files lay out a table's entries."""

import re
from typing import NamedTuple

import numpy as np

ORDERS = ("uai", "pgmpy", "pyagrum")
_VARIABLES = re.compile(r"\{\d+(, \d+)*\}")


class WrittenTable(NamedTuple):
    """A factor as a file has it.

    Attributes:
        scope: Its variables. In a BAYES file the last is the child.
        scores: Its logarithms, read as if the last variable changed fastest.
        scope_comment: What follows its variables. pyAgrum names the child there.
        table_comment: What follows its size. pyAgrum lists MARKOV variables there, the fastest first.
    """

    scope: tuple[int, ...]
    scores: np.ndarray
    scope_comment: str | None
    table_comment: str | None

    def listed_axes(self) -> list[int] | None:
        """Return the axes in the order of pyAgrum's comment, if there is one."""
        if not _VARIABLES.fullmatch(comment := self.table_comment or ""):
            return None
        listed = [int(variable) for variable in comment.strip("{}").split(",")]
        return [*map(self.scope.index, listed)] if sorted(listed) == sorted(self.scope) else None

    def read_as(self, order: str, bayes: bool) -> np.ndarray:
        """Return the scores with an axis for each variable of the scope."""
        slowest_first = list(range(len(self.scope)))
        if order == "pgmpy" and bayes:
            slowest_first.reverse()
        elif order == "pyagrum" and bayes:
            slowest_first[:-1] = slowest_first[-2::-1]
        elif order == "pyagrum" and len(self.scope) > 1:
            if (listed := self.listed_axes()) is None:
                raise ValueError(f"The table over {list(self.scope)} lacks pyAgrum's comment on its order.")
            slowest_first = listed[::-1]
        written = self.scores.reshape([self.scores.shape[axis] for axis in slowest_first])
        return written.transpose(np.argsort(slowest_first).tolist())


def rearranged(tables: list[WrittenTable], order: str | None, *, bayes: bool, name: str) -> list[np.ndarray]:
    """Read the tables in an order. With none given that is "uai", unless the file shows another writer."""
    if order is None and (sign := _other_writer(tables, bayes)):
        writer, reason = sign
        raise ValueError(
            f"{name} may not be in the UAI order: {reason}. Pass order={writer!r} to read it so, or "
            "order='uai' to have the last variable change fastest."
        )
    return [table.read_as(order or "uai", bayes) for table in tables]


def _other_writer(tables: list[WrittenTable], bayes: bool) -> tuple[str, str] | None:
    joint = [table for table in tables if len(table.scope) > 1]

    def normalised(order: str) -> bool:
        sums = (np.exp(table.read_as(order, bayes).clip(max=1)).sum(-1) for table in joint)
        return all(abs(own - 1).max() < 0.02 for own in sums)

    if bayes and not normalised("uai") and normalised("pgmpy"):
        return "pgmpy", "its tables sum to 1 only with the child first"
    if (
        bayes
        and all(table.scope_comment for table in tables)
        and any(len(table.scope) > 2 for table in joint)
    ):
        return "pyagrum", "it has a comment after each factor, like pyAgrum's, whose first parent is fastest"
    if not bayes and any(table.listed_axes() for table in joint):
        return "pyagrum", "it has pyAgrum's comments, which give each table an order of its own"
    return None
