"""The graph of an image's pixels, or of a volume's voxels."""

import itertools
import math
from typing import Any

import numpy as np
from jaxtyping import Int

from dalcrf._api.checks import Checks
from dalcrf._data.edges import as_size, paired
from dalcrf._data.environment import require_memory, usual_settings
from dalcrf._data.graph import Graph
from dalcrf._data.shapes import EdgeList, Tensor, as_array, as_floats, namespace, public
from dalcrf._images.contrast import contrast_features
from dalcrf._images.graphs import GridGraph
from dalcrf._images.pixels import Shape, as_pixels, check_finite, check_plane, without_alpha

_IN_PLANE = [(0, 1), (1, 0), (1, 1), (1, -1)]
_ALONG_AXES = [(0, 0, 1), (0, 1, 0), (1, 0, 0)]
_FORWARD = [step for step in itertools.product((0, 1, -1), repeat=3) if step > (0, 0, 0)]
_STEPS: dict[int, dict[int, list[Any]]] = {
    2: {4: _IN_PLANE[:2], 8: _IN_PLANE},
    3: {6: _ALONG_AXES, 26: _ALONG_AXES + [step for step in _FORWARD if step not in _ALONG_AXES]},
}
"""By axes and neighbours, the step from an edge's first node to its second, for each type."""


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
    shape = as_size(depth, "depth"), as_size(height, "height"), as_size(width, "width")
    return lattice(shape, connectivity)[0]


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


def lattice(shape: Shape, connectivity: int) -> tuple[EdgeList, Int[np.ndarray, " edges"]]:
    """Return the edges of an image or a volume, and the direction of each."""
    choices = _STEPS[len(shape)]
    if connectivity not in tuple(choices):
        kind = "an image" if len(shape) == 2 else "a volume"
        few, many = choices
        raise ValueError(f"connectivity must be {few} or {many} for {kind}, not {connectivity!r}.")
    steps = choices[connectivity]
    size = math.prod(shape)
    if size * len(steps) >= 2**31:
        raise ValueError(f"A lattice of shape {list(shape)} has more edges than 32 bits can count.")
    purpose = f"A lattice of shape {list(shape)}"
    require_memory(20 * size * len(steps), purpose, "Cut it into tiles.", on_host=True)
    nodes = np.arange(size, dtype=np.int32).reshape(shape)
    sides = {1: slice(None, -1), 0: slice(None), -1: slice(1, None)}
    parts = [paired(nodes[*(sides[s] for s in step)], nodes[*(sides[-s] for s in step)]) for step in steps]
    return np.concatenate(parts), np.repeat(np.arange(len(steps), dtype=np.int32), [*map(len, parts)])


def _build(
    features: Tensor,
    connectivity: int,
    contrast: Any,
    alpha: bool | None,
    edge_features: Any,
    node_offsets: Any,
    node_mask: Any,
) -> GridGraph:
    shape = features.shape[:-1]
    edges, directions = lattice(shape, connectivity)
    graph = Graph(
        _rows(features, shape, "features", trailing=1),
        edges,
        edge_features,
        edge_types=directions,
        num_edge_types=connectivity // 2,
        node_offsets=_rows(node_offsets, shape, "node_offsets", trailing=1),
        node_mask=_rows(node_mask, shape, "node_mask", trailing=0),
    )
    if contrast is not None and contrast is not False:
        if edge_features is not None:
            raise ValueError("Give contrast or edge_features, not both.")
        image = features if contrast is True else contrast
        image = as_pixels(image, "contrast", axes=len(shape), rgba=alpha is False)
        image = as_floats(without_alpha(image) if alpha else image, "contrast")
        pixels = _rows(image, shape, "contrast", trailing=1)
        live = graph.node_mask
        # Traced pixels that are not finite give features that are not, which every solve refuses.
        check_finite(Checks(), namespace(image, live).where(live.reshape(*shape, 1), image, 0), "contrast")
        graph = graph.replace(edge_features=contrast_features(pixels, edges, live))
    return GridGraph._assemble(**vars(graph), shape=shape)


def _rows(plane: Any, shape: Shape, name: str, trailing: int) -> Tensor:
    """Merge the image's axes into one row per node."""
    if plane is None:
        return None
    plane = as_array(plane)
    check_plane(plane, shape, name, len(shape) + trailing)
    return plane.reshape(math.prod(shape), *plane.shape[len(shape) :])
