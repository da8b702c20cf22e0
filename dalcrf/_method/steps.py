"""The SDCA step, which every solver takes. Its partner is `lagrangian.multiplier_step`."""

from dalcrf._data.shapes import Degrees, PerClique, Tables
from dalcrf._method.entropy import Entropy, Move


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
