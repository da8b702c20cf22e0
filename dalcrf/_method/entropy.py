"""What the solvers, the certificate and the derivatives ask of an entropy, and a check of a user's own.

The certificate rests on the curvature that an entropy declares. For any two tables a and b, that means

    low/2 ‖b - a‖² ≤ h(a) + ⟨∇h(a), b - a⟩ - h(b) ≤ high/2 ‖b - a‖²
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax
from numpy.typing import DTypeLike

from dalcrf._data.arrays import (
    FORBIDDEN,
    Degrees,
    Mask,
    PerClique,
    Scalar,
    Tables,
    Tensor,
    as_array,
    as_floats,
    cliques_first,
    cliques_last,
    constant,
    nan_unless,
    refuse,
)
from dalcrf._data.environment import usual_settings
from dalcrf._data.pytree import Pytree, public
from dalcrf._kernels.maxima import above_threshold, project
from dalcrf._kernels.tables import largest, positive, scaled, total, totals
from dalcrf._method.roundoff import epsilon, exp_log_error

_TRIALS = 48  # The curvature is tried on so many pairs of tables,
_ENTRIES = 2**22  # or on fewer if they would hold more entries than this.
_SLACK = 1e-3  # The share by which a bound may be passed, beyond rounding.


class Move(NamedTuple):
    """A proposed change of some tables.

    Attributes:
        change: The proposed tables less the current ones.
        distance: Entries that sum to the change's squared length in the entropy's geometry.
        curvature: One number for each clique. The objective's
            slope along the change is at least this times that length.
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
        return _value(self, *_checked(tables, degrees, "tables"))

    @usual_settings()
    def conjugate(self, scores: Any, *, degrees: Any = None) -> tuple[Array, Array]:
        """Return f(z) = max ⟨z, μ⟩ + h(μ) over the simplex, and the maximiser. Shapes are as in `value`."""
        scores, degrees = _checked(scores, degrees, "scores")
        value, best = _conjugate(self, scores, degrees)
        order = max(scores.ndim - 1, 1)
        for failed, message in curvature_faults(self, scores.shape[-1], scores.dtype, (order,)):
            refuse(failed, message)
            value, best = (nan_unless(~failed.any(), part) for part in (value, best))
        return value, best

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
        step = 2 / (low + high)

        def hessian(move: Array) -> Array:
            return -centre(self._bend(tables, centre(move, support), degrees), support)

        def solve(_: object, target: Array) -> Array:
            def refine(_: Array, move: Array) -> Array:
                return centre(move + scaled(target + self._bend(tables, move, degrees), step), support)

            target = centre(target, support)
            return lax.fori_loop(1, _rounds(low, high, tables), refine, scaled(target, step))

        return lax.custom_linear_solve(hessian, change, solve, symmetric=True)

    def _bend(self, tables: Array, move: Array, degrees: Array) -> Array:
        """Return how ∇h changes along a move."""
        return jax.jvp(lambda at: self.gradient(at, degrees), (tables,), (move,))[1]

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


def _checked(tables: Any, degrees: Any, name: str) -> tuple[Tensor, Tensor]:
    """Convert a user's tables and their degrees, which keep the clique axis first."""
    tables = as_floats(tables, name)
    shape = tables.shape
    if not 1 <= tables.ndim <= 3 or (tables.ndim == 3 and shape[1] != shape[2]):
        raise ValueError(
            f"Tables must be [K], [nodes, K] or [edges, K, K], not {list(shape)}. For a batch of "
            "nodes, reshape it to [nodes, K] or use jax.vmap."
        )
    if degrees is None:
        degrees = np.ones((len(tables), 2)) if tables.ndim == 3 else np.zeros(shape[:-1])
    return tables, as_array(degrees).astype(tables.dtype)


@jax.jit
def _value(entropy: Entropy, rows: Array, degrees: Array) -> Array:
    heights = entropy.height(cliques_last(jnp.atleast_2d(rows)), jnp.atleast_1d(degrees).T)
    return heights.reshape(rows.shape[:-1][:1])


