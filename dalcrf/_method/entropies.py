"""The entropies that ship with the package."""

import functools
from collections.abc import Callable
from typing import NoReturn

import jax.numpy as jnp
from jax import Array

from dalcrf._data.arrays import PerClique, Scalar, namespace
from dalcrf._data.pytree import public
from dalcrf._kernels.fusion import unfused
from dalcrf._kernels.maxima import exp_less_tangent, log_alone, project, softmax_and_logs
from dalcrf._kernels.tables import edge_marginals, largest, scaled, spread, total, totals
from dalcrf._method.entropy import Entropy, Move, centre

_TINY = 1e-30
_SMOOTHING = 0.03  # The share of its mass that a first table of Shannon's spreads over all entries.


@public()
class Gini(Entropy):
    """h(μ) = γ (1 - ‖μ‖²), the fastest entropy.

    Its marginals have exact zeros, and are not calibrated probabilities.

    Example:
        >>> value, table = Gini(1.0).conjugate([1.0, 0.0, -3.0])
        >>> float(value), table.tolist()
        (1.125, [0.75, 0.25, 0.0])
    """

    _polynomial = _any_clique = True

    def height(self, tables: Array, degrees: Array) -> Array:
        return self.strength * (1 - total(tables * tables))

    def curvature(self, tables: Array, degrees: Array) -> tuple[PerClique, PerClique]:
        return 2 * self.strength, 2 * self.strength

    def gradient(self, tables: Array, degrees: Array) -> Array:
        return -2 * self.strength * tables

    def _maximiser(self, scores: Array, degrees: Array) -> Array:
        return project(_relative(scores, self.strength) / 2)

    def _response(self, tables: Array, change: Array, degrees: Array) -> Array:
        return centre(change, tables > 0) / (2 * self.strength)


@public()
class QuadraticTRW(Entropy):
    """The quadratic, oriented, tree-reweighted entropy of Hu and Obozinski (2018).

    A node t is a root, or the child of any one neighbour, with chance r_t = 1 / (degree + 1). With
    R = r_s + r_t on the edge (s, t):

        h_s = γ K r_s (1 - ‖μ_s‖²)
        h_e = γ [ε K (r_t ‖row sums‖² + r_s ‖column sums‖²) - K² R ‖μ_e‖² + (K² - ε K) R]

    Attributes:
        epsilon: ε, at least 0 and below 1.
    """

    epsilon: Scalar | float = 0.5

    _polynomial = True

    def height(self, tables: Array, degrees: Array) -> Array:
        labels = len(tables)
        chance = 1 / (degrees + 1)
        impurity = 1 - total(tables * tables)
        if tables.ndim == 2:
            return self.strength * labels * chance * impurity
        given = (chance[::-1] * (1 - (edge_marginals(tables) ** 2).sum(1))).sum(0)
        return self.strength * labels * (labels * chance.sum(0) * impurity - self.epsilon * given)

    def curvature(self, tables: Array, degrees: Array) -> tuple[PerClique, PerClique]:
        labels = len(tables)
        chance = 1 / (degrees + 1)
        if tables.ndim == 2:
            return (2 * self.strength * labels * chance,) * 2
        scale = 2 * self.strength * labels**2
        return scale * (chance.sum(0) - self.epsilon * chance.max(0)), scale * chance.sum(0)

    def gradient(self, tables: Array, degrees: Array) -> Array:
        diagonal = -self.curvature(tables, degrees)[1] * tables
        if tables.ndim == 2:
            return diagonal
        given = spread(edge_marginals(tables) / (degrees[::-1, None] + 1))
        return diagonal + 2 * self.strength * self.epsilon * len(tables) * given

    def _bend(self, tables: Array, move: Array, degrees: Array) -> Array:
        return self.gradient(move, degrees)  # It is linear, and its own sums are quicker than their tangents.


