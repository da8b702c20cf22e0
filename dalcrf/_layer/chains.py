"""What only a batch of chains has: two ends, and gaps that can be closed."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from dalcrf._data.arrays import namespace
from dalcrf._data.graph import Graph
from dalcrf._data.shapes import NodeRows, Tensor


class Closing(NamedTuple):
    """Moves the kept positions of each chain to its front, in order, so that they become neighbours.

    Attributes:
        source: The position that each one comes from.
    """

    source: Int[Tensor, "batch length"]

    @classmethod
    def of(cls, kept: Bool[Tensor, "batch length"]) -> "Closing":
        """Close the gaps between the positions that are `kept`."""
        return cls(namespace(kept).argsort(~kept, axis=1, stable=True))

    def nodes(self, rows: Tensor) -> Tensor:
        """Move an optional array with a row per node."""
        return None if rows is None else _take(rows, self.source)

    def undo(self, rows: Tensor) -> Tensor:
        """Put each node's row back where the node was."""
        return _take(rows, namespace(self.source).argsort(self.source, axis=1))

    def graph(self, graph: Graph) -> Graph:
        """Move the union's nodes. A new edge takes after the old one into its second node."""
        into = (self.source[:, 1:] - 1).clip(0)
        return graph.replace(
            node_offsets=self.nodes(graph.node_offsets),
            node_mask=self.nodes(graph.node_mask),
            edge_features=_take(graph.edge_features, into),
            edge_types=_take(graph.edge_types, into),
        )


def with_boundaries(
    logits: NodeRows,
    live: Bool[Tensor, "batch length"],
    start: Float[Tensor, " labels"],
    end: Float[Tensor, " labels"],
) -> NodeRows:
    """Add scores to the first and to the last live position of each chain."""
    xp, positions = namespace(logits, live, start, end), np.arange(live.shape[1])
    first = positions == xp.where(live, positions, len(positions)).min(
        1, keepdims=True, initial=len(positions)
    )
    last = positions == xp.where(live, positions, -1).max(1, keepdims=True, initial=-1)
    return logits + xp.where(first.reshape(-1, 1), start, 0) + xp.where(last.reshape(-1, 1), end, 0)


def _take(rows: Tensor, source: Int[Tensor, "batch count"]) -> Tensor:
    """Pick among each example's own rows."""
    by_example = rows.reshape(*source.shape, *rows.shape[1:])
    index = source.reshape(*source.shape, *[1] * (rows.ndim - 1))
    return namespace(rows, source).take_along_axis(by_example, index, axis=1).reshape(rows.shape)
