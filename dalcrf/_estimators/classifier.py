"""A scikit-learn estimator for sequences, images and other graphs."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dalcrf._api.checks import as_count
from dalcrf._data.columns import node_columns
from dalcrf._data.environment import called_by
from dalcrf._data.graph import batch
from dalcrf._data.pytree import public
from dalcrf._estimators.constraints import refuse_breaches, refuse_unnamed_outside
from dalcrf._estimators.estimator import INTERCEPT, AxisNames, Estimator, class_weights, listed_weights
from dalcrf._estimators.examples import (
    IGNORED,
    Example,
    as_examples,
    encode,
    label_shapes,
    node_means,
    node_targets,
    read_labels,
    refuse_non_finite,
    sentence_graph,
    shaped,
    shaped_like,
)
from dalcrf._estimators.features import Sentence, learn_vocabulary, spelling_of
from dalcrf._estimators.labels import (
    NO_LABEL,
    VOID,
    IndexedLabels,
    find_classes,
    positions,
    refuse_doubtful,
    refuse_negative_classes,
    require_classes,
    sample_weights,
)
from dalcrf._estimators.tagging import Span, Tagging
from dalcrf._method.entropies import Exact
from dalcrf._method.model import Model
from dalcrf._runtime.threads import checked_jobs


@public()
@dataclass(kw_only=True, eq=False, repr=False)
class CRFClassifier(Estimator):
    """Label every node of each example: the tokens of sentences, the pixels of images, or any graph's nodes.

    An example is a `Graph`, a table or a sentence. A table is an array [steps, features] or a data frame, and
    stands for its `dalcrf.chain`. A frame's columns are matched by name when predicting. A sentence is as
    sklearn-crfsuite takes it: a list with a dict of features per token, whose values are numbers, booleans,
    text, vectors, lists of text or nested dicts. It is a chain; `(tokens, edges)` puts its tokens on any
    other graph. Features of tokens that training never saw are ignored. An example's labels are a list or
    array of any one type. For `dalcrf.grid` and `dalcrf.image.region_graph` they may have the image's shape,
    and predictions always do.

    None, NaN, pandas' NA and negative numbers mean that a node's label is not known, and a set that it is one
    of those. Learning sums over such labels, as `dalcrf.fit_latent` does.

    Args:
        regularization: λ, against a loss that is summed over nodes and edges. It is twice CRFsuite's c2.
        l1: λ₁, the factor of ‖w‖₁, which makes weights exactly 0. It is CRFsuite's c1. Named features that
            keep no weight leave the model.
        entropy: As in `dalcrf.fit`. None chooses one whose probabilities have no zeros: the exact CRF on
            chains, trees and narrow graphs, and `Shearer` on wide ones.
        pairwise: How edge weights are tied, as in `dalcrf.fit`.
        margin: The cost of a wrong label in training: a number, or [K, K] by (true, predicted) in the
            order of `classes_`.
        fit_intercept: Whether to give nodes a last feature that is always 1. It is regularised too.
        class_weight: A dict from labels to weights, or "balanced" for the inverse of their frequencies.
            `predict_proba` multiplies each node's marginals by them and normalises, `predict` chooses by
            those as under `method="marginal"`. The fit and all other probabilities stay as they are.
        ignore_label: The label of void nodes, such as 255. They are dropped, with their edges.
        constraints: "BIO", "IOB1", "BILOU", "IOBES", "BMES", or a list of the pairs of labels that an edge
            may have. They apply when predicting. Training labels that break them are refused.
        classes: All the labels, in the order that `classes_` is to have. Training need not see each one.
            A negative number is a class only if it is listed here.
        min_count: Keep only the named features that are not 0 in at least so many training tokens.
        latent: Whether to sum over the labels that are not known. False drops their nodes, with their edges.
        method: "map" predicts the best labelling, and "marginal" the allowed one with the greatest sum of
            marginals, which without `constraints` is each node's most likely label.
        slots: The most entries of each edge's table that learning keeps, as in `dalcrf.fit`. It needs
            `Gini`, which None then chooses.
        tolerance: Learning stops when gap ≤ tolerance · primal.
        max_epochs: The most passes over the training data.
        warm_start: Whether `fit` starts from the weights of the last fit, which may have had other examples,
            features and classes. It changes the time taken, and not the optimum.
        random_state: The seed of the solver's order of steps: an integer, a `RandomState` or None.
        progress: As in `dalcrf.fit`.
        n_jobs: The most threads that predict at once, which changes no answer. None and -1 take every core,
            or one inside a parallel search, and -2 all but one.

    Attributes:
        classes_: The labels, in the order of the model's.
        class_weight_: Their weights, or None.
        model_: The `dalcrf.Model`.
        certificate_: The fit's `status`, `converged`, `primal`, `dual`, `gap`, `epochs` and `history`.
            With missing labels they mean what they do in `dalcrf.fit_latent`. None after `from_weights`.
        vocabulary_: The row of each named feature in the node weights, or None if fitted on graphs.
        searches_pictures_: Whether `predict` runs `decode`'s search on wide pictures. `fit` sets it to False.
        spelling_: How the names in `vocabulary_` are spelled. "escaped" gives `{"w=a": "b"}` the name
            `w\\=a=b`. Taggers of file format 1 are "unescaped", and those fitted on an `ItemSequence` are
            "crfsuite", with a colon between key and value. After `from_weights` it may be "either".
        n_features_in_: The number of node features, without the intercept.

    Example:
        >>> sentences = [[{"word": "in"}, {"word": "new"}, {"word": "york"}], [{"word": "york"}]]
        >>> crf = CRFClassifier(constraints="BIO").fit(sentences, [["O", "B-LOC", "I-LOC"], ["B-LOC"]])
        >>> crf.predict([[{"word": "in"}, {"word": "york"}]])[0].tolist()
        ['O', 'B-LOC']
    """

    pairwise: str | Sequence[str] = "full"
    ignore_label: Any = None
    constraints: Any = None
    classes: Any = None
    min_count: int = 1
    n_jobs: int | None = None

    vocabulary_: dict[str, int] | None = field(init=False)
    spelling_ = "unescaped"  # Files of format 1 name no spelling.
    searches_pictures_ = True  # So files that lack this keep their predictions.

    def fit(self, X: Any, y: Any, *, sample_weight: Any = None, init: Any = None) -> Self:
        """Learn from a list of examples and a list of their labels. A fit that fails changes nothing.

        Args:
            sample_weight: For each example, one number or an array in the shape of its labels.
            init: Weights to start from, even from other examples: a `Model` of this fit's shapes, or a
                fitted `CRFClassifier`, whose features and classes are matched by name.
        """
        checked_jobs(self.n_jobs)
        examples = as_examples(X)
        labels = read_labels(y, examples, "y")
        class_array = find_classes(labels.values, labels.dtype, self.ignore_label, self.classes)
        classes = class_array.tolist()
        targets = node_targets(labels, examples, classes, self.ignore_label, "y")
        rows = np.concatenate(targets.codes)
        is_set = rows >= len(classes)
        codes = np.where(is_set, VOID, rows)
        if self.classes is None and VOID in rows:
            refuse_unnamed_outside(classes)

        weights = sample_weights(sample_weight, [*map(label_shapes, examples)])
        repeats = np.concatenate([*map(node_means, examples, weights)])
        by_class = (
            None if self.class_weight is None else class_weights(self.class_weight, classes, codes, repeats)
        )
        weight = repeats * (rows != IGNORED if self.latent else codes >= 0)
        if not weight[rows >= 0].any():
            raise ValueError(
                "No node has both a label and a weight above 0, so there is nothing to learn from."
            )

        min_count = as_count(self.min_count, "min_count", 1)
        vocabulary = None
        spelling = "escaped"
        if isinstance(examples[0], Sentence):
            vocabulary, spelling, features = learn_vocabulary(examples, min_count, repeats)
            graph = sentence_graph(examples, features)
        elif min_count > 1:
            raise ValueError("min_count drops named features, but a Graph's features have no names.")
        else:
            graph = batch(examples)
        refuse_non_finite(graph, weight > 0, examples)
        if self.constraints is not None:
            refuse_breaches(self.constraints, classes, graph, np.where(repeats > 0, codes, VOID))

        width = graph.node_features.shape[1]
        names = AxisNames(_feature_names(vocabulary, width), range(graph.num_edge_types), classes)
        allowed = targets.candidates[rows] if self.latent and is_set.any() else None
        self._learn(graph, codes, weight, names, init, allowed=allowed, pairwise=self.pairwise)
        if self.l1 and vocabulary is not None:  # Named features that keep no weight leave the model.
            node_weights = np.asarray(self.model_.node_weights)
            kept = node_weights[0].any(1)
            kept[width:] = True
            self.model_ = self.model_.replace(node_weights=node_weights.compress(kept, 1))
            vocabulary = positions(itertools.compress(vocabulary, kept))
            width = len(vocabulary)
        self.classes_ = class_array
        self.n_features_in_ = width
        self.vocabulary_ = vocabulary
        self.spelling_ = spelling
        self.searches_pictures_ = False
        self.class_weight_ = by_class
        return self

    @classmethod
    def from_weights(
        cls,
        state_features: Mapping[Any, float],
        transition_features: Mapping[Any, float],
        *,
        spelling: str | None = None,
        **options: Any,
    ) -> Self:
        """Build a tagger from sklearn-crfsuite's `state_features_` and `transition_features_`, or from ours.

        It takes the same feature dicts, and gives the same tags and marginals.

        Args:
            spelling: "crfsuite" for its weights, or our tagger's `spelling_`. By default the names decide,
                and where they cannot, a feature is looked up both ways.
            **options: The estimator's. Pass the tagger's `classes`: their order breaks ties, and CRFsuite
                lists no label that has no weight. With `fit_intercept=False`, "(intercept)" is a feature.

        Example:
            >>> crf = CRFClassifier.from_weights({("word:york", "B-LOC"): 2.0}, {("O", "B-LOC"): 1.0})
            >>> crf.predict([[{"word": "in"}, {"word": "york"}]])[0].tolist()
            ['O', 'B-LOC']
        """
        _check_weights(state_features, "state_features")
        _check_weights(transition_features, "transition_features")
        features = {feature for feature, _ in state_features}
        for feature in features:
            if not isinstance(feature, str):
                raise TypeError(f"A tagger's features are named by text, but state_features has {feature!r}.")
        crf = cls(fit_intercept=INTERCEPT in features).set_params(**options)
        intercept = [INTERCEPT] if crf.fit_intercept else []
        names = sorted(features.difference(intercept))
        used = {label for _, label in state_features}.union(*transition_features)
        crf.classes_ = find_classes(used, np.dtype(object), crf.ignore_label, crf.classes)
        classes = crf.classes_.tolist()
        require_classes(used, classes, "The weights")
        nodes = _as_matrix(state_features, names + intercept, classes)
        pairs = _as_matrix(transition_features, classes, classes)
        crf.model_ = Model(nodes[None], pairs[None, None], Exact() if crf.entropy is None else crf.entropy)
        crf.certificate_ = None
        # This undoes the escape in `_feature_names`.
        crf.vocabulary_ = positions(name.removeprefix("\\") if _is_reserved(name) else name for name in names)
        crf.n_features_in_ = len(names)
        crf.spelling_ = spelling_of(names, spelling)
        if isinstance(crf.class_weight, str):
            raise ValueError(
                "Weights do not say how frequent the classes are, so class_weight must be a dict."
            )
        if crf.class_weight is not None:
            crf.class_weight_ = listed_weights(crf.class_weight, classes)
        return crf

    @called_by("estimator")
    def predict(self, X: Any, *, known: Any = None, allowed: Any = None) -> np.ndarray:
        """Return an array of objects, with each example's array of labels. Any number takes bounded memory.

        Pictures that are too wide to solve exactly get `decode` without its search, unless they have factors
        or constraints. They warn only if the bound is more than 0.01 γ a pixel above their score.

        Args:
            known: Labels to hold fixed, in the form that `fit` takes. Nodes with no label are predicted.
            allowed: For each example, the labels that its nodes may take: booleans [nodes, K] in the order
                of `classes_`, or a list with a set of labels per node. None, for a node or a whole example,
                allows all.
        """
        tagging = Tagging(self, X, known, allowed)
        # scikit-learn's tools can join and index an array of objects, whatever the examples' sizes.
        return np.fromiter(map(self._labels, tagging.examples, tagging.codes()), object)

    @called_by("estimator")
    def predict_proba(self, X: Any, *, known: Any = None, allowed: Any = None) -> np.ndarray:
        """Return each example's marginals, with a last axis in the order of `classes_`. See `predict`.

        A graph that is too wide for a model's `Exact` gets those of `TreeReweighted`, with a warning.
        Messages on a wide graph aim for `infer`'s tolerance, and after 30 epochs accept one of 1e-3.
        """
        tagging = Tagging(self, X, known, allowed)
        return np.fromiter(map(shaped, tagging.examples, tagging.marginals()), object)

    def predict_top_k(
        self, X: Any, k: int, *, known: Any = None, allowed: Any = None
    ) -> list[list[tuple[np.ndarray, float]]]:
        """Return the `k` best labellings of each example, best first, or all if there are fewer.

        Each comes with its probability in the exact CRF that has the model's weights. Those add up to
        `predict_proba` if `entropy_` is `Exact`, or on chains and trees `TreeReweighted`. An example that is
        too wide for `Exact` is refused. See `predict`.

        Example:
            >>> crf = CRFClassifier().fit([[{"word": "in"}, {"word": "york"}]], [["O", "B-LOC"]])
            >>> [labels.tolist() for labels, _ in crf.predict_top_k([[{"word": "york"}]], 5)[0]]
            [['B-LOC'], ['O']]
        """
        tagging = Tagging(self, X, known, allowed)
        rankings = tagging.ranked(as_count(k, "k", 1))
        return [
            [(self._labels(example, codes), probability) for codes, probability in ranking]
            for example, ranking in zip(tagging.examples, rankings, strict=True)
        ]

    @called_by("estimator")
    def predict_spans(self, X: Any, *, known: Any = None, allowed: Any = None) -> list[list[Span]]:
        """Return, for each chain, the spans of its predicted tags as (start, stop, type, probability).

        Spans are read as `metrics.span_f1` reads them, and `stop` is past the last token. The probability is
        that of all the allowed taggings that have just this span, in the CRF of `predict_top_k`. Graphs are
        refused unless they are what `dalcrf.chain(features)` makes. See `predict`.

        Example:
            >>> crf = CRFClassifier.from_weights({("york", "B-LOC"): 2.0, ("in", "O"): 9.0}, {})
            >>> [(start, stop, name, probability)] = crf.predict_spans([[["in"], ["york"]]])[0]
            >>> start, stop, name, round(probability, 2)
            (1, 2, 'LOC', 0.88)
        """
        return [*Tagging(self, X, known, allowed).spans()]

    @called_by("estimator")
    def score_samples(self, X: Any, y: Any = None) -> np.ndarray:
        """Return log p(y | x) for each example, in the CRF of `predict_top_k` and under the `constraints`.

        It is exact, and refuses a graph that is too wide for `Exact`. Labels that are missing, ignored or
        given as sets are summed over. Labels that are not allowed give -inf.

        Args:
            y: The labels, in the form that `fit` takes. The default is the predicted ones, which is what
                a `Pipeline` or a search scores, since they pass no labels.

        Example:
            >>> crf = CRFClassifier.from_weights({}, {}, classes=["a", "b"])
            >>> np.exp(crf.score_samples([[{}, {}], [{}, {}]], [["a", "b"], ["a", None]])).round(2).tolist()
            [0.25, 0.5]
        """
        tagging = Tagging(self, X)
        examples = tagging.examples
        labels = self._true_labels(map(self._labels, examples, tagging.codes()) if y is None else y, examples)
        return tagging.log_probabilities(
            node_targets(labels, examples, self.classes_.tolist(), self.ignore_label, "y")
        )

    @called_by("estimator")
    def score(self, X: Any, y: Any, *, sample_weight: Any = None) -> float:
        """Return the share of labelled nodes, or pixels, that are predicted right. Any of a set is right."""
        tagging = Tagging(self, X)
        examples = tagging.examples
        classes = self.classes_.tolist()
        truths, candidates = encode(self._true_labels(y, examples), classes, self.ignore_label)
        weights = sample_weights(sample_weight, [*map(label_shapes, examples)])
        has_class: Any = candidates.any(1)
        right = among_classes = labelled = 0.0
        for example, truth, weight, guess in zip(examples, truths, weights, tagging.codes(), strict=True):
            guess = shaped_like(truth, example, guess)
            weight = shaped_like(truth, example, weight) * ((truth >= 0) & (guess >= 0))
            right += weight[candidates[truth, guess]].sum()
            among_classes += weight[has_class[truth]].sum()
            labelled += weight.sum()
        if not among_classes:
            raise ValueError(f"There is nothing to score: no node's label is among {classes}.")
        return float(right / labelled)

    @property
    def state_features_(self) -> dict[tuple[Any, Any], float]:
        """{(feature, label): weight}, without zeros. The intercept is the feature "(intercept)".

        A feature of that name gets a backslash before it.
        Features of graphs are named by their column: by its name if a data frame gave each its own, and
        otherwise by its number. With several node types they are (node type, column).
        """
        return _as_dict(*self._named_rows(None), self.classes_.tolist())

    @property
    def transition_features_(self) -> dict[tuple[Any, Any], float]:
        """{(label, next label): weight}, if all edges have one table. A label with only zeros lists one."""
        weights = np.asarray(self.model_.edge_weights)
        if weights.shape[:2] != (1, 1):
            raise AttributeError(
                "Each edge type and feature has its own table here: see model_.edge_weights."
            )
        table = weights[0, 0]
        classes = self.classes_.tolist()
        unused = itertools.compress(classes, ~(table.any(0) | table.any(1)))
        return _as_dict(table, classes, classes) | {(label, label): 0.0 for label in unused}

    def top_features(self, n: int = 10) -> dict[Any, list[tuple[Any, float]]]:
        """Return, for each class, the `n` node features that speak for it most, each with its weight.

        They are named as in `state_features_`. The intercept is left out.

        Example:
            >>> crf = CRFClassifier().fit([[{"word": "in"}, {"word": "york"}]], [["O", "B-LOC"]])
            >>> [name for name, weight in crf.top_features(1)["B-LOC"]]
            ['word=york']
        """
        check_is_fitted(self)
        weights, names = self._named_rows(self.n_features_in_)
        n = as_count(n, "n", 0)
        return {
            label: [(names[row], float(column[row])) for row in np.argsort(-column, kind="stable")[:n]]
            for label, column in zip(self.classes_.tolist(), weights.T, strict=True)
        }

    def _true_labels(self, y: Any, examples: list[Example]) -> IndexedLabels:
        """Read the labels to score, and refuse those that could be read two ways."""
        labels = read_labels(y, examples, "y")
        if self.classes is None:
            refuse_negative_classes(labels.values, self.ignore_label)
        refuse_doubtful(labels.values, self.ignore_label, self.classes_.tolist())
        return labels

    def _axis_names(self) -> AxisNames:
        features = _feature_names(self.vocabulary_, self.n_features_in_)
        return AxisNames(features, range(len(self.model_.edge_weights)), self.classes_.tolist())

    def _named_rows(self, width: int | None) -> tuple[np.ndarray, Sequence[Any]]:
        """Return the weights of the first features, with one node type below another, and each row's name."""
        weights = np.asarray(self.model_.node_weights)[:, :width]
        count = self.n_features_in_
        columns = positions(node_columns(self.model_)[:count])
        has_names = len(columns) == count > 0
        names = _feature_names(columns if has_names else self.vocabulary_, count)[: weights.shape[1]]
        if len(weights) > 1:
            names = [*itertools.product(range(len(weights)), names)]
        return np.concatenate(weights), names

    def _labels(self, example: Example, codes: np.ndarray) -> np.ndarray:
        """Look codes up. Padding gets `ignore_label`, or else -1 or -100 among numbers, or else None."""
        classes = self.classes_
        if (codes == VOID).any():
            numeric = classes.dtype.kind in "iuf"
            void = self.ignore_label
            if void is None and numeric:
                void = next((mark for mark in (VOID, NO_LABEL) if mark not in classes), None)
            both_text = classes.dtype.kind == "U" and isinstance(void, str)
            both_numbers = numeric and isinstance(void, numbers.Real)
            choices = [*classes.tolist(), void]
            classes = np.array(choices) if both_text or both_numbers else np.fromiter(choices, object)
        return shaped(example, classes[codes])


