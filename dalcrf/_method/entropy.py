"""What the solvers, the certificate and the derivatives ask of an entropy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._data.environment import usual_settings
from dalcrf._data.shapes import (
    FORBIDDEN,
    PerClique,
    Pytree,
    Scalar,
    as_floats,
    cliques_first,
    cliques_last,
    public,
    refuse,
)
from dalcrf._kernels.maxima import above_threshold, project
from dalcrf._kernels.tables import largest, positive, total, totals
from dalcrf._method.curvature import curvature_faults


class Move(NamedTuple):
    """A proposed change of some tables.

    Attributes:
        change: The proposed tables less the current ones.
        distance: Entries that sum to the change's squared length in the entropy's geometry.
        curvature: Per clique. The objective's slope along the change is at least this times that length.
    """

    change: Array
    distance: Array
    curvature: Array


@public()
class Entropy(Pytree):
    """A strongly concave function h of each clique's table, 0 at one-hot tables.

    To add one, subclass this and define `height` and `curvature`. Annotated fields become traced
    settings. The `gradient` comes from automatic differentiation, unless you define it too.

    Only `value` and `conjugate` have the clique axis first. The other methods get node tables as
    [K, cliques] with `degrees` [cliques], and edge tables as [K, K, cliques] with the `degrees` of both
    ends as [2, cliques].

    Attributes:
        strength: γ, the factor in front of h.
    """

    strength: Scalar | float = 1.0

    _penalty_growth = float("inf")  # The factor by which an edge may raise its 1/ρ early in a solve.
    _by_clique = True  # Whether h is a sum of concave terms over the cliques.
    _entropic = False  # Whether the upper bound on the curvature is relative to the KL divergence.
    _any_clique = False  # Whether h is defined on tables over any number of nodes.
    _polynomial = False  # Whether h is known to need no exp or log, which some devices round coarsely.

    def height(self, tables: Array, degrees: Array) -> Array:
        """Return h for each clique."""
        raise NotImplementedError(f"{type(self).__name__} must define height(tables, degrees).")

    def curvature(self, tables: Array, degrees: Array) -> tuple[PerClique, PerClique]:
        """Return a lower and an upper bound on the curvature of -h, over the whole simplex."""
        raise NotImplementedError(f"{type(self).__name__} must define curvature(tables, degrees).")

    @usual_settings()
    def value(self, tables: Any, *, degrees: Any = None) -> Array:
        """Evaluate h = -f* on tables of shape [K], [nodes, K] or [edges, K, K].

        `degrees`, [nodes] or [edges, 2], matters to `QuadraticTRW` and `Shearer`. The default is a lone
        clique's.
        """
        inner, degrees = _inward(tables, degrees)
        return self.height(inner, degrees).reshape(jnp.shape(as_floats(tables, "tables"))[:-1][:1])

    @usual_settings()
    def conjugate(self, scores: Any, *, degrees: Any = None) -> tuple[Array, Array]:
        """Return f(z) = max ⟨z, μ⟩ + h(μ) over the simplex, and the maximiser. Shapes are as in `value`."""
        shape = as_floats(scores, "scores").shape
        inner, degrees = _inward(scores, degrees)
        inner = jnp.maximum(inner, FORBIDDEN)
        best = self._maximiser(inner, degrees)
        for failed, message in curvature_faults(self, len(inner), inner.dtype, (inner.ndim - 1,)):
            refuse(failed, message)
            best *= jnp.where(failed.any(), jnp.nan, 1)
        value = total(jnp.where(best > 0, inner, 0) * best) + self.height(best, degrees)
        return value.reshape(shape[:-1][:1]), cliques_first(best).reshape(shape)

    def gradient(self, tables: Array, degrees: Array) -> Array:
        """Return ∇h, up to a constant per table."""
        return jax.grad(lambda tables: self.height(tables, degrees).sum())(tables)

    def _share(self, degrees: Array) -> PerClique | float:
        """Return the share of γ that each clique's term has, by which its gap is measured."""
        return 1

    def _node_degrees(self, degrees: PerClique, taken: Callable[[], PerClique]) -> PerClique:
        """Return the `degrees` that nodes are to get. `taken` sums the `_share` of the cliques at each."""
        return degrees

    def _start(self, truth: Array, allowed: Array) -> Array:
        """Return the tables from which learning starts, given the one-hot true ones."""
        return truth

    def _prox(self, tables: Array, scores: Array, curvature: Array, degrees: Array) -> Move:
        """Raise ⟨scores, μ⟩ + h(μ) by a proximal step, held back by `curvature`/2 times the distance."""
        curvature = curvature + self.curvature(tables, degrees)[1]
        change = positive(self._excess(tables, scores, curvature, degrees)) - tables
        return Move(change, change * change, curvature)

    def _mirror(self, marginals: Array) -> Array:
        """Map marginals to the coordinates in which `_prox` is a gradient step, and Aμ is measured."""
        return marginals

    def _fenchel_gap(self, tables: Array, scores: Array, degrees: Array) -> Array:
        """Bound f(z) - ⟨z, μ⟩ - h(μ) from above, by terms that are not negative, one per entry.

        h lies below its tangent at μ less half its modulus times the squared distance, and maximising that
        is one projection. The bound is 0 at the maximiser, and exact everywhere for `Gini`.
        """
        modulus = self.curvature(tables, degrees)[0]
        excess = self._excess(tables, scores, modulus, degrees)
        return modulus * ((positive(excess) - tables) ** 2 / 2 + tables * positive(-excess))

    def _maximiser(self, scores: Array, degrees: Array) -> Array:
        """Return the table that maximises ⟨scores, μ⟩ + h(μ)."""
        return _ascend(self, scores, degrees)

    def _response(self, tables: Array, change: Array, degrees: Array) -> Array:
        """Return how the maximiser, now at `tables`, moves with a small change of the scores."""
        low, high = self.curvature(tables, degrees)
        support = tables > 0

        def hessian(move: Array) -> Array:
            along = jax.jvp(lambda at: self.gradient(at, degrees), (tables,), (centre(move, support),))[1]
            return -centre(along, support)

        def solve(hessian: Callable[[Array], Array], target: Array) -> Array:
            def refine(_: Array, move: Array) -> Array:
                return move + 2 / (low + high) * (centre(target, support) - hessian(move))

            return lax.fori_loop(0, _rounds(low, high, tables), refine, jnp.zeros_like(target))

        return lax.custom_linear_solve(hessian, change, solve, symmetric=True)

    def _support(self, tables: Array, noise: Array) -> Array:
        """Clear the entries of a maximiser that only a solve's remaining error, `noise`, put there."""
        return jnp.where(tables > noise * largest(tables), tables, 0)

    def _mobility(self, tables: Array, degrees: Array) -> Array:
        """Estimate how far each entry moves per unit of its own score. This only preconditions."""
        return (tables > 0) / self.curvature(tables, degrees)[1]

    def _excess(self, tables: Array, scores: Array, curvature: PerClique, degrees: Array) -> Array:
        """Take a gradient step and subtract the simplex's threshold. The positive part is the projection."""
        points = tables + (scores + self.gradient(tables, degrees)) * (1 / curvature)
        # Shortened steps leave traces on entries that have dropped out. Guessing those doubles the passes.
        trace = min(1e-3, 0.5 / math.prod(tables.shape[:-1]))
        return above_threshold(points, tables > trace)


