"""One search and one stopping rule for dalcrf and its peers, and the noise in a difference of test scores."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

_PATIENCE, _GAIN = 3, 0.001


class Choice(NamedTuple):
    """A strength of regularisation, the passes to take, and their score on held-out data."""

    strength: float
    passes: int
    score: float


def stop(scores: Iterable[float]) -> tuple[int, float]:
    """Read a score a pass until three in a row gain under 0.001. Return the last to gain, and its score."""
    best = 0, -np.inf
    for count, score in enumerate(scores, 1):
        if score >= best[1] + _GAIN:
            best = count, score
        elif count >= best[0] + _PATIENCE:
            break
    return best


def search(scores: Callable[[float], Iterable[float]]) -> Choice:
    """Move the strength from 1 by factors of 10, up or else down, while the score at `stop` rises."""
    trial, power = functools.cache(lambda power: Choice(10.0**power, *stop(scores(10.0**power)))), 0
    for step in (1, -1):
        while trial(power + step).score > trial(power).score:
            power += step
    return trial(power)


def lead(ours: Sequence[float], theirs: Sequence[float], sizes: Sequence[int]) -> tuple[float, float]:
    """Bound our lead in accuracy, with 95% confidence, by resampling the examples.

    Args:
        ours: How many nodes of each example we label right.
        theirs: Likewise, for the peer.
        sizes: How many nodes each has.
    """
    drawn = np.random.default_rng(0).integers(len(sizes), size=(2000, len(sizes)))
    leads = np.subtract(ours, theirs, dtype=float)[drawn].sum(1) / np.asarray(sizes)[drawn].sum(1)
    return tuple(np.quantile(leads, [0.025, 0.975]).tolist())
