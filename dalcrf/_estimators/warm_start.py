"""Carrying weights over to a fit that has other features, types or classes."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from dalcrf._method.model import Model

INTERCEPT = ("intercept",)  # Features are named by text or by a column, so none has this name.


class Axes(NamedTuple):
    """A name for each place along each axis of a model's weights."""

    node_types: Sequence[Hashable]
    node_features: Sequence[Hashable]
    edge_types: Sequence[Hashable]
    edge_features: Sequence[Hashable]
    labels: Sequence[Hashable]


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
    )
