"""A network's padded batch of logits, as one graph."""

import math
from typing import Any

import jax
import numpy as np

from dalcrf._data.arrays import as_array, as_floats, namespace
from dalcrf._data.chains import chain_edges
from dalcrf._data.graph import Graph, as_edges, as_mask, bad_edges
from dalcrf._images.grids import grid, grid_edges


def union(
    logits: Any,
    num_edge_types: int,
    *,
    mask: Any,
    edges: Any,
    edge_features: Any,
    edge_types: Any,
    contrast: Any,
) -> Graph:
    """Join the examples in order, with the logits as offsets. `dalcrf.nn.CRF` describes the arguments."""
    shape, is_grid = logits.shape, logits.ndim == 4
    if not 2 <= logits.ndim <= (4 if edges is None else 3):
        raise ValueError(
            f"logits has shape {list(shape)}, but must be chains [batch, length, K], grids "
            "[batch, height, width, K], or with edges [batch, nodes, K]."
        )
    batch, nodes = (1, shape[0]) if logits.ndim == 2 else (shape[0], math.prod(shape[1:-1]))
    mask = as_mask(per_node(mask, shape, "mask"), batch * nodes)
    if edges is None:
        edges = grid_edges(*shape[1:3]) if is_grid else chain_edges(nodes)
    edges = _renumbered(as_array(edges), batch, nodes)
    count = edges.shape[1]

    if is_grid and edge_types is None and num_edge_types == 2:
        edge_types = np.arange(count) >= shape[1] * (shape[2] - 1)
    if edge_types is None and num_edge_types > 1:
        raise ValueError(f"The layer has num_edge_types={num_edge_types}, so it needs edge_types.")
    if contrast is not None:
        if edge_features is not None or not is_grid:
            raise ValueError("contrast is for grids [batch, height, width, K], in place of edge_features.")
        edge_features = _contrast(as_floats(contrast, "contrast"), mask.reshape(shape[:-1]))
    return Graph(
        np.zeros((batch * nodes, 0), np.float32),
        edges.reshape(batch * count, 2),
        _per_edge(edge_features, batch, count, "edge_features", trailing=1),
        edge_types=_per_edge(edge_types, batch, count, "edge_types", trailing=0),
        num_edge_types=num_edge_types,
        node_offsets=logits.reshape(batch * nodes, shape[-1]),
        node_mask=mask,
    )


def per_node(values: Any, shape: tuple[int, ...], name: str) -> Any:
    """Flatten an optional array with an entry for each node of logits of this shape."""
    if values is None:
        return None
    values = as_array(values)
    if values.shape != shape[:-1]:
        raise ValueError(f"{name} has shape {list(values.shape)}, but the logits need {list(shape[:-1])}.")
    return values.ravel()


def _per_edge(values: Any, batch: int, count: int, name: str, *, trailing: int) -> Any:
    """Flatten an optional array with a row per edge, given for each example or once for all."""
    if values is None:
        return None
    values = as_array(values)
    rows, row = values.shape[: values.ndim - trailing], values.shape[values.ndim - trailing :]
    if rows not in ((count,), (batch, count)):
        more = ", ..." * trailing
        raise ValueError(
            f"{name} has shape {list(values.shape)}, but must be [{count}{more}] or [{batch}, {count}{more}]."
        )
    return namespace(values).broadcast_to(values, (batch, count, *row)).reshape(batch * count, *row)


def _renumbered(edges: Any, batch: int, nodes: int) -> Any:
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


def _contrast(images: Any, mask: Any) -> Any:
    if images.shape[:3] != mask.shape:
        raise ValueError(f"contrast has shape {list(images.shape)}, but the logits need {list(mask.shape)}.")
    return _contrast_of_each(images, mask)


@jax.jit
@jax.vmap
def _contrast_of_each(image: Any, mask: Any) -> Any:
    return grid(image, contrast=True, node_mask=mask).edge_features