@public()
class Shannon(Entropy):
    """h(μ) = -γ Σ μ log μ, which gives no exact zeros.

    With no edges and γ = 1, learning is multinomial logistic regression with C = 1/λ.

    Example:
        >>> Shannon(1.0).conjugate([2.0, 2.0])[1].tolist()
        [0.5, 0.5]
    """

    # A mismatch of logarithms can be large where no step moves any mass. Edges that stiffen too soon diverge.
    _penalty_growth = 30.0
    _entropic = _any_clique = True

    def height(self, tables: Array, degrees: Array) -> Array:
        return -self._temperature(degrees) * total(tables * _log(tables))

    def curvature(self, tables: Array, degrees: Array) -> tuple[PerClique, PerClique]:
        # Steps are entropic, so this is relative to the Kullback-Leibler divergence.
        return (self._temperature(degrees),) * 2

    def gradient(self, tables: Array, degrees: Array) -> Array:
        return -self._temperature(degrees) * _log(tables)

    def _temperature(self, degrees: Array) -> PerClique:
        """Return the factor of each clique's entropy."""
        return self.strength * self._share(degrees)

    def _start(self, truth: Array, allowed: Array) -> Array:
        # No entry may start at 0. From uniform tables, rare labels would first throw the weights far off.
        uniform = allowed.astype(truth.dtype)
        return (1 - _SMOOTHING) * truth + _SMOOTHING * uniform / total(uniform)

    def _prox(self, tables: Array, scores: Array, curvature: Array, degrees: Array) -> Move:
        whole = curvature + self._temperature(degrees)
        logs = _log(tables)
        proposed, proposed_logs = softmax_and_logs(scaled(scores + scaled(logs, curvature), 1 / whole))
        change = proposed - tables
        return Move(change, unfused(abs(change * (proposed_logs - logs))), whole)

    def _mirror(self, marginals: Array) -> Array:
        # In logarithms, rare labels come to agree as fast as common ones. Below rounding they need not.
        return log_alone(marginals + jnp.finfo(marginals.dtype).eps)

    def _fenchel_gap(self, tables: Array, scores: Array, degrees: Array) -> Array:
        # The Kullback-Leibler divergence from the maximiser, in terms that cannot round to below 0.
        temperature = self._temperature(degrees)
        ratio = softmax_and_logs(_relative(scores, temperature))[1] - _log(tables)
        return scaled(jnp.maximum(tables, _TINY), temperature) * exp_less_tangent(ratio)

    def _maximiser(self, scores: Array, degrees: Array) -> Array:
        return softmax_and_logs(_relative(scores, self._temperature(degrees)))[0]

    def _response(self, tables: Array, change: Array, degrees: Array) -> Array:
        mean, mass = totals(tables * change, tables)
        change -= mean / mass
        # In a table that is nearly one-hot, the rounding of that mean outweighs the whole response.
        return tables * (change - total(tables * change) / mass) / self._temperature(degrees)

    def _support(self, tables: Array, noise: Array) -> Array:
        return tables

    def _mobility(self, tables: Array, degrees: Array) -> Array:
        return tables / self._temperature(degrees)


@public()
class Shearer(Shannon):
    """h(μ) = γ Σ a_c H(μ_c): `Shannon`, with shares a that add up to 1 over the cliques at each node.

    An edge or a factor has a_c = 1 / (1 + the largest degree among its nodes), and a node the rest. With pair
    scores of 0 the marginals are the softmax on any graph, so λ means what it does in logistic regression.
    With γ = 1, the value of `infer` is at least log Z, by Shearer's lemma.

    In `value` and `conjugate`, a node of degree d has the share 1 / (1 + d), as on a regular graph.

    Example:
        >>> import dalcrf
        >>> star = dalcrf.infer([[1.0, 0.0]] * 3, jnp.zeros((2, 2)), [[0, 1], [0, 2]], entropy=Shearer())
        >>> [round(float(p), 2) for p in star.nodes[:, 0]]
        [0.73, 0.73, 0.73]
    """

    _penalty_growth = 8.0  # Its edges are softer beside its nodes, and overshoot sooner.

    def _share(self, degrees: Array) -> PerClique:
        if degrees.ndim > 1:
            degrees = functools.reduce(namespace(degrees).maximum, degrees)
        return 1 / (1 + degrees)

    def _node_degrees(self, degrees: PerClique, taken: Callable[[], PerClique]) -> PerClique:
        # The degree at which a node of a regular graph would keep the share that is left to this one.
        return 1 / namespace(degrees).maximum(1 - taken(), 1 / (1 + degrees)) - 1


