"""Cutting a task and its state into equal blocks, and collecting them again."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from dalcrf._data.arrays import (
    Tensor,
    Weights,
    cliques_first,
    finite,
    is_traced,
    namespace,
    pad_rows,
    take_rows,
)
from dalcrf._data.pytree import public
from dalcrf._data.sparse import SparseRows, overflow_of, stored_values
from dalcrf._kernels.features import Features
from dalcrf._kernels.sweeps import scramble
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.roundoff import forbidden_below
from dalcrf._planning.task import Group, Task, bucket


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
        size = max(math.ceil(cliques / number), 1)
        run = 1
        if number > 1 and size >= 128:
            run = 8 if size < 512 else 16
            if size >= 1024:
                run = 32
            if number >= 64 and size >= 512:  # The nodes have outgrown the cache, so long runs pay most.
                run = 64
            # In an odd multiple of the run, rows do not collide in the cache.
            size = (math.ceil(size / run) | 1) * run
        return cls(cliques, max(math.ceil(cliques / size), 1), size, run)

    def partition(self, array: Tensor, fill: float = 0) -> Tensor:
        """Turn [cliques, ...] into [blocks, ..., slots], with `fill` in the spare slots."""
        xp = namespace(array)
        blocks = self.number + (self.spare or 0)
        if self.number == 1:
            rows = pad_rows(array, blocks * self.size, fill).reshape(blocks, self.size, *array.shape[1:])
        else:
            indices = partial(xp.arange, dtype=np.int32)
            rounds = indices(self.size // self.run)
            turns = (indices(self.number)[:, None] - self._first_block(rounds)) % self.number
            source = (rounds * self.number + turns)[..., None] * self.run + indices(self.run)
            rows = take_rows(array, pad_rows(source.reshape(-1, self.size), blocks, self.cliques), fill)
        return xp.moveaxis(rows, 1, -1)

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
        rounds = piece // self.number
        block = (piece + self._first_block(rounds)) % self.number
        return block * self.size + rounds * self.run + clique % self.run

    def _first_block(self, rounds: Tensor) -> Tensor:
        return (scramble(rounds) >> 8).astype(np.int32) % self.number


@public()
class Layout(NamedTuple):
    """How the nodes, the edges and each group of factors are cut into blocks."""

    nodes: Blocks
    edges: Blocks
    factors: tuple[Blocks, ...] = ()

    @classmethod
    def of(cls, blocks: Iterable[Blocks]) -> "Layout":
        """Take the blocks in the order of a task's cliques."""
        nodes, edges, *factors = blocks
        return cls(nodes, edges, tuple(factors))

    @classmethod
    def whole(cls, task: Task) -> "Layout":
        """Return one block for each of a task's cliques, in their own order."""
        return cls.of(Blocks.of(len(group)) for group in task.cliques)

    @property
    def cliques(self) -> tuple[Blocks, ...]:
        """The blocks, in the order of a task's cliques."""
        return self.nodes, self.edges, *self.factors

    def partition(self, state: State) -> State:
        """Cut a state with the clique axis first into blocks."""
        return state.map_cliques(lambda rows, blocks: blocks.partition(rows, uniform(rows)), self.cliques)

    def collect(self, state: State) -> State:
        """Undo `partition`."""
        return state.map_cliques(lambda array, blocks: blocks.collect(array), self.cliques)


class Snapshot(NamedTuple):
    """A state of this process's whole graph, and the blocks that it is cut into."""

    state: State
    layout: Layout

    @classmethod
    def of_weights(cls, task: Task, weights: Weights) -> "Snapshot":
        """Return a snapshot that has no tables."""
        return cls(State(None, None, None, weights), Layout.whole(task))

    def collected(self) -> State:
        """Return the state with the clique axis first."""
        return self.layout.collect(self.state)

    def with_weights(self, weights: Weights) -> "Snapshot":
        """Replace the state's weights."""
        return self._replace(state=self.state.replace(weights=weights))


