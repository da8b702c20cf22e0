"""Applying a fitted `CRFClassifier` to examples, as many at a time as fit in bounded memory."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dalcrf._api.distribution import top_k
from dalcrf._api.pair_arguments import forbid_pairs
from dalcrf._api.predict import ModelScores, is_likelihood, model_scores, most_likely
from dalcrf._data.graph import batch, in_column_order
from dalcrf._estimators.class_weights import tilted
from dalcrf._estimators.constraints import Constraints
from dalcrf._estimators.estimator import LENIENCY, chunks, with_intercept
from dalcrf._estimators.examples import (
    Example,
    are_chains,
    length,
    non_finite,
    refuse_non_finite,
    sentence_edges,
    sentence_graph,
    size,
)
from dalcrf._estimators.features import Vocabulary
from dalcrf._estimators.targets import Targets
from dalcrf._method.entropies import Exact
from dalcrf._method.model import Model


class Tagging(NamedTuple):
    """One call's model and examples, and all that rules labels out.

    Attributes:
        width: The number of node features, without the intercept.
        vocabulary: None if the examples are graphs.
        class_weight: What the marginals are `tilted` by, if anything.
        options: Those of `infer` and `decode`.
    """

    model: Model
    width: int
    vocabulary: Vocabulary | None
    class_weight: np.ndarray | None
    options: dict[str, Any]
    examples: list[Example]
    known: Targets | None
    allowed: list[np.ndarray] | None
    rules: Constraints | None

    def best(self) -> Iterator[np.ndarray]:
        """Yield the codes of each example's best labelling."""
        for chunk in self._chunks(tables=not are_chains(self.examples)):
            yield from self._split(chunk, self._best(chunk, self._scores(chunk)))

    def marginals(self) -> Iterator[np.ndarray]:
        """Yield each example's marginals."""
        for chunk in self._marginal_chunks():
            yield from self._split(chunk, self._marginals(chunk, self._scores(chunk)))

    def most_likely(self) -> Iterator[np.ndarray]:
        """Yield the codes of each example's allowed labelling with the greatest sum of marginals."""
        for chunk in self._marginal_chunks():
            scores = self._scores(chunk)
            marginals = self._marginals(chunk, scores)
            if self.rules is None:
                yield from self._split(chunk, most_likely(marginals))
            else:
                nodes = np.where(scores.nodes > -np.inf, marginals, -np.inf)
                pairs = np.where(self.rules.pairs, nodes.dtype.type(0), -np.inf)
                yield from self._split(
                    chunk, self._best(chunk, scores._replace(nodes=nodes, pairs=pairs, factors=()))
                )

    def ranked(self, number: int, k: int) -> list[tuple[np.ndarray, float]]:
        """List the codes of an example's best labellings, each with its probability."""
        chunk = slice(number, number + 1)
        entropy = self.model.entropy
        scores = self._scores(chunk)
        if scores.factors:
            raise ValueError(f"Example {number} cannot be ranked: it has factors, and is no chain or tree.")
        try:
            best = top_k(scores.nodes, scores.pairs, scores.edges, k, node_mask=scores.mask)
        except ValueError as error:
            raise ValueError(f"Example {number} cannot be ranked: {error}") from error
        labels = np.asarray(best.labels)
        values = np.asarray(best.scores, float)
        _require_feasible(chunk, values[0] > -np.inf)
        labels = labels[values > -np.inf]
        values = values[values > -np.inf]
        log_partition = scores.marginals(Exact(entropy.strength))[1] if len(scores.nodes) else 0.0
        values = np.exp(np.minimum(values - float(log_partition), 0) / float(entropy.strength))
        return list(zip(labels, values.tolist(), strict=True))

    def _chunks(self, *, tables: bool) -> Iterator[slice]:
        """Cut the examples into runs, in which each edge will need a table or not."""
        if len(self.examples) == 1:
            return iter([slice(0, 1)])
        sizes = [size(example, self.model.num_labels, tables) for example in self.examples]
        return chunks(sizes, on_host=not tables)

    def _marginal_chunks(self) -> Iterator[slice]:
        return self._chunks(tables=not (are_chains(self.examples) and is_likelihood(self.model.entropy)))

    def _split(self, chunk: slice, rows: np.ndarray) -> list[np.ndarray]:
        ends = [0, *itertools.accumulate(map(length, self.examples[chunk]))]
        return [rows[start:end] for start, end in itertools.pairwise(ends)]

    def _best(self, chunk: slice, scores: ModelScores) -> np.ndarray:
        if not len(scores.nodes):
            return np.zeros(0, int)
        labels, feasible = scores.best(**self.options)
        _require_feasible(chunk, feasible)
        return np.asarray(labels)

    def _marginals(self, chunk: slice, scores: ModelScores) -> np.ndarray:
        if not len(scores.nodes):
            return scores.nodes
        nodes, value = scores.predicted_marginals(self.model.entropy, leniency=LENIENCY, **self.options)
        _require_feasible(chunk, float(value) != -np.inf)
        return tilted(np.array(nodes), self.class_weight)

    def _scores(self, chunk: slice) -> ModelScores:
        """Score a run of examples, with -inf for all that is ruled out."""
        scores = self._graph_scores(chunk) if self.vocabulary is None else self._sentence_scores(chunk)
        nodes = scores.nodes
        pairs = scores.pairs
        if self.known is not None:
            nodes = np.where(self.known.candidates[np.concatenate(self.known.codes[chunk])], nodes, -np.inf)
        if self.allowed is not None:
            nodes = np.where(np.concatenate(self.allowed[chunk]), nodes, -np.inf)
        if self.rules is not None:
            nodes = np.where(self.rules.labels(scores.edges, scores.mask), nodes, -np.inf)
            pairs = forbid_pairs(pairs, self.rules.pairs)
        return scores._replace(nodes=nodes, pairs=pairs)

    def _sentence_scores(self, chunk: slice) -> ModelScores:
        """Score tokens without a `Graph`, which takes longer to build than a sentence does to tag."""
        assert self.vocabulary is not None
        sentences = self.examples[chunk]
        rows = self.vocabulary.rows(sentences)
        weights = np.asarray(self.model.node_weights)[0]
        pairs = np.asarray(self.model.edge_weights)[0, 0]
        nodes = rows @ weights[: self.width] + weights[self.width :].sum(0)
        if not np.isfinite(nodes.sum() + pairs.sum()):
            refuse_non_finite(non_finite(sentence_graph(sentences, rows)), sentences, chunk.start)
            raise ValueError("The model's weights are not finite, or the features are too large for them.")
        lengths = np.array([*map(length, sentences)]) if are_chains(sentences) else None
        return ModelScores(nodes, pairs, sentence_edges(sentences), np.ones(len(nodes), bool), lengths)

    def _graph_scores(self, chunk: slice) -> ModelScores:
        names, *others = self.model.columns or [None]
        columns = names and names[: self.width], *others
        graph = batch(in_column_order(example, columns, "training") for example in self.examples[chunk])
        count = self.model.num_labels
        if not graph.num_nodes:
            nodes = np.zeros((0, count), np.float32)
            pairs = np.zeros((count, count), np.float32)
            return ModelScores(nodes, pairs, np.zeros((0, 2), np.int32), np.zeros(0, bool))
        if (width := graph.node_features.shape[1]) != self.width:
            raise ValueError(f"The examples have {width} node features, but training had {self.width}.")
        refuse_non_finite(non_finite(graph) & np.asarray(graph.node_mask), self.examples[chunk], chunk.start)
        return model_scores(
            self.model, with_intercept(graph) if self.model.node_weights.shape[1] > width else graph
        )


def _require_feasible(chunk: slice, feasible: Any) -> None:
    if not feasible:
        raise ValueError(
            f"No labelling of examples {chunk.start} to {chunk.stop - 1} meets the constraints, the known "
            "and allowed labels and the offsets all at once."
        )
