"""A problem as one block, seen with the clique axis first: what `dalcrf.ops` and users' solvers work on."""

from jax import Array

from dalcrf._data.public import public
from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import Weights
from dalcrf._kernels.sweeps import take
from dalcrf._kernels.tables import cliques_first, cliques_last
from dalcrf._method.consistency import consistency
from dalcrf._method.lagrangian import augmented_dual
from dalcrf._method.moments import moment_errors
from dalcrf._method.problem import Edges, Nodes, Problem


@public("dalcrf.ops")
class Objective(Pytree):
    """The dual of a learning problem, as functions of node tables [nodes, K] and edge tables [edges, K, K].

    Masked cliques keep their places, and add nothing. Features may have been rotated, so only `weights`
    should be trusted to give weights in the basis that the certificate expects.
    """

    _problem: Problem

    def weights(self, nodes: Array, edges: Array) -> Weights:
        """Return w(μ) = -Ψ(μ - y) / λ."""
        on_nodes, on_edges = map(moment_errors, self._block(), map(cliques_last, (nodes, edges)))
        return self._problem.regulariser.maximiser((on_nodes, on_edges))

    def consistency(self, nodes: Array, edges: Array) -> Array:
        """Return Aμ as [edges, 2, K], which is 0 on masked edges."""
        return cliques_first(consistency(self._block()[1], nodes, cliques_last(edges)))

    def augmented_dual(self, nodes: Array, edges: Array, multipliers: Array, penalty: float | Array) -> Array:
        """Return D_ρ(μ, ξ), in which each edge's constraint terms carry the edge's weight."""
        tables = cliques_last(nodes), cliques_last(edges)
        return augmented_dual(self._problem, self._block(), tables, cliques_last(multipliers), 1 / penalty)

    def _block(self) -> tuple[Nodes, Edges]:
        return take((self._problem.nodes, self._problem.edges), 0)
