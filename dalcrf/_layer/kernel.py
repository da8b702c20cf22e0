"""From the layer's kernel to the scores of pairs. -inf is kept from arithmetic, which gives NaN."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from dalcrf._api.checks import Checks
from dalcrf._api.model_pairs import potts_weight
from dalcrf._api.pair_arguments import Potts
from dalcrf._api.predict import scores
from dalcrf._data.arrays import as_floats, float_type
from dalcrf._data.graph import Graph
from dalcrf._data.shapes import EdgeRows, Mask, Tensor
from dalcrf._method.model import Model
from dalcrf._method.ties import tie

Kernel = Float[Tensor, "types features labels labels"]


def tied(kernel: Kernel, ties: tuple[str, ...]) -> Kernel:
    """Project onto the ties. An entry of -inf forbids the entries that it is tied to be equal to."""
    kernel = as_floats(kernel, "kernel")
    forbidden = kernel == -np.inf
    equalities = tuple("full" if name == "antisymmetric" else name for name in ties)
    spread = tie(forbidden.astype(kernel.dtype), equalities) > 0
    return jnp.where(spread, -np.inf, tie(jnp.where(forbidden, 0, kernel), ties))


def learned_scores(weights: Kernel, graph: Graph, allowed: Mask | None, *, potts: bool, alike: bool) -> Any:
    """Return the `edge_scores` of these weights. One of -inf forbids its pair where its feature is not 0.

    Args:
        allowed: [K, K], the pairs that any edge may have.
        potts: Whether every table of weights is a multiple of the identity.
        alike: Whether all edges have the first type, and one feature of 1.
    """
    potts = potts and allowed is None
    weights = weights[..., 0, 0] if potts else weights
    found = weights[0, 0] if alike else _on_edges(potts_weight if potts else _tables, weights, graph)
    return Potts(found) if potts else found if allowed is None else jnp.where(allowed, found, -np.inf)


def _on_edges(scored: Callable[[Tensor, Graph], Tensor], weights: Tensor, graph: Graph) -> Tensor:
    """Check the edges, and apply a map that is linear in the weights."""
    checks, forbidden = Checks(), weights == -np.inf
    graph = checks.graph(graph.replace(node_offsets=None), graph.node_mask, float_type(graph.edge_features))
    present = graph.replace(edge_features=jnp.asarray(graph.edge_features != 0, weights.dtype))
    blocked = scored(jnp.asarray(forbidden, weights.dtype), present) > 0
    found = jnp.where(blocked, -np.inf, scored(jnp.where(forbidden, 0, weights), graph))
    return jnp.where(checks.valid, found, np.nan)


def _tables(weights: Kernel, graph: Graph) -> EdgeRows:
    return scores(Model(np.zeros((1, 0, weights.shape[-1]), weights.dtype), weights), graph)[1]