def uniform(rows: Tensor) -> float:
    """Return what to pad a state's rows with: the entry of a uniform table, or the label 0."""
    return rows.dtype.type(1 / math.prod(rows.shape[1:]))


def in_blocks(task: Task, layout: Layout | None = None) -> Problem:
    """Cut a task into blocks. The default is one block, in the graph's own order."""
    layout = layout or Layout.whole(task)
    return with_offsets(skeleton(task, layout), task, layout)


def skeleton(task: Task, layout: Layout) -> Problem:
    """Return the problem without its fixed scores, which may be traced where the rest is not."""
    position = layout.nodes.position
    places = position(namespace(task.edges).arange(task.num_nodes, dtype=np.int32))

    def cut(group: Group, degrees: Tensor, blocks: Blocks) -> Cliques:
        return Cliques(
            weight=blocks.partition(group.weight),
            degrees=blocks.partition(degrees),
            features=features_in_blocks(group, blocks.partition),
            labels=blocks.partition(group.true_entries(task.labels), -1),
            component=None if task.components is None else blocks.partition(group.at_first(task.components)),
            ends=blocks.partition(group.at_ends(places)) if len(group.table) > 1 else None,
            used=blocks.used(),
            ties=group.ties,
            forbids=task.forbids,
        )

    nodes, *groups = map(cut, task.cliques, task.degrees(), layout.cliques)
    gram = tuple(map(Group.gram, task.cliques))
    counts = task.counts
    if counts is not None:
        counts = counts.replace(nodes=position(counts.nodes), owners=position(counts.owners), given=None)
    return Problem(
        nodes=nodes,
        groups=tuple(groups),
        entropy=task.entropy,
        regulariser=task.regulariser,
        gram=gram,
        raw_gram=tuple(map(Group.raw_gram, task.cliques, gram)),
        forbidden=forbidden_below(task.entropy.strength),
        counts=counts,
    )


def with_offsets(problem: Problem, task: Task, layout: Layout) -> Problem:
    """Add a task's fixed scores to its `skeleton`. An array that all cliques share gets a single block."""

    def add(cliques: Cliques, group: Group, blocks: Blocks) -> Cliques:
        def cut(array: Tensor) -> Tensor:
            shared = array.shape[-1] == 1 and cliques.ends is not None
            return finite(array[None] if shared else blocks.partition(cliques_first(array)))

        return cliques.replace(offsets=jax.tree.map(cut, group.scores))

    return problem.with_cliques(map(add, problem.cliques, task.cliques, layout.cliques))


def features_in_blocks(group: Group, partition: Callable[[Tensor], Tensor]) -> Features:
    """Cut a group's features. `partition` turns [cliques, ...] into [blocks, ..., slots], padded with 0."""
    rows = group.features
    features = Features(
        values=partition(stored_values(rows)),
        columns=partition(rows.columns) if isinstance(rows, SparseRows) else None,
        types=partition(group.types),
        shape=group.shape,
    )
    if (overflow := overflow_of(rows)) is None:
        return features
    first, count = map(partition, overflow.spans(len(rows)))
    xp = namespace(first, overflow)
    slots = count.shape[1]
    most = len(overflow.owners) if is_traced(count) else bucket(int(count.sum(1).max()))
    # Number the pieces in the order of the slots. Each block takes the next `most`, if it holds that many.
    ends = xp.cumsum(count.ravel())
    starts = ends - count.ravel()
    number = starts[::slots, None] + np.arange(most)
    slot = xp.minimum(xp.searchsorted(ends, number, side="right"), count.size - 1)
    piece = first.ravel()[slot] + number - starts[slot]
    piece = xp.where(number < ends[slots - 1 :: slots, None], piece, len(overflow.owners))
    pieces = features.replace(
        values=take_rows(overflow.values, piece, 0).swapaxes(1, 2),
        columns=take_rows(overflow.columns, piece, 0).swapaxes(1, 2),
        types=xp.asarray(features.types).ravel()[slot],
    )
    return features.replace(pieces=pieces, owners=(slot % slots).astype(np.int32))
