"""A learning or inference problem cut into blocks, and a point in its primal and dual variables.

Every array here starts with the block axis and ends with the clique axis. Inference is learning with no
features and no labels: the offsets are then the whole scores.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dalcrf._data.public import public
from dalcrf._data.pytree import Pytree, static
from dalcrf._kernels.tables import total
from dalcrf._method.entropy import Entropy
from dalcrf._method.moments import Features

Weights = tuple[Array, Array]
"""The node weights W and the edge weights V, or anything of their shapes."""


class Cliques(Pytree):
    """The nodes, or the edges, of a problem.

    Attributes:
        weight: Each clique's factor in the objective. 0 is a mask.
        degrees: The number of live edges at each node, or at both ends of each edge.
        features: What Ψ needs.
        labels: The index of the true entry in each flattened table, or -1.
        offsets: Fixed scores, if any. One table for all cliques has 1 block of 1 clique.
    """

    weight: Float[Array, "blocks cliques"]
    degrees: Float[Array, "blocks *ends cliques"]
    features: Features
    labels: Int[Array, "blocks cliques"]
    offsets: Float[Array, "#blocks *table #cliques"] | None

    def block(self, index: Any) -> "Cliques":
        """Take one block. The methods below work on one block."""
        return jax.tree.map(lambda array: take(array, index), self)

    def scores(self, weights: Array) -> Array:
        """Return θ = Ψᵀw + offsets."""
        learned = self.features.scores(weights)
        return learned if self.offsets is None else learned + self.offsets

    def truth(self) -> Array:
        """Return y, the one-hot tables of the true labels."""
        table = self.features.shape[2:]
        entries = jnp.arange(table[0] ** len(table), dtype=self.labels.dtype).reshape(*table, 1)
        return (entries == self.labels).astype(self.weight.dtype)

    def value(self, entropy: Entropy, tables: Array) -> Array:
        """Return h(μ) + ⟨offsets, μ - y⟩ per clique: the dual objective, less its term in Ψ."""
        height = entropy.height(tables, self.degrees)
        return height if self.offsets is None else height + total(self.offsets * (tables - self.truth()))

    def errors(self, tables: Array) -> Array:
        """Return Ψ(μ - y), weighted."""
        return self.features.weighted_moments(self.weight, tables - self.truth())


class Problem(Pytree):
    """Everything that defines the objective.

    Attributes:
        nodes: The node cliques.
        edges: The edge cliques.
        ends: The position of each edge's ends among `node_rows`.
        entropy: h.
        regularization: λ.
        gram: The diagonal of M = Σ a x xᵀ per type, shaped to broadcast against the weights.
        axis: The mesh axis along which examples are sharded, if any.
    """

    nodes: Cliques
    edges: Cliques
    ends: Int[Array, "blocks 2 edges"]
    entropy: Entropy
    regularization: Any
    gram: Weights
    axis: str | None = static(default=None)

    def add_up(self, partial: Any) -> Any:
        """Complete sums over cliques with those of the other devices."""
        return partial if self.axis is None else lax.psum(partial, self.axis)

    def maximum(self, partial: Array) -> Array:
        """Complete a maximum over cliques with those of the other devices."""
        return partial if self.axis is None else lax.pmax(partial, self.axis)

    def size(self) -> Array:
        """Return the total weight of the cliques: their number, if all weights are 0 or 1."""
        return self.add_up(self.nodes.weight.sum() + self.edges.weight.sum())


@public("dalcrf.ops")
class State(Pytree):
    """Where a solver stands.

    Attributes:
        nodes: μ on the nodes.
        edges: μ on the edges.
        multipliers: ξ, per unit of edge weight.
        weights: w.
        memory: Any pytree that the solver wants to keep between steps.
    """

    nodes: Any
    edges: Any
    multipliers: Any
    weights: Any
    memory: Any = None

    def map_tables(self, function: Any) -> "State":
        """Apply a function to the node tables, the edge tables and the multipliers."""
        return self.replace(
            nodes=function(self.nodes), edges=function(self.edges), multipliers=function(self.multipliers)
        )


def take(blocks: Array, index: Any) -> Array:
    """Take one block of an array, or its only one."""
    if len(blocks) == 1:
        return blocks[0]
    return lax.dynamic_index_in_dim(blocks, index, keepdims=False, allow_negative_indices=False)


def put(blocks: Array, index: Any, block: Array) -> Array:
    """Replace one block of an array."""
    return lax.dynamic_update_index_in_dim(blocks, block, index, 0, allow_negative_indices=False)


def node_rows(blocks: Float[Array, "blocks labels nodes"]) -> Float[Array, "rows labels"]:
    """Lay out node tables with one row per node, the form in which edges look them up."""
    return blocks.swapaxes(1, 2).reshape(-1, blocks.shape[1])


def node_blocks(rows: Float[Array, "rows labels"], blocks: int) -> Float[Array, "blocks labels nodes"]:
    """Undo `node_rows`."""
    return rows.reshape(blocks, -1, rows.shape[1]).swapaxes(1, 2)
