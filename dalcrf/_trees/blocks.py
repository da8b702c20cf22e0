"""Loops over a `TreeProblem`'s blocks and features: in Python for NumPy, and otherwise compiled."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from dalcrf._data.arrays import namespace
from dalcrf._data.shapes import Seed, Tensor, Weights
from dalcrf._kernels.sweeps import scan_blocks, sweep, take
from dalcrf._trees.problem import Examples, TreeProblem

Held = TypeVar("Held")
Made = TypeVar("Made")
Carry = TypeVar("Carry")

_PIECE = 1 << 16


def visit_blocks(
    problem: TreeProblem,
    visit: Callable[[Examples, Held, Carry], tuple[Made, Carry]],
    held: Held,
    carry: Carry,
) -> tuple[Made, Carry]:
    """Visit each block with its part of `held`, which may be None. Return what each made, and the carry."""
    if not isinstance(problem.blocks, list):
        carry, made = scan_blocks(
            lambda carry, block: visit(*block, carry)[::-1], carry, (problem.blocks, held)
        )
        return made, carry
    parts = []
    for index, examples in enumerate(problem.blocks):
        part, carry = visit(examples, held and held[index], carry)  # type: ignore[index]
        parts.append(part)
    return parts, carry  # type: ignore[return-value]


def update_blocks(
    problem: TreeProblem,
    update: Callable[[Examples, Held, Carry], tuple[Held, Carry]],
    held: Held,
    carry: Carry,
    seed: Seed,
) -> tuple[Held, Carry]:
    """Replace each block's part of `held`, in random order."""
    if not isinstance(blocks := problem.blocks, list):
        return sweep(lambda index, *rest: update(take(blocks, index), *rest), held, carry, seed[0] ^ seed[1])
    for index in np.random.default_rng(seed.tolist()).permutation(len(blocks)):
        held[index], carry = update(blocks[index], held[index], carry)  # type: ignore[index]
    return held, carry


def by_features(
    function: Callable[..., tuple[Tensor, Sequence[Weights]]], *arrays: Weights
) -> tuple[Tensor, Sequence[Weights]]:
    """Apply a function that treats each feature alone, and returns a sum and new values for the first arrays.

    NumPy takes a few features at a time, so that its temporaries stay small, and overwrites those arrays.
    """
    if namespace(arrays) is not np:
        return function(*arrays)
    types, width, labels = arrays[0][0].shape
    stride = max(_PIECE // (types * labels), 1)
    total = 0
    for first in range(0, max(width, 1), stride):
        cuts = slice(first, first + stride), slice(0 if first else None)  # The edges go with the first.
        views = [tuple(part[:, cut] for part, cut in zip(own, cuts, strict=True)) for own in arrays]
        found, new = function(*views)
        total += found
        for view, values in zip(itertools.chain(*views), itertools.chain(*new), strict=False):
            view[...] = values
    return total, arrays[: len(new)]
