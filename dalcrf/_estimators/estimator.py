"""What the two scikit-learn estimators share."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from dalcrf._api.checks import as_count
from dalcrf._api.fit import fit
from dalcrf._api.latent import fit_latent
from dalcrf._data.graph import Graph
from dalcrf._data.memory import memory_limit
from dalcrf._data.shapes import Seed
from dalcrf._data.sparse import SparseRows
from dalcrf._estimators.certificate import FitCertificate
from dalcrf._estimators.warm_start import Axes, carried_over
from dalcrf._method.model import Model

_FIT_OPTIONS = ("regularization", "entropy", "margin", "slots", "tolerance", "max_epochs", "progress")
_CHUNK_NUMBERS = 2**23  # The most scores and features to hold at a time when predicting.
_BYTES_PER_NUMBER = 128  # With padding and the solver's working copies, in float64.
_DRAWN = (type(None), np.random.RandomState)  # The kinds of `random_state` from which a fit draws its seed.

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Estimator(BaseEstimator):
    """Learns from one joined graph, and keeps the model and its certificate."""

    fit_intercept: bool
    latent: bool
    method: str
    random_state: int | np.random.RandomState | None
    # Defaults for pickles that are older than these attributes.
    slots: int | None = None
    warm_start: bool = False
    model_: Model
    certificate_: FitCertificate

    def _learn(self, graph: Graph, labels: np.ndarray, **options: Any) -> None:
        self._check_method()
        options |= {name: getattr(self, name) for name in _FIT_OPTIONS}
        key = self._key()
        if isinstance(self.random_state, _DRAWN):
            key[1] = check_random_state(self.random_state).randint(2**31 - 1)
        result = (fit_latent if self.latent else fit)(graph, labels, key=key, **options)
        self.model_, self.certificate_ = jax.device_get(result.model), FitCertificate.of(result)

    def _start(self, init: Any, axes: Axes) -> Model | None:
        """Return the weights to start from, for a fit whose weights have these axes."""
        if init is None and self.warm_start and hasattr(self, "model_"):
            init = self
        if init is None or isinstance(init, Model):
            return init
        if not isinstance(init, type(self)) or not hasattr(init, "model_"):
            raise TypeError(f"init must be a Model or a fitted {type(self).__name__}, not {init!r}.")
        return carried_over(init.model_, init._axes(), axes)

    def _axes(self) -> Axes:
        """Name the axes of the fitted weights."""
        raise NotImplementedError

    def _key(self) -> Seed:
        """Return the words of `jax.random.key(seed)`. Predicting draws no seed, so that it repeats."""
        seed = 0 if isinstance(self.random_state, _DRAWN) else as_count(self.random_state, "random_state", 0)
        return np.array([0, seed], np.uint32)

    def _check_method(self) -> None:
        if self.method not in ("map", "marginal"):
            raise ValueError(f"method must be 'map' or 'marginal', not {self.method!r}.")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")


def also_named(**names: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Let a method take more keywords: `also_named(y="labels")` passes `y=` on as `labels=`."""

    def decorate(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(method)
        def renamed(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            for other in names.keys() & keywords.keys():
                if names[other] in keywords:
                    raise TypeError(f"{other} is another name for {names[other]}. Pass only one of them.")
                keywords[names[other]] = keywords.pop(other)
            return method(*arguments, **keywords)

        return renamed

    return decorate


def with_intercept(graph: Graph) -> Graph:
    """Append a constant 1 to each node's features."""
    rows: Any = graph.node_features
    if not isinstance(rows, SparseRows):
        return graph.replace(node_features=_append(rows, 1))
    extended = SparseRows(
        _append(rows.columns, rows.width), _append(rows.values, 1), rows.width + 1, rows.overflow
    )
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
