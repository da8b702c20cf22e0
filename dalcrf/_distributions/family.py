"""What all distributions have in common. Each is an exponential family, p(y) = exp(⟨θ, y⟩ − log Z).

The public methods take a batch. A subclass gives the private ones below them, which take one member.
"""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, as_count
from dalcrf._api.inference_task import restrict
from dalcrf._api.sampling import TopK, as_key
from dalcrf._data.arrays import (
    FORBIDDEN,
    Flag,
    Mask,
    NodeRows,
    Scalar,
    Seed,
    Tensor,
    as_array,
    constant,
    is_traced,
    namespace,
    nan_unless,
)
from dalcrf._data.environment import entry_point
from dalcrf._data.memory import require_memory
from dalcrf._data.missing import as_codes
from dalcrf._data.pytree import Pytree, static
from dalcrf._distributions.batches import Query, Shape, as_arrays, edge_places, for_each, lifted, reordered
from dalcrf._kernels.platforms import if_any

Labelling = Any
"""A member's [nodes] labels, or a tuple of such arrays of which the labels are the first."""

Theta = tuple[Tensor, ...]
"""All of a member's scores, those of the nodes first, or anything of their shapes."""

_DRAW_COPIES = 4  # A draw holds so many arrays with a number for each state of each node.


class Family(Pytree):
    """The methods that every distribution has."""

    _nodes: Tensor  # [*batch, nodes, K], the scores of each node's labels.
    _mask: Mask | None  # [*batch, nodes], which is False for padding.
    _source: Tensor | None  # [*batch, nodes], the caller's position of each node, if they have moved.
    _shape: Shape = static()  # The caller's shape of a member's nodes, such as an image's.

    @property
    def batch_shape(self) -> Shape:
        """The leading axes of the scores."""
        return self._nodes.shape[:-2]

    @entry_point
    def log_partition(self) -> Array:
        """Return log Z, the logarithm of the sum of exp(score) over all labellings. With none it is -inf."""
        return self._each(type(self)._log_partition)

    @entry_point
    def log_prob(self, labels: Any) -> Array:
        """Return log p(labels). A negative label is summed over.

        The labels' leading axes broadcast against the batch, so they may be the result of `sample`.
        """
        checks = Checks()
        labelling = self._as_labelling(checks, labels)
        parts = jax.tree.leaves(labelling)
        batch = parts[0].shape[:-1]
        xp = namespace(self, labelling)
        incomplete = xp.stack([((part < 0) & self._live()).any() for part in parts]).any()
        centred = self._centred()

        def summed() -> Array:
            return centred._each(Family._held_log_partition, labelling, batch)

        # Without the checkpoint, a gradient fills this branch's working memory even if it is not taken.
        kept = if_any(
            incomplete,
            jax.checkpoint(summed) if is_traced(incomplete) else summed,
            lambda: centred._each(type(self)._score, labelling, batch, compiled=bool(batch)),
        )
        return nan_unless(checks.valid, -self._not_negative(centred.log_partition() - kept))

    @entry_point
    def marginals(self) -> Array:
        """Return [..., nodes, K], the probability of each label at each node, with zeros for padding."""
        return self._in_place(self._each(type(self)._marginals), 1)

    @entry_point
    def log_marginals(self) -> Array:
        """Return the logarithms of `marginals`, which stay right where those underflow."""
        return self._in_place(self._each(type(self)._log_marginals), 1)

    @entry_point
    def edge_marginals(self) -> Array:
        """Return [..., edges, K, K], the probability of each pair of labels on each edge."""
        tables = self._each(type(self)._edge_marginals)
        if self._source is None:
            return tables
        return jax.device_put(reordered(tables, edge_places(self._source), 2))

    @entry_point
    def entropy(self) -> Array:
        """Return −Σ p(y) log p(y), in nats."""
        return self._centred()._each(Family._entropy)

    @entry_point
    def cross_entropy(self, other: Self) -> Array:
        """Return −Σ p(y) log q(y), where q is the `other`. It must have the same graph, mask and shape."""
        return self._compared(other, divergence=False)

    @entry_point
    def kl_divergence(self, other: Self) -> Array:
        """Return KL(p ‖ q), where q is the `other`. It is inf if q forbids a labelling that p allows."""
        return self._compared(other, divergence=True)

    @entry_point
    def argmax(self) -> Any:
        """Return the most probable labelling, with -1 for padding."""
        return self._in_place(self._each(type(self)._argmax))

    @entry_point
    def top_k(self, k: int) -> TopK:
        """Return the k best labellings and their scores. The first axis of each is k, and then the batch."""
        count = self._as_count(k, "k", 1)
        best = self._count_first(self._each(type(self)._top_k, settings=(count,)))
        return TopK(labels=self._in_place(best.labels), scores=jax.device_put(best.scores))

    @entry_point
    def sample(self, key: Any, num_samples: int | None = None) -> Any:
        """Draw exactly: a labelling for each member, or `num_samples` of them along a new first axis."""
        count = self._as_count(1 if num_samples is None else num_samples, "num_samples", 0)
        seeds = jax.random.key_data(jax.random.split(as_key(key), self.batch_shape))
        drawn = self._count_first(self._each(type(self)._sample, seeds, self.batch_shape, (count,)))
        return self._in_place(jax.tree.map(itemgetter(0), drawn) if num_samples is None else drawn)

    @entry_point
    def relaxed_sample(self, key: Any, temperature: Any = 1.0, straight_through: bool = False) -> Array:
        """Add Gumbel noise to each node's scores, divide all scores by `temperature`, and take the marginals.

        The result is [..., nodes, K], and has a derivative. With no edges this is the Gumbel-softmax. With
        edges, its limit at a temperature of 0 is near a draw from the distribution, but is not one.

        Args:
            straight_through: Return the best labelling under that noise, as one-hot rows, with the
                derivative of the marginals.
        """
        checks = Checks()
        dtype = self._nodes.dtype
        temperature = checks.number(temperature, "temperature", dtype)
        noise = as_array(jax.random.gumbel(as_key(key), self._nodes.shape, dtype))
        perturbed = self.replace(_nodes=self._nodes + noise)
        rows = perturbed._each(Family._cooled_marginals, nan_unless(checks.valid, temperature))
        if straight_through:
            labels = jax.tree.leaves(constant(perturbed)._each(type(self)._argmax))[0]
            rows = (labels[..., None] == np.arange(rows.shape[-1])) + (rows - constant(rows))
        return self._in_place(rows, 1)

    @entry_point
    def given(self, allowed: Any) -> Self:
        """Return the distribution given that each node takes a label that [..., nodes, K] booleans allow."""
        shape = self._nodes.shape
        allowed = self._per_node(as_array(allowed), "allowed", shape[-1:])
        if allowed.shape != shape:
            raise ValueError(f"allowed has more leading axes than the batch, {list(self.batch_shape)}.")
        rows = -1, shape[-1]
        nodes = restrict(Checks(), self._nodes.reshape(rows), allowed.reshape(rows), self._live().ravel())
        return self.replace(_nodes=nodes.reshape(shape))

    # These take a batch.
    def _each(
        self,
        method: Callable,
        argument: Any = None,
        batch: Shape = (),
        settings: tuple = (),
        compiled: bool = False,
    ) -> Any:
        """Call a method on each member. The `argument`'s arrays begin with the axes of its own `batch`."""
        whole = np.broadcast_shapes(self.batch_shape, batch)
        arguments = [lifted(self, len(whole) - len(self.batch_shape))]
        if argument is not None:
            arguments.append(lifted(argument, len(whole) - len(batch)))
        query = Query(function=method, arguments=tuple(arguments), settings=settings, batch=whole)
        return jax.device_put(for_each(query, compiled=compiled or self._is_compiled(whole)))

    def _is_compiled(self, batch: Shape) -> bool:
        """Say whether a concrete batch of this shape is solved by one compiled program."""
        return True

    def _not_negative(self, value: Tensor) -> Tensor:
        """Take away what only rounding can have made negative. The correction has no derivative."""
        return value - constant(namespace(value).minimum(value, 0))

    def _live(self) -> Mask:
        """Return [*batch, nodes], which is False for padding."""
        mask = np.True_ if self._mask is None else as_array(self._mask)
        return namespace(mask).broadcast_to(mask, self._nodes.shape[:-1])

    def _centred(self) -> Self:
        """Take each node's best score out. That changes no probability, and keeps log Z small."""
        nodes = as_array(self._nodes)
        best = constant(nodes).max(-1, keepdims=True)
        return self.replace(_nodes=nodes - namespace(nodes).where(abs(best) < -FORBIDDEN, best, 0))

    def _per_node(self, values: Tensor, name: str, row: Shape = ()) -> Tensor:
        """Turn the caller's array, with a `row` for each node, into [..., *batch, nodes, *row]."""
        member = (*self._shape, *row)
        leading = values.shape[: max(values.ndim - len(member), 0)]
        sizes = zip(leading[::-1], self.batch_shape[::-1], strict=False)
        if values.shape[len(leading) :] != member or any(len({1, *pair}) > 2 for pair in sizes):
            raise ValueError(
                f"{name} has shape {list(values.shape)}, but must broadcast against "
                f"{[*self.batch_shape, *member]}, and end in {list(member)}."
            )
        batch = np.broadcast_shapes(leading, self.batch_shape)
        values = namespace(values).broadcast_to(values, batch + member)
        return reordered(values.reshape(*batch, math.prod(self._shape), *row), self._source, len(row))

    def _in_place(self, results: Any, trailing: int = 0) -> Any:
        """Undo `_per_node` in results that have so many axes after the nodes'."""
        target = None if self._source is None else as_array(self._source).argsort(axis=-1)

        def placed(array: Tensor) -> Tensor:
            array = reordered(as_array(array), target, trailing)
            axis = array.ndim - 1 - trailing
            return array.reshape(*array.shape[:axis], *self._shape, *array.shape[axis + 1 :])

        return jax.device_put(jax.tree.map(placed, results))

    def _count_first(self, results: Any) -> Any:
        """Move the axis that follows the batch's to the front."""
        xp = namespace(results)
        return jax.tree.map(lambda rows: xp.moveaxis(as_array(rows), len(self.batch_shape), 0), results)

    def _as_count(self, count: Any, name: str, least: int) -> int:
        """Check a number of labellings, and refuse more than fit in memory."""
        count = as_count(count, name, least)
        size = _DRAW_COPIES * count * self._num_states() * self._nodes.dtype.itemsize
        require_memory(size, f"Finding {count:,} labellings for each member of the batch", f"Lower {name}.")
        return count

    def _num_states(self) -> int:
        """Count the states of all nodes of all members."""
        return self._nodes.size

    def _as_labelling(self, checks: Checks, labels: Any) -> Labelling:
        """Check the caller's labellings. The result has -1 for padding, and for what is to be summed over."""
        labels = self._per_node(as_codes(labels, "labels"), "labels")
        live = namespace(self).broadcast_to(self._live(), labels.shape)
        return checks.labels(labels.ravel(), live.ravel(), self._nodes.shape[-1]).reshape(labels.shape)

    def _compared(self, other: Self, *, divergence: bool) -> Array:
        """Return the cross-entropy or the divergence. It is NaN if traced graphs turn out to differ."""
        if type(other) is not type(self):
            raise TypeError(f"The other must be a {type(self).__name__} too, not a {type(other).__name__}.")
        checks = Checks()
        graphs = other._graph()
        for name, ours in self._graph().items():
            checks.refuse(
                _differ(ours, graphs[name]),
                lambda _: f"The two distributions differ in their {name}.",  # noqa: B023
            )
        values = self._centred()._each(
            Family._cross_entropy, other._centred(), self.batch_shape, (divergence,)
        )
        return nan_unless(checks.valid, values)

    def _graph(self) -> dict[str, Any]:
        """Name all that two distributions must share to be compared."""
        return {"shape": (*self._nodes.shape, *self._shape), "mask": (self._live(), self._source)}

    # These take one member.
    def _held_log_partition(self, labelling: Labelling) -> Scalar:
        """Return the logarithm of the sum of exp(score) over the labellings that agree with a partial one."""
        return self._holding(labelling)._log_partition()

    def _cooled_marginals(self, temperature: Scalar) -> NodeRows:
        xp = namespace(self, temperature)

        def cooled(scores: Tensor) -> Tensor:
            forbidden = scores <= FORBIDDEN
            return xp.where(forbidden, -np.inf, xp.where(forbidden, 0, scores) / temperature)

        return self._with_theta(tuple(map(cooled, self._theta())))._marginals()

    def _entropy(self) -> Scalar:
        """H(p) = log Z − ⟨μ, θ⟩."""
        log_partition, moments = self._moments()
        return self._not_negative(log_partition - _inner(moments, _finite_part(self._theta())))

    def _cross_entropy(self, other: Self, divergence: bool) -> Scalar:
        """H(p, q) = log Z_q − ⟨μ_p, θ_q⟩, and KL(p ‖ q) = log Z_q − log Z_p − ⟨μ_p, θ_q − θ_p⟩."""
        xp = namespace(self, other)
        ours, theirs = zip(*map(xp.broadcast_arrays, self._theta(), other._theta()), strict=True)
        log_partition, moments = self._with_theta(ours)._moments()
        value = other._log_partition()
        scores = _finite_part(theirs)
        if divergence:
            value = value - log_partition
            scores = tuple(map(xp.subtract, scores, _finite_part(ours)))
        value = self._not_negative(value - _inner(moments, scores))

        lost = tuple((p > FORBIDDEN) & (q <= FORBIDDEN) for p, q in zip(ours, theirs, strict=True))
        suspect = xp.stack([marks.any() for marks in lost]).any()
        reached = if_any(suspect, lambda: constant(self)._reaches(lost, moments), lambda: np.False_)
        return value + xp.where(reached, np.inf, 0).astype(value.dtype)

    def _reaches(self, marks: Theta, moments: Theta) -> Flag:
        """Say whether an allowed labelling has a marked entry, even one whose probability underflows.

        With scores of 0, log Z counts the labellings. A higher score on the marked entries shows above that.
        """
        xp = namespace(self, marks)
        nodes, labels = self._nodes.shape
        most = 1 + nodes * math.log(2 * labels)  # The 2 is for whether a segment starts.
        scores = (
            xp.where(scores > FORBIDDEN, 2 * most * marked, -np.inf).astype(scores.dtype)
            for scores, marked in zip(self._theta(), marks, strict=True)
        )
        return self._with_theta(tuple(scores))._log_partition() > 1.5 * most

    def _moments(self) -> tuple[Scalar, Theta]:
        """Return log Z and μ, which is its gradient."""
        return jax.value_and_grad(lambda theta: self._with_theta(theta)._log_partition())(self._theta())

    def _theta(self) -> Theta:
        raise NotImplementedError

    def _with_theta(self, theta: Theta) -> Self:
        raise NotImplementedError

    def _holding(self, labelling: Labelling) -> Self:
        """Forbid all that disagrees with a partial labelling."""
        raise NotImplementedError

    def _score(self, labelling: Labelling) -> Scalar:
        raise NotImplementedError

    def _log_partition(self) -> Scalar:
        raise NotImplementedError

    def _marginals(self) -> NodeRows:
        raise NotImplementedError

    def _log_marginals(self) -> NodeRows:
        raise NotImplementedError

    def _edge_marginals(self) -> Tensor:
        raise NotImplementedError

    def _argmax(self) -> Labelling:
        raise NotImplementedError

    def _top_k(self, count: int) -> TopK:
        raise NotImplementedError

    def _sample(self, seed: Seed, count: int) -> Labelling:
        raise NotImplementedError


def _finite_part(theta: Theta) -> Theta:
    """Put 0 in the place of forbidden scores and of NaN in padding, neither of which has any mass."""
    return tuple(namespace(scores).where(abs(scores) < -FORBIDDEN, scores, 0) for scores in theta)


def _inner(moments: Theta, theta: Theta) -> Scalar:
    return sum((mass * scores).sum() for mass, scores in zip(moments, theta, strict=True))


def _differ(first: Any, second: Any) -> Flag:
    """Say whether two trees differ in their structure, shapes or values."""
    ours, theirs = jax.tree.map(as_array, as_arrays((first, second)))
    layouts = {(jax.tree.structure(tree), *map(np.shape, jax.tree.leaves(tree))) for tree in (ours, theirs)}
    if len(layouts) > 1:
        return np.True_
    unequal = jax.tree.map(lambda a, b: ((a != b) & (a == a)).any(), ours, theirs)
    return sum(jax.tree.leaves(unequal)) > 0
