"""The graphs of images: a node for each pixel, voxel or region, and the way back to the image."""

import itertools
import math
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Array, Int

from dalcrf._api.checks import Checks
from dalcrf._data.arrays import EdgeList, Tensor, as_array, as_floats, namespace, pad_rows
from dalcrf._data.edges import as_size, paired
from dalcrf._data.environment import usual_settings
from dalcrf._data.graph import Graph
from dalcrf._data.memory import require_memory
from dalcrf._data.pytree import public, static
from dalcrf._images.pixels import (
    Shape,
    as_label_image,
    as_pixels,
    as_rows,
    check_finite,
    check_plane,
    clip_outliers,
    similarity,
    without_alpha,
)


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
    ballots = np.ones(voters.sum(), np.int32), (segments[voters], labels[voters])
    votes = scipy.sparse.csr_array(ballots, shape=(regions, int(labels.max(initial=0)) + 1)).tocoo()
    order = np.lexsort((-votes.col, votes.data))
    winners = np.full(regions, -1, np.int32)
    winners[votes.row[order]] = votes.col[order]  # The last that is written to a region stays.
    return winners


def _per_node(values: Any, graph: Graph) -> Any:
    """Check that there is a value for each node."""
    values = as_array(values)
    if values.shape[:1] != (graph.num_nodes,):
        raise ValueError(f"values has shape {list(values.shape)}, but there are {graph.num_nodes} nodes.")
    return values


@public()
def grid_edges(height: int, width: int, *, connectivity: int = 4) -> Int[np.ndarray, "edges 2"]:
    """Return the edges of a grid with row-major nodes: all edges to the right, then all edges down.

    With a `connectivity` of 8, those down to the right and those down to the left follow.

    Example:
        >>> grid_edges(2, 2, connectivity=8).tolist()
        [[0, 1], [2, 3], [0, 2], [1, 3], [0, 3], [1, 2]]
    """
    return lattice((as_size(height, "height"), as_size(width, "width")), connectivity)[0]


@public()
def volume_edges(depth: int, height: int, width: int, *, connectivity: int = 6) -> Int[np.ndarray, "edges 2"]:
    """Return the edges of a volume with row-major nodes: all to the right, then down, then to the next slice.

    With a `connectivity` of 26, the ten diagonal directions follow: the two within a slice, in the order of
    `grid_edges`, and then the eight to the next slice.

    Example:
        >>> volume_edges(2, 1, 2).tolist()
        [[0, 1], [2, 3], [0, 2], [1, 3]]
    """
    return lattice(
        (as_size(depth, "depth"), as_size(height, "height"), as_size(width, "width")), connectivity
    )[0]


@public()
@usual_settings()
def grid(
    features: Any,
    *,
    connectivity: int = 4,
    contrast: Any = None,
    alpha: bool | None = None,
    edge_features: Any = None,
    node_offsets: Any = None,
    node_mask: Any = None,
) -> GridGraph:
    """Build the graph of an image: a node per pixel, with edges to the right (type 0) and down (type 1).

    Args:
        features: [height, width, d] or [height, width], used as given.
        connectivity: The neighbours of a pixel. 8 adds edges down to the right (type 2) and left (type 3).
        contrast: An image of the same height and width, or True for the features themselves. Each edge
            then has the features 1 and exp(−β‖difference‖²), where β = 1 / (2 mean ‖difference‖²), so
            the image's scale does not matter. Gross outliers, such as a fill value, are left out of the mean.
        alpha: Whether a second or fourth band of `contrast` is alpha, and is ignored. The default counts
            every band of an array, and drops the alpha of a colour PIL image.
        edge_features: [edges, f] in the order of `grid_edges`, in place of `contrast`.
        node_offsets: [height, width, labels], fixed scores such as a network's logits.
        node_mask: [height, width]. False is padding.

    Returns:
        A `Graph` that also has the image's `shape`. Its `node_labels(mask)` flattens a label image for
        `fit`, and its `to_image(values)` puts predictions or marginals back in the image's shape.

    Example:
        >>> graph = grid([[0, 0, 9], [0, 0, 9]], contrast=True)
        >>> graph
        Graph(6 nodes × 1 features, 7 edges × 2 features)
        >>> graph.to_image(range(6)).tolist()
        [[0, 1, 2], [3, 4, 5]]
    """
    features = as_pixels(features, "features", rgba=alpha is False)
    return _build(features, connectivity, contrast, alpha, edge_features, node_offsets, node_mask)


