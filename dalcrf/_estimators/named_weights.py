"""A model's weights by the names of their features and classes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dalcrf._method.model import Model

INTERCEPT = "(intercept)"


class Axes(NamedTuple):
    """A name for each place along each axis of a model's weights."""

    node_types: Sequence[Hashable]
    node_features: Sequence[Hashable]
    edge_types: Sequence[Hashable]
    edge_features: Sequence[Hashable]
    labels: Sequence[Hashable]


def as_row(feature: str) -> str:
    """Name a feature's row of weights, so that it is not taken for the intercept's."""
    return f"\\{feature}" if feature.lstrip("\\") == INTERCEPT else feature


def as_feature(row: str) -> str:
    """Undo `as_row`."""
    return row.removeprefix("\\") if row.lstrip("\\") == INTERCEPT else row


def carried_over(model: Model, old: Axes, new: Axes) -> Model:
    """Move each weight to the place that has its names. Weights with a new name are 0."""

    def moved(weights: np.ndarray, *axes: str) -> np.ndarray:
        for number, axis in enumerate(axes):
            places = {name: place for place, name in enumerate(getattr(old, axis))}
            sources = np.array([places.get(name, -1) for name in getattr(new, axis)], int)
            zeros_last = np.pad(weights, [(0, int(other == number)) for other in range(len(axes))])
            weights = zeros_last.take(sources, number)
        return weights

    return Model(
        moved(np.asarray(model.node_weights), "node_types", "node_features", "labels"),
        moved(np.asarray(model.edge_weights), "edge_types", "edge_features", "labels", "labels"),
        model.entropy,
        factor_weights=[
            np.stack([moved(np.asarray(table), *["labels"] * table.ndim) for table in group])
            for group in model.factor_weights
        ],
    )


def as_dict(weights: np.ndarray, rows: Sequence[Any], columns: Sequence[Any]) -> dict[tuple[Any, Any], float]:
    """Return {(row, column): weight} for the weights of a matrix that are not 0."""
    places = zip(*(axis.tolist() for axis in weights.nonzero()), strict=True)
    names = ((rows[row], columns[column]) for row, column in places)
    return dict(zip(names, weights[weights != 0].tolist(), strict=True))


def as_matrix(
    weights: Mapping[Any, float], rows: Sequence[Any], columns: Sequence[Any], name: str
) -> np.ndarray:
    """Undo `as_dict`."""
    row, column = ({own: place for place, own in enumerate(axis)} for axis in (rows, columns))
    matrix = np.zeros((len(rows), len(columns)))
    values = np.array(list(weights.values()), float)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, but {[*weights][np.isfinite(values).argmin()]!r} is not.")
    matrix[[row[own] for own, _ in weights], [column[own] for _, own in weights]] = values
    return matrix


def check_pairs(weights: Any, name: str) -> None:
    """Raise unless this is a dict whose keys are pairs."""
    if not isinstance(weights, Mapping) or any(type(key) is not tuple or len(key) != 2 for key in weights):
        raise TypeError(f"{name} must be a dict from pairs to weights, as sklearn-crfsuite's {name}_ is.")