def centre(change: Array, support: Array) -> Array:
    """Project onto the changes that sum to 0 and vanish off the support."""
    change = jnp.where(support, change, 0)
    mass, count = totals(change, support.astype(change.dtype))
    return jnp.where(support, change - mass / jnp.maximum(count, 1), 0)


@jax.custom_jvp
def _ascend(entropy: Entropy, scores: Array, degrees: Array) -> Array:
    low, high = entropy.curvature(scores, degrees)

    def ascend(_: Array, tables: Array) -> Array:
        return project(tables + 2 / (low + high) * (scores + entropy.gradient(tables, degrees)))

    return lax.fori_loop(0, _rounds(low, high, scores), ascend, project(scores / high))


@_ascend.defjvp
@usual_settings()
def _ascend_jvp(
    primals: tuple[Entropy, Array, Array], tangents: tuple[Entropy, Array, Array]
) -> tuple[Array, Array]:
    entropy, _, degrees = primals
    best = _ascend(*primals)
    _, change = jax.jvp(
        lambda entropy, scores: scores + entropy.gradient(best, degrees), primals[:2], tangents[:2]
    )
    return best, entropy._response(best, change, degrees)


def _rounds(low: PerClique, high: PerClique, like: Array) -> Array:
    """Count the gradient steps that shrink an error to rounding, given bounds on the curvature."""
    rate = jnp.max(jnp.asarray((high - low) / (high + low)), initial=1e-30)
    return jnp.ceil(jnp.log(jnp.finfo(like.dtype).eps) / jnp.log(rate)).clip(1, 10_000).astype(int)


def _inward(tables: Any, degrees: Any) -> tuple[Array, Array]:
    tables = jnp.asarray(as_floats(tables, "tables"))
    if not 1 <= tables.ndim <= 3 or (tables.ndim == 3 and tables.shape[1] != tables.shape[2]):
        raise ValueError(
            f"Tables must be [K], [nodes, K] or [edges, K, K], not {list(tables.shape)}. For a batch of "
            "nodes, reshape it to [nodes, K] or use jax.vmap."
        )
    tables = jnp.atleast_2d(tables)
    if degrees is None:
        degrees = jnp.ones((len(tables), 2)) if tables.ndim == 3 else jnp.zeros(len(tables))
    return cliques_last(tables), cliques_last(jnp.atleast_1d(jnp.asarray(degrees, tables.dtype)))
