"""Partitioning cliques into equal blocks, and collecting them again."""

import math
from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import namespace, pad_rows, take_rows
from dalcrf._data.public import public
from dalcrf._data.shapes import Tensor


@public()
class Blocks(NamedTuple):
    """A fixed shuffle of `cliques` cliques into `number` blocks of `size` slots each.

    Runs of `run` consecutive cliques go to the blocks in turn, each round starting at a pseudo-random block.
    Every block is then a fair sample of the graph, whatever period its order has, while neighbours stay
    close in memory: looking up nodes at random costs more than the rest of an edge's step.

    After them come `spare` empty blocks, which give problems of many sizes one shape. Loops skip them.
    """

    cliques: int
    number: int
    size: int
    run: int
    spare: int | None = None

    @classmethod
    def of(cls, cliques: int, number: int = 1) -> "Blocks":
        """Cut `cliques` cliques into at most `number` blocks. There is always at least one slot."""
        size = max(-(-cliques // number), 1)
        # Many blocks mean that the nodes have outgrown the cache, and then runs are as long as they can be.
        longest = 64 if number >= 64 and size >= 512 else 32 if size >= 1024 else 16 if size >= 512 else 8
        run = 1 if number == 1 or size < 128 else longest
        if run > 1:
            size = (-(-size // run) | 1) * run  # An odd multiple, so that rows do not collide in the cache.
        return cls(cliques, max(-(-cliques // size), 1), size, run)

    def partition(self, array: Tensor, fill: float = 0) -> Tensor:
        """Turn [cliques, ...] into [blocks, ..., slots], with `fill` in the spare slots."""
        xp = namespace(array)
        blocks = self.number + (self.spare or 0)
        if self.cliques == 0:
            return xp.full((blocks, *array.shape[1:], self.size), fill, array.dtype)
        if self.number == 1:
            return xp.moveaxis(
                pad_rows(array, blocks * self.size, fill).reshape(blocks, self.size, *array.shape[1:]), 1, -1
            )
        rounds = xp.arange(self.size // self.run, dtype=np.int32)
        turns = (xp.arange(self.number, dtype=np.int32)[:, None] - self._first_block(rounds)) % self.number
        source = (rounds * self.number + turns)[..., None] * self.run + xp.arange(self.run, dtype=np.int32)
        source = pad_rows(source.reshape(self.number, self.size), blocks, self.cliques)
        return xp.moveaxis(take_rows(array, source, fill), 1, -1)

    def collect(self, array: Tensor) -> Tensor:
        """Undo `partition`."""
        xp = namespace(array)
        rows = xp.moveaxis(array[: self.number], -1, 1).reshape(self.number * self.size, *array.shape[1:-1])
        return rows[: self.cliques] if self.number == 1 else rows[self.position(xp.arange(self.cliques))]

    def used(self) -> np.ndarray | None:
        """Return the number of blocks as data, unless it is the same for all problems of this shape."""
        return None if self.spare is None else np.array([self.number], np.int32)

    def position(self, clique: Tensor) -> Tensor:
        """Return block · size + slot for each clique index."""
        piece = clique // self.run
        within = clique % self.run
        rounds = piece // self.number
        return (piece + self._first_block(rounds)) % self.number * self.size + rounds * self.run + within

    def _first_block(self, rounds: Tensor) -> Tensor:
        return (scramble(rounds) >> 8).astype(np.int32) % self.number


def bucket(size: int) -> int:
    """Round a size up to a power of 2 from 32, or above 4096 to one of four steps between two powers."""
    return _rounded_up(size, 3 if size > 4096 else 0)


def buckets(*sizes: int) -> list[int]:
    """Round sizes up, by less than 2.5 times, so that as they grow they all double at the same moment."""
    total = max(sum(sizes), 1)
    scaled = (-(-(size << (total - 1).bit_length()) // total) for size in sizes)
    return [_rounded_up(size, 3) for size in scaled]


def _rounded_up(size: int, bits: int) -> int:
    """Round up to a positive multiple of 32 that has at most so many significant bits, or is a power of 2."""
    step = 1 << max((size - 1).bit_length() - bits, 5)
    return max(-(-size // step), 1) * step


def close_bucket(size: int) -> int:
    """Round a size up to one of eight equal ratios between two powers of 2, which adds at most 9.1%."""
    return max(math.ceil(2 ** (math.ceil(8 * math.log2(max(size, 1))) / 8)), size)


def scramble(integers: Tensor) -> Tensor:
    """Map integers to pseudo-random uint32 values, one to one."""
    hashed = integers.astype(np.uint32) * np.uint32(2654435769)
    hashed = (hashed ^ (hashed >> 15)) * np.uint32(2246822519)
    return hashed ^ (hashed >> 13)
