"""What the two scikit-learn estimators share: most parameters, the fit, warm starts and class weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from dalcrf._api.checks import as_count
from dalcrf._api.engines import choose_entropy
from dalcrf._api.fit import fit_latent
from dalcrf._api.predict import ModelScores, checked_method, model_scores
from dalcrf._data.columns import node_columns
from dalcrf._data.environment import called_by
from dalcrf._data.graph import Graph
from dalcrf._data.memory import memory_limit
from dalcrf._data.sparse import SparseRows
from dalcrf._estimators.certificate import FitCertificate
from dalcrf._estimators.labels import NO_LABEL, as_weights, positions, require_classes
from dalcrf._method.entropy import Entropy
from dalcrf._method.model import Model

INTERCEPT = "(intercept)"

LENIENCY = 100.0
"""Messages that are slow to reach `infer`'s tolerance of 1e-5 stop at 1e-3 when an estimator predicts."""

_FIT_OPTIONS = ("regularization", "l1", "margin", "slots", "tolerance", "max_epochs", "progress")
_CHUNK_NUMBERS = 2**23  # The most scores and features to hold at a time when predicting.
_BYTES_PER_NUMBER = 128  # With padding and the solver's working copies, in float64.
_DRAWN = (type(None), np.random.RandomState)  # The kinds of `random_state` from which a fit draws its seed.


class AxisNames(NamedTuple):
    """The names by which weights are matched when a fit starts from another. Other axes go by position.

    Attributes:
        features: The node features. The last is `INTERCEPT`, whether or not the model has one.
    """

    features: Sequence[Any]
    edge_types: Sequence[Any]
    labels: Sequence[Any]


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(BaseEstimator):
    """Learns from one joined graph, and keeps the model and its certificate.

    The defaults stand on the class, so they also serve pickles that are older than an attribute.
    """

    regularization: float = 1.0
    l1: float = 0.0
    entropy: Entropy | None = None
    margin: Any = 0.0
    fit_intercept: bool = True
    class_weight: Any = None
    latent: bool = True
    method: str = "map"
    slots: int | None = None
    tolerance: float = 1e-3
    max_epochs: int = 1000
    warm_start: bool = False
    random_state: int | np.random.RandomState | None = 0
    progress: bool | None = None

    model_: Model = field(init=False)
    certificate_: FitCertificate | None = field(init=False)
    # In formats 1 to 3, class weights went into the fit.
    class_weight_: np.ndarray | None = field(init=False, default=None)

    @property
    def entropy_(self) -> Entropy:
        """The entropy that the model was trained with: `entropy`, or the one that was chosen."""
        return self.model_.entropy

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. With `deep`, the entropy's settings are among them."""
        parameters = super().get_params(deep)
        if deep and isinstance(self.entropy, Entropy):
            for setting in fields(self.entropy):  # type: ignore[arg-type]
                parameters[f"entropy__{setting.name}"] = getattr(self.entropy, setting.name)
        return parameters

    def set_params(self, **params: Any) -> Self:
        """Set parameters, among them the entropy's, such as `entropy__strength`. It is replaced by a copy."""
        nested = [name for name in params if name.startswith("entropy__")]
        settings = {name.removeprefix("entropy__"): params.pop(name) for name in nested}
        super().set_params(**params)
        if settings:
            try:
                self.entropy = (Entropy() if self.entropy is None else self.entropy).replace(**settings)
            except TypeError as error:
                raise ValueError(f"Invalid parameter of the entropy: {error}") from error
        return self

    @called_by("estimator")
    def _learn(
        self, graph: Graph, codes: np.ndarray, weight: np.ndarray, names: AxisNames, init: Any, **options: Any
    ) -> None:
        """Fit, given a code and a weight for each node. Nodes of weight 0 are dropped."""
        checked_method(self.method)
        if self.fit_intercept:
            graph = _with_intercept(graph)
        graph = graph.replace(node_mask=weight > 0)
        num_labels = len(names.labels)
        entropy = self.entropy
        if entropy is None or type(entropy) is Entropy:  # A bare `Entropy` holds only a strength.
            latent = bool((codes[weight > 0] < 0).any())
            chosen = choose_entropy(graph, weight, num_labels, latent=latent, slots=self.slots)
            entropy = chosen if entropy is None else chosen.replace(strength=entropy.strength)
        start = self._start(init, graph, names)
        key = self._key()
        if isinstance(self.random_state, _DRAWN):
            key[1] = check_random_state(self.random_state).randint(2**31 - 1)
        result = fit_latent(
            graph,
            np.where(codes < 0, NO_LABEL, codes),
            num_labels=num_labels,
            entropy=entropy,
            sample_weight=weight,
            init=start,
            key=key,
            **options,
            **{name: getattr(self, name) for name in _FIT_OPTIONS},
        )
        self.model_ = jax.device_get(result.model)
        self.certificate_ = FitCertificate(
            status=result.status,
            epochs=int(result.epochs),
            history=jax.device_get(result.history),
            **{name: float(getattr(result, name)) for name in ("primal", "dual", "gap", "residual")},
        )

    def _start(self, init: Any, graph: Graph, names: AxisNames) -> Model | None:
        """Return the weights from which to fit the graph. Those that `init` has no name for are 0."""
        if init is None and self.warm_start and hasattr(self, "model_"):
            init = self
        if init is None or isinstance(init, Model):
            return init
        if not isinstance(init, type(self)) or not hasattr(init, "model_"):
            raise TypeError(f"init must be a Model or a fitted {type(self).__name__}, not {init!r}.")
        model = init.model_
        features, edge_types, labels = map(_places, names, init._axis_names())
        if node_columns(graph) and node_columns(model):
            features = _places(node_columns(graph), node_columns(model))
        features = features[: graph.node_features.shape[1]]
        return Model(
            _take(model.node_weights, range(graph.num_node_types), features, labels),
            _take(model.edge_weights, edge_types, range(graph.edge_features.shape[1]), labels, labels),
            model.entropy,
            factor_weights=[
                _take(group, range(len(group)), *[labels] * (group.ndim - 1))
                for group in model.factor_weights
            ],
        )

    def _axis_names(self) -> AxisNames:
        """Name the axes of the fitted weights."""
        raise NotImplementedError

    def _key(self) -> np.ndarray:
        """Return the words of `jax.random.key(seed)`. Predicting draws no seed, so that it repeats."""
        key = np.zeros(2, np.uint32)
        if not isinstance(self.random_state, _DRAWN):
            key[1] = as_count(self.random_state, "random_state", 0, 2**32)
        return key

    def _model_scores(self, graph: Graph, known: np.ndarray | None = None) -> ModelScores:
        """Score a graph that has no intercept yet."""
        if self.model_.node_weights.shape[1] > self.n_features_in_:
            graph = _with_intercept(graph)
        return model_scores(self.model_, graph, known)

    def _predicts_jointly(self) -> bool:
        """Say whether `predict` gives the best labelling. Otherwise it goes by the marginals."""
        return checked_method(self.method) == "map" and self.class_weight_ is None

    def _tilted(self, marginals: np.ndarray) -> np.ndarray:
        """Multiply marginals by their classes' weights, and normalise. A row that would be left empty stays.

        As weights on cliques, class weights would show training where the rare labels are, which prediction
        cannot see. The label of greatest weighted marginal is the best decision under the weighted error.
        """
        weights = self.class_weight_
        if weights is None:
            return marginals
        products = marginals * (weights / weights.max(-1, keepdims=True)).astype(marginals.dtype)
        totals = products.sum(-1, keepdims=True)
        return np.divide(products, totals, marginals.copy(), where=totals > 0)