@public()
@usual_settings()
def volume(
    features: Any,
    *,
    connectivity: int = 6,
    contrast: Any = None,
    alpha: bool | None = None,
    edge_features: Any = None,
    node_offsets: Any = None,
    node_mask: Any = None,
) -> GridGraph:
    """Build the graph of a scan or a video: a node per voxel, and a type of edge for each direction.

    Args:
        features: [depth, height, width, d] or [depth, height, width], used as given.
        connectivity: The neighbours of a voxel, 6 or 26. That gives 3 or 13 types, in the order of
            `volume_edges`.

    The other arguments and the result are those of `grid`, with a first axis for depth.

    Example:
        >>> graph = volume(np.zeros((2, 3, 4)), contrast=True)
        >>> graph, graph.shape
        (Graph(24 nodes × 1 features, 46 edges × 2 features), (2, 3, 4))
    """
    features = as_pixels(features, "features", axes=3)
    return _build(features, connectivity, contrast, alpha, edge_features, node_offsets, node_mask)


def lattice(shape: Shape, connectivity: int) -> tuple[EdgeList, np.ndarray]:
    """Return the edges of an image or a volume, and the number of each edge's direction."""
    axes = len(shape)
    if connectivity not in (2 * axes, 3**axes - 1):
        choices = "4 or 8 for an image" if axes == 2 else "6 or 26 for a volume"
        raise ValueError(f"connectivity must be {choices}, not {connectivity!r}.")
    # A step leads from an edge's first node to its second. The steps along one axis come first.
    forward = [step for step in itertools.product((0, 1, -1), repeat=axes) if step > (0,) * axes]
    steps = sorted(forward, key=lambda step: np.count_nonzero(step) > 1)[: int(connectivity) // 2]
    size = math.prod(shape)
    subject = f"A lattice of shape {list(shape)}"
    if size * len(steps) >= 2**31:
        raise ValueError(f"{subject} has more edges than 32 bits can count.")
    require_memory(20 * size * len(steps), subject, "Cut it into tiles.", on_host=True)
    nodes = np.arange(size, dtype=np.int32).reshape(shape)
    starts = {1: np.s_[:-1], 0: np.s_[:], -1: np.s_[1:]}
    edges = [paired(nodes[*(starts[s] for s in step)], nodes[*(starts[-s] for s in step)]) for step in steps]
    return np.concatenate(edges), np.arange(len(steps), dtype=np.int32).repeat([*map(len, edges)])


def contrast_features(image: Any, live: Tensor, edges: EdgeList, alpha: bool | None) -> Tensor:
    """Return two features for each edge: 1, and the likeness of its pixels.

    `live` has the image's shape, and masked pixels have no say.
    """
    image = as_pixels(image, "contrast", axes=live.ndim, rgba=alpha is False)
    image = as_floats(without_alpha(image) if alpha else image, "contrast")
    check_plane(image, live.shape, "contrast", image.ndim)
    pixels, ordinary = clip_outliers(image, live.ravel())
    # Traced pixels that are not finite give features that are not, which every solve refuses.
    check_finite(Checks(), pixels.reshape(image.shape), "contrast")
    alike = similarity(pixels, ordinary, edges)
    xp = namespace(alike)
    return xp.stack([xp.ones_like(alike), alike], axis=1)


def _build(
    features: Tensor,
    connectivity: int,
    contrast: Any,
    alpha: bool | None,
    edge_features: Any,
    node_offsets: Any,
    node_mask: Any,
) -> GridGraph:
    """Build the graph of `grid` or `volume`."""
    shape = features.shape[:-1]

    def rows(plane: Any, name: str, ndim: int) -> Tensor:
        if plane is None:
            return None
        plane = as_array(plane)
        check_plane(plane, shape, name, ndim)
        return plane.reshape(math.prod(shape), *plane.shape[len(shape) :])

    edges, directions = lattice(shape, connectivity)
    graph = Graph(
        as_rows(features),
        edges,
        edge_features,
        edge_types=directions,
        num_edge_types=connectivity // 2,
        node_offsets=rows(node_offsets, "node_offsets", features.ndim),
        node_mask=rows(node_mask, "node_mask", len(shape)),
    )
    if contrast is not None and contrast is not False:
        if edge_features is not None:
            raise ValueError("Give contrast or edge_features, not both.")
        image = features if contrast is True else contrast
        graph = graph.replace(
            edge_features=contrast_features(image, graph.node_mask.reshape(shape), edges, alpha)
        )
    return GridGraph._assemble(**vars(graph), shape=shape)
