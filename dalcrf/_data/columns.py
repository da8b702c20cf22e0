"""The names of a data frame's columns, by which they are matched."""

from typing import Any, TypeAlias

import numpy as np

from dalcrf._data.arrays import Tensor
from dalcrf._data.sparse import SparseRows

Names: TypeAlias = tuple[str, ...] | None


def column_names(table: Any) -> Names:
    """Return the names of a data frame's columns if they are all text, as scikit-learn does."""
    names = () if isinstance(table, SparseRows) else tuple(getattr(table, "columns", ()))
    return tuple(map(str, names)) if names and all(isinstance(name, str) for name in names) else None


def reordered(table: Tensor, names: Names, wanted: Names, subject: str, source: str) -> Tensor:
    """Put a table's columns in the `wanted` order. If either side has no names, they go by position."""
    if names is None or wanted is None or names == wanted:
        return table
    if sorted(names) != sorted(wanted) or len(set(names)) < len(names):
        raise ValueError(f"{subject} has the columns {list(names)}, but {source} has {list(wanted)}.")
    places = {name: place for place, name in enumerate(names)}
    return table[:, np.array([places[name] for name in wanted])]


def node_columns(owner: Any) -> tuple[str, ...]:
    """Return the names of a graph's or a model's node features, which are empty if it has none."""
    return (owner.columns[0] or ()) if owner.columns else ()
