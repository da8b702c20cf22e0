"""A scikit-learn estimator for sequences, images and other graphs."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dalcrf._api.decode import decode
from dalcrf._api.infer import infer
from dalcrf._api.predict import solver_scores
from dalcrf._data.graph import Graph
from dalcrf._data.public import public
from dalcrf._estimators import labels as coding
from dalcrf._estimators.constraints import Constraints
from dalcrf._estimators.estimator import Estimator, chunks, with_intercept
from dalcrf._estimators.examples import as_examples, check_finite, join, length, shaped, size
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy
from dalcrf._runtime.notices import warn
from dalcrf._solvers.status import Status


@public()
class CRFClassifier(Estimator):
    """Label every node of each example: the tokens of sentences, the pixels of images, or any graph's nodes.

    An example is a `Graph`, or a sentence as sklearn-crfsuite takes it: a list with a dict of features per
    token, whose values are numbers, booleans, text, lists of text or nested dicts. Features that training
    never saw are ignored. An example's labels are a list or array of any one type. For `dalcrf.grid` and
    `dalcrf.image.region_graph` they may have the image's shape, and predictions always do. None, NaN,
    negative numbers and `ignore_label` all mean that a node has no label.

    Args:
        regularization: λ, against a loss that is summed over nodes and edges.
        entropy: As in `dalcrf.fit`. Only `Shannon` gives probabilities with no exact zeros.
        pairwise: How edge weights are tied, as in `dalcrf.fit`.
        margin: The cost of a wrong label in training: a number, or [K, K] by (true, predicted) in the
            order of `classes_`.
        fit_intercept: Whether to give nodes a last feature that is always 1. It is regularised too.
        class_weight: A dict from labels to weights, or "balanced" for the inverse of their frequencies.
        ignore_label: The label of void nodes, such as 255.
        constraints: "BIO", or a list of the pairs of labels that an edge may have. They apply when
            predicting.
        latent: Whether to keep unlabelled nodes as latent variables, by `dalcrf.fit_latent`, instead of
            dropping them with their edges. The certificate then covers the last convex step alone.
        method: "map" predicts the best labelling. "marginal" predicts each node's most likely label, and
            so may break `constraints`.
        tolerance: Learning stops when gap ≤ tolerance · primal.
        max_epochs: The most passes over the training data.
        random_state: The seed of the solver's order of steps.
        progress: As in `dalcrf.fit`.

    Attributes:
        classes_: The labels, in the order of the model's.
        model_: The `dalcrf.Model`.
        certificate_: The fit's `status`, `converged`, `primal`, `dual`, `gap`, `epochs` and `history`.
        vocabulary_: The row of each named feature in the node weights, or None if fitted on graphs.
        n_features_in_: The number of node features, without the intercept.

    Example:
        >>> sentences = [[{"word": "in"}, {"word": "new"}, {"word": "york"}], [{"word": "york"}]]
        >>> crf = CRFClassifier(constraints="BIO").fit(sentences, [["O", "B-LOC", "I-LOC"], ["B-LOC"]])
        >>> crf.predict([[{"word": "in"}, {"word": "york"}]])[0].tolist()
        ['O', 'B-LOC']
    """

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
        latent: bool = False,
        method: str = "map",
        tolerance: float = 1e-3,
        max_epochs: int = 1000,
        random_state: int = 0,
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
        self.latent = latent
        self.method = method
        self.tolerance = tolerance
        self.max_epochs = max_epochs
        self.random_state = random_state
        self.progress = progress

    def fit(self, examples: Any, labels: Any, *, sample_weight: Any = None) -> Self:
        """Learn from a list of examples and a list of their labels.

        Args:
            sample_weight: For each example, one number or an array in the shape of its labels.
        """
        examples = as_examples(examples)
        labels = coding.per_example(labels, examples, "labels")
        classes = coding.find_classes(labels, examples, self.ignore_label)
        codes = np.concatenate(coding.node_codes(labels, examples, classes, self.ignore_label))
        weight = np.concatenate(
            [*map(coding.node_means, examples, coding.sample_weights(sample_weight, examples))]
        )
        weight = weight * coding.class_weights(self.class_weight, classes, codes)
        if not weight[codes >= 0].any():
            raise ValueError("Every labelled node has a weight of 0, so there is nothing to learn from.")
        graph, vocabulary = join(examples, None)
        check_finite(graph, (weight > 0) & (graph.node_mask if self.latent else codes >= 0))
        if self.constraints is not None and (
            breaches := Constraints.of(self.constraints, classes).count_breaches(graph, codes)
        ):
            warn(f"The training labels break the constraints in {breaches:,} places. Predictions will not.")

        options = {"num_labels": len(classes), "pairwise": self.pairwise, "sample_weight": weight}
        self._learn(with_intercept(graph) if self.fit_intercept else graph, codes, **options)
        self.classes_, self.vocabulary_, self.n_features_in_ = (
            classes,
            vocabulary,
            graph.node_features.shape[1],
        )
        return self

    def predict(self, examples: Any, *, known: Any = None) -> list[np.ndarray]:
        """Return an array of labels for each example. Any number of examples takes bounded memory.

        Args:
            known: Labels to hold fixed, in the form that `fit` takes. Nodes with no label are predicted.
        """
        examples = as_examples(examples)
        return [
            shaped(example, coding.decode(codes, self.classes_, self.ignore_label))
            for example, codes in zip(examples, self._codes(examples, known), strict=True)
        ]

    def predict_proba(self, examples: Any, *, known: Any = None) -> list[np.ndarray]:
        """Return each example's marginals, with a last axis in the order of `classes_`. See `predict`."""
        examples = as_examples(examples)
        tables = self._solve(examples, known, marginal=True)
        return [shaped(example, table) for example, table in zip(examples, tables, strict=True)]

    def score(self, examples: Any, labels: Any, *, sample_weight: Any = None) -> float:
        """Return the share of labelled nodes, or of labelled pixels, that are predicted right."""
        examples = as_examples(examples)
        truths = coding.per_example(labels, examples, "labels")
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

    def _codes(self, examples: list[Any], known: Any = None) -> Iterator[np.ndarray]:
        self._check_method()
        if self.method == "map":
            return self._solve(examples, known, marginal=False)
        tables = self._solve(examples, known, marginal=True)
        return (np.where(table.any(axis=1), table.argmax(axis=1), coding.VOID) for table in tables)

    def _solve(self, examples: list[Any], known: Any, *, marginal: bool) -> Iterator[np.ndarray]:
        """Yield each example's marginals or best codes, working on a chunk of examples at a time."""
        check_is_fitted(self)
        count, held = len(self.classes_), self._held(examples, known)
        rules = None if self.constraints is None else Constraints.of(self.constraints, self.classes_)
        for chunk in chunks([size(example, count) for example in examples]):
            ends = np.cumsum([length(example) for example in examples[chunk]])
            if not ends[-1]:
                yield from (np.zeros((0, count), np.float32) if marginal else np.zeros(0, int) for _ in ends)
                continue
            graph = self._graph(examples[chunk], chunk.start)
            nodes, edges = solver_scores(self.model_, graph, np.concatenate(held[chunk]), share=True)
            if rules is not None:
                nodes, edges = rules.apply(graph, nodes, edges)
            options = {"node_mask": graph.node_mask, "key": self._key()}
            out: Any = (
                infer(nodes, edges, graph.edges, entropy=self.model_.entropy, **options)
                if marginal
                else decode(nodes, edges, graph.edges, **options)
            )
            if out.status == Status.INFEASIBLE:
                raise ValueError(
                    f"No labelling of examples {chunk.start} to {chunk.stop - 1} meets the constraints, the "
                    "known labels and the offsets all at once."
                )
            yield from np.split(np.array(out.nodes if marginal else out.labels), ends[:-1])

    def _held(self, examples: list[Any], known: Any) -> list[np.ndarray]:
        if known is None:
            return [np.broadcast_to(coding.VOID, length(example)) for example in examples]
        known = coding.per_example(known, examples, "known")
        for number, labels in enumerate(known):
            unseen = labels[coding.encode(labels, self.classes_, self.ignore_label) == len(self.classes_)]
            if unseen.size:
                raise ValueError(
                    f"known[{number}] holds {unseen.tolist()[0]!r}, but the classes are "
                    f"{self.classes_.tolist()}. Mark the nodes to predict with None or ignore_label."
                )
        return coding.node_codes(known, examples, self.classes_, self.ignore_label)

    def _graph(self, examples: list[Any], first: int) -> Graph:
        if isinstance(examples[0], Graph) != (self.vocabulary_ is None):
            kind = "graphs" if self.vocabulary_ is None else "lists of feature dicts"
            raise TypeError(f"This CRFClassifier was fitted on {kind}, so it predicts only those.")
        graph, _ = join(examples, self.vocabulary_)
        if (width := graph.node_features.shape[1]) != self.n_features_in_:
            raise ValueError(
                f"The examples have {width} node features, but training had {self.n_features_in_}."
            )
        check_finite(graph, np.asarray(graph.node_mask), first)
        return with_intercept(graph) if self.model_.node_weights.shape[1] > width else graph
