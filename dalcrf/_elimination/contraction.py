"""One step on two operands, which hold logarithms, and the way back from its marginal to theirs."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dalcrf._data.shapes import FORBIDDEN, Namespace, Tensor, constant
from dalcrf._elimination.tree import Step

_PIECE = 1 << 16  # NumPy adds the operands in pieces of so many entries, which stay in the cache.
_TINY = 1e-280  # Underflow takes nothing that matters from a sum above this.


def eliminate(xp: Namespace, step: Step, small: Tensor, large: Tensor, *, maximum: bool) -> Tensor:
    """Return log Σ exp(small + large) over the first axis, or the maximum."""
    if step.node is None:
        return small + large
    if xp is np and step.matrices and not maximum and (found := _matrix_product(small, large)):
        with np.errstate(divide="ignore"):
            logs = np.log(found.product, out=found.product)
        logs += found.peaks[0]
        logs += found.peaks[1]
        return logs

    def piece(small: Tensor, large: Tensor) -> tuple[Tensor]:
        if maximum:
            return ((small + large).max(0, keepdims=True),)
        _, total, peak = _softmax(xp, small + large)
        return (xp.log(total) + peak,)

    return _in_pieces(xp, piece, [(1, *map(max, small.shape[1:], large.shape[1:]))], small, large)[0]


def marginalise(
    xp: Namespace, step: Step, operands: tuple[Tensor, Tensor] | None, marginal: Tensor
) -> tuple[Tensor, ...]:
    """Return the marginals of a step's operands, which are needed only if it eliminates a node."""
    shapes = [own.shape for own in step.operands]
    marginal = marginal.reshape(1, *step.shape)
    if operands is None:
        return tuple(_sum_to(marginal, shape) for shape in shapes)
    if xp is np and step.matrices and (found := _matrix_product(*operands)):
        ratio = np.divide(marginal[0], np.maximum(found.product, _TINY, out=found.product), out=found.product)
        small = found.small * (ratio @ found.large.mT)
        large = found.large
        large *= found.small.mT @ ratio
        return small.transpose(2, 0, 1), large.transpose(1, 0, 2)

    def piece(small: Tensor, large: Tensor, marginal: Tensor) -> tuple[Tensor, ...]:
        weights, total, _ = _softmax(xp, small + large)
        weights *= marginal / total
        return tuple(_sum_to(weights, shape) for shape in shapes)

    return _in_pieces(xp, piece, [own.shape for own in operands], *operands, marginal)


def _softmax(xp: Namespace, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return exp(scores - peak), its sum over the first axis, and the peak. NumPy overwrites the scores."""
    peak = scores.max(0, keepdims=True, initial=FORBIDDEN)
    scores -= (peak := peak if xp is np else constant(peak))
    weights = np.exp(scores, out=scores) if xp is np else xp.exp(scores)
    total = weights.sum(0, keepdims=True)
    return weights, xp.where(total > 0, total, 1), peak


def _sum_to(table: Tensor, shape: tuple[int, ...]) -> Tensor:
    axes = tuple(axis for axis, length in enumerate(shape) if length == 1 != table.shape[axis])
    return table.sum(axes, keepdims=True) if axes else table


class _Product(NamedTuple):
    """exp(operand - its peak over the first axis) as two stacks of matrices, their product, and the peaks."""

    small: np.ndarray
    large: np.ndarray
    product: np.ndarray
    peaks: list[np.ndarray]


def _matrix_product(*operands: np.ndarray) -> _Product | None:
    """Multiply the exponentials, unless that loses an allowed entry to underflow."""
    peaks = [own.max(0, initial=FORBIDDEN) for own in operands]
    small, large = (np.subtract(own, peak) for own, peak in zip(operands, peaks, strict=True))
    small = np.exp(small, out=small)[..., 0].transpose(1, 2, 0)
    large = np.exp(large, out=large)[:, :, 0].transpose(1, 0, 2)
    product = small @ large
    if product.min() < _TINY:
        lowest = (
            (own - peak).min(where=own > FORBIDDEN / 2, initial=0)
            for own, peak in zip(operands, peaks, strict=True)
        )
        if sum(lowest) < math.log(_TINY):
            return None
    return _Product(small, large, product, peaks)


def _in_pieces(
    xp: Namespace, function: Callable[..., tuple[Tensor, ...]], shapes: list[tuple[int, ...]], *arrays: Tensor
) -> tuple[Tensor, ...]:
    """Apply a function of arrays that broadcast. Its results add up along axes on which their shape is 1."""
    whole = tuple(map(max, arrays[0].shape, arrays[1].shape))
    if xp is not np or math.prod(whole) <= _PIECE:
        return function(*arrays)

    def part(array: np.ndarray, cuts: tuple[slice, ...]) -> np.ndarray:
        return array[
            tuple(cut if length > 1 else slice(None) for cut, length in zip(cuts, array.shape, strict=True))
        ]

    results = tuple(np.zeros(shape) for shape in shapes)
    for cuts in _cuts(whole):
        for result, found in zip(results, function(*(part(array, cuts) for array in arrays)), strict=True):
            part(result, cuts)[...] += found
    return results


def _cuts(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Cut all axes but the first into pieces, the last one least."""
    room = _PIECE // shape[0]
    axes = []
    for length in shape[:0:-1]:
        stride = min(max(room, 1), length)
        axes.append([slice(first, first + stride) for first in range(0, length, stride)])
        room //= stride
    return itertools.product([slice(None)], *axes[::-1])