def _feature_names(vocabulary: dict[str, int] | None, width: int) -> list[Any]:
    """Name the rows of the node weights. A feature that could be taken for the intercept gets a backslash."""
    if vocabulary is None:
        return [*range(width), INTERCEPT]
    names = sorted(vocabulary, key=vocabulary.__getitem__)
    return [f"\\{name}" if _is_reserved(name) else name for name in names] + [INTERCEPT]


def _is_reserved(name: str) -> bool:
    """Say whether a feature's name is the intercept's, after any number of backslashes."""
    return name.lstrip("\\") == INTERCEPT


def _check_weights(weights: Any, name: str) -> None:
    """Raise unless this is a dict from pairs to finite numbers."""
    if not isinstance(weights, Mapping) or any(type(key) is not tuple or len(key) != 2 for key in weights):
        raise TypeError(f"{name} must be a dict from pairs to weights, as sklearn-crfsuite's {name}_ is.")
    finite = np.isfinite(np.array([*weights.values()], float))
    if not finite.all():
        raise ValueError(f"{name} must be finite, but {[*weights][finite.argmin()]!r} is not.")


def _as_dict(weights: np.ndarray, rows: Sequence[Any], columns: list[Any]) -> dict[tuple[Any, Any], float]:
    """Return {(row, column): weight} for the weights of a matrix that are not 0."""
    places = zip(*np.array(weights.nonzero()).tolist(), strict=True)
    return {(rows[row], columns[column]): weights.item(row, column) for row, column in places}


def _as_matrix(weights: Mapping[Any, float], rows: list[Any], columns: list[Any]) -> np.ndarray:
    """Undo `_as_dict`."""
    row_of = positions(rows)
    column_of = positions(columns)
    matrix = np.zeros((len(rows), len(columns)))
    for (row, column), weight in weights.items():
        matrix[row_of[row], column_of[column]] = weight
    return matrix
