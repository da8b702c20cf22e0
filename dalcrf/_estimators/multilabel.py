"""A scikit-learn estimator for tables with several yes-or-no labels per row."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from dalcrf._api.predict import ModelScores, checked_method, model_scores, most_likely
from dalcrf._data.columns import column_names, reordered
from dalcrf._data.environment import called_by, require_memory
from dalcrf._data.graph import Graph, check_rows
from dalcrf._data.shapes import as_floats, as_integers, public
from dalcrf._estimators.class_weights import class_weights, tilted
from dalcrf._estimators.estimator import LENIENCY, Estimator, chunks, with_intercept
from dalcrf._estimators.label_graphs import label_edges
from dalcrf._estimators.labels import VOID, Labels, as_labels, is_void
from dalcrf._estimators.named_weights import INTERCEPT, Axes
from dalcrf._method.entropy import Entropy

_TABLES = {"accept_sparse": "csr", "ensure_all_finite": False}
_FEWER_PAIRS = "structure='tree', or "


@public()
class MultiLabelCRF(ClassifierMixin, Estimator):
    """Predict several binary labels per row jointly, with a table of weights for pairs of labels.

    X is [rows, features], dense or sparse, and is used as given: put a scaler before it in a `Pipeline`.
    y is [rows, labels] of 0 and 1, or of booleans. None, NaN, pandas' NA and negative numbers are missing
    labels, which learning sums over. So labels of ±1 must be recoded.

    Args:
        structure: Which labels are joined. "complete" joins every pair. "tree" is the Chow-Liu tree, the
            spanning tree of greatest mutual information, on which prediction is exact and quick. "none"
            joins no pair. A list of pairs of columns joins those.
        class_weight: "balanced", a dict with the weights of 0 and 1, or a list of such dicts with one for
            each label. `predict_proba` multiplies each label's marginals by them and normalises, and
            `predict` chooses by those as under `method="marginal"`.
        method: "map" predicts the best set of labels, which suits exact match. "marginal" predicts each
            label whose probability is above a half.

    The other arguments are those of `CRFClassifier`. With up to 12 labels or a tree, the default is exact.

    Attributes:
        edges_: [pairs, 2], the joined columns of y.
        label_names_: The names of y's columns if it was a data frame, by which later ones are matched.
        model_: The `dalcrf.Model`, with a node type per label and an edge type per pair.
        certificate_: The fit's `status`, `converged`, `primal`, `dual`, `gap`, `epochs` and `history`.

    Example:
        >>> X, y = [[-2.0], [-1.0], [1.0], [2.0]], [[0, 1], [0, 1], [1, 0], [1, 0]]
        >>> MultiLabelCRF().fit(X, y).predict([[-3.0], [3.0]]).tolist()
        [[0, 1], [1, 0]]
    """

    label_names_: tuple[str, ...] | None = None  # Files of formats 1 to 3 have none.

    def __init__(
        self,
        *,
        regularization: float = 1.0,
        structure: Any = "complete",
        l1: float = 0.0,
        entropy: Entropy | None = None,
        margin: Any = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        latent: bool = True,
        method: str = "map",
        slots: int | None = None,
        tolerance: float = 1e-3,
        max_epochs: int = 1000,
        warm_start: bool = False,
        random_state: int | np.random.RandomState | None = 0,
        progress: bool | None = None,
    ) -> None:
        self.regularization = regularization
        self.structure = structure
        self.l1 = l1
        self.entropy = entropy
        self.margin = margin
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.latent = latent
        self.method = method
        self.slots = slots
        self.tolerance = tolerance
        self.max_epochs = max_epochs
        self.warm_start = warm_start
        self.random_state = random_state
        self.progress = progress

    @property
    def classes_(self) -> np.ndarray:
        """The numbers of y's columns. One column is a binary problem, of classes 0 and 1."""
        count = len(self.model_.node_weights)
        # Given two integers here, scorers would take two labels for two classes, and drop the first column.
        return np.arange(max(count, 2), dtype=object if count == 2 else int)

    def fit(self, X: Any, y: Any, *, sample_weight: Any = None, init: Any = None) -> Self:
        """Learn from features [rows, d] and labels [rows, labels]. A fit that fails changes nothing.

        Args:
            sample_weight: One number for each row.
            init: Weights to start from: a `Model` of this fit's shapes, or a fitted `MultiLabelCRF`.
        """
        given = X
        label_names = column_names(y)
        X = _finite(check_array(X, estimator=self, **_TABLES))
        y = _as_table(y)
        codes = _as_codes(y, X.shape[0], "y")
        present = codes != VOID
        weight = _row_weights(sample_weight, len(y))
        for column in range(y.shape[1]):
            _refuse_signs(y[:, column], codes[:, column], f"Column {column} of y")
        if not present.any():
            raise ValueError("y holds no labels: negative entries are missing ones.")
        if not present.all() and not np.ptp(codes[present]):
            raise ValueError(f"y holds one class, {codes.max()}, beside missing labels. Learning needs both.")
        weight = weight * present.any(axis=1)  # A row with no label has a likelihood of 1.
        if not weight.any():
            raise ValueError("Every labelled row has a weight of zero, so there is nothing to learn from.")
        by_class = None if self.class_weight is None else _class_weights(self.class_weight, codes, weight)
        labels = y.shape[1]
        edges = label_edges(self.structure, codes, weight)
        require_memory(
            16 * len(y) * _row_size(X, labels, edges),
            f"A graph of {len(y):,} rows, each with {labels:,} labels and {len(edges):,} pairs,",
            f"Use {_FEWER_PAIRS * (len(edges) >= labels)}fewer rows or features.",
            on_host=True,
        )
        graph = _graph(X, labels, edges, self.fit_intercept)
        init = self._start(init, _axes(X.shape[1], labels, edges, self.fit_intercept))
        self._learn(graph, codes.ravel(), weight.repeat(labels), 2, init=init)
        validate_data(self, given, skip_check_array=True)  # Keeps the number and the names of the features.
        dtype = np.array(y[present].tolist()).dtype if y.dtype == object else y.dtype
        self.edges_ = edges
        self.values_ = np.array([0, 1], dtype)
        self.label_names_ = label_names
        self.class_weight_ = by_class
        return self

    @called_by("estimator")
    def predict(self, X: Any, *, known: Any = None) -> np.ndarray:
        """Return labels [rows, labels], in the type of y. Any number of rows takes bounded memory.

        Args:
            known: [rows, labels]. An entry that is not negative is held at that value.
        """
        best = checked_method(self.method) == "map" and self.class_weight_ is None
        codes = [
            scores.best(key=self._key())[0] if best else most_likely(self._marginals(scores))
            for scores in self._scores(X, known)
        ]
        return self.values_[np.concatenate(codes)].reshape(-1, len(self.model_.node_weights))

    @called_by("estimator")
    def predict_proba(self, X: Any, *, known: Any = None) -> np.ndarray:
        """Return the marginal probability [rows, labels] that each label is 1. See `predict`."""
        chances = [self._marginals(scores)[:, 1] for scores in self._scores(X, known)]
        return np.concatenate(chances).reshape(-1, len(self.model_.node_weights))

    def decision_function(self, X: Any, *, known: Any = None) -> np.ndarray:
        """Return `predict_proba` less a half: its sign is what `method="marginal"` predicts."""
        return self.predict_proba(X, known=known).astype(np.float64) - 0.5

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows whose labels are all right. Missing labels are left out."""
        predicted = self.predict(X)
        y = self._in_order(y, "y")
        codes = self._given(y[:, None] if y.ndim == 1 else y, len(predicted), "y")
        _refuse_signs(y, codes, "y")
        weight = _row_weights(sample_weight, len(codes)) * (codes != VOID).any(axis=1)
        if not weight.any():
            raise ValueError("There is nothing to score: no row has both a label and a weight.")
        return float(np.average(((codes == predicted) | (codes == VOID)).all(axis=1), weights=weight))

    def _in_order(self, table: Any, name: str) -> np.ndarray:
        return reordered(_as_table(table), column_names(table), self.label_names_, name, "training")

    def _given(self, table: np.ndarray, rows: int, name: str) -> np.ndarray:
        codes = _as_codes(table, rows, name)
        labels = len(self.model_.node_weights)
        if codes.shape[1] != labels:
            raise ValueError(f"{name} has {codes.shape[1]} columns, but there are {labels} labels.")
        return codes

    def _marginals(self, scores: ModelScores) -> np.ndarray:
        nodes = np.asarray(scores.marginals(self.entropy_, key=self._key(), leniency=LENIENCY)[0])
        return tilted(nodes.reshape(-1, len(self.model_.node_weights), 2), self.class_weight_).reshape(-1, 2)

    def _scores(self, X: Any, known: Any) -> Iterator[ModelScores]:
        """Score as many rows at a time as fit in bounded memory."""
        check_is_fitted(self)
        X = _finite(validate_data(self, X, reset=False, **_TABLES))
        labels = len(self.model_.node_weights)
        rows = X.shape[0]
        intercept = self.model_.node_weights.shape[1] > X.shape[1]
        unknown = np.broadcast_to(VOID, (rows, labels))
        known = unknown if known is None else self._given(self._in_order(known, "known"), rows, "known")
        for chunk in chunks([_row_size(X, labels, self.edges_)] * rows):
            graph = _graph(X[chunk], labels, self.edges_, intercept)
            yield model_scores(self.model_, graph, known[chunk].ravel())

    def _axes(self) -> Axes:
        labels, width, _ = self.model_.node_weights.shape
        return _axes(self.n_features_in_, labels, self.edges_, width > self.n_features_in_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        tags.target_tags.multi_output = tags.target_tags.two_d_labels = True
        tags.target_tags.single_output = tags.classifier_tags.multi_class = False
        return tags


def _finite(X: Any) -> Any:
    sparse = scipy.sparse.issparse(X)
    if (bad := np.flatnonzero(~np.isfinite(X.data if sparse else X))).size:
        row = np.searchsorted(X.indptr, bad[0], "right") - 1 if sparse else bad[0] // X.shape[1]
        raise ValueError(f"X must be finite, but row {row} has NaN or an infinity.")
    return X if sparse else as_floats(X, "X")


def _row_size(X: Any, labels: int, edges: np.ndarray) -> int:
    """Count the features and scores in one row's graph."""
    stored = np.diff(X.indptr).max() * 2 if scipy.sparse.issparse(X) else X.shape[1]
    return labels * (int(stored) + 4) + 8 * len(edges)


