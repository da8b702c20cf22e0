"""Other CRF libraries, run on dalcrf's tasks with the same features. Only their training is timed."""

from typing import NamedTuple


class Outcome(NamedTuple):
    """The seconds that training took, and named results: test metrics, and the peer's own figures."""

    seconds: float
    cpu_seconds: float
    metrics: dict[str, float]
