"""The solvers that Hu and Obozinski (2018) compare IDAL with, for `dalcrf.fit(solver=...)`.

All share `ScalarIDAL`'s inner loop, so they differ from it only in the step on a clique and in whether the
multipliers move. `fit` certifies them against the constrained problem.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from dalcrf import Entropy, ScalarIDAL
from dalcrf.ops import Objective, State


class SoftSDCA(ScalarIDAL):
    """SDCA on the soft penalty ‖Aμ‖²/2ρ.

    Its steps see ξ = 0. The certificate is given the prices Aμ/ρ that the penalty implies, since with ξ = 0
    its upper bound would be needlessly loose.
    """

    def step(self, objective: Objective, state: State, key: Array) -> State:
        return super().step(objective, state.replace(multipliers=jnp.zeros_like(state.multipliers)), key)


class GDMM(ScalarIDAL):
    """Block Frank-Wolfe inner steps, and the multiplier step (Yen et al., 2016). For quadratic entropies.

    A step moves mass to the entry with the best gradient: from the whole table, or from the worst entry in
    use. Each is searched exactly, and the one that gains more is taken.
    """

    def change(
        self, entropy: Entropy, table: Array, scores: Array, degrees: Array, curvature: Array, coupling: Any
    ) -> Array:
        gradient = scores + entropy.gradient(table, degrees)
        entries = jnp.arange(table.size).reshape(table.shape)
        best = entries == gradient.argmax()
        worst = entries == jnp.where(table > 0, gradient, jnp.inf).argmin()

        def search(direction: Array) -> tuple[Array, Array]:
            square = (direction**2).sum()
            if table.ndim == 2:
                moved = coupling * square
            else:
                moved = (direction.sum(0) ** 2).sum() + (direction.sum(1) ** 2).sum()
            bend = (curvature + entropy.curvature(table, degrees)[1]) * square + moved / self.penalty
            slope = ((gradient - gradient.max()) * direction).sum()
            length = jnp.where(bend > 0, slope / bend, 0).clip(0, 1)
            return length * direction, length * (slope - length * bend / 2)

        plain, plain_gain = search(best - table)
        pairwise, pairwise_gain = search(best * (worst * table).sum() - worst * table)
        return jnp.where(plain_gain > pairwise_gain, plain, pairwise)


class SoftBCFW(SoftSDCA, GDMM):
    """Block Frank-Wolfe on the soft penalty (Meshi, Srebro and Hazan, 2015), with `GDMM`'s inner steps."""
