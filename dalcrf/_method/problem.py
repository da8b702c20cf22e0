"""A learning or inference problem cut into blocks, and a point in its primal and dual variables.

Every array here starts with the block axis and ends with the clique axis. Inference is learning with no
features and no labels: the offsets are then the whole scores.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from dalcrf._data.arrays import Ends, Scalar, Tables, Tensor, Weights
from dalcrf._data.pytree import Pytree, public, static
from dalcrf._kernels.features import Features
from dalcrf._kernels.slots import SlotFeatures
from dalcrf._kernels.sweeps import Used
from dalcrf._method.counts import Counts
from dalcrf._method.entropy import Entropy
from dalcrf._method.pair_scores import PairScores
from dalcrf._method.regulariser import Regulariser, tie

Sums = TypeVar("Sums")


class Cliques(Pytree):
    """Cliques whose tables have one shape, cut into blocks: the nodes, the edges, or a group of factors.

    `fixed_scores` and `truth` work on one block, which `sweeps.take` gives.

    Attributes:
        weight: The factor by which each clique's terms enter the objective. A weight of 0 masks the clique.
        degrees: The number of live edges and factors at each node, or at each end, as the entropy takes them.
        features: The features x of each clique.
        labels: The index of the true entry in each clique's flattened table, or -1 if it is unknown.
        component: In inference, the number of each clique's connected component. In learning it is None.
        ends: The places of each edge's or factor's nodes among the `node_rows`. For the nodes it is None.
        used: The number of blocks that hold cliques, or None if no spare blocks follow them.
        ties: How the weights are tied: one of `TIES` for all features, or one for each.
        forbids: Whether the offsets of some edge or factor may forbid an entry.
        offsets: The fixed scores, if there are any.
    """

    weight: Float[Array, "blocks cliques"]
    degrees: Float[Array, "blocks *ends cliques"]
    features: Features | SlotFeatures
    labels: Int[Array, "blocks cliques"]
    component: Int[Tensor, "blocks cliques"]
    ends: Ends
    used: Used
    ties: tuple[str, ...] = static()
    forbids: bool = static()
    offsets: PairScores | None = None

    @property
    def blocks(self) -> Scalar | int:
        """The number of blocks that an epoch steps on."""
        return len(self.weight) if self.used is None else self.used[0].astype(self.weight.dtype)

    def fixed_scores(self) -> Tables | None:
        """Return the offsets, if there are any."""
        return None if self.offsets is None else self.offsets.tables()

    def truth(self) -> Tables:
        """Return y, the one-hot tables of the true labels."""
        table = self.features.table
        entries = jnp.arange(math.prod(table), dtype=self.labels.dtype).reshape(*table, 1)
        return (entries == self.labels).astype(self.weight.dtype)


class Shared:
    """What a problem needs when its examples may be spread along a mesh `axis`."""

    axis: str | None

    def add_up(self, partial: Sums) -> Sums:
        """Complete sums over cliques with those of the other devices."""
        return partial if self.axis is None else lax.psum(partial, self.axis)

    def maximum(self, partial: Array) -> Array:
        """Complete a maximum over cliques with those of the other devices."""
        return partial if self.axis is None else lax.pmax(partial, self.axis)

    def agreed(self, weights: Weights) -> Weights:
        """Give every device the first one's weights."""
        if self.axis is None:
            return weights
        return self.add_up(jax.tree.map(lambda w: jnp.where(lax.axis_index(self.axis) == 0, w, 0), weights))


class Problem(Pytree, Shared):
    """Everything that defines the objective, cut into blocks.

    Attributes:
        nodes: The node cliques.
        groups: The edges, and then each group of factors.
        entropy: The entropy h of each clique's table.
        regulariser: The regulariser r of the weights.
        gram: The diagonal of M = Σ a x xᵀ for each type, shaped to broadcast against the weights.
        raw_gram: Like `gram`, but it measures the user's own features that went into each rotated one.
            Rounding errors scale with it.
        forbidden: The repair treats an entry as -inf if it scores below this, where its table's best is 0.
        axis: The mesh axis along which examples are sharded, if any.
        counts: The hard constraints, if any. Their nodes are places among the `node_rows`, and they are not
            cut into blocks.
    """

    nodes: Cliques
    groups: tuple[Cliques, ...]
    entropy: Entropy
    regulariser: Regulariser
    gram: Weights
    raw_gram: Weights
    forbidden: Scalar
    axis: str | None = static(default=None)
    counts: Counts | None = None

    @property
    def has_weights(self) -> bool:
        """Whether there is anything to learn. In inference there is not."""
        return any(gram.size for gram in self.gram)

    def tied(self, weights: Weights) -> Weights:
        """Project weights onto the subspace that the ties allow."""
        return weights[0], tie(weights[1], self.edges.ties), *weights[2:]

    @property
    def cliques(self) -> tuple[Cliques, ...]:
        """The nodes, and then the groups."""
        return self.nodes, *self.groups

    @property
    def edges(self) -> Cliques:
        """The first of the groups."""
        return self.groups[0]

    def with_cliques(self, cliques: Iterable[Cliques]) -> "Problem":
        """Replace the `cliques`."""
        nodes, *groups = cliques
        return self.replace(nodes=nodes, groups=tuple(groups))


@public("dalcrf.ops")
class State(Pytree):
    """The variables of a solver: the tables μ, the multipliers ξ and the weights w.

    Attributes:
        nodes: The table μ of each node.
        edges: The table μ of each edge.
        multipliers: The multipliers ξ at both ends of each edge, per unit of the edge's weight.
        weights: The weights w of the nodes, of the edges and of each group of factors.
        memory: Any pytree that the solver wants to keep between steps.
        kept: With slots, the labels that each node keeps, its true one first. Edge tables then have entries
            for those labels only.
        factors: The tables and the multipliers of each group of factors.
        counts: The multipliers of the hard constraints.
    """

    nodes: Tensor
    edges: Tensor
    multipliers: Tensor
    weights: Tensor
    memory: PyTree = None
    _: KW_ONLY
    kept: Tensor | None = None
    factors: tuple[tuple[Tensor, Tensor], ...] = ()
    counts: Tensor | None = None

    @property
    def groups(self) -> tuple[tuple[Tensor, Tensor], ...]:
        """The tables and multipliers of the edges, and then of each group of factors."""
        return (self.edges, self.multipliers), *self.factors

    def with_groups(self, groups: Iterable[tuple[Tensor, Tensor]]) -> "State":
        """Replace the `groups`."""
        (edges, multipliers), *factors = groups
        return self.replace(edges=edges, multipliers=multipliers, factors=tuple(factors))

    def map_cliques(self, function: Callable[..., Tensor], details: Iterable[Any]) -> "State":
        """Apply `function(array, detail)` to all tables, multipliers and kept labels.

        There is a detail for the nodes, and then one for each group.
        """

        def mapped(arrays: tuple, detail: Any) -> tuple:
            return jax.tree.map(lambda array: function(array, detail), arrays)

        (nodes, kept), *groups = map(mapped, ((self.nodes, self.kept), *self.groups), details)
        return self.replace(nodes=nodes, kept=kept).with_groups(groups)
