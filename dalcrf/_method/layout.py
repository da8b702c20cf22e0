"""The size of a problem, and how its cliques are cut into blocks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from dalcrf._data.memory import require_memory
from dalcrf._data.public import public
from dalcrf._data.shapes import Tensor
from dalcrf._kernels.blocks import Blocks
from dalcrf._method.problem import State

TABLE_COPIES = 6
"""How many arrays of the tables' size inference holds, with their scores and working copies."""


class Sizes(NamedTuple):
    """What a solver needs to know to choose its blocks, and what decides the memory that a fit takes.

    Attributes:
        weights: The number of weights of the nodes, and of each group.
        features: Likewise, the number of values stored per clique.
        itemsize: The bytes in a number.
        bucketed: Whether to pad up to one of a few sizes, so that graphs share compiled programs.
        accelerator: Whether the blocks are for a GPU or TPU.
        factors: For each group of factors, their number and the shape of their tables.
    """

    nodes: int
    edges: int
    labels: int
    weights: tuple[int, ...]
    features: tuple[int, ...]
    itemsize: int
    bucketed: bool = False
    accelerator: bool = False
    factors: tuple[tuple[int, tuple[int, ...]], ...] = ()

    def whole(self) -> "Layout":
        """Return the layout with one block of each kind."""
        return Layout.whole(self.nodes, self.edges, *(count for count, _ in self.factors))

    def factor_entries(self) -> int:
        """Count the numbers in the factors' tables and at their ends."""
        return sum(count * (math.prod(table) + 2 * len(table) * self.labels) for count, table in self.factors)

    def memory(self, copies: int, kept: int | None = None) -> int:
        """Estimate the peak bytes of a fit with this many copies of its state. With slots, `kept` is R."""
        edge = self.labels**2 + 4 * self.labels if kept is None else kept**2 + 8 * kept + 12 * self.labels
        state = self.edges * (edge + 2) + (5 if kept is None else 8) * self.nodes * self.labels
        state += 2 * self.factor_entries()
        data = 3 * (self.nodes * (self.features[0] + 4) + self.edges * (self.features[1] + 8))
        return self.itemsize * (copies * state + data + 12 * sum(self.weights))

    def require(self, size: float, advice: str, *, on_host: bool = False) -> None:
        """Refuse a fit that needs more bytes than there are."""
        purpose = f"Learning {self.labels:,} labels on {self.nodes:,} nodes and {self.edges:,} edges"
        require_memory(size, purpose, advice, on_host=on_host)


def table_bytes(edges: int, labels: int, dtype: DTypeLike, kept: int | None = None) -> int:
    """Estimate the memory of a table on each edge, with its working copies. With slots, `kept` is R."""
    entries = (kept or labels) ** 2 + 2 * labels + 6
    return TABLE_COPIES * edges * entries * np.dtype(dtype).itemsize


def require_room(edges: int, labels: int, dtype: DTypeLike, kept: int | None = None) -> None:
    """Refuse inference whose edge tables do not fit in memory."""
    require_memory(
        table_bytes(edges, labels, dtype, kept),
        f"Inference on {edges:,} edges with {labels:,} labels",
        "Pass fewer examples at a time, or use fewer labels or slots.",
    )


def require_factor_room(sizes: Sizes) -> None:
    """Refuse inference whose factors' tables do not fit in memory."""
    purpose = f"Inference on factors with tables of {sizes.factor_entries():,} entries in all"
    require_memory(
        TABLE_COPIES * sizes.itemsize * sizes.factor_entries(), purpose, "Use fewer or smaller tables."
    )


@public()
class Layout(NamedTuple):
    """How the nodes, the edges and each group of factors are cut into blocks."""

    nodes: Blocks
    edges: Blocks
    factors: tuple[Blocks, ...] = ()

    @classmethod
    def whole(cls, nodes: int, edges: int, *factors: int) -> "Layout":
        """One block of each, in the graph's own order."""
        return cls(Blocks.of(nodes), Blocks.of(edges), tuple(map(Blocks.of, factors)))

    @property
    def cliques(self) -> tuple[int, ...]:
        """The number of nodes, and of the cliques in each group."""
        return tuple(blocks.cliques for blocks in (self.nodes, self.edges, *self.factors))

    def partition(self, state: State) -> State:
        """Cut a state with the clique axis first into blocks. One that holds only weights stays as it is."""
        if state.nodes is None:
            return state
        return state.replace(
            nodes=self.nodes.partition(state.nodes, 1 / state.nodes.shape[1]),
            kept=jax.tree.map(self.nodes.partition, state.kept),
        ).with_groups(
            (blocks.partition(tables, 1 / math.prod(tables.shape[1:])), jax.tree.map(blocks.partition, own))
            for blocks, (tables, own) in self._beside(state)
        )

    def collect(self, state: State) -> State:
        """Undo `partition`."""
        nodes, kept = jax.tree.map(self.nodes.collect, (state.nodes, state.kept))
        groups = (jax.tree.map(blocks.collect, own) for blocks, own in self._beside(state))
        return state.replace(nodes=nodes, kept=kept).with_groups(groups)

    def _beside(self, state: State) -> Iterator[tuple[Blocks, tuple[Tensor, Tensor]]]:
        return zip((self.edges, *self.factors), state.groups, strict=False)


Snapshot = tuple[State, Layout]
"""A state of this process's whole graph, and the blocks that it is cut into."""
