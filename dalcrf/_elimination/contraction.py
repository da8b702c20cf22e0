"""The elimination of a node from two tables of logarithms, and the way back to their marginals."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import constant
from dalcrf._data.scores import FORBIDDEN
from dalcrf._data.shapes import Namespace, Tensor
from dalcrf._elimination.tree import Step

_PIECE = 1 << 16  # NumPy adds the operands in pieces of so many entries, which stay in the cache.
_TINY = 1e-280  # Underflow takes nothing that matters from a sum above this.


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


def sum_to_operands(step: Step, table: Tensor) -> list[Tensor]:
    """Sum a table of four axes over those that each of a step's operands lacks."""
    sums = []
    for operand in step.operands:
        axes = tuple(axis for axis, length in enumerate(operand.shape) if length == 1 != table.shape[axis])
        sums.append(table.sum(axes, keepdims=True) if axes else table)
    return sums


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
