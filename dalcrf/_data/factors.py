"""Groups of like factors over any number of nodes. Shapes are checked here, and values by each call."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from dalcrf._data.arrays import (
    Tensor,
    as_array,
    as_floats,
    as_integers,
    as_reals,
    as_signed,
    float_type,
    namespace,
)
from dalcrf._data.columns import Names, column_names
from dalcrf._data.environment import usual_settings
from dalcrf._data.pytree import Pytree, public, static

_MOST_AXES = 56  # NumPy allows 64, and the solvers add some.


@public("dalcrf.factors")
class Table(Pytree):
    """Factors that give a score to each joint labelling of their nodes.

    Args:
        nodes: [factors, n]. A row of -1 is padding.
        scores: [factors, k1, …, kn], or one [k1, …, kn] for all. -inf forbids an entry. Each k is at most
            K, and a node's labels from k on are forbidden.

    Example:
        >>> odd = np.indices((2, 2, 2)).sum(0) % 2
        >>> Table([[0, 1, 2], [2, 3, 4]], 1.5 * odd).shape
        (2, 2, 2)
    """

    nodes: Int[Tensor, "factors n"]
    scores: Float[Tensor, "..."]

    def __init__(self, nodes: Any, scores: Any) -> None:
        nodes = _as_scopes(nodes, "Table")
        scores = as_signed(scores, "A Table's scores")
        count, n = nodes.shape
        require_table_size(n, "A Table")
        if scores.ndim not in (n, n + 1) or scores.shape[:-n] not in ((), (count,)) or 0 in scores.shape[-n:]:
            raise ValueError(
                f"A Table of {count} factors over {n} nodes needs scores with an axis for each node, after "
                f"an optional first one of {count}, but they have shape {list(scores.shape)}."
            )
        vars(self).update(nodes=nodes, scores=scores)

    @property
    def shape(self) -> tuple[int, ...]:
        """(k1, …, kn)."""
        return self.scores.shape[-self.nodes.shape[-1] :]


@public("dalcrf.factors")
class Count(Pytree):
    """Hard constraints: lower ≤ Σ weight · [the node has the label] ≤ upper.

    The defaults say "at most one". With `lower=1` that is XOR, and with `upper=np.inf` too it is OR. Weights
    make it a budget or a knapsack. A labelling's sum is exact, in the numbers as they are given here and
    whatever the precision of the scores. A fraction, such as 0.1, may be off by half of its last bit.

    Args:
        nodes: [factors, n]. A node of -1 pads a row. A masked node counts nothing.
        label: A number, [factors] or [factors, n].
        lower: A number or [factors]. It may be -inf.
        upper: Likewise. It may be inf.
        weights: [factors, n], of either sign. The default is 1.

    Example:
        >>> Count([[0, 1, 2], [3, 4, -1]], label=1, lower=1, upper=[1, 2]).upper.tolist()
        [1.0, 2.0]
    """

    nodes: Int[Tensor, "factors n"]
    label: Int[Tensor, "factors n"]
    lower: Float[Tensor, " factors"]
    upper: Float[Tensor, " factors"]
    weights: Float[Tensor, "factors n"]
    # JAX rounds what passes through `jit` to float32, so each of the last three has its `_rounding_of` here.
    _rounding: dict[str, Tensor] | None = None

    @usual_settings()
    def __init__(self, nodes: Any, label: Any, lower: Any = 0, upper: Any = 1, weights: Any = None) -> None:
        nodes = _as_scopes(nodes, "Count")
        weights = np.ones(nodes.shape, np.float32) if weights is None else weights
        if (shape := as_signed(weights, "A Count's weights").shape) != nodes.shape:
            raise ValueError(f"A Count's weights must have the shape {list(nodes.shape)}, not {list(shape)}.")
        numbers = {
            "lower": _spread(as_reals(lower, "A Count's lower"), nodes.shape[:1], "lower"),
            "upper": _spread(as_reals(upper, "A Count's upper"), nodes.shape[:1], "upper"),
            "weights": as_reals(weights, "A Count's weights"),
        }
        vars(self).update(
            {name: as_floats(given, name) for name, given in numbers.items()},
            nodes=nodes,
            label=_spread(as_integers(label, "A Count's label"), nodes.shape, "label"),
            _rounding={name: _rounding_of(given) for name, given in numbers.items()},
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. The new values are not checked."""
        unchanged = {name: lost for name, lost in (self._rounding or {}).items() if name not in changes}
        return super().replace(**{"_rounding": unchanged} | changes)

    def _given(self, name: str) -> Float[Tensor, "... 4"]:
        """Return `lower`, `upper` or `weights` as floats, each followed by its `_rounding_of`."""
        numbers = as_array(getattr(self, name))
        rounding = (self._rounding or {}).get(name)
        rounding = _rounding_of(numbers) if rounding is None else rounding
        return namespace(numbers, rounding).concatenate([as_floats(numbers, name)[..., None], rounding], -1)


