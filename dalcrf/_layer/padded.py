"""A network's padded batch, with a first axis for the examples in every array."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from dalcrf._api.pair_arguments import Pairs
from dalcrf._data.edges import as_edges, bad_edges, chain_edges
from dalcrf._data.graph import checked_mask
from dalcrf._data.missing import SIGNS, are_signs, as_codes
from dalcrf._data.shapes import (
    EdgeList,
    Tensor,
    as_array,
    as_floats,
    as_signed,
    is_traced,
    namespace,
    nan_unless,
    refuse,
)
from dalcrf._images.contrast import contrast_features
from dalcrf._images.grids import lattice
from dalcrf._images.pixels import Shape, as_pixels, without_alpha


class Structure(NamedTuple):
    """The options of the layer's methods that describe the edges. `dalcrf.nn.CRF` explains them."""

    edges: Any = None
    edge_features: Any = None
    edge_types: Any = None
    contrast: Any = None
    alpha: bool | None = None
    connectivity: int | None = None


class Batch(NamedTuple):
    """The arguments of `infer`, `loss` or `decode`, example by example.

    Attributes:
        per_node: `node_mask`, and the other options that have a row for each node.
        edges: Each example numbers its nodes from 0. The first axis has length 1 if all share them.
        per_edge: `edge_features` and `edge_types`, if there are any. Later, `scores` that differ by edge.
        shared: One table for all edges, or one of `dalcrf.pairs`, whose weight those `scores` replace.
    """

    logits: Float[Tensor, "batch nodes labels"]
    per_node: dict[str, Tensor]
    edges: Int[Tensor, "batch edges 2"]
    per_edge: dict[str, Tensor]
    shared: Any = None

    @property
    def mask(self) -> Bool[Tensor, "batch nodes"]:
        """The nodes that are not padding."""
        return self.per_node["node_mask"]

    def pairs(self, select: Callable[[Tensor], Tensor]) -> Any:
        """Return `edge_scores`, given how to make a row for each edge out of [batch, edges, ...]."""
        if "scores" not in self.per_edge:
            return self.shared
        scores = select(self.per_edge["scores"])
        return self.shared.replace(weight=scores) if isinstance(self.shared, Pairs) else scores

    def union_edges(self) -> EdgeList:
        """Return all edges, with each example's nodes numbered after those of the one before."""
        examples, nodes = self.mask.shape
        edges = self.edges
        xp = namespace(self.edges)
        bad = bad_edges(flat(edges), nodes).reshape(*edges.shape[:2], 1)
        starts = nodes * np.arange(examples, dtype=np.int32)[:, None, None]
        # A traced edge that is out of range must stay invalid, and not reach into the next example.
        return flat(xp.where(bad, 0, xp.where(edges < 0, -1, edges + starts)))


def flat(array: Tensor) -> Tensor:
    """Merge the first two axes."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def stacked(values: Any, name: str) -> Tensor:
    """Convert an array, or any collection of examples of one shape."""
    try:
        array = as_array(list(values) if isinstance(values, Iterator) else values)
        return as_array(array.tolist()) if array.dtype == object else array
    except ValueError as error:
        raise ValueError(f"The examples in {name} differ in shape. Pad them, and pass mask.") from error


def as_batch(logits: Tensor, given: dict[str, Any], structure: Structure, num_types: int, void: Any) -> Batch:
    """Check the shapes of a batch. `given` has the options with a row for each node.

    Padding is one thing, whether a mask marks it, a missing label or a weight of 0.
    """
    shape = logits.shape
    if not 2 <= len(shape) <= (5 if structure.edges is None else 3):
        raise ValueError(
            f"logits has shape {list(shape)}, but must be chains [batch, length, K], grids [batch, height, "
            "width, K], volumes [batch, depth, height, width, K], or with edges [batch, nodes, K]."
        )
    rows = (1, shape[0]) if len(shape) == 2 else (shape[0], math.prod(shape[1:-1]))
    per_node = {name: _per_node(values, name, shape, rows) for name, values in given.items()}
    mask, valid = checked_mask(flat(per_node.pop("mask")) if "mask" in given else None, math.prod(rows))
    mask = mask.reshape(rows)
    if "sample_weight" in given:
        per_node["sample_weight"] = as_floats(per_node["sample_weight"], "sample_weight")
        mask = mask & (per_node["sample_weight"] != 0)
    if "labels" in given:
        labels = per_node["labels"]
        per_node["labels"] = as_codes(per_node["labels"], "labels", void)
        if shape[-1] == 2 and not is_traced(labels, mask, void) and not np.isin(-1, void):
            refuse(are_signs(labels, mask), lambda _: SIGNS)
        mask = mask & (per_node["labels"] >= 0)
    logits = nan_unless(valid, as_signed(logits, "logits")).reshape(*rows, shape[-1])
    return Batch(logits, per_node | {"node_mask": mask}, *_edges(structure, shape[:-1], mask, num_types))


def per_edge(values: Any, name: str, rows: Shape, *, trailing: int = 0) -> Tensor:
    """Return [batch, edges, ...] from an array that is given for each example, or once for all."""
    values = stacked(values, name)
    examples, edges = rows
    axes = max(values.ndim - trailing, 0)
    if values.shape[:axes] not in ((edges,), rows):
        more = ", ..." * trailing
        raise ValueError(
            f"{name} has shape {list(values.shape)}, but must be [{edges}{more}] or "
            f"[{examples}, {edges}{more}]."
        )
    return namespace(values).broadcast_to(values, rows + values.shape[axes:])


def _per_node(values: Any, name: str, shape: Shape, rows: Shape) -> Tensor:
    """Return [batch, nodes, ...] from an array in the shape of the logits, or with the union's rows."""
    values = values if isinstance(values, np.ma.MaskedArray) else stacked(values, name)
    row = shape[-1:] if name == "allowed" else ()
    if values.shape not in (shape[:-1] + row, (math.prod(rows), *row)):
        raise ValueError(f"{name} has shape {list(values.shape)}, but the logits need {[*shape[:-1], *row]}.")
    return values.reshape(rows + row)


