"""The graph of an image's pixels."""

from typing import Any

import numpy as np
from jaxtyping import Int

from dalcrf._data.arrays import as_array, as_floats, namespace
from dalcrf._data.chains import as_size, paired
from dalcrf._data.graph import Graph, as_mask
from dalcrf._data.public import public
from dalcrf._images.graphs import GridGraph
from dalcrf._images.pixels import as_pixels, check_finite, check_plane, similarity


@public()
def grid_edges(height: int, width: int) -> Int[np.ndarray, "edges 2"]:
    """Return the edges of a grid with row-major nodes: all edges to the right, then all edges down.

    Example:
        >>> grid_edges(2, 2).tolist()
        [[0, 1], [2, 3], [0, 2], [1, 3]]
    """
    nodes = np.arange(as_size(height, "height") * as_size(width, "width"), dtype=np.int32).reshape(
        height, width
    )
    return np.concatenate([paired(nodes[:, :-1], nodes[:, 1:]), paired(nodes[:-1], nodes[1:])])


@public()
def grid(
    features: Any,
    *,
    contrast: Any = None,
    edge_features: Any = None,
    node_offsets: Any = None,
    node_mask: Any = None,
) -> GridGraph:
    """Build the graph of an image: a node per pixel, with edges to the right (type 0) and down (type 1).

    Args:
        features: [height, width, d] or [height, width], used as given.
        contrast: An image of the same height and width, or True for the features themselves. Each edge
            then has the features 1 and exp(−β‖difference‖²), where β = 1 / (2 mean ‖difference‖²), so
            the image's scale does not matter.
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
    features = as_pixels(features, "features")
    height, width = shape = features.shape[:2]
    edges = grid_edges(height, width)
    node_mask = as_mask(_rows(node_mask, shape, "node_mask", ndim=2), height * width)
    if contrast is not None and contrast is not False:
        if edge_features is not None:
            raise ValueError("Give contrast or edge_features, not both.")
        edge_features = _contrast(features if contrast is True else contrast, shape, edges, node_mask)
    graph = Graph(
        _rows(features, shape, "features", ndim=3),
        edges,
        edge_features,
        edge_types=np.arange(len(edges)) >= height * (width - 1),
        num_edge_types=2,
        node_offsets=_rows(node_offsets, shape, "node_offsets", ndim=3),
        node_mask=node_mask,
    )
    return GridGraph._assemble(**vars(graph), shape=shape)


def _contrast(image: Any, shape: tuple[int, int], edges: np.ndarray, node_mask: Any) -> Any:
    pixels = as_floats(as_pixels(image, "contrast"), "contrast")
    check_plane(pixels, shape, "contrast", ndim=3)
    xp = namespace(pixels, node_mask)
    pixels = xp.where(node_mask.reshape(*shape, 1), pixels, 0)
    check_finite(pixels, "contrast")
    alike = similarity(_rows(pixels, shape, "contrast", ndim=3), edges, node_mask[edges].all(axis=1))
    return xp.stack([xp.ones_like(alike), alike], axis=1)


def _rows(plane: Any, shape: tuple[int, int], name: str, ndim: int) -> Any:
    """Merge the two image axes into one row per node."""
    if plane is None:
        return None
    plane = as_array(plane)
    check_plane(plane, shape, name, ndim)
    return plane.reshape(shape[0] * shape[1], *plane.shape[2:])