@jax.jit
def _conjugate(entropy: Entropy, rows: Array, degrees: Array) -> tuple[Array, Array]:
    scores = jnp.maximum(cliques_last(jnp.atleast_2d(rows)), FORBIDDEN)
    degrees = jnp.atleast_1d(degrees).T
    best = entropy._maximiser(scores, degrees)
    values = total(jnp.where(best > 0, scores, 0) * best) + entropy.height(best, degrees)
    return values.reshape(rows.shape[:-1][:1]), cliques_first(best).reshape(rows.shape)


def centre(change: Array, support: Array) -> Array:
    """Project onto the changes that sum to 0 and vanish off the support."""
    change = jnp.where(support, change, 0)
    mass, count = totals(change, support.astype(change.dtype))
    return jnp.where(support, change - mass / jnp.maximum(count, 1), 0)


@jax.custom_jvp
def _ascend(entropy: Entropy, scores: Array, degrees: Array) -> Array:
    """Find the maximiser of an entropy that has no closed form for it, by projected gradient steps."""
    low, high = entropy.curvature(scores, degrees)
    scores -= largest(scores)

    def ascend(_: Array, tables: Array) -> Array:
        return positive(entropy._excess(tables, scores, (low + high) / 2, degrees))

    return lax.fori_loop(0, _rounds(low, high, scores), ascend, project(scores / high))


@_ascend.defjvp
@usual_settings()
def _ascend_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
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


def curvature_faults(
    entropy: Entropy, labels: int, dtype: DTypeLike, orders: tuple[int, ...] = (1, 2)
) -> Iterator[tuple[Mask, Callable[[int], str]]]:
    """Try a user's entropy on seeded random tables over so many nodes each. Ours are not tried.

    Yields:
        For each order, the trials that fail, and a function that words the message for one of them.
    """
    if type(entropy).__module__ == "dalcrf" or not entropy._by_clique:
        return

    def message(trial: int) -> str:
        complaint = "they must be finite, with 0 < lower ≤ upper"
        if usable[trial]:
            shown = (least[trial] + most[trial]) / 2
            complaint = f"between two tables its height and gradient show one of {shown:.4g}"
        return (
            f"{type(entropy).__name__}.curvature gives the bounds {low[trial]:.4g} and {high[trial]:.4g}, "
            f"but {complaint}."
        )

    for order in orders:
        with jax.ensure_compile_time_eval():
            low, high, least, most = as_array(_measure(constant(entropy), *_trials((labels,) * order, dtype)))
        usable = (low > 0) & (low <= high) & (high < np.inf)
        true = (most >= low * (1 - _SLACK)) & ((least <= high * (1 + _SLACK)) | entropy._entropic)
        yield ~(usable & true), message


def _trials(table: tuple[int, ...], dtype: DTypeLike) -> tuple[Tables, Tables, Degrees]:
    """Draw pairs of tables, from nearly uniform to nearly one-hot, both near each other and far apart."""
    rng = np.random.default_rng(0)
    entries = math.prod(table)
    count = min(max(_ENTRIES // entries, 4), _TRIALS)
    scores = rng.normal(size=(2, entries, count)) * np.geomspace(0.3, 30, count)
    first, other = scipy.special.softmax(scores, 1).reshape(2, *table, count)
    second = first + np.resize([1, 0.1], count) * (other - first)
    degrees = rng.integers(1, 3, (count,) if len(table) == 1 else (len(table), count))
    return first.astype(dtype), second.astype(dtype), degrees.astype(dtype)


@jax.jit
def _measure(entropy: Entropy, first: Tables, second: Tables, degrees: Degrees) -> Tensor:
    """Stack the declared bounds, and the ends of the range in which rounding leaves the curvature met."""
    low, high = entropy.curvature(first, degrees)
    before = entropy.height(first, degrees)
    after = entropy.height(second, degrees)
    slopes = entropy.gradient(first, degrees)
    move = second - first
    drop = before + total(slopes * move) - after
    half_square = total(move * move) / 2 + 1e-30
    size = abs(before) + abs(after) + total(abs(slopes) * (first + second)) + low
    noise = 8 * epsilon(drop) * (exp_log_error(drop) + first[..., 0].size ** 0.5) * size
    ends = (drop - noise) / half_square, (drop + noise) / half_square
    return jnp.stack(jnp.broadcast_arrays(low, high, *ends))
