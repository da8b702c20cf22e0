"""From the layer's kernel to the scores of pairs. -inf is kept from arithmetic, which gives NaN."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from dalcrf._api.predict import scores
from dalcrf._data.arrays import as_floats
from dalcrf._data.graph import Graph
from dalcrf._data.shapes import EdgeRows, Tensor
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


def edge_tables(weights: Kernel, graph: Graph) -> EdgeRows:
    """Score each edge. A weight of -inf forbids its pair on the edges where its feature is not 0."""

    def scored(weights: Kernel, graph: Graph) -> EdgeRows:
        no_nodes = np.zeros((1, 0, weights.shape[-1]), weights.dtype)
        return scores(Model(no_nodes, weights), graph.replace(node_offsets=None))[1]

    forbidden = weights == -np.inf
    present = graph.replace(edge_features=jnp.asarray(graph.edge_features != 0, weights.dtype))
    blocked = scored(jnp.asarray(forbidden, weights.dtype), present) > 0
    return jnp.where(blocked, -np.inf, scored(jnp.where(forbidden, 0, weights), graph))
