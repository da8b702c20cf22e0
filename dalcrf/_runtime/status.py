"""Why a solve stopped."""

import enum

from dalcrf._data.public import public

RUNNING = -1


@public()
class Status(enum.IntEnum):
    """Why a solve stopped. It equals its integer code, which is what a traced result holds, and its text.

    A status hashes as its integer, so to look one up in a set or dict of texts, use `str(status)`.

    Example:
        >>> str(Status.OUT_OF_EPOCHS), Status.CONVERGED == "converged"
        ('out of epochs', True)
        >>> str(Status.CONVERGED) in {"converged", "stalled"}
        True
    """

    CONVERGED = 0
    OUT_OF_EPOCHS = 1
    STALLED = 2
    NON_FINITE = 3
    INFEASIBLE = 4
    INVALID = 5

    def __str__(self) -> str:
        return self.name.lower().replace("non_", "non-").replace("_", " ")

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __eq__(self, other: object) -> bool:
        return str(self) == other if isinstance(other, str) else int(self).__eq__(other)

    def __ne__(self, other: object) -> bool:
        return str(self) != other if isinstance(other, str) else int(self).__ne__(other)

    __hash__ = int.__hash__