class WholeGraphEntropy(Entropy):
    """An entropy of whole components, each of which takes one weight."""

    _by_clique = False

    def height(self, tables: Array, degrees: Array) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} is not a sum of concave terms over cliques, so it has no value or "
            "conjugate on one table. Use it in infer, loss or fit."
        )

    curvature = height


@public()
class TreeReweighted(WholeGraphEntropy):
    """h(μ) = γ [Σ H(μ_s) - Σ ρ_e I(μ_e)], with Shannon's entropy H and the mutual information I.

    On a forest ρ = 1, and this is the entropy of the model itself. With γ = 1, `infer` then gives log Z and
    the true marginals, and `fit` is maximum likelihood. With loops, the value bounds log Z from above.

    Each connected component is ordered by distance from its lowest-numbered node, and then by number. The
    edges from a node to earlier ones share a ρ of 1 equally. Weights must be constant within a component.

    Example:
        >>> import dalcrf
        >>> out = dalcrf.infer([[0.0, 0.0]] * 2, [[0.0, 0.0]] * 2, [[0, 1]], entropy=TreeReweighted())
        >>> round(float(jnp.exp(out.value)), 3)
        4.0
    """


@public()
class Bethe(WholeGraphEntropy):
    """h(μ) = γ [Σ H(μ_s) - Σ I(μ_c)], whose stationary points loopy belief propagation finds.

    On a forest it is exact. With loops its marginals are often the nearest to the true ones, but it is not
    concave, and bounds nothing: `gap` is NaN, and `converged` says that the messages have settled, with no
    table further from its nodes than `tolerance`. So `fit` refuses it. Weights must be constant within a
    connected component.

    Example:
        >>> import dalcrf
        >>> triangle = [[0, 1], [1, 2], [2, 0]]
        >>> out = dalcrf.infer([[1.0, 0.0]] * 3, 0.5 * jnp.eye(2), triangle, entropy=Bethe())
        >>> round(float(out.nodes[0, 0]), 2), out.converged
        (0.83, True)
    """

    _any_clique = True


@public()
class Exact(WholeGraphEntropy):
    """γ times Shannon's entropy of the distribution over whole labellings: the CRF, with no relaxation.

    With γ = 1, `infer` gives log Z and the true marginals, `loss` is the negative log-likelihood, and `fit`
    is maximum likelihood. Loops are solved by variable elimination, at a cost of about K^(width + 1) a node,
    and a graph that is too wide raises `MemoryError`. Edges must be concrete, even under `jit`, and weights
    constant within a connected component.

    Example:
        >>> import dalcrf
        >>> triangle = [[0, 1], [1, 2], [2, 0]]
        >>> out = dalcrf.infer(jnp.zeros((3, 3)), jnp.log(1 - jnp.eye(3)), triangle, entropy=Exact())
        >>> round(float(jnp.exp(out.value)), 3)  # The ways to colour it.
        6.0
    """

    _any_clique = True


def _log(tables: Array) -> Array:
    """Take logarithms, with a floor so that an entry that underflowed can come back."""
    return log_alone(jnp.maximum(tables, _TINY))


def _relative(scores: Array, strength: PerClique) -> Array:
    """Give scores in units of γ below their table's best, so that forbidden ones cannot overflow."""
    return scaled(jnp.maximum(scores - largest(scores), -1e15 * strength), 1 / strength)
