"""What the two scikit-learn estimators share."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator

from dalcrf._api.checks import as_count
from dalcrf._api.fit import fit
from dalcrf._api.latent import fit_latent
from dalcrf._data.graph import Graph
from dalcrf._data.memory import memory_limit
from dalcrf._data.sparse import SparseRows
from dalcrf._estimators.certificate import FitCertificate
from dalcrf._method.model import Model

_FIT_OPTIONS = ("regularization", "entropy", "margin", "tolerance", "max_epochs", "progress")
_CHUNK_NUMBERS = 2**23  # The most scores and features to hold at a time when predicting.
_BYTES_PER_NUMBER = 128  # With padding and the solver's working copies, in float64.


class Estimator(BaseEstimator):
    """Learns from one joined graph, and keeps the model and its certificate."""

    fit_intercept: bool
    latent: bool
    method: str
    random_state: int
    model_: Model
    certificate_: FitCertificate

    def _learn(self, graph: Graph, labels: np.ndarray, **options: Any) -> None:
        self._check_method()
        options |= {name: getattr(self, name) for name in _FIT_OPTIONS}
        result = (fit_latent if self.latent else fit)(graph, labels, key=self._key(), **options)
        self.model_, self.certificate_ = jax.device_get(result.model), FitCertificate.of(result)

    def _key(self) -> Any:
        return jax.random.key(as_count(self.random_state, "random_state", 0))

    def _check_method(self) -> None:
        if self.method not in ("map", "marginal"):
            raise ValueError(f"method must be 'map' or 'marginal', not {self.method!r}.")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")


def with_intercept(graph: Graph) -> Graph:
    """Append a constant 1 to each node's features."""
    rows: Any = graph.node_features
    if not isinstance(rows, SparseRows):
        return graph.replace(node_features=_append(rows, 1))
    extended = SparseRows(_append(rows.columns, rows.width), _append(rows.values, 1), rows.width + 1)
    return graph.replace(node_features=extended)


def chunks(sizes: Sequence[int] | np.ndarray) -> Iterator[slice]:
    """Cut examples, each of so many numbers, into runs that are predicted in bounded memory."""
    budget = min(_CHUNK_NUMBERS, memory_limit() / _BYTES_PER_NUMBER)
    starts, held = [], np.inf
    for position, size in enumerate(sizes):
        if held + size > budget:
            starts.append(position)
            held = 0
        held += size
    return itertools.starmap(slice, itertools.pairwise([*starts, len(sizes)]))


def _append(rows: Any, value: int) -> Any:
    return np.pad(rows, [(0, 0), (0, 1)], constant_values=value)
