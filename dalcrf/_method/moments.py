"""Ψ, which sums features ⊗ tables into the shape of the weights, and its adjoint."""

from dalcrf._data.shapes import PerClique, Tables, Tensor
from dalcrf._method.problem import Cliques
from dalcrf._method.ties import tie


def moments(cliques: Cliques, tables: Tables, shares: PerClique | float = 1.0) -> Tensor:
    """Apply Ψ: Σ a x ⊗ table per type, projected onto the ties. Each table may count by a share only."""
    return tie(cliques.features.outer_sum(tables, cliques.weight * shares), cliques.ties)


def moments_adjoint(cliques: Cliques, weights: Tensor) -> Tables:
    """Apply Ψᵀ, per unit of clique weight, to weights that satisfy their ties."""
    return cliques.features.times(weights)


def moment_errors(cliques: Cliques, tables: Tables) -> Tensor:
    """Return Ψ(μ - y), which is -λw at the optimum."""
    return moments(cliques, tables - cliques.truth())