@public("dalcrf.factors")
class AllDifferent(Pytree):
    """Hard constraints: no label twice in a row of nodes.

    Args:
        nodes: [factors, n]. A node of -1 pads a row.

    Example:
        >>> rows = np.arange(81).reshape(9, 9)
        >>> AllDifferent(np.concatenate([rows, rows.T])).nodes.shape
        (18, 9)
    """

    nodes: Int[Tensor, "factors n"]

    def __init__(self, nodes: Any) -> None:
        vars(self).update(nodes=_as_scopes(nodes, "AllDifferent"))


@public("dalcrf.factors")
class Learned(Pytree):
    """Factors of a `Graph` whose tables `fit` learns: θ[k1, …, kn] = Σ_j features[j] · U[j, k1, …, kn].

    Args:
        nodes: [factors, n]. A row of -1 is padding.
        features: [factors, f], dense. The default is one constant 1.

    Example:
        >>> Learned([[0, 1, 2], [1, 2, 3]]).features.shape
        (2, 1)
    """

    nodes: Int[Tensor, "factors n"]
    features: Float[Tensor, "factors features"]
    columns: Names = static(default=None)
    """The names of the features, if they came from data frames."""

    def __init__(self, nodes: Any, features: Any = None) -> None:
        nodes = _as_scopes(nodes, "Learned")
        columns = column_names(features)
        require_table_size(nodes.shape[1], "A Learned factor")
        features = np.ones((len(nodes), 1), np.float32) if features is None else features
        features = as_floats(features, "A Learned factor's features")
        if features.ndim != 2 or len(features) != len(nodes):
            raise ValueError(
                f"Learned factors need features of shape [{len(nodes)}, f], not {list(features.shape)}."
            )
        vars(self).update(nodes=nodes, features=features, columns=columns)


Fixed = Table | Count | AllDifferent


def _as_scopes(nodes: Any, kind: str) -> Tensor:
    """Convert the nodes of a group to int32 [factors, n]."""
    nodes = as_integers(nodes, f"The nodes of {kind}")
    if nodes.ndim != 2 or nodes.shape[1] == 0:
        hint = " For one factor, pass [nodes]." if nodes.ndim == 1 and nodes.size else ""
        raise ValueError(f"The nodes of {kind} must have shape [factors, n], not {list(nodes.shape)}.{hint}")
    return nodes


def require_table_size(nodes: int, name: str) -> None:
    """Refuse a table over more nodes than an array has room for axes."""
    if nodes > _MOST_AXES:
        raise ValueError(
            f"{name} joins {nodes} nodes, but a table has an axis for each, and at most {_MOST_AXES}."
        )


def as_groups(factors: Any) -> tuple[Any, ...]:
    """Take a sequence of groups, one group, or None."""
    if isinstance(factors, list | tuple):
        return tuple(factors)
    return () if factors is None else (factors,)


def _spread(values: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    """Repeat a value along the axes that it lacks, which are the last."""
    if values.shape != shape[: values.ndim]:
        shapes = " or ".join(str(list(shape[:axes])) for axes in range(1, len(shape) + 1))
        raise ValueError(f"A Count's {name} must be a number or of shape {shapes}, not {list(values.shape)}.")
    return namespace(values).broadcast_to(values.T, shape[::-1]).T


@np.errstate(invalid="ignore", over="ignore")
def _rounding_of(numbers: Tensor) -> Tensor:
    """Describe along a new last axis how floats fall short of some numbers.

    The first two entries add up to what `as_floats` takes from a number. The third is the doubt about the
    number itself: none if it is whole, and otherwise half of its last bit.
    """
    xp = namespace(numbers)
    dtype = float_type(numbers)
    rounded = numbers.astype(dtype)
    doubt = remainder = xp.zeros_like(rounded)
    if jnp.issubdtype(numbers.dtype, jnp.floating):
        doubt = xp.where(numbers == xp.round(numbers), 0, abs(xp.spacing(numbers)) / 2)
    if xp is np:
        remainder = numbers.astype(np.float64) - rounded
    elif jnp.issubdtype(numbers.dtype, jnp.integer) and numbers.dtype.itemsize >= dtype.itemsize:
        last_bits = numbers % 2048  # Without them, the integer is a float.
        remainder = ((numbers - last_bits).astype(dtype) - rounded) + last_bits.astype(dtype)
    leading = remainder.astype(dtype)
    return xp.stack([leading, (remainder - leading).astype(dtype), doubt.astype(dtype)], -1)
