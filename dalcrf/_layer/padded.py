"""A network's padded batch, checked and scored. Its arrays have a first axis for the examples."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from dalcrf._api.pair_arguments import Pairs, Potts
from dalcrf._api.predict import model_scores
from dalcrf._data.arrays import (
    EdgeList,
    Scopes,
    Tensor,
    as_array,
    as_floats,
    as_signed,
    is_traced,
    namespace,
    nan_unless,
    refuse,
    surely,
)
from dalcrf._data.edges import as_edges, chain_edges
from dalcrf._data.graph import Graph, checked_mask
from dalcrf._data.missing import SIGNS, are_signs, as_codes
from dalcrf._images.graphs import contrast_features, lattice
from dalcrf._images.pixels import Shape, as_pixels, as_rows
from dalcrf._method.model import Model


class Batch:
    """The arguments of `infer`, `loss` or `decode`, which the layer fills in step by step.

    Padding is one thing, whether a mask marks it, a missing label or a weight of 0.

    Args:
        options: Those that the caller gave. The batch takes out the ones that it reads.
        names: The method's own options that have an entry for each node.

    Attributes:
        shape: The shape of the logits, without the labels.
        is_chains: Whether the examples are chains, with no `edges` given.
        options: The arguments that all examples share, which begin as what `connect` leaves of the options.
        arrays: The others, each [batch, nodes, ...] or [batch, edges, ...]. `node_scores` and `node_mask` are
            always there. `pair_weight` is the weight of the `Pairs` among the options.
        live: [batch, nodes], which is False for padding.
        source: With `skip_masked`, the live positions of each chain move to its front, where they are
            neighbours. This is [batch, length], the position that each comes from.
        edges: [batch, edges, 2], with each example's nodes numbered from 0. The first axis has length 1 if
            all examples share their edges.
        edge_data: `edge_features` and `edge_types`, if there are any, with a row for each edge of the union.
    """

    def __init__(self, logits: Tensor, options: dict, *names: str) -> None:
        if not 2 <= logits.ndim <= (3 if "edges" in options else 5):
            raise ValueError(
                f"logits has shape {list(logits.shape)}, but must be chains [batch, length, K], grids "
                "[batch, height, width, K], volumes [batch, depth, height, width, K], or with edges "
                "[batch, nodes, K]."
            )
        self.shape = shape = logits.shape[:-1]
        self.is_chains = len(shape) <= 2 and "edges" not in options
        per_node = {
            name: _per_node(options.pop(name), name, logits.shape)
            for name in ("mask", "allowed", *names)
            if name in options
        }
        mask, valid = checked_mask(per_node.pop("mask", None), math.prod(shape))
        void = options.pop("ignore_label", None)
        if "sample_weight" in per_node:
            per_node["sample_weight"] = as_floats(per_node["sample_weight"], "sample_weight")
            mask = mask & (per_node["sample_weight"] != 0)
        if "labels" in per_node:
            labels = per_node["labels"]
            per_node["labels"] = as_codes(labels, "labels", void)
            if logits.shape[-1] == 2 and not is_traced(labels, mask, void) and not np.isin(-1, void):
                refuse(are_signs(labels, mask), lambda _: SIGNS)
            mask = mask & (per_node["labels"] >= 0)
        per_node["node_mask"] = mask
        per_node["node_scores"] = as_rows(nan_unless(valid, as_signed(logits, "logits")))

        by_example = (1, *shape) if len(shape) == 1 else (shape[0], math.prod(shape[1:]))
        self.source = None
        if options.pop("skip_masked", False):
            self._require_chains()
            self.source = (~mask).reshape(by_example).argsort(axis=1, stable=True)
        arrays = {name: rows.reshape(*by_example, *rows.shape[1:]) for name, rows in per_node.items()}
        self.arrays = permuted(arrays, self.source)
        self.live = self.arrays["node_mask"]

    def arguments(self, arrays: dict) -> dict:
        """Return the keywords of a call, given the `arrays` of the union or of an example."""
        arguments = arrays | self.options
        if "pair_weight" in arrays:
            arguments["edge_scores"] = arguments["edge_scores"].replace(weight=arguments.pop("pair_weight"))
        return arguments

    def connect(
        self,
        num_types: int,
        *,
        edges: Any = None,
        edge_features: Any = None,
        edge_types: Any = None,
        contrast: Any = None,
        alpha: bool | None = None,
        connectivity: int | None = None,
        **others: Any,
    ) -> None:
        """Read the options that describe the edges, which `dalcrf.nn.CRF` explains, and keep the others."""
        self.options = others
        examples, nodes = self.live.shape
        is_lattice = len(self.shape) > 2
        hint = ""
        if is_lattice:
            connectivity = 2 * len(self.shape[1:]) if connectivity is None else connectivity
            edges, directions = lattice(self.shape[1:], connectivity)
            if edge_types is None and num_types == connectivity // 2:
                edge_types = directions
            self.edges = edges[None]
            hint = f" One for each direction would be {connectivity // 2}."
        elif connectivity is not None:
            raise ValueError("connectivity is for grids and volumes, but the logits are chains or graphs.")
        else:
            self.edges = chain_edges(nodes)[None] if edges is None else _as_edges(edges, examples, nodes)
        if edge_types is None and num_types > 1:
            raise ValueError(f"The layer has num_edge_types={num_types}, so it needs edge_types.{hint}")
        if contrast is not None:
            if edge_features is not None or not is_lattice:
                raise ValueError("contrast is for grids and volumes, in place of edge_features.")
            edge_features = _contrast(contrast, self.live.reshape(self.shape), edges, alpha)
        self.edge_data = {}
        if edge_features is not None:
            self.edge_data["edge_features"] = flat(self._per_edge(edge_features, "edge_features", 1))
        if edge_types is not None:
            self.edge_data["edge_types"] = flat(self._per_edge(edge_types, "edge_types"))

    def in_union(self, scopes: Tensor) -> Scopes:
        """Given the nodes of each example's edges or factors, or of all examples', return the union's."""
        examples, nodes = self.live.shape
        xp = namespace(scopes)
        starts = nodes * np.arange(examples, dtype=np.int32)[:, None, None]
        # A traced node that is out of range must stay invalid, and not reach into the next example.
        return flat(xp.where(scopes >= nodes, -2, scopes + starts * (scopes >= 0)))

    def score_ends(self, start: Tensor, end: Tensor) -> None:
        """Add a score for each label to the first and to the last live position of each chain."""
        self._require_chains()
        xp = namespace(self.live, start, end)
        # Padding has the rank of the live position before it, and its scores are never read.
        rank = self.live.cumsum(1)[..., None]
        ends = xp.where(rank == 1, start, 0) + xp.where(rank == rank[:, -1:], end, 0)
        self.arrays["node_scores"] = self.arrays["node_scores"] + ends

    def score_edges(self, weights: Tensor, allowed: np.ndarray | None, *, potts: bool) -> None:
        """Score the edges with the layer's weights.

        Args:
            weights: [types, f, K, K]. A weight of -inf forbids its pair where its feature is not 0.
            allowed: [K, K], the pairs that any edge may have.
            potts: Whether the scores are a multiple of the identity, and so need no tables.
        """
        features = self.edge_data.get("edge_features")
        width = 1 if features is None else features.shape[1]
        if width != weights.shape[1]:
            raise ValueError(
                f"The layer has num_edge_features={weights.shape[1]}, but the edges have {width}. "
                "contrast gives 2, and the default is 1."
            )
        weights = weights[..., :1, :1] if potts else weights
        scores = self._tables(weights) if self.edge_data else weights[0, 0]
        self._keep(Potts(scores[..., 0, 0]) if potts else scores, allowed)

    def take_edge_scores(self, scores: Any, allowed: np.ndarray | None) -> None:
        """Take the caller's `edge_scores`. `allowed` is [K, K], the pairs that any edge may have."""
        if self.edge_data:
            raise ValueError(
                "edge_scores takes the place of the kernel, so it cannot go with edge_features, edge_types "
                "or contrast."
            )
        if isinstance(scores, Pairs):
            if allowed is not None:
                raise ValueError(
                    "One of dalcrf.pairs cannot go with constraints. Pass tables as edge_scores, or put -inf "
                    "in the table of Scaled."
                )
            if np.ndim(scores.weight):
                scores = scores.replace(weight=self._per_edge(scores.weight, "The weight of edge_scores"))
        else:
            scores = as_signed(stacked(scores, "edge_scores"), "edge_scores")
            labels = self.arrays["node_scores"].shape[-1]
            if scores.shape[-2:] != (labels, labels):
                raise ValueError(
                    f"edge_scores has shape {list(scores.shape)}, but must be one of dalcrf.pairs, or tables "
                    f"that end in [{labels}, {labels}]."
                )
            if scores.ndim > 2:
                scores = self._per_edge(scores, "edge_scores", trailing=2)
        self._keep(scores, allowed)

    def _keep(self, scores: Any, allowed: np.ndarray | None) -> None:
        """Put the edges' scores among the arrays if they differ by edge, and otherwise among the options."""
        if allowed is not None:
            scores = namespace(scores).where(allowed, scores, -np.inf)
        if isinstance(scores, Pairs) and np.ndim(scores.weight):
            self.arrays["pair_weight"] = scores.weight
        holder = self.options if isinstance(scores, Pairs) or scores.ndim == 2 else self.arrays
        holder["edge_scores"] = scores

    def _require_chains(self) -> None:
        if not self.is_chains:
            raise ValueError(
                "skip_masked and boundaries are for chains [batch, length, K], without edges, and so are "
                "constraints on the first and last labels."
            )

    def _tables(self, weights: Tensor) -> Tensor:
        """Return [batch, edges, K, K]. Weights of -inf are kept out of the products, which would give NaN."""
        graph = Graph(
            np.zeros((self.live.size, 0), np.float32),
            self.in_union(self.edges),
            **self.edge_data,
            num_edge_types=len(weights),
            node_mask=self.live.ravel(),
        )

        def products(weights: Tensor, graph: Graph) -> Tensor:
            model = Model(np.zeros((1, 0, weights.shape[-1]), weights.dtype), weights)
            tables = model_scores(model, graph, plain=True).pairs
            return tables.reshape(len(self.live), self.edges.shape[1], *weights.shape[2:])

        forbidden = weights == -np.inf
        scores = products(namespace(weights).where(forbidden, 0, weights), graph)
        if surely(~forbidden.any()):
            return scores
        present = graph.replace(edge_features=(as_array(graph.edge_features) != 0).astype(weights.dtype))
        blocked = products(forbidden.astype(weights.dtype), present) > 0
        # NaN marks invalid input, so it stays.
        return namespace(scores).where(blocked & (scores == scores), -np.inf, scores)

    def _per_edge(self, values: Any, name: str, trailing: int = 0) -> Tensor:
        """Return [batch, edges, ...], from values given for each example or once for all."""
        values = stacked(values, name)
        rows = len(self.live), self.edges.shape[1]
        axes = max(values.ndim - trailing, 0)
        if values.shape[:axes] not in (rows[1:], rows):
            more = ", ..." * trailing
            raise ValueError(
                f"{name} has shape {list(values.shape)}, but must be [{rows[1]}{more}] or "
                f"[{rows[0]}, {rows[1]}{more}]."
            )
        values = namespace(values).broadcast_to(values, rows + values.shape[axes:])
        # An edge that spans a gap is like the old one into its second node.
        return values if self.source is None else permuted(values, (self.source[:, 1:] - 1).clip(0))


