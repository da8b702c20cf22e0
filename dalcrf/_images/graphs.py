"""Graphs that remember the image they came from."""

import math
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Array, Int

from dalcrf._data.graph import Graph
from dalcrf._data.shapes import as_array, pad_rows, public, static
from dalcrf._images.pixels import as_label_image


@public()
class GridGraph(Graph):
    """A graph with one node per pixel, in row-major order. `dalcrf.grid` and `dalcrf.volume` build it."""

    shape: tuple[int, ...] = static()

    __repr__ = Graph.__repr__

    def node_labels(self, labels: Any, *, void: Any = None) -> Int[Array, " nodes"]:
        """Turn a label image into a label per node. Missing, negative, `void` and padding become -1."""
        return pad_rows(as_label_image(labels, self.shape, void).ravel(), self.num_nodes, -1)

    def to_image(self, values: Any) -> Any:
        """Turn [nodes, ...] values into [*shape, ...]."""
        values = _per_node(values, self)
        return values[: math.prod(self.shape)].reshape(*self.shape, *values.shape[1:])


@public()
class RegionGraph(Graph):
    """A graph with one node per region. `dalcrf.image.region_graph` builds it.

    `segments` holds the node that each pixel belongs to.
    """

    segments: Int[Array, "height width"]

    __repr__ = Graph.__repr__

    @property
    def shape(self) -> tuple[int, int]:
        """The image's height and width."""
        return self.segments.shape[-2], self.segments.shape[-1]

    def node_labels(self, labels: Any, *, void: Any = None) -> np.ndarray:
        """Turn [height, width] integers into each region's commonest label, or -1 if all are void."""
        return majority(as_label_image(labels, self.shape, void), np.asarray(self.segments), self.num_nodes)

    def to_image(self, values: Any) -> Any:
        """Paint each region with its row of [nodes, ...] values, which gives [height, width, ...]."""
        return _per_node(values, self)[self.segments]


def majority(labels: np.ndarray, segments: np.ndarray, regions: int) -> np.ndarray:
    """Return each region's commonest label that is not negative, or -1. A tie goes to the smaller."""
    voters = labels >= 0
    classes, choices = np.unique(labels[voters], return_inverse=True)
    # Column 0 gets no votes, so it wins only in a region where nobody voted.
    ballots = np.ones(len(choices), np.int32), (segments[voters], choices + 1)
    votes = scipy.sparse.csr_array(ballots, shape=(regions, len(classes) + 1))
    return np.append(np.int32(-1), classes)[np.ravel(votes.argmax(axis=1))]


def _per_node(values: Any, graph: Graph) -> Any:
    values = as_array(values)
    if values.shape[:1] != (graph.num_nodes,):
        raise ValueError(f"values has shape {list(values.shape)}, but there are {graph.num_nodes} nodes.")
    return values
