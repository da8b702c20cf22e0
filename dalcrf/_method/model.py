"""The `Model` that learning returns and prediction takes."""

from typing import Any

from jaxtyping import Array, Float

from dalcrf._data.arrays import Weights, as_array, as_floats
from dalcrf._data.columns import Names
from dalcrf._data.pytree import Pytree, public, static
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy


@public()
class Model(Pytree):
    """The weights of a CRF, and the entropy that its marginals use: an immutable pytree.

    Args:
        node_weights: [node types, d, K].
        edge_weights: [edge types, f, K, K]. Rows are the labels of an edge's first node.
        entropy: The one it was learned with.
        factor_weights: [f, K, …, K] for each of a graph's groups of `Learned` factors.
        columns: The names of the features, as in `Graph`, if it was learned from data frames.

    Example:
        >>> Model([[[1.0, -1.0]]], [[[[1.0, 0.0], [0.0, 1.0]]]])
        Model(2 labels, node weights [1, 1, 2], edge weights [1, 1, 2, 2], Gini)
    """

    node_weights: Float[Array, "node_types features labels"]
    edge_weights: Float[Array, "edge_types edge_features labels labels"]
    entropy: Entropy
    factor_weights: tuple[Array, ...] = ()
    columns: tuple[Names, ...] = static(default=())

    def __init__(
        self,
        node_weights: Any,
        edge_weights: Any,
        entropy: Entropy = Gini(1.0),
        *,
        factor_weights: Any = (),
        columns: tuple[Names, ...] = (),
    ) -> None:
        nodes = as_floats(node_weights, "node_weights")
        edges = as_floats(edge_weights, "edge_weights")
        if nodes.ndim != 3 or edges.ndim != 4 or edges.shape[2:] != (nodes.shape[2],) * 2:
            raise ValueError(
                "A model needs node_weights [types, d, K] and edge_weights [types, f, K, K], "
                f"but got {list(nodes.shape)} and {list(edges.shape)}."
            )
        if not isinstance(entropy, Entropy):
            raise TypeError(f"entropy must be an instance such as dalcrf.Gini(1.0), not {entropy!r}.")
        factors = tuple(as_floats(group, "factor_weights") for group in factor_weights)
        if any(set(group.shape[1:]) != {nodes.shape[2]} for group in factors):
            raise ValueError(
                f"factor_weights must list one [f, K, …, K] for each group, with K = {nodes.shape[2]}, but "
                f"has shapes {[list(group.shape) for group in factors]}."
            )
        vars(self).update(
            node_weights=nodes,
            edge_weights=edges,
            entropy=entropy,
            factor_weights=factors,
            columns=tuple(columns),
        )

    def _weights(self) -> Weights:
        """Return all weights as solvers hold them, where factors too have an axis of types."""
        factors = (as_array(group)[None] for group in self.factor_weights)
        return as_array(self.node_weights), as_array(self.edge_weights), *factors

    @property
    def num_labels(self) -> int:
        """The number of labels, K."""
        return self.node_weights.shape[-1]

    def __repr__(self) -> str:
        if not hasattr(self.node_weights, "shape"):  # JAX also builds models of placeholders.
            return "Model(...)"
        return (
            f"Model({self.num_labels} labels, node weights {list(self.node_weights.shape)}, "
            f"edge weights {list(self.edge_weights.shape)}, {type(self.entropy).__name__})"
        )