def flat(array: Tensor) -> Tensor:
    """Merge the first two axes."""
    return array.reshape(len(array) * array.shape[1], *array.shape[2:])


def stacked(values: Any, name: str) -> Tensor:
    """Convert an array, or any collection of examples of one shape."""
    try:
        array = as_array(list(values) if isinstance(values, Iterator) else values)
        return as_array(array.tolist()) if array.dtype == object else array
    except ValueError as error:
        raise ValueError(f"The examples in {name} differ in shape. Pad them, and pass mask.") from error


def permuted(arrays: Any, source: Tensor) -> Any:
    """Reorder each example's rows, in a tree of arrays that are the union's or stacked by example.

    `source` is [batch, rows], the row that each one comes from, or None to leave them as they are.
    """

    def take(array: Tensor) -> Tensor:
        rows = as_array(array).reshape(*source.shape, array.size // max(source.size, 1))
        return namespace(rows, source).take_along_axis(rows, source[..., None], axis=1).reshape(array.shape)

    return arrays if source is None else jax.tree.map(take, arrays)


def _per_node(values: Any, name: str, shape: Shape) -> Tensor:
    """Return a row for each node of the union, from those rows or from an array in the logits' `shape`."""
    values = values if np.ma.isMaskedArray(values) else stacked(values, name)
    row = shape[-1:] if name == "allowed" else ()
    rows = math.prod(shape[:-1]), *row
    if values.shape not in (shape[:-1] + row, rows):
        raise ValueError(f"{name} has shape {list(values.shape)}, but the logits need {[*shape[:-1], *row]}.")
    return values.reshape(rows)


def _as_edges(edges: Any, examples: int, nodes: int) -> Tensor:
    """Check the edges that a user gave, and return them as `Batch.edges`."""
    edges = stacked(edges, "edges")
    if edges.ndim != 3:
        return as_edges(edges, nodes)[None]
    if len(edges) != examples:
        raise ValueError(f"edges has shape {list(edges.shape)}, but the batch has {examples} examples.")
    return as_edges(flat(edges), nodes).reshape(*edges.shape[:2], 2)


def _contrast(images: Any, live: Tensor, edges: EdgeList, alpha: bool | None) -> Tensor:
    """Return the two edge features of each image. `live` is [batch, *image]."""
    if isinstance(images, list | tuple | Iterator):
        images = [as_pixels(image, "contrast", axes=live.ndim - 1, rgba=alpha is False) for image in images]
    images = stacked(images, "contrast")
    if images.shape[: live.ndim] != live.shape:
        raise ValueError(f"contrast has shape {list(images.shape)}, but the logits need {list(live.shape)}.")
    features = partial(contrast_features, edges=edges, alpha=alpha)
    if is_traced(images, live) or not len(images):
        return jax.vmap(features)(images, live)
    return np.stack([*map(features, images, live)])
