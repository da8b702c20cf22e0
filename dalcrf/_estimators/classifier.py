"""A scikit-learn estimator for sequences, images and other graphs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import check_is_fitted

from dalcrf._api.checks import as_count
from dalcrf._api.decode import decode
from dalcrf._api.infer import infer
from dalcrf._api.labellings import top_k
from dalcrf._api.predict import hold, solver_scores
from dalcrf._data.arrays import float_type
from dalcrf._data.graph import Graph, batch
from dalcrf._data.notices import warn
from dalcrf._data.public import public
from dalcrf._estimators import labels as coding
from dalcrf._estimators.constraints import Constraints
from dalcrf._estimators.estimator import Estimator, also_named, chunks, with_intercept
from dalcrf._estimators.examples import (
    Example,
    are_chains,
    as_examples,
    length,
    non_finite,
    refuse_non_finite,
    sentence_edges,
    sentence_graph,
    shaped,
    size,
)
from dalcrf._estimators.features import Sentence, Vocabulary
from dalcrf._estimators.warm_start import INTERCEPT, Axes
from dalcrf._method.entropies import Gini, TreeReweighted
from dalcrf._method.entropy import Entropy
from dalcrf._runtime.status import Status
from dalcrf._trees.one_chain import sum_over_chain
from dalcrf._trees.viterbi import best_on_chains


class _Chunk(NamedTuple):
    """The scores of a run of examples, with -inf for all that is ruled out."""

    numbers: slice
    examples: list[Example]
    nodes: np.ndarray
    pairs: np.ndarray
    edges: np.ndarray
    mask: np.ndarray

    def split(self, rows: Any) -> list[np.ndarray]:
        """Cut a row per node into an array per example."""
        rows, ends = np.array(rows), [0, *itertools.accumulate(map(length, self.examples))]
        return [rows[start:end] for start, end in itertools.pairwise(ends)]

    def require_feasible(self, feasible: Any) -> None:
        if not feasible:
            raise ValueError(
                f"No labelling of examples {self.numbers.start} to {self.numbers.stop - 1} meets the "
                "constraints, the known and allowed labels and the offsets all at once."
            )


@public()
class CRFClassifier(Estimator):
    """Label every node of each example: the tokens of sentences, the pixels of images, or any graph's nodes.

    An example is a `Graph`, or a sentence as sklearn-crfsuite takes it: a list with a dict of features per
    token, whose values are numbers, booleans, text, vectors, lists of text or nested dicts. A sentence is a
    chain; `(tokens, edges)` puts its tokens on any other graph. Features that training never saw are
    ignored. An example's labels are a list or array of any one type. For `dalcrf.grid` and
    `dalcrf.image.region_graph` they may have the image's shape, and predictions always do. None, NaN,
    pandas' NA, negative numbers and `ignore_label` all mean that a node has no label.

    Every method also takes the examples as `X=`, and the labels as `y=`.

    Args:
        regularization: λ, against a loss that is summed over nodes and edges.
        entropy: As in `dalcrf.fit`. On chains and trees, `TreeReweighted()` is the exact CRF, with true
            probabilities. Those of the default have exact zeros.
        pairwise: How edge weights are tied, as in `dalcrf.fit`.
        margin: The cost of a wrong label in training: a number, or [K, K] by (true, predicted) in the
            order of `classes_`.
        fit_intercept: Whether to give nodes a last feature that is always 1. It is regularised too.
        class_weight: A dict from labels to weights, or "balanced" for the inverse of their frequencies.
        ignore_label: The label of void nodes, such as 255.
        constraints: "BIO", "BILOU", "IOBES", or a list of the pairs of labels that an edge may have. They
            apply when predicting.
        classes: All the labels, in the order that `classes_` is to have. Training need not see each one.
        min_count: Keep only the named features that are not 0 in at least so many training tokens.
        latent: Whether to keep unlabelled nodes as latent variables, by `dalcrf.fit_latent`, instead of
            dropping them with their edges. The certificate then covers the last convex step alone.
        method: "map" predicts the best labelling. "marginal" predicts each node's most likely label, and
            so may break `constraints`.
        slots: The most entries of each edge's table that learning keeps, as in `dalcrf.fit`.
        tolerance: Learning stops when gap ≤ tolerance · primal.
        max_epochs: The most passes over the training data.
        warm_start: Whether `fit` starts from the weights of the last fit, which may have had other examples,
            features and classes. It changes the time taken, and not the optimum.
        random_state: The seed of the solver's order of steps: an integer, a `RandomState` or None.
        progress: As in `dalcrf.fit`.

    Attributes:
        classes_: The labels, in the order of the model's.
        model_: The `dalcrf.Model`.
        certificate_: The fit's `status`, `converged`, `primal`, `dual`, `gap`, `epochs` and `history`.
        vocabulary_: The row of each named feature in the node weights, or None if fitted on graphs.
        spelling_: How the names in `vocabulary_` are spelled. "escaped" gives `{"w=a": "b"}` the name
            `w\\=a=b`. Taggers of file format 1 are "unescaped", and those fitted on an `ItemSequence` are
            "crfsuite", with a colon between key and value.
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

    # scikit-learn takes any argument that is not named X or y for metadata to route.
    __metadata_request__fit = __metadata_request__score = {"examples": UNUSED, "labels": UNUSED}
    __metadata_request__predict = __metadata_request__predict_proba = {"examples": UNUSED}

    def __init__(
        self,
        *,
        regularization: float = 1.0,
        entropy: Entropy = Gini(1.0),
        pairwise: str | Sequence[str] = "full",
        margin: Any = 0.0,
        fit_intercept: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        ignore_label: Any = None,
        constraints: Any = None,
        classes: Any = None,
        min_count: int = 1,
        latent: bool = False,
        method: str = "map",
        slots: int | None = None,
        tolerance: float = 1e-3,
        max_epochs: int = 1000,
        warm_start: bool = False,
        random_state: int | np.random.RandomState | None = 0,
        progress: bool | None = None,
    ) -> None:
        self.regularization = regularization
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

    @also_named(X="examples", y="labels")
    def fit(self, examples: Any, labels: Any, *, sample_weight: Any = None, init: Any = None) -> Self:
        """Learn from a list of examples and a list of their labels.

        Args:
            sample_weight: For each example, one number or an array in the shape of its labels.
            init: Weights to start from, even from other examples: a `Model` of this fit's shapes, or a
                fitted `CRFClassifier`, whose features and classes are matched by name.
        """
        examples = as_examples(examples)
        labels = coding.per_example(labels, examples, "labels")
        classes = coding.find_classes(labels, examples, self.ignore_label, self.classes)
        codes = np.concatenate(coding.node_codes(labels, examples, classes, self.ignore_label))
        weight = np.concatenate(
            [*map(coding.node_means, examples, coding.sample_weights(sample_weight, examples))]
        )
        weight = weight * coding.class_weights(self.class_weight, classes, codes)
        if not weight[codes >= 0].any():
            raise ValueError("Every labelled node has a weight of 0, so there is nothing to learn from.")
        graph, vocabulary = self._training_graph(examples)
        mask = np.asarray(graph.node_mask)
        refuse_non_finite(non_finite(graph) & (weight > 0) & (mask if self.latent else codes >= 0), examples)
        if self.constraints is not None:
            rules = Constraints.of(self.constraints, classes)
            if count := rules.count_breaches(np.asarray(graph.edges), mask, codes):
                warn(f"The training labels break the constraints in {count:,} places. Predictions will not.")

        columns, spelling = vocabulary or (None, "escaped")
        width = graph.node_features.shape[1]
        axes = Axes(
            range(graph.num_node_types),
            _feature_names(columns, width) + [INTERCEPT] * bool(self.fit_intercept),
            range(graph.num_edge_types),
            range(graph.edge_features.shape[1]),
            classes.tolist(),
        )
        options = {"num_labels": len(classes), "pairwise": self.pairwise, "sample_weight": weight}
        graph = with_intercept(graph) if self.fit_intercept else graph
        self._learn(graph, codes, init=self._start(init, axes), **options)
        self.classes_, self.n_features_in_ = classes, width
        self.vocabulary_, self.spelling_ = columns, spelling
        return self

    @also_named(X="examples")
    def predict(self, examples: Any, *, known: Any = None, allowed: Any = None) -> list[np.ndarray]:
        """Return an array of labels for each example. Any number of examples takes bounded memory.

        Args:
            known: Labels to hold fixed, in the form that `fit` takes. Nodes with no label are predicted.
            allowed: For each example, the labels that its nodes may take: booleans [nodes, K] in the order
                of `classes_`, or a list with a set of labels per node. None, for a node or a whole example,
                allows all.
        """
        examples = as_examples(examples)
        codes = self._codes(examples, known, allowed)
        return [self._labels(example, own) for example, own in zip(examples, codes, strict=True)]

    @also_named(X="examples")
    def predict_proba(self, examples: Any, *, known: Any = None, allowed: Any = None) -> list[np.ndarray]:
        """Return each example's marginals, with a last axis in the order of `classes_`. See `predict`."""
        examples = as_examples(examples)
        tables = (table for part in self._chunks(examples, known, allowed) for table in self._marginals(part))
        return [shaped(example, table) for example, table in zip(examples, tables, strict=True)]

    @also_named(X="examples")
    def predict_top_k(
        self, examples: Any, k: int, *, known: Any = None, allowed: Any = None
    ) -> list[list[tuple[np.ndarray, float]]]:
        """Return the `k` best labellings of each chain or tree, best first, or all if there are fewer.

        Each comes with its probability if the entropy is `TreeReweighted`, and otherwise with its score.
        Examples with loops are refused. See `predict`.

        Example:
            >>> crf = CRFClassifier().fit([[{"word": "in"}, {"word": "york"}]], [["O", "B-LOC"]])
            >>> [labels.tolist() for labels, score in crf.predict_top_k([[{"word": "york"}]], 5)[0]]
            [['B-LOC'], ['O']]
        """
        examples, k = as_examples(examples), as_count(k, "k", 1)
        return [self._ranked(chunk, k) for chunk in self._chunks(examples, known, allowed, singly=True)]

    def top_features(self, n: int = 10) -> dict[Any, list[tuple[Any, float]]]:
        """Return, for each class, the `n` node features that speak for it most, each with its weight.

        Features of graphs are named by their column, or by (node type, column) if there are several types.
        The intercept is left out.

        Example:
            >>> crf = CRFClassifier().fit([[{"word": "in"}, {"word": "york"}]], [["O", "B-LOC"]])
            >>> [name for name, weight in crf.top_features(1)["B-LOC"]]
            ['word=york']
        """
        check_is_fitted(self)
        weights = np.asarray(self.model_.node_weights)[:, : self.n_features_in_]
        names = _feature_names(self.vocabulary_, self.n_features_in_)
        if len(weights) > 1:
            names = list(np.ndindex(weights.shape[:2]))
        n = as_count(n, "n", 0)
        return {
            label: [(names[row], float(own[row])) for row in np.argsort(-own, kind="stable")[:n]]
            for label, own in zip(self.classes_.tolist(), np.concatenate(weights).T, strict=True)
        }

    @also_named(X="examples", y="labels")
    def score(self, examples: Any, labels: Any, *, sample_weight: Any = None) -> float:
        """Return the share of labelled nodes, or of labelled pixels, that are predicted right."""
        examples = as_examples(examples)
        truths = coding.per_example(labels, examples, "labels")
        coding.warn_if_misread(truths, self.ignore_label)
        weights, totals = coding.sample_weights(sample_weight, examples), np.zeros(3)
        for example, truth, weight, guess in zip(
            examples, truths, weights, self._codes(examples), strict=True
        ):
            parts = coding.encode(truth, self.classes_, self.ignore_label), weight, guess
            if truth.ndim == 1:
                truth, weight, guess = parts[0], coding.node_means(example, weight), guess
            else:
                truth, weight, guess = (shaped(example, part) if part.ndim == 1 else part for part in parts)
            weight = weight * ((truth >= 0) & (guess >= 0))
            totals += weight[truth == guess].sum(), weight[truth < len(self.classes_)].sum(), weight.sum()
        right, familiar, labelled = totals
        if not familiar:
            raise ValueError(f"There is nothing to score: no node's label is among {self.classes_.tolist()}.")
        return float(right / labelled)

    def _axes(self) -> Axes:
        (node_types, width, _), (edge_types, edge_width, *_) = (
            self.model_.node_weights.shape,
            self.model_.edge_weights.shape,
        )
        features = [*_feature_names(self.vocabulary_, self.n_features_in_), INTERCEPT][:width]
        return Axes(range(node_types), features, range(edge_types), range(edge_width), self.classes_.tolist())

    def _training_graph(self, examples: list[Example]) -> tuple[Graph, Vocabulary | None]:
        min_count = as_count(self.min_count, "min_count", 1)
        if isinstance(examples[0], Sentence):
            vocabulary, rows = Vocabulary.learn(examples, min_count)
            return sentence_graph(examples, rows), vocabulary
        if min_count > 1:
            raise ValueError("min_count drops named features, but a Graph's features have no names.")
        return batch(examples), None

    def _labels(self, example: Example, codes: np.ndarray) -> np.ndarray:
        return shaped(example, coding.decode(codes, self.classes_, self.ignore_label))

    def _codes(self, examples: list[Example], known: Any = None, allowed: Any = None) -> Iterator[np.ndarray]:
        self._check_method()
        tables = self.method != "map" or not are_chains(examples)
        for chunk in self._chunks(examples, known, allowed, tables=tables):
            if self.method == "map":
                yield from self._best(chunk)
            else:
                for table in self._marginals(chunk):
                    yield np.where(table.any(axis=1), table.argmax(axis=1), coding.VOID)

    def _best(self, chunk: _Chunk) -> list[np.ndarray]:
        if not len(chunk.nodes):
            return chunk.split(np.zeros(0, int))
        if are_chains(chunk.examples):
            labels = best_on_chains(chunk.nodes, chunk.pairs, np.array([*map(length, chunk.examples)]))
            score = (
                chunk.nodes[np.arange(len(labels)), labels].sum() + chunk.pairs[*labels[chunk.edges].T].sum()
            )
            chunk.require_feasible(score > -np.inf)
            return chunk.split(labels)
        best = decode(chunk.nodes, chunk.pairs, chunk.edges, node_mask=chunk.mask, key=self._key())
        chunk.require_feasible(best.status != Status.INFEASIBLE)
        return chunk.split(best.labels)

    def _marginals(self, chunk: _Chunk) -> list[np.ndarray]:
        if not len(chunk.nodes):
            return chunk.split(chunk.nodes)
        return chunk.split(self._infer(chunk)[0])

    def _infer(self, chunk: _Chunk) -> tuple[Any, float]:
        """Return the marginals and their value."""
        entropy = self.model_.entropy
        one_chain = len(chunk.examples) == 1 and are_chains(chunk.examples) and len(chunk.nodes)
        if one_chain and isinstance(entropy, TreeReweighted):
            nodes, value = sum_over_chain(chunk.nodes, chunk.pairs, float(entropy.strength))
            chunk.require_feasible(value > -np.inf)
            return nodes.astype(float_type(chunk.nodes)), value
        inference = infer(
            chunk.nodes, chunk.pairs, chunk.edges, entropy=entropy, node_mask=chunk.mask, key=self._key()
        )
        chunk.require_feasible(inference.status != Status.INFEASIBLE)
        return inference.nodes, float(inference.value)

    def _ranked(self, chunk: _Chunk, k: int) -> list[tuple[np.ndarray, float]]:
        (example,), entropy = chunk.examples, self.model_.entropy
        try:
            best = top_k(chunk.nodes, chunk.pairs, chunk.edges, k, node_mask=chunk.mask)
        except ValueError as error:
            raise ValueError(f"Example {chunk.numbers.start} cannot be ranked: {error}") from error
        labels, values = np.asarray(best.labels), np.asarray(best.scores, float)
        chunk.require_feasible(values[0] > -np.inf)
        labels, values = labels[values > -np.inf], values[values > -np.inf]
        if isinstance(entropy, TreeReweighted):
            values = np.exp(np.minimum(values - self._infer(chunk)[1], 0) / float(entropy.strength))
        return [
            (self._labels(example, own), value) for own, value in zip(labels, values.tolist(), strict=True)
        ]

    def _chunks(
        self, examples: list[Example], known: Any, allowed: Any, *, singly: bool = False, tables: bool = True
    ) -> Iterator[_Chunk]:
        """Score the examples one by one, or as many at a time as fit in bounded memory.

        Args:
            tables: Whether the caller will need a table for each edge.
        """
        check_is_fitted(self)
        if examples and isinstance(examples[0], Graph) != (self.vocabulary_ is None):
            kind = "graphs" if self.vocabulary_ is None else "lists of feature dicts"
            raise TypeError(f"This CRFClassifier was fitted on {kind}, so it predicts only those.")
        count = len(self.classes_)
        held = None if known is None else self._held(examples, known)
        masks = None if allowed is None else coding.allowed_labels(allowed, examples, self.classes_)
        rules = None if self.constraints is None else Constraints.of(self.constraints, self.classes_)
        scores = self._graph_scores if self.vocabulary_ is None else self._sentence_scores
        singles = (slice(number, number + 1) for number in range(len(examples)))
        # Finding the memory limit would start JAX's backend, which one sentence does not need.
        singly = singly or len(examples) == 1
        for numbers in singles if singly else chunks([size(example, count, tables) for example in examples]):
            nodes, pairs, edges, mask = scores(examples[numbers], numbers.start)
            if held is not None:
                nodes = hold(nodes, np.concatenate(held[numbers]))
            if masks is not None:
                nodes = np.where(np.concatenate(masks[numbers]), nodes, -np.inf)
            if rules is not None:
                nodes = np.where(rules.labels(edges, mask), nodes, -np.inf)
                pairs = np.where(rules.pairs, pairs, -np.inf)
            yield _Chunk(numbers, examples[numbers], nodes, pairs, edges, mask)

    def _held(self, examples: list[Example], known: Any) -> list[np.ndarray]:
        known = coding.per_example(known, examples, "known")
        for number, labels in enumerate(known):
            unseen = labels[coding.encode(labels, self.classes_, self.ignore_label) == len(self.classes_)]
            if unseen.size:
                raise ValueError(
                    f"known[{number}] holds {unseen.tolist()[0]!r}, but the classes are "
                    f"{self.classes_.tolist()}. Mark the nodes to predict with None or ignore_label."
                )
        return coding.node_codes(known, examples, self.classes_, self.ignore_label)

    def _sentence_scores(self, sentences: list[Sentence], first: int) -> tuple[np.ndarray, ...]:
        """Score tokens on the host, so that a sentence of a new length compiles nothing."""
        rows = Vocabulary(self.vocabulary_ or {}, self.spelling_).rows(sentences)
        weights, pairs = np.asarray(self.model_.node_weights)[0], np.asarray(self.model_.edge_weights)[0, 0]
        nodes = rows @ weights[: self.n_features_in_] + weights[self.n_features_in_ :].sum(0)
        if not np.isfinite(nodes.sum() + pairs.sum()):
            refuse_non_finite(non_finite(sentence_graph(sentences, rows)), sentences, first)
            raise ValueError("The model's weights are not finite, or the features are too large for them.")
        return nodes, pairs, sentence_edges(sentences), np.ones(len(nodes), bool)

    def _graph_scores(self, graphs: list[Graph], first: int) -> tuple[np.ndarray, ...]:
        graph, count = batch(graphs), len(self.classes_)
        edges, mask = np.asarray(graph.edges), np.asarray(graph.node_mask)
        if not graph.num_nodes:
            return np.zeros((0, count), np.float32), np.zeros((count, count), np.float32), edges, mask
        if (width := graph.node_features.shape[1]) != self.n_features_in_:
            raise ValueError(
                f"The examples have {width} node features, but training had {self.n_features_in_}."
            )
        refuse_non_finite(non_finite(graph) & mask, graphs, first)
        graph = with_intercept(graph) if self.model_.node_weights.shape[1] > width else graph
        return *solver_scores(self.model_, graph, None, share=True), edges, mask


def _feature_names(vocabulary: dict[str, int] | None, width: int) -> list[Any]:
    return list(range(width)) if vocabulary is None else sorted(vocabulary, key=vocabulary.__getitem__)
