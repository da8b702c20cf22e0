"""The one pass that checks the `factors` of a call."""

from typing import Any

import jax
import numpy as np

from dalcrf._api.checks import Checks, zero_unless
from dalcrf._data.edges import bad_scopes
from dalcrf._data.factors import AllDifferent, Count, Fixed, Learned, Table, as_groups
from dalcrf._data.segments import at_nodes, edge_weight
from dalcrf._data.shapes import PerClique, as_array, namespace


def as_fixed(factors: Any) -> tuple[Fixed, ...]:
    """Return the groups that a call was given, with their arrays on the host or traced."""
    for place, group in enumerate(groups := as_groups(factors)):
        if not isinstance(group, Fixed):
            hint = " Learned factors belong to a Graph." if isinstance(group, Learned) else ""
            raise TypeError(
                f"factors[{place}] must be a Table, Count or AllDifferent of dalcrf.factors, not a "
                f"{type(group).__name__}.{hint}"
            )
    return jax.tree.map(as_array, groups)


def within(factors: Any, nodes: int) -> tuple[Fixed, ...]:
    """Return `as_fixed` groups, and refuse concrete ones that name more than so many nodes."""
    for place, group in enumerate(groups := as_fixed(factors)):
        bad_scopes(group.nodes, nodes, f"factors[{place}]", ragged=not isinstance(group, Table))
    return groups


def checked_group(checks: Checks, group: Fixed, name: str, weight: PerClique, labels: int) -> Fixed:
    """Check a group's values, and give its scores floats of the weights' type.

    A table with a masked node gets scores of 0, unless they are shared. In a constraint, a masked node
    becomes -1, and a `Count` gives -1 the label 0 and the weight 0.
    """
    nodes = checks.scopes(group.nodes, len(weight), name, ragged=not isinstance(group, Table))
    if isinstance(group, Table):
        return _table(checks, group.replace(nodes=nodes), name, weight, labels)
    nodes = namespace(nodes, weight).where(at_nodes(weight, nodes.clip(0)) > 0, nodes, -1)
    if isinstance(group, AllDifferent):
        return group.replace(nodes=nodes)
    return _count(checks, group.replace(nodes=nodes), name, labels)


def _table(checks: Checks, group: Table, name: str, weight: PerClique, labels: int) -> Table:
    if max(group.shape) > labels:
        raise ValueError(f"{name} has tables of shape {list(group.shape)}, but there are {labels} labels.")
    scores = group.scores.astype(weight.dtype, copy=False)
    live = edge_weight(group.nodes, weight) > 0
    if scores.ndim == len(group.shape):
        return group.replace(scores=checks.scores(scores[None], live.any()[None], name, "table"))
    return group.replace(scores=checks.scores(scores, live, name, "row"))


def _count(checks: Checks, group: Count, name: str, num_labels: int) -> Count:
    live = (group.nodes >= 0).ravel()
    label, weights = (zero_unless(live, x.ravel()).reshape(x.shape) for x in (group.label, group.weights))
    lower = group.lower
    upper = group.upper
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
    return group.replace(label=label.clip(0, num_labels - 1), weights=weights, _rounding=group._rounding)
