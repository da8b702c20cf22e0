"""A scikit-learn estimator for tables with several yes-or-no labels per row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import scipy.sparse
import scipy.special
from scipy.sparse.csgraph import minimum_spanning_tree
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from dalcrf._api.predict import ModelScores, most_likely
from dalcrf._data.arrays import as_floats, finite, refuse
from dalcrf._data.columns import Names, column_names, reordered
from dalcrf._data.edges import as_edges
from dalcrf._data.environment import called_by
from dalcrf._data.graph import Graph, check_rows
from dalcrf._data.memory import require_memory
from dalcrf._data.missing import as_codes
from dalcrf._data.pytree import public
from dalcrf._estimators.estimator import INTERCEPT, LENIENCY, AxisNames, Estimator, chunks, class_weights
from dalcrf._estimators.labels import VOID, as_labels, as_weights

_TABLES = {"accept_sparse": "csr", "ensure_all_finite": False}
_SETS_PER_PAIR = 600  # Scoring so many sets of labels takes less time than `decode` spends on each pair.
_BLOCK_ROWS = 32  # The scores of so many rows stay in the cache.


@public()
@dataclass(kw_only=True, eq=False, repr=False)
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

    structure: Any = "complete"

    label_names_: Names = field(init=False, default=None)  # Files of formats 1 to 3 have none.

    @property
    def classes_(self) -> np.ndarray:
        """The numbers of y's columns. One column is a binary problem, of classes 0 and 1."""
        count = self._num_columns
        # Given two integers here, scorers would take two labels for two classes, and drop the first column.
        return np.arange(max(count, 2), dtype=object if count == 2 else int)

    def fit(self, X: Any, y: Any, *, sample_weight: Any = None, init: Any = None) -> Self:
        """Learn from features [rows, d] and labels [rows, labels]. A fit that fails changes nothing.

        Args:
            sample_weight: One number for each row.
            init: Weights to start from: a `Model` of this fit's shapes, or a fitted `MultiLabelCRF`.
        """
        features = _finite(check_array(X, estimator=self, **_TABLES))
        rows, width = features.shape
        table = _as_table(y)
        codes = _as_codes(table, rows, "y")
        present = codes != VOID
        weight = _row_weights(sample_weight, present)
        for number, column in enumerate(table.T):
            _refuse_signs(column, f"Column {number} of y")
        if not present.any():
            raise ValueError("y holds no labels: negative entries are missing ones.")
        if not present.all() and not np.ptp(codes[present]):
            raise ValueError(f"y holds one class, {codes.max()}, beside missing labels. Learning needs both.")
        if not weight.any():
            raise ValueError("Every labelled row has a weight of zero, so there is nothing to learn from.")
        by_class = None if self.class_weight is None else _class_weights(self.class_weight, codes, weight)
        labels = codes.shape[1]
        edges = label_edges(self.structure, codes, weight)
        fewer_pairs = "structure='tree', or " if len(edges) >= labels else ""
        require_memory(
            16 * rows * _row_size(features, labels, edges),
            f"A graph of {rows:,} rows, each with {labels:,} labels and {len(edges):,} pairs,",
            f"Use {fewer_pairs}fewer rows or features.",
            on_host=True,
        )
        graph = _graph(features, labels, edges)
        node_weight = weight[:, None] * (present | bool(self.latent))
        self._learn(graph, codes.ravel(), node_weight.ravel(), _axis_names(width, edges), init)
        validate_data(self, X, skip_check_array=True)  # Keeps the number and the names of the features.
        dtype = np.array(table[present].tolist()).dtype if table.dtype == object else table.dtype
        self.edges_ = edges
        self.values_ = np.array([0, 1], dtype)
        self.label_names_ = column_names(y)
        self.class_weight_ = by_class
        return self

    @called_by("estimator")
    def predict(self, X: Any, *, known: Any = None) -> np.ndarray:
        """Return labels [rows, labels], in the type of y. Any number of rows takes bounded memory.

        Args:
            known: [rows, labels]. An entry that is not negative is held at that value.
        """
        check_is_fitted(self)
        if not self._predicts_jointly():
            codes = [most_likely(marginals.reshape(-1, 2)) for marginals in self._marginals(X, known)]
        elif 2**self._num_columns <= _SETS_PER_PAIR * len(self.edges_):
            codes = [self._best_of_all(scores.nodes) for scores in self._scores(X, known, with_pairs=False)]
        else:
            codes = [scores.best(key=self._key())[0] for scores in self._scores(X, known)]
        return self.values_[np.concatenate(codes)].reshape(-1, self._num_columns)

    @called_by("estimator")
    def predict_proba(self, X: Any, *, known: Any = None) -> np.ndarray:
        """Return the marginal probability [rows, labels] that each label is 1. See `predict`."""
        return np.concatenate([marginals[..., 1] for marginals in self._marginals(X, known)])

    def decision_function(self, X: Any, *, known: Any = None) -> np.ndarray:
        """Return `predict_proba` less a half: its sign is what `method="marginal"` predicts."""
        return self.predict_proba(X, known=known).astype(float) - 0.5

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows whose labels are all right. Missing labels are left out."""
        predicted = self.predict(X)
        table = self._in_order(y, "y")
        codes = _as_codes(table[:, None] if table.ndim == 1 else table, len(predicted), "y")
        _refuse_signs(table, "y")
        present = codes != VOID
        weight = _row_weights(sample_weight, present)
        if not weight.any():
            raise ValueError("There is nothing to score: no row has both a label and a weight.")
        return float(np.average((codes == predicted).all(1, where=present), weights=weight))

    @property
    def _num_columns(self) -> int:
        return len(self.model_.node_weights)

    def _in_order(self, given: Any, name: str) -> np.ndarray:
        """Return a table of labels with the columns of training, in their order. A vector is one column."""
        table = reordered(_as_table(given), column_names(given), self.label_names_, name, "training")
        count = math.prod(table.shape[1:])
        if count != self._num_columns:
            raise ValueError(f"{name} has {count} columns, but there are {self._num_columns} labels.")
        return table

    def _marginals(self, X: Any, known: Any) -> Iterator[np.ndarray]:
        """Yield [rows, labels, 2] for some rows at a time."""
        for scores in self._scores(X, known):
            nodes, _ = scores.marginals(self.entropy_, key=self._key(), leniency=LENIENCY)
            yield self._tilted(np.asarray(nodes).reshape(-1, self._num_columns, 2))

    def _best_of_all(self, nodes: np.ndarray) -> np.ndarray:
        """Score every set of labels for each row, by one product, since all rows share the pair scores."""
        count = self._num_columns
        sets = np.indices((2,) * count, np.int8).reshape(count, -1)
        one_hot = np.stack([1 - sets, sets], 1, dtype=nodes.dtype).reshape(2 * count, -1)
        tables = np.zeros((count, 2, count, 2), nodes.dtype)
        np.add.at(tables.swapaxes(1, 2), tuple(self.edges_.T), self.model_.edge_weights[:, 0])
        pair_scores = (tables.reshape(2 * count, -1) @ one_hot * one_hot).sum(0)
        nodes = nodes - np.maximum(*nodes.T)[:, None]
        refuse(np.isnan(nodes), lambda _: "The features are too large for the model's weights.")
        rows = finite(nodes).reshape(-1, 2 * count)
        blocks = np.array_split(rows, 1 + len(rows) // _BLOCK_ROWS)
        best = np.concatenate([(block @ one_hot + pair_scores).argmax(1) for block in blocks])
        return sets.T[best].ravel()

    def _scores(self, X: Any, known: Any, *, with_pairs: bool = True) -> Iterator[ModelScores]:
        """Score as many rows at a time as fit in bounded memory."""
        check_is_fitted(self)
        X = _finite(validate_data(self, X, reset=False, **_TABLES))
        labels = self._num_columns
        rows, _ = X.shape
        if known is not None:
            known = _as_codes(self._in_order(known, "known"), rows, "known")
        edges = self.edges_ if with_pairs else self.edges_[:0]
        for chunk in chunks([_row_size(X, labels, edges)] * rows):
            graph = _graph(X[chunk], labels, edges)
            yield self._model_scores(graph, None if known is None else known[chunk].ravel())

    def _axis_names(self) -> AxisNames:
        return _axis_names(self.n_features_in_, self.edges_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        tags.target_tags.multi_output = tags.target_tags.two_d_labels = True
        tags.target_tags.single_output = tags.classifier_tags.multi_class = False
        return tags


def _finite(X: Any) -> Any:
    """Return dense or sparse features, if they are all finite."""
    sparse = scipy.sparse.issparse(X)
    # Times zeros, a sparse row gives NaN if and only if it has an entry that is not finite.
    entries = X @ np.zeros(X.shape[1]) if sparse else X
    refuse(~np.isfinite(entries), lambda row: f"X must be finite, but row {row} has NaN or an infinity.")
    return X if sparse else as_floats(X, "X")


def _row_size(X: Any, labels: int, edges: np.ndarray) -> int:
    """Count the features and scores in one row's graph. A sparse entry is a value and a column."""
    stored = np.diff(X.indptr).max() * 2 if scipy.sparse.issparse(X) else X.shape[1]
    return labels * (int(stored) + 4) + 8 * len(edges)