def _graph(X: Any, labels: int, edges: np.ndarray, intercept: bool) -> Graph:
    """Give each row a node per label, all with the row's features."""
    rows = X.shape[0]
    graph = Graph(
        X[np.arange(rows).repeat(labels)],
        (edges + labels * np.arange(rows)[:, None, None]).reshape(-1, 2),
        node_types=np.tile(np.arange(labels), rows),
        edge_types=np.tile(np.arange(len(edges)), rows),
    )
    return with_intercept(graph) if intercept else graph


def _axes(width: int, labels: int, edges: np.ndarray, intercept: bool) -> Axes:
    pairs = [*map(tuple, edges.tolist())] or [()]  # A graph with no edges still has one type of them.
    return Axes(range(labels), [*range(width), *[INTERCEPT] * bool(intercept)], pairs, range(1), range(2))


def _as_table(table: Any) -> np.ndarray:
    if table is None:
        raise ValueError("MultiLabelCRF requires y to be passed, but the target y is None.")
    return as_labels(table.toarray() if scipy.sparse.issparse(table) else table)


def _class_weights(class_weight: Any, codes: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Return [labels, 2]."""
    count = codes.shape[1]
    by_label = class_weight if isinstance(class_weight, list | tuple) else [class_weight] * count
    if len(by_label) != count:
        raise ValueError(f"class_weight lists {len(by_label)} dicts, but y has {count} labels.")
    columns = zip(by_label, codes.T, strict=True)
    return np.stack([class_weights(given, np.arange(2), column, repeats) for given, column in columns])


def _row_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weight = np.ones(rows) if sample_weight is None else as_floats(sample_weight, "sample_weight")
    check_rows(weight, rows, "sample_weight", "rows")
    if (bad := np.flatnonzero(~((weight >= 0) & (weight < np.inf)))).size:
        raise ValueError(
            f"sample_weight must be finite and 0 or more, but row {bad[0]} has {weight[bad[0]]}."
        )
    return weight


def _as_codes(table: np.ndarray, rows: int, name: str) -> np.ndarray:
    """Return 0, 1 or `VOID` for each entry."""
    if table.ndim == 1:
        raise ValueError(
            f"{name} has shape [{len(table)}], but needs a column of 0 and 1 for each label. For one label, "
            f"pass {name}[:, None]. For classes or lists of labels, use sklearn's MultiLabelBinarizer."
        )
    check_rows(table, rows, name, "rows in X", ndim=2)
    values, (places,), _ = Labels.of([table])
    table = as_integers([VOID if is_void(label, None) else label for label in values], name)[places]
    if (table > 1).any():
        row, column = np.argwhere(table > 1)[0]
        raise ValueError(
            f"{name} must hold 0, 1 or a negative mark for a missing label, but row {row} has "
            f"{table[row, column]} in column {column}."
        )
    return table


def _refuse_signs(table: np.ndarray, codes: np.ndarray, name: str) -> None:
    if not (codes == 0).any() and set(Labels.of([table]).values) == {-1, 1}:
        raise ValueError(
            f"{name} holds labels of ±1, and a negative label means that there is none. If -1 is a class, "
            "recode them as y > 0. If it marks missing labels, mark those with None, NaN or -100."
        )
