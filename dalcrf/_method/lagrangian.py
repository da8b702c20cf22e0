"""The scores θ, the dual D, the augmented dual D_ρ and its gradient.

    D(μ)      = -Σ f*_c(μ_c) + ⟨offsets, μ - y⟩ - r*(-Ψ(μ - y))
    D_ρ(μ, ξ) = D(μ) - ⟨ξ, Aμ⟩ - ‖Aμ‖² / 2ρ

A clique's weight multiplies all its terms. `penalty_weight` is 1/ρ, and r* the `Regulariser`'s conjugate,
which without λ₁ is ‖·‖² / 2λ.
"""

from dalcrf._data.shapes import AtEnds, EdgeTables, PerClique, Scalar, Tables, Tensor, Weights
from dalcrf._kernels.tables import total
from dalcrf._method.consistency import consistency, consistency_adjoint
from dalcrf._method.entropy import Entropy
from dalcrf._method.moments import moment_errors, moments_adjoint
from dalcrf._method.problem import Cliques, Edges, Nodes, Problem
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
    own = -clique_conjugate(entropy, cliques, tables)
    offsets = cliques.fixed_scores()
    return own if offsets is None else own + total(offsets * (tables - cliques.truth()))


def dual(terms: Scalar, errors: Weights, regulariser: Regulariser) -> Scalar:
    """Return D(μ), from the weighted sum of its `dual_terms` and from Ψ(μ - y)."""
    return terms - regulariser.conjugate(errors)


def augmented_dual(
    problem: Problem,
    block: tuple[Nodes, Edges],
    tables: tuple[Tables, EdgeTables],
    multipliers: AtEnds,
    penalty_weight: Scalar,
) -> Scalar:
    """Return D_ρ(μ, ξ), for a problem that is one block."""
    nodes, edges = block
    node_tables, edge_tables = tables
    terms = sum(
        (c.weight * dual_terms(problem.entropy, c, t)).sum() for c, t in zip(block, tables, strict=True)
    )
    errors = moment_errors(nodes, node_tables), moment_errors(edges, edge_tables)
    violation = consistency(edges, node_tables.T, edge_tables)
    cost = total(violation * (multipliers + penalty_weight / 2 * violation))
    return dual(terms, errors, problem.regulariser) - (edges.weight * cost).sum()


def multiplier_step(multipliers: Tables, violation: Tables, penalty_weight: PerClique) -> Tables:
    """Return ξ + Aμ/ρ: the next multipliers, which are also the slope of D_ρ in -Aμ."""
    return multipliers + penalty_weight * violation


def augmented_dual_gradient(
    cliques: Cliques, weights: Tensor, multipliers: Tables, violation: Tables, penalty_weight: PerClique
) -> Tables:
    """Return θ - Aᵀ(ξ + Aμ/ρ): the gradient of D_ρ in these cliques' tables, less that of -f*_c."""
    return reparametrised_scores(cliques, weights, multiplier_step(multipliers, violation, penalty_weight))