def class_weights(
    class_weight: Any, classes: list[Any], codes: np.ndarray, repeats: np.ndarray
) -> np.ndarray:
    """Return each class's weight, given the training codes and their sample weights."""
    if str(class_weight) != "balanced":
        return listed_weights(class_weight, classes)
    counts = np.bincount(codes[codes >= 0], repeats[codes >= 0], len(classes))
    seen = counts > 0
    return np.divide(counts.sum(), seen.sum() * counts, np.ones(len(classes)), where=seen)


def listed_weights(class_weight: Any, classes: list[Any]) -> np.ndarray:
    """Return each class's weight in a dict, with 1 for a class that it leaves out."""
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict by label, not {class_weight!r}.")
    require_classes(class_weight, classes, "class_weight")
    weights = as_weights([class_weight.get(name, 1) for name in classes], "class_weight")
    if not weights.any():
        raise ValueError(f"class_weight must not be all 0, but is {class_weight}.")
    return weights


def room_for_numbers(*, on_host: bool) -> float:
    """Count the scores and features that predictions in progress may hold together."""
    return memory_limit(on_host=on_host) / _BYTES_PER_NUMBER


def chunks(sizes: Sequence[int], *, on_host: bool = False) -> list[slice]:
    """Cut examples, each of so many numbers, into runs that are predicted in bounded memory.

    The runs are about equal, so that they share their compiled programs and keep threads busy for as long.
    """
    budget = min(_CHUNK_NUMBERS, room_for_numbers(on_host=on_host))
    equal_share = sum(sizes) / (sum(sizes) // max(budget, 1) + 1)
    starts = []
    total = np.inf  # So the first example starts a run.
    for position, size in enumerate(sizes):
        if total + size > budget or total >= equal_share:
            starts.append(position)
            total = 0
        total += size
    return [*map(slice, starts, [*starts[1:], len(sizes)])]


def _with_intercept(graph: Graph) -> Graph:
    """Append a constant 1 to each node's features."""
    rows: Any = graph.node_features
    if isinstance(rows, SparseRows):
        columns = _append(rows.columns, rows.width)
        rows = rows.replace(columns=columns, values=_append(rows.values, 1), width=rows.width + 1)
        return graph.replace(node_features=rows)
    names = node_columns(graph)
    columns = ((*names, INTERCEPT), *graph.columns[1:]) if names else graph.columns
    return graph.replace(node_features=_append(rows, 1), columns=columns)


def _append(rows: Any, value: int) -> Any:
    """Add a last column of one value."""
    return np.pad(rows, [(0, 0), (0, 1)], constant_values=value)


def _places(names: Sequence[Any], among: Sequence[Any]) -> list[int]:
    """Find each name's place among others. A name that is not there is placed past the end."""
    places = positions(among)
    return [places.get(name, len(among)) for name in names]


def _take(weights: Any, *places: Sequence[int]) -> np.ndarray:
    """Take these places along each axis in turn, with 0 for those past the end."""
    weights = np.pad(weights, (0, 1))
    for axis, indices in enumerate(places):
        weights = weights.take(indices, axis, mode="clip")
    return weights
