"""A scikit-learn estimator for tables with several yes-or-no labels per row."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from dalcrf._api.predict import marginals, predict
from dalcrf._data.arrays import as_floats, as_integers
from dalcrf._data.graph import Graph, check_rows
from dalcrf._data.memory import require_memory
from dalcrf._data.public import public
from dalcrf._estimators.estimator import Estimator, chunks, with_intercept
from dalcrf._estimators.label_graphs import label_edges
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy


@public()
class MultiLabelCRF(ClassifierMixin, Estimator):
    """Predict several binary labels per row jointly, with a table of weights for pairs of labels.

    X is [rows, features], dense or sparse, and is used as given: put a scaler before it in a `Pipeline`.
    Y is [rows, labels] of 0 and 1, or of booleans. A negative entry is a missing label. `score` is the share
    of rows whose labels are all right, as for scikit-learn's own classifiers.

    Args:
        structure: Which labels are joined. "complete" joins every pair. "tree" is the Chow-Liu tree, the
            spanning tree of greatest mutual information, on which prediction is exact and quick. "none"
            joins no pair. A list of pairs of columns joins those.
        method: "map" predicts the best set of labels, which suits exact match. "marginal" predicts each
            label whose probability is above a half.

    The other arguments are those of `CRFClassifier`.

    Attributes:
        edges_: [pairs, 2], the joined columns of Y.
        model_: The `dalcrf.Model`, with a node type per label and an edge type per pair.
        certificate_: The fit's `status`, `converged`, `primal`, `dual`, `gap`, `epochs` and `history`.
        classes_: The numbers of Y's columns.

    Example:
        >>> X, Y = [[-2.0], [-1.0], [1.0], [2.0]], [[0, 1], [0, 1], [1, 0], [1, 0]]
        >>> MultiLabelCRF().fit(X, Y).predict([[-3.0], [3.0]]).tolist()
        [[0, 1], [1, 0]]
    """

    def __init__(
        self,
        *,
        regularization: float = 1.0,
        structure: Any = "complete",
        entropy: Entropy = Gini(1.0),
        margin: Any = 0.0,
        fit_intercept: bool = True,
        latent: bool = False,
        method: str = "map",
        tolerance: float = 1e-3,
        max_epochs: int = 1000,
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        self.regularization = regularization
        self.structure = structure
        self.entropy = entropy
        self.margin = margin
        self.fit_intercept = fit_intercept
        self.latent = latent
        self.method = method
        self.tolerance = tolerance
        self.max_epochs = max_epochs
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, Y: Any, *, sample_weight: Any = None) -> Self:
        """Learn from features [rows, d] and labels [rows, labels], with an optional weight per row."""
        self.__dict__.pop("model_", None)  # A fit that fails must not leave old weights beside new shapes.
        X = self._features(X, reset=True)
        Y = np.asarray(Y.toarray() if scipy.sparse.issparse(Y) else Y)
        codes = _as_codes(Y, X.shape[0], "Y")
        if not (codes >= 0).any():
            raise ValueError("Y holds no labels: negative entries are missing ones.")
        if sample_weight is not None:
            check_rows(
                sample_weight := as_floats(sample_weight, "sample_weight"), len(Y), "sample_weight", "rows"
            )
            sample_weight = sample_weight.repeat(Y.shape[1])
        self.classes_, self.edges_ = np.arange(Y.shape[1]), label_edges(self.structure, codes)
        self.values_ = np.array([0, 1], Y.dtype)
        require_memory(
            16 * len(Y) * self._row_size(X),
            f"A graph of {len(Y):,} rows, each with {Y.shape[1]:,} labels and {len(self.edges_):,} pairs,",
            "Use structure='tree', or fewer rows or features.",
        )
        self._learn(
            self._graph(X, self.fit_intercept), codes.ravel(), num_labels=2, sample_weight=sample_weight
        )
        return self

    def predict(self, X: Any, *, known: Any = None) -> np.ndarray:
        """Return labels [rows, labels], in the type of Y. Any number of rows takes bounded memory.

        Args:
            known: [rows, labels]. An entry that is not negative is held at that value.
        """
        codes = self._solve(predict, X, known, method=self.method)
        return self.values_[codes]

    def predict_proba(self, X: Any, *, known: Any = None) -> np.ndarray:
        """Return the marginal probability [rows, labels] that each label is 1. See `predict`."""
        return self._solve(marginals, X, known)[..., 1]

    def _solve(self, solve: Callable[..., Any], X: Any, known: Any, **options: Any) -> np.ndarray:
        check_is_fitted(self)
        X, labels = self._features(X, reset=False), len(self.classes_)
        rows, intercept = X.shape[0], self.model_.node_weights.shape[1] > X.shape[1]
        known = np.broadcast_to(-1, (rows, labels)) if known is None else _as_codes(known, rows, "known")
        if known.shape[1] != labels:
            raise ValueError(f"known has {known.shape[1]} columns, but there are {labels} labels.")
        parts = [
            solve(
                self.model_,
                self._graph(X[chunk], intercept),
                known=known[chunk].ravel(),
                key=self._key(),
                **options,
            )
            for chunk in chunks([self._row_size(X)] * rows)
        ]
        return np.concatenate(parts).reshape(rows, labels, *parts[0].shape[1:])

    def _features(self, X: Any, *, reset: bool) -> Any:
        X = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
        sparse = scipy.sparse.issparse(X)
        if (bad := np.flatnonzero(~np.isfinite(X.data if sparse else X))).size:
            row = np.searchsorted(X.indptr, bad[0], "right") - 1 if sparse else bad[0] // X.shape[1]
            raise ValueError(f"X must be finite, but row {row} has NaN or an infinity.")
        return X if sparse else as_floats(X, "X")

    def _row_size(self, X: Any) -> int:
        """Count the features and scores in one row's graph."""
        stored = np.diff(X.indptr).max() * 2 if scipy.sparse.issparse(X) else X.shape[1]
        return len(self.classes_) * (int(stored) + 4) + 8 * len(self.edges_)

    def _graph(self, X: Any, intercept: bool) -> Graph:
        """Give each row a node per label, all with the row's features."""
        rows, labels, pairs = X.shape[0], len(self.classes_), len(self.edges_)
        graph = Graph(
            X[np.arange(rows).repeat(labels)],
            (self.edges_ + labels * np.arange(rows)[:, None, None]).reshape(-1, 2),
            node_types=np.tile(np.arange(labels), rows),
            edge_types=np.tile(np.arange(pairs), rows),
        )
        return with_intercept(graph) if intercept else graph

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        tags.target_tags.multi_output = tags.target_tags.two_d_labels = True
        tags.target_tags.single_output = tags.classifier_tags.multi_class = False
        return tags


def _as_codes(table: Any, rows: int, name: str) -> np.ndarray:
    table = as_integers(table, name)
    check_rows(table, rows, name, "rows in X", ndim=2)
    if (table > 1).any():
        row, column = np.argwhere(table > 1)[0]
        raise ValueError(
            f"{name} must hold 0, 1 or a negative mark for a missing label, but row {row} has "
            f"{table[row, column]} in column {column}."
        )
    return table
