"""What the two scikit-learn estimators share."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from dalcrf._api.checks import as_count
from dalcrf._api.engines import choose_entropy
from dalcrf._api.latent import fit_latent
from dalcrf._api.predict import checked_method
from dalcrf._data.environment import called_by, memory_limit
from dalcrf._data.graph import Graph
from dalcrf._data.shapes import Seed
from dalcrf._data.sparse import SparseRows
from dalcrf._estimators.certificate import FitCertificate
from dalcrf._estimators.labels import NO_LABEL
from dalcrf._estimators.named_weights import INTERCEPT, Axes, carried_over
from dalcrf._method.entropy import Entropy
from dalcrf._method.model import Model

LENIENCY = 100.0
"""Messages that are slow to reach `infer`'s tolerance of 1e-5 stop at 1e-3 when an estimator predicts."""

_FIT_OPTIONS = ("regularization", "l1", "margin", "slots", "tolerance", "max_epochs", "progress")
_CHUNK_NUMBERS = 2**23  # The most scores and features to hold at a time when predicting.
_BYTES_PER_NUMBER = 128  # With padding and the solver's working copies, in float64.
_DRAWN = (type(None), np.random.RandomState)  # The kinds of `random_state` from which a fit draws its seed.


class Estimator(BaseEstimator):
    """Learns from one joined graph, and keeps the model and its certificate."""

    entropy: Entropy | None
    fit_intercept: bool
    latent: bool
    method: str
    random_state: int | np.random.RandomState | None
    # Defaults for pickles that are older than these attributes.
    l1: float = 0.0
    slots: int | None = None
    warm_start: bool = False
    class_weight: Any = None
    class_weight_: np.ndarray | None = None  # In formats 1 to 3, class weights went into the fit.
    model_: Model
    certificate_: FitCertificate | None

    @property
    def entropy_(self) -> Entropy:
        """The entropy that the model was trained with: `entropy`, or the one that was chosen."""
        return self.model_.entropy

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. With `deep`, the entropy's settings are among them."""
        parameters = super().get_params(deep)
        if deep and isinstance(self.entropy, Entropy):
            fields = dataclasses.fields(self.entropy)  # type: ignore[arg-type]
            parameters |= {f"entropy__{field.name}": getattr(self.entropy, field.name) for field in fields}
        return parameters

    def set_params(self, **params: Any) -> Self:
        """Set parameters, among them the entropy's, such as `entropy__strength`. It is replaced by a copy."""
        own = {name: value for name, value in params.items() if not name.startswith("entropy__")}
        super().set_params(**own)
        if settings := {name.removeprefix("entropy__"): params[name] for name in params.keys() - own.keys()}:
            try:
                self.entropy = (Entropy() if self.entropy is None else self.entropy).replace(**settings)
            except TypeError as error:
                raise ValueError(f"Invalid parameter of the entropy: {error}") from error
        return self

    def _chooses_entropy(self) -> bool:
        """Say whether the kind of entropy is open. A bare `Entropy` holds only the strength to give it."""
        return self.entropy is None or type(self.entropy) is Entropy

    @called_by("estimator")
    def _learn(
        self, graph: Graph, codes: np.ndarray, weight: np.ndarray, num_labels: int, **options: Any
    ) -> None:
        """Fit. Nodes of weight 0 are dropped, and so are those with a negative code unless `latent`."""
        checked_method(self.method)
        weight = weight * (np.asarray(graph.node_mask) & (bool(self.latent) | (codes >= 0)))
        graph = graph.replace(node_mask=weight > 0)
        entropy = self.entropy
        if self._chooses_entropy():
            latent = bool((codes[weight > 0] < 0).any())
            entropy = choose_entropy(graph, weight, num_labels, latent=latent, slots=self.slots)
            entropy = entropy if self.entropy is None else entropy.replace(strength=self.entropy.strength)
        options |= {name: getattr(self, name) for name in _FIT_OPTIONS}
        options |= {"num_labels": num_labels, "entropy": entropy, "sample_weight": weight}
        key = self._key()
        if isinstance(self.random_state, _DRAWN):
            key[1] = check_random_state(self.random_state).randint(2**31 - 1)
        result = fit_latent(graph, np.where(codes < 0, NO_LABEL, codes), key=key, **options)
        self.model_ = jax.device_get(result.model)
        self.certificate_ = FitCertificate.of(result)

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
        seed = (
            0
            if isinstance(self.random_state, _DRAWN)
            else as_count(self.random_state, "random_state", 0, 2**32)
        )
        return np.array([0, seed], np.uint32)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")


def with_intercept(graph: Graph) -> Graph:
    """Append a constant 1 to each node's features."""
    rows: Any = graph.node_features
    if not isinstance(rows, SparseRows):
        nodes, *others = graph.columns or [None]
        columns = ((*nodes, INTERCEPT), *others) if nodes else graph.columns
        return graph.replace(node_features=_append(rows, 1), columns=columns)
    extended = SparseRows(
        _append(rows.columns, rows.width), _append(rows.values, 1), rows.width + 1, rows.overflow
    )
    return graph.replace(node_features=extended)


def chunks(sizes: Sequence[int], *, on_host: bool = False) -> Iterator[slice]:
    """Cut examples, each of so many numbers, into runs that are predicted in bounded memory."""
    budget = min(_CHUNK_NUMBERS, memory_limit(on_host=on_host) / _BYTES_PER_NUMBER)
    starts = []
    held = np.inf
    for position, size in enumerate(sizes):
        if held + size > budget:
            starts.append(position)
            held = 0
        held += size
    return itertools.starmap(slice, itertools.pairwise([*starts, len(sizes)]))


def _append(rows: Any, value: int) -> Any:
    return np.pad(rows, [(0, 0), (0, 1)], constant_values=value)