def _graph(X: Any, labels: int, edges: np.ndarray) -> Graph:
    """Give each row a node per label, all with the row's features."""
    rows = X.shape[0]
    return Graph(
        X[np.arange(rows).repeat(labels)],
        (edges + labels * np.arange(rows)[:, None, None]).reshape(-1, 2),
        node_types=np.tile(np.arange(labels), rows),
        edge_types=np.tile(np.arange(len(edges)), rows),
    )


def _axis_names(width: int, edges: np.ndarray) -> AxisNames:
    pairs = [*map(tuple, edges.tolist())] or [()]  # A graph with no edges still has one type of them.
    return AxisNames([*range(width), INTERCEPT], pairs, [0, 1])


def _as_table(table: Any) -> np.ndarray:
    """Convert labels, which may be sparse, to an array."""
    if table is None:
        raise ValueError("MultiLabelCRF requires y to be passed, but the target y is None.")
    return as_labels(table.toarray() if scipy.sparse.issparse(table) else table)


def _class_weights(class_weight: Any, codes: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Return [labels, 2], the weights of 0 and 1 for each label."""
    count = codes.shape[1]
    by_label = class_weight if isinstance(class_weight, list | tuple) else [class_weight] * count
    if len(by_label) != count:
        raise ValueError(f"class_weight lists {len(by_label)} dicts, but y has {count} labels.")
    return np.stack([class_weights(by_label[i], [0, 1], codes[:, i], repeats) for i in range(count)])


def _row_weights(sample_weight: Any, present: np.ndarray) -> np.ndarray:
    """Return a weight per row. A row with no label present has a likelihood of 1, so it gets 0."""
    labelled: Any = present.any(1)
    weight = as_weights(labelled if sample_weight is None else sample_weight, "sample_weight", "a row")
    check_rows(weight, len(labelled), "sample_weight", "rows")
    return weight * labelled


def _as_codes(table: np.ndarray, rows: int, name: str) -> np.ndarray:
    """Return 0, 1 or `VOID` for each entry."""
    if table.ndim == 1:
        raise ValueError(
            f"{name} has shape [{len(table)}], but needs a column of 0 and 1 for each label. For one label, "
            f"pass {name}[:, None]. For classes or lists of labels, use sklearn's MultiLabelBinarizer."
        )
    check_rows(table, rows, name, "rows in X", ndim=2)
    codes = as_codes(table, name)
    refuse(
        codes > 1,
        lambda row: (
            f"{name} must hold 0, 1 or a negative mark for a missing label, but row {row} has "
            f"{codes[row].max()} in column {codes[row].argmax()}."
        ),
    )
    return codes


def _refuse_signs(table: np.ndarray, name: str) -> None:
    """Refuse labels that are -1 and 1, since they could be two classes."""
    if set(table.ravel().tolist()) == {-1, 1}:
        raise ValueError(
            f"{name} holds labels of ±1, and a negative label means that there is none. If -1 is a class, "
            "recode them as y > 0. If it marks missing labels, mark those with None, NaN or -100."
        )


def label_edges(structure: Any, labels: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the pairs of columns that a structure joins, given weighted rows of 0, 1 or negative."""
    count = labels.shape[1]
    if not isinstance(structure, str):
        pairs = structure
    elif structure == "none":
        pairs = []
    elif structure in ("complete", "tree"):
        require_memory(
            128 * count**2, f"Pairing {count:,} labels", "Pass a list of pairs as structure.", on_host=True
        )
        lengths = 1 - np.tri(count)  # Each pair stands once, above the diagonal.
        if structure == "tree":  # SciPy reads a length of 0 as no edge, and the information is at most log 2.
            lengths = minimum_spanning_tree(lengths * (1 - _mutual_information(labels, weight)))
        pairs = np.transpose(lengths.nonzero())
    else:
        raise ValueError(
            f"structure must be 'complete', 'tree', 'none' or a list of pairs, not {structure!r}."
        )
    edges = as_edges(pairs, count)
    return edges[edges[:, 0] >= 0]


def _mutual_information(labels: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Compare every two columns, over the rows where both are present."""
    indicators = np.stack([labels.T == 0, labels.T == 1]).astype(float)
    joint = np.einsum("air,bjr->abij", indicators * weight, indicators, optimize=True)
    joint /= np.maximum(joint.sum((0, 1)), 1e-300)
    return scipy.special.rel_entr(joint, joint.sum(1)[:, None] * joint.sum(0)).sum((0, 1))