def _edges(structure: Structure, shape: Shape, mask: Tensor, num_types: int) -> tuple[Tensor, dict]:
    """Return a batch's `edges` and `per_edge`. The shape is that of the logits, without the labels."""
    edges, features, types, contrast, alpha, connectivity = structure
    examples, nodes = mask.shape
    is_lattice = len(shape) > 2
    hint = ""
    if is_lattice:
        connectivity = 2 * (len(shape) - 1) if connectivity is None else connectivity
        edges, directions = lattice(shape[1:], connectivity)
        if types is None and num_types == connectivity // 2:
            types = directions
        edges = edges[None]
        hint = f" One for each direction would be {connectivity // 2}."
    elif connectivity is not None:
        raise ValueError("connectivity is for grids and volumes, but the logits are chains or graphs.")
    else:
        edges = chain_edges(nodes)[None] if edges is None else _as_edges(edges, examples, nodes)
    if types is None and num_types > 1:
        raise ValueError(f"The layer has num_edge_types={num_types}, so it needs edge_types.{hint}")
    if contrast is not None:
        if features is not None or not is_lattice:
            raise ValueError("contrast is for grids and volumes, in place of edge_features.")
        features = _contrast(contrast, shape, alpha, edges[0], mask)
    described = {"edge_features": (features, 1), "edge_types": (types, 0)}
    return edges, {
        name: per_edge(values, name, (examples, edges.shape[1]), trailing=trailing)
        for name, (values, trailing) in described.items()
        if values is not None
    }


def _as_edges(edges: Any, examples: int, nodes: int) -> Int[Tensor, "batch edges 2"]:
    edges = stacked(edges, "edges")
    if edges.ndim != 3:
        return as_edges(edges, nodes)[None]
    if len(edges) != examples:
        raise ValueError(f"edges has shape {list(edges.shape)}, but the batch has {examples} examples.")
    return as_edges(flat(edges), nodes).reshape(*edges.shape[:2], 2)


def _contrast(images: Any, shape: Shape, alpha: bool | None, edges: EdgeList, mask: Tensor) -> Tensor:
    """Return the two edge features of each image."""
    if isinstance(images, list | tuple | Iterator):
        images = [as_pixels(each, "contrast", axes=len(shape) - 1, rgba=alpha is False) for each in images]
    images = as_floats(stacked(images, "contrast"), "contrast")
    if images.shape[: len(shape)] != shape or images.ndim > len(shape) + 1:
        raise ValueError(f"contrast has shape {list(images.shape)}, but the logits need {list(shape)}.")
    pixels = images.reshape(*mask.shape, math.prod(images.shape[len(shape) :]))
    pixels = without_alpha(pixels) if alpha else pixels
    # Traced pixels that are not finite give features that are not, which every solve refuses.
    refuse(
        mask & ~namespace(pixels).isfinite(pixels).all(axis=2),
        lambda example: f"contrast is not finite in example {example}.",
    )
    if is_traced(pixels, mask) or not len(pixels):
        return jax.vmap(contrast_features, (0, None, 0))(pixels, edges, mask)
    return np.stack([contrast_features(own, edges, live) for own, live in zip(pixels, mask, strict=True)])
