"""From the layer's kernel to the scores of pairs. -inf is kept from arithmetic, which gives NaN."""

import jax
import numpy as np
from jaxtyping import Float

from dalcrf._api.pair_arguments import Potts
from dalcrf._api.predict import model_scores
from dalcrf._data.graph import Graph
from dalcrf._data.shapes import EdgeRows, Mask, Tensor, as_array, as_floats, namespace, surely
from dalcrf._layer.padded import Batch, flat
from dalcrf._method.model import Model
from dalcrf._method.regulariser import tie

Kernel = Float[Tensor, "types features labels labels"]


def tied(kernel: Kernel, ties: tuple[str, ...]) -> Kernel:
    """Project onto the ties. An entry of -inf forbids the entries that it is tied to be equal to."""
    kernel = as_floats(kernel, "kernel")
    xp = namespace(kernel)
    forbidden = kernel == -np.inf
    equalities = tuple("full" if name == "antisymmetric" else name for name in ties)
    spread = tie(forbidden.astype(kernel.dtype), equalities) > 0
    return xp.where(spread, -np.inf, tie(xp.where(forbidden, 0, kernel), ties))


def with_learned_scores(batch: Batch, weights: Kernel, allowed: Mask | None, *, potts: bool) -> Batch:
    """Score the edges. A weight of -inf forbids its pair where its feature is not 0.

    Args:
        allowed: [K, K], the pairs that any edge may have.
        potts: Whether every table of weights is a multiple of the identity.
    """
    features = batch.per_edge.get("edge_features")
    if (width := 1 if features is None else features.shape[2]) != weights.shape[1]:
        raise ValueError(
            f"The layer has num_edge_features={weights.shape[1]}, but the edges have {width}. "
            "contrast gives 2, and the default is 1."
        )
    potts = potts and allowed is None
    weights = weights[..., :1, :1] if potts else weights
    scores = _on_edges(weights, batch) if batch.per_edge else weights[0, 0]
    if allowed is not None:
        scores = namespace(scores).where(allowed, scores, -np.inf)
    scores = scores[..., 0, 0] if potts else scores
    if not batch.per_edge:
        return batch._replace(shared=Potts(scores) if potts else scores)
    return batch._replace(per_edge={"scores": scores}, shared=Potts(0.0) if potts else None)


def _on_edges(weights: Kernel, batch: Batch) -> Float[Tensor, "batch edges labels labels"]:
    graph = Graph(
        np.zeros((batch.mask.size, 0), np.float32),
        batch.union_edges(),
        **jax.tree.map(flat, batch.per_edge),
        num_edge_types=len(weights),
        node_mask=flat(batch.mask),
    )
    forbidden = weights == -np.inf
    scores = _tables(namespace(weights).where(forbidden, 0, weights), graph)
    if not surely(~forbidden.any()):
        present = graph.replace(edge_features=(as_array(graph.edge_features) != 0).astype(weights.dtype))
        blocked = _tables(forbidden.astype(weights.dtype), present) > 0
        scores = namespace(scores).where(blocked & (scores == scores), -np.inf, scores)
    return scores.reshape(len(batch.logits), batch.edges.shape[1], *weights.shape[2:])


def _tables(weights: Kernel, graph: Graph) -> EdgeRows:
    model = Model(np.zeros((1, 0, weights.shape[-1]), weights.dtype), weights)
    return model_scores(model, graph, plain=True).pairs
