"""A network's padded batch of logits, as one graph."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from dalcrf._api.checks import Checks
from dalcrf._data.arrays import as_array, as_floats, namespace
from dalcrf._data.chains import chain_edges
from dalcrf._data.graph import Graph, as_edges, as_mask, bad_edges
from dalcrf._data.shapes import EdgeList, Mask, Tensor
from dalcrf._images.grids import contrast_features, lattice
from dalcrf._images.pixels import Shape, as_pixels, without_alpha


class Structure(NamedTuple):
    """The options of the layer's methods that describe the graph. `dalcrf.nn.CRF` explains them."""

    mask: Any = None
    edges: Any = None
    edge_features: Any = None
    edge_types: Any = None
    contrast: Any = None
    alpha: bool | None = None
    connectivity: int | None = None
    skip_masked: bool = False

    def describes_no_edge(self) -> bool:
        """Say whether the edges were given neither features nor types."""
        return self.edge_features is None and self.edge_types is None and self.contrast is None


def as_batch(values: Any, name: str) -> Tensor:
    """Convert an array, or any collection of examples of one shape."""
    try:
        array = as_array(list(values) if isinstance(values, Iterator) else values)
        return as_array(array.tolist()) if array.dtype == object else array
    except ValueError as error:
        raise ValueError(f"The examples in {name} differ in shape. Pad them, and pass mask.") from error


def examples_and_nodes(shape: Shape) -> tuple[int, int]:
    """Count the examples in logits of this shape, and the nodes of each."""
    return (1, shape[0]) if len(shape) == 2 else (shape[0], math.prod(shape[1:-1]))


def union(logits: Tensor, num_edge_types: int, structure: Structure) -> Graph:
    """Join the examples in order, with the logits as offsets."""
    shape, is_lattice = logits.shape, logits.ndim > 3
    if not 2 <= logits.ndim <= (5 if structure.edges is None else 3):
        raise ValueError(
            f"logits has shape {list(shape)}, but must be chains [batch, length, K], grids [batch, height, "
            "width, K], volumes [batch, depth, height, width, K], or with edges [batch, nodes, K]."
        )
    if structure.connectivity is not None and not is_lattice:
        raise ValueError(f"connectivity is for grids and volumes, but logits has shape {list(shape)}.")
    batch, nodes = examples_and_nodes(shape)
    mask = as_mask(per_node(structure.mask, shape, "mask"), batch * nodes)
    edges, features, types = structure.edges, structure.edge_features, structure.edge_types
    if is_lattice:
        connectivity = 2 * (logits.ndim - 2) if structure.connectivity is None else structure.connectivity
        edges, directions = lattice(shape[1:-1], connectivity)
        types = directions if types is None and num_edge_types == connectivity // 2 else types
    elif edges is None:
        edges = chain_edges(nodes)
    if types is None and num_edge_types > 1:
        hint = f" One for each direction would be {connectivity // 2}." if is_lattice else ""
        raise ValueError(f"The layer has num_edge_types={num_edge_types}, so it needs edge_types.{hint}")
    if structure.contrast is not None:
        if features is not None or not is_lattice:
            raise ValueError("contrast is for grids and volumes, in place of edge_features.")
        pixels = _as_images(structure.contrast, shape[:-1], structure.alpha, mask)
        features = _contrast_of_each(pixels, edges, mask.reshape(batch, nodes))
    edges = _renumbered(as_batch(edges, "edges"), batch, nodes)
    count = edges.shape[1]
    return Graph(
        np.zeros((batch * nodes, 0), np.float32),
        edges.reshape(batch * count, 2),
        _per_edge(features, batch, count, "edge_features", trailing=1),
        edge_types=_per_edge(types, batch, count, "edge_types", trailing=0),
        num_edge_types=num_edge_types,
        node_offsets=logits.reshape(batch * nodes, shape[-1]),
        node_mask=mask,
    )


def per_node(values: Any, shape: Shape, name: str) -> Tensor:
    """Flatten an optional array with an entry for each node of logits of this shape."""
    if values is None:
        return None
    values = values if isinstance(values, np.ma.MaskedArray) else as_batch(values, name)
    if values.shape != shape[:-1]:
        raise ValueError(f"{name} has shape {list(values.shape)}, but the logits need {list(shape[:-1])}.")
    return values.ravel()


def _per_edge(values: Any, batch: int, count: int, name: str, *, trailing: int) -> Tensor:
    """Flatten an optional array with a row per edge, given for each example or once for all."""
    if values is None:
        return None
    values = as_batch(values, name)
    rows, row = values.shape[: values.ndim - trailing], values.shape[values.ndim - trailing :]
    if rows not in ((count,), (batch, count)):
        more = ", ..." * trailing
        raise ValueError(
            f"{name} has shape {list(values.shape)}, but must be [{count}{more}] or [{batch}, {count}{more}]."
        )
    return namespace(values).broadcast_to(values, (batch, count, *row)).reshape(batch * count, *row)


def _renumbered(edges: Tensor, batch: int, nodes: int) -> Tensor:
    """Return [batch, edges, 2], with each example's nodes numbered after those of the one before."""
    if edges.ndim == 3 and len(edges) != batch:
        raise ValueError(f"edges has shape {list(edges.shape)}, but the batch has {batch} examples.")
    count = edges.shape[1] if edges.ndim == 3 else None
    edges = as_edges(edges if count is None else edges.reshape(batch * count, edges.shape[2]), nodes)
    layout = (1, len(edges)) if count is None else (batch, count)
    xp, starts = namespace(edges), nodes * np.arange(batch, dtype=np.int32)[:, None, None]
    bad, edges = bad_edges(edges, nodes).reshape(*layout, 1), edges.reshape(*layout, 2)
    # A traced edge that is out of range must stay invalid, and not reach into the next example.
    return xp.where(bad, 0, xp.where(edges < 0, -1, edges + starts))


def _as_images(
    images: Any, shape: Shape, alpha: bool | None, mask: Mask
) -> Float[Tensor, "batch nodes bands"]:
    if isinstance(images, list | tuple | Iterator):
        images = [as_pixels(each, "contrast", axes=len(shape) - 1, rgba=alpha is False) for each in images]
    images = as_floats(as_batch(images, "contrast"), "contrast")
    if images.shape[: len(shape)] != shape or images.ndim > len(shape) + 1:
        raise ValueError(f"contrast has shape {list(images.shape)}, but the logits need {list(shape)}.")
    pixels = images.reshape(shape[0], math.prod(shape[1:]), math.prod(images.shape[len(shape) :]))
    pixels = without_alpha(pixels, "contrast") if alpha else pixels
    # Traced pixels that are not finite give features that are not, which every solve refuses.
    Checks().refuse(
        mask.reshape(pixels.shape[:2]) & ~namespace(pixels).isfinite(pixels).all(axis=2),
        lambda example: f"contrast is not finite in example {example}.",
    )
    return pixels


@jax.jit
def _contrast_of_each(pixels: Tensor, edges: EdgeList, mask: Tensor) -> Float[Tensor, "batch edges 2"]:
    return jax.vmap(contrast_features, (0, None, 0))(pixels, edges, mask)
