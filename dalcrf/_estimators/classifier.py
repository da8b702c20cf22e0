"""A scikit-learn estimator for sequences, images and other graphs."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dalcrf._api.checks import as_count
from dalcrf._api.predict import checked_method
from dalcrf._data.environment import called_by
from dalcrf._data.graph import Graph, batch
from dalcrf._data.shapes import public
from dalcrf._estimators.class_weights import class_weights
from dalcrf._estimators.classes import as_classes, find_classes, refuse_unnamed_outside, require_classes
from dalcrf._estimators.constraints import Constraints, refuse_breaches
from dalcrf._estimators.estimator import Estimator, with_intercept
from dalcrf._estimators.examples import (
    Example,
    as_examples,
    non_finite,
    refuse_non_finite,
    sentence_graph,
    shaped,
)
from dalcrf._estimators.features import Sentence, Vocabulary, spelling_of
from dalcrf._estimators.labels import VOID, refuse_doubtful, refuse_negative_classes
from dalcrf._estimators.named_weights import (
    INTERCEPT,
    Axes,
    as_dict,
    as_feature,
    as_matrix,
    as_row,
    check_pairs,
)
from dalcrf._estimators.tagging import Tagging
from dalcrf._estimators.targets import (
    IGNORED,
    Targets,
    allowed_labels,
    labels_in_use,
    node_means,
    read_labels,
    sample_weights,
)
from dalcrf._method.entropies import Exact
from dalcrf._method.entropy import Entropy
from dalcrf._method.model import Model


@public()
class CRFClassifier(Estimator):
    """Label every node of each example: the tokens of sentences, the pixels of images, or any graph's nodes.

    An example is a `Graph`, or a sentence as sklearn-crfsuite takes it: a list with a dict of features per
    token, whose values are numbers, booleans, text, vectors, lists of text or nested dicts. A sentence is a
    chain; `(tokens, edges)` puts its tokens on any other graph. Features that training never saw are
    ignored. An example's labels are a list or array of any one type. For `dalcrf.grid` and
    `dalcrf.image.region_graph` they may have the image's shape, and predictions always do.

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
            those as under `method="marginal"`, and the fit and `predict_top_k` stay as they are.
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

    Attributes:
        classes_: The labels, in the order of the model's.
        class_weight_: Their weights, or None.
        model_: The `dalcrf.Model`.
        certificate_: The fit's `status`, `converged`, `primal`, `dual`, `gap`, `epochs` and `history`.
            With missing labels they mean what they do in `dalcrf.fit_latent`. None after `from_weights`.
        vocabulary_: The row of each named feature in the node weights, or None if fitted on graphs.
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

    vocabulary_: dict[str, int] | None

    # Defaults for pickles and files that are older than these attributes.
    classes: Any = None
    min_count: int = 1
    spelling_: str = "unescaped"

    def __init__(
        self,
        *,
        regularization: float = 1.0,
        l1: float = 0.0,
        entropy: Entropy | None = None,
        pairwise: str | Sequence[str] = "full",
        margin: Any = 0.0,
        fit_intercept: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        ignore_label: Any = None,
        constraints: Any = None,
        classes: Any = None,
        min_count: int = 1,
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
        self.l1 = l1
        self.entropy = entropy
        self.pairwise = pairwise
        self.margin = margin
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.ignore_label = ignore_label
        self.constraints = constraints
        self.classes = classes
        self.min_count = min_count
        self.latent = latent
        self.method = method
        self.slots = slots
        self.tolerance = tolerance
        self.max_epochs = max_epochs
        self.warm_start = warm_start
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, y: Any, *, sample_weight: Any = None, init: Any = None) -> Self:
        """Learn from a list of examples and a list of their labels. A fit that fails changes nothing.

        Args:
            sample_weight: For each example, one number or an array in the shape of its labels.
            init: Weights to start from, even from other examples: a `Model` of this fit's shapes, or a
                fitted `CRFClassifier`, whose features and classes are matched by name.
        """
        examples = as_examples(X)
        labels = read_labels(y, examples, "y")
        classes = find_classes(labels_in_use(labels, examples), labels.dtype, self.ignore_label, self.classes)
        targets = Targets.of_nodes(labels, examples, classes, self.ignore_label, "y")
        rows = np.concatenate(targets.codes)
        codes = np.where(rows < len(classes), rows, VOID)
        repeats = np.concatenate([*map(node_means, examples, sample_weights(sample_weight, examples))])
        if self.classes is None and (rows == VOID).any():
            refuse_unnamed_outside(classes)
        by_class = (
            None if self.class_weight is None else class_weights(self.class_weight, classes, codes, repeats)
        )
        weight = repeats * (rows != IGNORED if self.latent else codes >= 0)
        if not weight[rows >= 0].any():
            raise ValueError(
                "No node has both a label and a weight above 0, so there is nothing to learn from."
            )
        graph, vocabulary = self._training_graph(examples, repeats)
        refuse_non_finite(non_finite(graph) & (weight > 0), examples)
        if self.constraints is not None:
            edges = np.asarray(graph.edges)
            trained = np.where(repeats > 0, codes, VOID)
            refuse_breaches(self.constraints, classes, edges, np.asarray(graph.node_mask), trained)

        columns, spelling = vocabulary or (None, "escaped")
        width = graph.node_features.shape[1]
        axes = Axes(
            range(graph.num_node_types),
            _feature_names(columns, width) + [INTERCEPT] * bool(self.fit_intercept),
            range(graph.num_edge_types),
            range(graph.edge_features.shape[1]),
            classes.tolist(),
        )
        allowed = targets.candidates[rows] if self.latent and (rows >= len(classes)).any() else None
        options = {"allowed": allowed, "pairwise": self.pairwise, "init": self._start(init, axes)}
        graph = with_intercept(graph) if self.fit_intercept else graph
        self._learn(graph, codes, weight, len(classes), **options)
        self.classes_ = classes
        self.n_features_in_ = width
        self.vocabulary_ = columns
        self.spelling_ = spelling
        self.class_weight_ = by_class
        if self.l1:
            self._drop_unused_features()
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
        check_pairs(state_features, "state_features")
        check_pairs(transition_features, "transition_features")
        features = {feature for feature, _ in state_features}
        if others := [feature for feature in features if not isinstance(feature, str)]:
            raise TypeError(f"A tagger's features are named by text, but state_features has {others[0]!r}.")
        crf = cls(fit_intercept=INTERCEPT in features).set_params(**options)
        intercept = [INTERCEPT] * bool(crf.fit_intercept)
        names = sorted(features.difference(intercept))
        used = {label for _, label in state_features}.union(*transition_features)
        crf.classes_ = find_classes(list(used), np.dtype(object), crf.ignore_label, crf.classes)
        require_classes(used, crf.classes_, "The weights")
        labels = crf.classes_.tolist()
        nodes = as_matrix(state_features, names + intercept, labels, "state_features")
        pairs = as_matrix(transition_features, labels, labels, "transition_features")
        entropy = Exact() if crf.entropy is None else crf.entropy
        crf.model_ = Model(nodes[None], pairs[None, None], entropy)
        crf.certificate_ = None
        crf.vocabulary_ = dict(zip(map(as_feature, names), itertools.count()))
        crf.n_features_in_ = len(names)
        crf.spelling_ = spelling_of(names, spelling)
        if isinstance(crf.class_weight, str):
            raise ValueError(
                "Weights do not say how frequent the classes are, so class_weight must be a dict."
            )
        if crf.class_weight is not None:
            crf.class_weight_ = class_weights(crf.class_weight, crf.classes_, np.zeros(0, int), np.zeros(0))
        return crf

    @called_by("estimator")
    def predict(self, X: Any, *, known: Any = None, allowed: Any = None) -> np.ndarray:
        """Return an array of objects, with each example's array of labels. Any number takes bounded memory.

        Args:
            known: Labels to hold fixed, in the form that `fit` takes. Nodes with no label are predicted.
            allowed: For each example, the labels that its nodes may take: booleans [nodes, K] in the order
                of `classes_`, or a list with a set of labels per node. None, for a node or a whole example,
                allows all.
        """
        tagging = self._tagging(X, known, allowed)
        return _ragged(map(self._labels, tagging.examples, self._codes(tagging)))

    @called_by("estimator")
    def predict_proba(self, X: Any, *, known: Any = None, allowed: Any = None) -> np.ndarray:
        """Return each example's marginals, with a last axis in the order of `classes_`. See `predict`.

        A graph that is too wide for a model's `Exact` gets those of `TreeReweighted`, with a warning.
        Messages on a wide graph aim for `infer`'s tolerance, and after 30 epochs accept one of 1e-3.
        """
        tagging = self._tagging(X, known, allowed)
        return _ragged(map(shaped, tagging.examples, tagging.marginals()))

    def predict_top_k(
        self, X: Any, k: int, *, known: Any = None, allowed: Any = None
    ) -> list[list[tuple[np.ndarray, float]]]:
        """Return the `k` best labellings of each chain or tree, best first, or all if there are fewer.

        Each comes with its probability in the exact CRF that has the model's weights. Those add up to
        `predict_proba` if `entropy_` is `Exact` or `TreeReweighted`. Examples with loops are refused. See
        `predict`.

        Example:
            >>> crf = CRFClassifier().fit([[{"word": "in"}, {"word": "york"}]], [["O", "B-LOC"]])
            >>> [labels.tolist() for labels, chance in crf.predict_top_k([[{"word": "york"}]], 5)[0]]
            [['B-LOC'], ['O']]
        """
        tagging = self._tagging(X, known, allowed)
        k = as_count(k, "k", 1)
        return [
            [(self._labels(example, codes), value) for codes, value in tagging.ranked(number, k)]
            for number, example in enumerate(tagging.examples)
        ]

    @called_by("estimator")
    def score(self, X: Any, y: Any, *, sample_weight: Any = None) -> float:
        """Return the share of labelled nodes, or pixels, that are predicted right. Any of a set is right."""
        tagging = self._tagging(X)
        examples = tagging.examples
        classes = self.classes_.tolist()
        labels = read_labels(y, examples, "y")
        values = labels_in_use(labels, examples)
        if self.classes is None:
            refuse_negative_classes(values, self.ignore_label)
        refuse_doubtful(values, self.ignore_label, classes)
        truths, candidates = Targets.of(labels, self.classes_, self.ignore_label)
        weights = sample_weights(sample_weight, examples)
        familiar = np.asarray(candidates.any(1))
        totals = np.zeros(3)
        for example, *parts in zip(examples, truths, weights, self._codes(tagging), strict=True):
            if parts[0].ndim == 1:
                truth = parts[0]
                weight = node_means(example, parts[1])
                guess = parts[2]
            else:
                truth, weight, guess = (shaped(example, part) if part.ndim == 1 else part for part in parts)
            weight = weight * ((truth >= 0) & (guess >= 0))
            totals += weight[candidates[truth, guess]].sum(), weight[familiar[truth]].sum(), weight.sum()
        right, among_classes, labelled = totals
        if not among_classes:
            raise ValueError(f"There is nothing to score: no node's label is among {classes}.")
        return float(right / labelled)

    @property
    def state_features_(self) -> dict[tuple[Any, Any], float]:
        """{(feature, label): weight}, without zeros. The intercept is the feature "(intercept)".

        A feature of that name gets a backslash before it.
        Features of graphs are named by their column, or by (node type, column) if there are several types.
        """
        weights = np.asarray(self.model_.node_weights)
        return as_dict(np.concatenate(weights), self._row_names(weights), self.classes_.tolist())

    @property
    def transition_features_(self) -> dict[tuple[Any, Any], float]:
        """{(label, next label): weight}, if all edges have one table. A label with only zeros lists one."""
        weights = np.asarray(self.model_.edge_weights)
        labels = self.classes_.tolist()
        if weights.shape[:2] != (1, 1):
            raise AttributeError(
                "Each edge type and feature has its own table here: see model_.edge_weights."
            )
        unused = itertools.compress(labels, ~(weights[0, 0].any(0) | weights[0, 0].any(1)))
        return as_dict(weights[0, 0], labels, labels) | {(label, label): 0.0 for label in unused}

    def top_features(self, n: int = 10) -> dict[Any, list[tuple[Any, float]]]:
        """Return, for each class, the `n` node features that speak for it most, each with its weight.

        They are named as in `state_features_`. The intercept is left out.

        Example:
            >>> crf = CRFClassifier().fit([[{"word": "in"}, {"word": "york"}]], [["O", "B-LOC"]])
            >>> [name for name, weight in crf.top_features(1)["B-LOC"]]
            ['word=york']
        """
        check_is_fitted(self)
        weights = np.asarray(self.model_.node_weights)[:, : self.n_features_in_]
        names = self._row_names(weights)
        n = as_count(n, "n", 0)
        return {
            label: [(names[row], float(own[row])) for row in np.argsort(-own, kind="stable")[:n]]
            for label, own in zip(self.classes_.tolist(), np.concatenate(weights).T, strict=True)
        }

    def _axes(self) -> Axes:
        node_types, width, _ = self.model_.node_weights.shape
        edge_types, edge_width, *_ = self.model_.edge_weights.shape
        features = [*_feature_names(self.vocabulary_, self.n_features_in_), INTERCEPT][:width]
        return Axes(range(node_types), features, range(edge_types), range(edge_width), self.classes_.tolist())

    def _row_names(self, weights: np.ndarray) -> list[Any]:
        """Name the rows of [types, first features, K]."""
        features = list(self._axes().node_features[: weights.shape[1]])
        return features if len(weights) == 1 else list(itertools.product(range(len(weights)), features))

    def _training_graph(
        self, examples: list[Example], repeats: np.ndarray
    ) -> tuple[Graph, Vocabulary | None]:
        min_count = as_count(self.min_count, "min_count", 1)
        if isinstance(examples[0], Sentence):
            vocabulary, rows = Vocabulary.learn(examples, min_count, repeats)
            return sentence_graph(examples, rows), vocabulary
        if min_count > 1:
            raise ValueError("min_count drops named features, but a Graph's features have no names.")
        return batch(examples), None

    def _drop_unused_features(self) -> None:
        if self.vocabulary_ is not None:
            weights = np.asarray(self.model_.node_weights)
            kept = weights[0].any(1) | (np.arange(weights.shape[1]) >= self.n_features_in_)
            self.vocabulary_ = dict(zip(itertools.compress(self.vocabulary_, kept), itertools.count()))
            self.model_ = self.model_.replace(node_weights=weights.compress(kept, 1))
            self.n_features_in_ = len(self.vocabulary_)

    def _tagging(self, X: Any, known: Any = None, allowed: Any = None) -> Tagging:
        if not self.__sklearn_is_fitted__():  # scikit-learn's own check is a tenth of a sentence's time.
            check_is_fitted(self)
        examples = as_examples(X)
        columns = self.vocabulary_
        classes = self.classes_
        if examples and isinstance(examples[0], Graph) != (columns is None):
            kind = "graphs" if columns is None else "lists of feature dicts"
            raise TypeError(f"This CRFClassifier was fitted on {kind}, so it predicts only those.")
        if known is not None:
            labels = read_labels(known, examples, "known")
            known = Targets.of_nodes(labels, examples, classes, self.ignore_label, "known")
        return Tagging(
            model=self.model_,
            width=self.n_features_in_,
            vocabulary=None if columns is None else Vocabulary(columns, self.spelling_),
            class_weight=self.class_weight_,
            options={"key": self._key()},
            examples=examples,
            known=known,
            allowed=None if allowed is None else allowed_labels(allowed, examples, classes),
            rules=None if self.constraints is None else Constraints.of(self.constraints, classes),
        )

    def _codes(self, tagging: Tagging) -> Iterator[np.ndarray]:
        jointly = checked_method(self.method) == "map" and self.class_weight_ is None
        return tagging.best() if jointly else tagging.most_likely()

    def _labels(self, example: Example, codes: np.ndarray) -> np.ndarray:
        return shaped(example, as_classes(codes, self.classes_, self.ignore_label))


def _feature_names(vocabulary: dict[str, int] | None, width: int) -> list[Any]:
    return (
        list(range(width))
        if vocabulary is None
        else [*map(as_row, sorted(vocabulary, key=vocabulary.__getitem__))]
    )


def _ragged(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return an array of objects, which scikit-learn's tools can join and index whatever the sizes."""
    return np.fromiter(arrays, object)
