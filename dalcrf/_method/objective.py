"""A problem as one block, seen with the clique axis first: what `dalcrf.ops` and users' solvers work on."""

import jax.numpy as jnp
import optax
from jax import Array

from dalcrf._data.public import public
from dalcrf._data.pytree import Pytree
from dalcrf._kernels.tables import cliques_first, cliques_last, total
from dalcrf._method.consistency import at_ends, edge_marginals
from dalcrf._method.problem import Problem, Weights


@public("dalcrf.ops")
class Objective(Pytree):
    """The dual of a learning problem, as functions of node tables [nodes, K] and edge tables [edges, K, K].

    Masked cliques keep their places, and add nothing. Features may have been rotated, so only `weights`
    should be trusted to give weights in the basis that the certificate expects.
    """

    _problem: Problem

    def weights(self, nodes: Array, edges: Array) -> Weights:
        """Return w(μ) = -Ψ(μ - y) / λ."""
        problem = self._problem
        errors = (
            problem.nodes.block(0).errors(cliques_last(nodes)),
            problem.edges.block(0).errors(cliques_last(edges)),
        )
        return optax.tree.scale(-1 / problem.regularization, errors)

    def consistency(self, nodes: Array, edges: Array) -> Array:
        """Return Aμ as [edges, 2, K], which is 0 on masked edges."""
        problem = self._problem
        mismatch = edge_marginals(cliques_last(edges)) - at_ends(nodes, problem.ends[0])
        return cliques_first(jnp.where(problem.edges.weight[0] > 0, mismatch, 0))

    def augmented_dual(self, nodes: Array, edges: Array, multipliers: Array, penalty: float | Array) -> Array:
        """Return D_ρ(μ, ξ), in which each edge's constraint terms carry the edge's weight."""
        problem = self._problem
        value = -problem.regularization / 2 * optax.tree.norm(self.weights(nodes, edges), squared=True)
        for cliques, tables in ((problem.nodes.block(0), nodes), (problem.edges.block(0), edges)):
            value += (cliques.weight * cliques.value(problem.entropy, cliques_last(tables))).sum()
        mismatch = self.consistency(nodes, edges)
        cost = total(cliques_last(mismatch * (multipliers + mismatch / (2 * penalty))))
        return value - (problem.edges.weight[0] * cost).sum()
