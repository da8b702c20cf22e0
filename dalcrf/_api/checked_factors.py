"""The one pass that checks the `factors` of a call."""

from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from dalcrf._api.checks import Checks, zero_unless
from dalcrf._data.arrays import as_array, namespace
from dalcrf._data.factors import AllDifferent, Count, Learned, Table, as_counts
from dalcrf._data.graph import at_nodes
from dalcrf._data.shapes import Mask, Tensor


def checked_factors(
    checks: Checks, factors: Any, mask: Mask, num_labels: int, dtype: DTypeLike
) -> tuple[Table | Count | AllDifferent, ...]:
    """Return each group in its place, with floats of the given type.

    A table with a masked node becomes padding: a row of -1, with scores of 0 unless they are shared. In a
    constraint, a masked node becomes -1, and a `Count` gives -1 the label 0 and the weight 0. Bad traced
    nodes become padding too, beside the flag in `checks`.
    """
    checked: list[Table | Count | AllDifferent] = []
    for place, group in enumerate(as_groups(factors)):
        if not isinstance(group, Table | Count | AllDifferent):
            hint = " Learned factors belong to a Graph." if isinstance(group, Learned) else ""
            raise TypeError(
                f"factors[{place}] must be a Table, Count or AllDifferent of dalcrf.factors, not a "
                f"{type(group).__name__}.{hint}"
            )
        group, name = jax.tree.map(as_array, group), f"factors[{place}]"
        group = group.replace(nodes=live_scopes(checks, group, mask, name))
        if isinstance(group, Table):
            group = _table(checks, group, name, num_labels, dtype)
        elif isinstance(group, Count):
            group = _count(checks, group, name, num_labels, dtype)
        checked.append(group)
    return tuple(checked)


def as_groups(factors: Any) -> tuple[Any, ...]:
    """Take a sequence of groups, one group, or None."""
    return () if factors is None else tuple(factors) if isinstance(factors, list | tuple) else (factors,)


def with_counts(group: Table | Count | AllDifferent, num_labels: int, dtype: DTypeLike) -> Table | Count:
    """Write a checked `AllDifferent` as a checked `Count`, and leave other groups as they are."""
    if not isinstance(group, AllDifferent):
        return group
    return _count(Checks(), as_counts(group, num_labels), "", num_labels, dtype)


def live_scopes(
    checks: Checks, group: Table | Count | AllDifferent | Learned, mask: Mask, name: str
) -> Tensor:
    """Check a group's nodes, and return them with -1 for what is masked."""
    nodes, whole = group.nodes, isinstance(group, Table | Learned)
    xp, padding = namespace(nodes, mask), nodes == -1
    outside = (nodes < -1) | (nodes >= len(mask)) | (whole & padding & ~padding.all(1, keepdims=True))
    checks.refuse(
        outside,
        lambda row: (
            f"Row {row} of {name}, {nodes[row].tolist()}, names a node outside 0 to {len(mask) - 1}."
            + " Only a whole row of -1 is padding." * whole
        ),
    )
    ordered = namespace(nodes).sort(nodes, axis=1)
    repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    checks.refuse(repeats, lambda row: f"Row {row} of {name}, {nodes[row].tolist()}, names a node twice.")
    live = ~padding & ~outside & at_nodes(mask, nodes.clip(0, max(len(mask) - 1, 0)))
    return xp.where(live.all(1, keepdims=True) if whole else live, nodes, -1)


def _table(checks: Checks, group: Table, name: str, num_labels: int, dtype: DTypeLike) -> Table:
    if max(group.shape) > num_labels:
        raise ValueError(
            f"{name} has tables of shape {list(group.shape)}, but there are {num_labels} labels."
        )
    scores, live = group.scores.astype(dtype, copy=False), group.nodes[:, 0] >= 0
    if scores.ndim == len(group.shape):
        return group.replace(scores=checks.scores(scores[None], live.any()[None], name, "table")[0])
    return group.replace(scores=checks.scores(scores, live, name, "row"))


def _count(checks: Checks, group: Count, name: str, num_labels: int, dtype: DTypeLike) -> Count:
    live = (group.nodes >= 0).ravel()
    label, weights = (zero_unless(live, x.ravel()).reshape(x.shape) for x in (group.label, group.weights))
    lower, upper, weights = (values.astype(dtype) for values in (group.lower, group.upper, weights))
    checks.refuse(
        (label < 0) | (label >= num_labels),
        lambda row: (
            f"Row {row} of {name} counts {label[row].tolist()}, but labels run from 0 to {num_labels - 1}."
        ),
    )
    checks.refuse(
        ~((lower <= upper) & (lower < np.inf) & (upper > -np.inf)),
        lambda row: (
            f"No number lies between the bounds of row {row} of {name}: {lower[row]} and {upper[row]}."
        ),
    )
    checks.refuse(
        ~namespace(weights).isfinite(weights),
        lambda row: f"Row {row} of {name} has a weight that is not finite.",
    )
    return group.replace(label=label.clip(0, num_labels - 1), lower=lower, upper=upper, weights=weights)
