"""Loops over a `TreeProblem`'s blocks: in Python for a list of them, and compiled for a stack."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from dalcrf._data.shapes import Seed
from dalcrf._kernels.sweeps import scan_blocks, sweep, take
from dalcrf._trees.problem import Examples, TreeProblem

Held = TypeVar("Held")
Made = TypeVar("Made")
Carry = TypeVar("Carry")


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
