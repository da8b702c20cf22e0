"""A CRF as the last layer of a flax network."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from dalcrf._api.checks import Checks, as_count
from dalcrf._api.decode import Decoding, decode
from dalcrf._api.infer import Inference, infer, loss, loss_with_info
from dalcrf._api.predict import scores
from dalcrf._data.arrays import as_array, is_traced
from dalcrf._data.graph import Graph
from dalcrf._layer.padded import per_node, union
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy
from dalcrf._method.model import Model
from dalcrf._method.moments import as_ties, tie

__all__ = ["CRF"]

_STRUCTURE = ("mask", "edges", "edge_features", "edge_types", "contrast")
_TRAINING_TOLERANCE = 1e-3


class CRF(nnx.Module):
    """Learned scores for pairs of neighbouring labels, on top of a network's logits.

    `loss` takes the place of cross-entropy, `marginals` of softmax and `decode` of argmax. Logits are
    chains [batch, length, K] or grids [batch, height, width, K]. With `edges` they are general graphs
    [batch, nodes, K]. Logits [nodes, K] are one chain or graph. A batch is solved as one disjoint union.

    Every method takes these options, and passes any others, such as `tolerance`, `max_epochs` and `key`,
    to the function of `dalcrf` behind it:

        mask           The logits' shape without K. False is padding, and takes the node's edges with it.
        edges          [edges, 2] for all examples, or [batch, edges, 2]. A row of -1 is padding.
        edge_features  [edges, f] or [batch, edges, f]. A grid's edges are in the order of `grid_edges`.
        edge_types     [edges] or [batch, edges]. The default is 0, or a grid's two directions.
        contrast       Images [batch, height, width, channels], for the two edge features of `dalcrf.grid`.

    Under `jit` nothing can warn, so each method has a twin that also returns how the solve ended.

    Args:
        num_labels: K.
        pairwise: "full", "symmetric", "antisymmetric" or "potts", or one of these for each edge feature.
        num_edge_features: f. It is 2 for `contrast`.
        num_edge_types: With 2, a grid's edges to the right and down have tables of their own.
        entropy: h, with its strength γ. It is a setting, not a parameter.
        tolerance: For every solve. The default is 1e-3 for `loss`, which is an upper bound at any iterate
            and whose gradient is off by about √gap; the other methods keep their functions' defaults.
        max_epochs: For every solve. The default is each function's own.
        kernel_init: Makes the [types, f, K, K] parameter `kernel`. The default is zeros.
        rngs: Gives `kernel_init` its key.

    Example:
        >>> layer = CRF(2, pairwise="potts", kernel_init=nnx.initializers.constant(3.0), rngs=nnx.Rngs(0))
        >>> logits = [[[2.0, 0.0], [0.0, 1.0], [0.0, 9.0]]]
        >>> layer.decode(logits, mask=[[True, True, False]]).tolist()
        [[0, 0, -1]]
    """

    def __init__(
        self,
        num_labels: int,
        *,
        pairwise: str | Sequence[str] = "full",
        num_edge_features: int = 1,
        num_edge_types: int = 1,
        entropy: Entropy = Gini(1.0),
        tolerance: float | None = None,
        max_epochs: int | None = None,
        kernel_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_labels = as_count(num_labels, "num_labels", 1)
        self.num_edge_features = as_count(num_edge_features, "num_edge_features", 1)
        self.num_edge_types = as_count(num_edge_types, "num_edge_types", 1)
        self.pairwise = as_ties(pairwise, self.num_edge_features)
        self.tolerance, self.max_epochs = tolerance, max_epochs
        # Plain numbers keep the entropy out of the optimiser's reach, and let equal layers share programs.
        settings, kind = jax.tree.flatten(Checks().entropy(entropy, np.float64))
        self._entropy = nnx.static((kind, tuple(map(float, settings))))
        shape = self.num_edge_types, self.num_edge_features, self.num_labels, self.num_labels
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape))

    @property
    def entropy(self) -> Entropy:
        """The entropy of `loss` and `marginals`."""
        return jax.tree.unflatten(*self._entropy)

    @property
    def edge_weights(self) -> Array:
        """The kernel projected onto its ties: [types, f, K, K], as in `dalcrf.Model`."""
        return tie(self.kernel[...], self.pairwise)

    def loss(self, logits: Any, labels: Any, **options: Any) -> Array:
        """Return `dalcrf.loss`, summed over the batch. A negative label masks its node.

        `labels`, and the option `sample_weight`, have the logits' shape without K.
        """
        return self._loss(loss, logits, labels, **options)

    def marginals(self, logits: Any, **options: Any) -> Array:
        """Return differentiable marginals in the shape of the logits, with zeros for masked nodes."""
        return self.marginals_with_info(logits, **options)[0]

    def decode(self, logits: Any, **options: Any) -> Array:
        """Return the best labelling found, with -1 for masked nodes. On chains and trees it is exact."""
        return self.decode_with_info(logits, **options)[0]

    __call__ = marginals

    def loss_with_info(
        self, logits: Any, labels: Any, *, sample_weight: Any = None, **options: Any
    ) -> tuple[Array, Inference]:
        """Return `loss` and the union's `Inference`, with `converged`, `gap` and `epochs`, for `has_aux`."""
        return self._loss(loss_with_info, logits, labels, sample_weight=sample_weight, **options)

    def marginals_with_info(self, logits: Any, **options: Any) -> tuple[Array, Inference]:
        """Return `marginals` and the union's `Inference`."""
        shape, graph, settings = self._pose(logits, options)
        settings.setdefault("entropy", self.entropy)
        out = infer(*self._scores(graph), node_mask=graph.node_mask, **settings)
        return out.nodes.reshape(shape), out

    def decode_with_info(self, logits: Any, **options: Any) -> tuple[Array, Decoding]:
        """Return `decode`'s labels and the union's `Decoding`, with its `score` and `bound`."""
        shape, graph, settings = self._pose(logits, options)
        if len(shape) <= 3 and options.get("edges") is None and is_traced(graph.node_mask):
            # Masked cliques score 0, so the mask can go. Then chains are known to be forests when traced.
            best = decode(*scores(self._model(), graph), graph.edges, **settings)
            best = best.replace(labels=jnp.where(graph.node_mask, best.labels, -1))
        else:
            best = decode(*self._scores(graph), node_mask=graph.node_mask, **settings)
        return best.labels.reshape(shape[:-1]), best

    def _loss(
        self, function: Any, logits: Any, labels: Any, sample_weight: Any = None, **options: Any
    ) -> Any:
        shape, graph, settings = self._pose(logits, options)
        settings.setdefault("entropy", self.entropy)
        settings.setdefault("tolerance", _TRAINING_TOLERANCE)
        return function(
            *self._scores(graph),
            per_node(labels, shape, "labels"),
            node_mask=graph.node_mask,
            sample_weight=per_node(sample_weight, shape, "sample_weight"),
            **settings,
        )

    def _pose(self, logits: Any, options: dict[str, Any]) -> tuple[tuple[int, ...], Graph, dict[str, Any]]:
        """Return the logits' shape, the batch as one graph, and the options that are left for the solve."""
        logits = as_array(logits)
        if logits.shape[-1:] != (self.num_labels,):
            raise ValueError(
                f"logits has shape {list(logits.shape)}, but its last axis must be the layer's "
                f"{self.num_labels} labels."
            )
        graph = union(logits, self.num_edge_types, **{name: options.get(name) for name in _STRUCTURE})
        if (width := graph.edge_features.shape[1]) != self.num_edge_features:
            raise ValueError(
                f"The layer has num_edge_features={self.num_edge_features}, but the edges have {width}. "
                "contrast gives 2, and the default is 1."
            )
        settings = {"tolerance": self.tolerance, "max_epochs": self.max_epochs} | options
        return (
            logits.shape,
            graph,
            {k: v for k, v in settings.items() if v is not None and k not in _STRUCTURE},
        )

    def _scores(self, graph: Graph) -> tuple[Any, Any, Any]:
        """Return the node scores, the edge scores and the edges. Edges that are alike share one table."""
        features, types = graph.edge_features, graph.edge_types
        if not is_traced(features, types) and np.all(features == 1) and not types.any():
            return graph.node_offsets, self.edge_weights[0].sum(0), graph.edges
        return *scores(self._model(), graph), graph.edges

    def _model(self) -> Model:
        return Model(np.zeros((1, 0, self.num_labels), np.float32), self.edge_weights)
