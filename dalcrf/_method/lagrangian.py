"""The scores θ, the dual D, the augmented dual D_ρ, and the two steps that IDAL takes on it.

    D(μ)      = -Σ f*_c(μ_c) + ⟨offsets, μ - y⟩ - r*(-Ψ(μ - y))
    D_ρ(μ, ξ) = D(μ) - ⟨ξ, Aμ⟩ - ‖Aμ‖² / 2ρ

A clique's weight multiplies all its terms. `penalty_weight` is 1/ρ, and r* the `Regulariser`'s conjugate,
which without λ₁ is ‖·‖² / 2λ. Solvers need only the gradient of D_ρ. Its value is `Objective.augmented_dual`.
"""

from jax import Array

from dalcrf._data.arrays import (
    Degrees,
    PerClique,
    Scalar,
    Tables,
    Tensor,
    Weights,
    cliques_first,
    cliques_last,
)
from dalcrf._data.pytree import Pytree, public
from dalcrf._kernels.sweeps import take
from dalcrf._kernels.tables import total
from dalcrf._method.entropy import Entropy, Move
from dalcrf._method.linear_maps import consistency, consistency_adjoint, moment_errors, moments_adjoint
from dalcrf._method.problem import Cliques, Problem
from dalcrf._method.regulariser import Regulariser


def scores(cliques: Cliques, weights: Tensor) -> Tables:
    """Return θ = Ψᵀw + offsets."""
    learned = moments_adjoint(cliques, weights)
    offsets = cliques.fixed_scores()
    return learned if offsets is None else learned + offsets


def reparametrised_scores(cliques: Cliques, weights: Tensor, multipliers: Tables) -> Tables:
    """Return z = θ - Aᵀξ, for multipliers ξ as `consistency_adjoint` takes them."""
    return scores(cliques, weights) - consistency_adjoint(cliques, multipliers)


def clique_conjugate(entropy: Entropy, cliques: Cliques, tables: Tables) -> PerClique:
    """Return f*_c(μ_c) = -h(μ_c), for tables in their simplices."""
    return -entropy.height(tables, cliques.degrees)


def dual_terms(entropy: Entropy, cliques: Cliques, tables: Tables) -> PerClique:
    """Return each clique's own part of D: -f*_c(μ_c) + ⟨offsets, μ_c - y_c⟩."""
    height = -clique_conjugate(entropy, cliques, tables)
    offsets = cliques.fixed_scores()
    return height if offsets is None else height + total(offsets * (tables - cliques.truth()))


def dual(terms: Scalar, errors: Weights, regulariser: Regulariser) -> Scalar:
    """Return D(μ), from the weighted sum of its `dual_terms` and from Ψ(μ - y)."""
    return terms - regulariser.conjugate(errors)


def multiplier_step(multipliers: Tables, violation: Tables, penalty_weight: PerClique) -> Tables:
    """Return ξ + Aμ/ρ: the next multipliers, which are also the slope of D_ρ in -Aμ."""
    return multipliers + penalty_weight * violation


def augmented_dual_gradient(
    cliques: Cliques, weights: Tensor, multipliers: Tables, violation: Tables, penalty_weight: PerClique
) -> Tables:
    """Return θ - Aᵀ(ξ + Aμ/ρ): the gradient of D_ρ in these cliques' tables, less that of -f*_c."""
    return reparametrised_scores(cliques, weights, multiplier_step(multipliers, violation, penalty_weight))


def sdca_step(
    entropy: Entropy, tables: Tables, gradient: Tables, curvature: PerClique, degrees: Degrees
) -> Move:
    """Propose μ_c ← argmax ⟨gradient, m⟩ - f*_c(m) - L_c/2 · distance(m, μ_c)², the proximal map of f*_c.

    Args:
        entropy: It gives f*_c, and the distance.
        tables: μ_c, for any number of cliques of which no two share a row of A.
        gradient: The `augmented_dual_gradient`.
        curvature: L_c, which the step meets through the weights and through Aμ.
        degrees: As the entropy takes them.
    """
    return entropy._prox(tables, gradient, curvature, degrees)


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
        problem = self._problem
        block = self._block()
        tables = cliques_last(nodes), cliques_last(edges)
        terms = sum(
            (c.weight * dual_terms(problem.entropy, c, t)).sum() for c, t in zip(block, tables, strict=True)
        )
        violation = consistency(block[1], nodes, tables[1])
        cost = block[1].weight * total(violation * (cliques_last(multipliers) + violation / (2 * penalty)))
        return dual(terms, tuple(map(moment_errors, block, tables)), problem.regulariser) - cost.sum()

    def _block(self) -> tuple[Cliques, ...]:
        return take(self._problem.cliques, 0)
