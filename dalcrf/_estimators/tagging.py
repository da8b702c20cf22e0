"""Applying a fitted `CRFClassifier` to examples, in chunks that fit in bounded memory and run in threads."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dalcrf._api.engines import too_wide
from dalcrf._api.infer import loss
from dalcrf._api.pair_arguments import forbid_pairs
from dalcrf._api.predict import ModelScores, is_likelihood, most_likely
from dalcrf._api.sampling import top_k
from dalcrf._data.columns import node_columns
from dalcrf._data.environment import held_warnings, warn
from dalcrf._data.graph import Graph, batch, in_column_order
from dalcrf._estimators.constraints import read_constraints
from dalcrf._estimators.estimator import LENIENCY, chunks, room_for_numbers
from dalcrf._estimators.examples import (
    Example,
    Targets,
    allowed_labels,
    are_chains,
    as_examples,
    is_plain_chain,
    length,
    node_targets,
    prediction_size,
    read_labels,
    refuse_non_finite,
    sentence_edges,
    sentence_graph,
)
from dalcrf._estimators.features import feature_rows
from dalcrf._estimators.spans import SpanTags
from dalcrf._forests.host_chains import ChainSums, best_on_chains, k_best_on_chains, sum_over_chains
from dalcrf._images.graphs import GridGraph
from dalcrf._method.entropies import Exact
from dalcrf._runtime.driver import Status
from dalcrf._runtime.threads import checked_jobs, in_threads, thread_count

Span: TypeAlias = tuple[int, int, str, float]
"""A span's start, stop, type and probability."""

Ranking: TypeAlias = list[tuple[np.ndarray, float]]
"""The codes of an example's best labellings, each with its probability."""

_FEW_NODES = 500  # Examples up to this size are eliminated together. A larger tree repays compiling.
_WIDE_BITS = 30  # Elimination cannot solve a picture whose shorter side has more labellings than 2 to this.
_HARMLESS_GAP = 0.01  # For each pixel, in units of γ. A smaller gap does not show in a picture's accuracy.


class Tagging:
    """One call's examples, and all that rules labels out. A chunk is a slice of the examples."""

    def __init__(self, crf: Any, X: Any, known: Any = None, allowed: Any = None) -> None:
        """Read the arguments of `predict`. `crf` is the `CRFClassifier`, whose module imports this one."""
        if not hasattr(crf, "model_"):  # scikit-learn's own check is a tenth of a sentence's time.
            check_is_fitted(crf)
        examples = as_examples(X)
        on_graphs = crf.vocabulary_ is None
        if examples and isinstance(examples[0], Graph) != on_graphs:
            kind = "graphs or arrays" if on_graphs else "lists of feature dicts"
            raise TypeError(f"This CRFClassifier was fitted on {kind}, so it predicts only those.")
        classes = crf.classes_.tolist()
        if known is not None:
            labels = read_labels(known, examples, "known")
            known = node_targets(labels, examples, classes, crf.ignore_label, "known")
        self.crf = crf
        self.model = crf.model_
        self.n_jobs = checked_jobs(crf.n_jobs)
        self.examples = examples
        self.known = known
        self.allowed = None if allowed is None else [*allowed_labels(allowed, examples, classes)]
        self.rules = None if crf.constraints is None else read_constraints(crf.constraints, classes)

    def codes(self) -> list[np.ndarray]:
        """List the codes of each example's predicted labelling."""
        jointly = self.crf._predicts_jointly()
        allows_all = self.known is None and self.allowed is None and self.rules is None
        if jointly and allows_all and len(self.examples) == 1 and are_chains(self.examples):
            # The edges and the checks of the general path would be a quarter of one sentence's time.
            nodes, table = self._token_scores(self.examples, 0)
            return [best_on_chains(nodes, table, np.array([len(nodes)]))]
        return self._by_example(self._predicted, np.zeros(0, int), jointly)

    def marginals(self) -> list[np.ndarray]:
        """List each example's marginals."""
        return self._by_example(self._marginals, np.asarray(self.model.node_weights)[0, :0], jointly=False)

    def ranked(self, k: int) -> list[Ranking]:
        """List each example's k best labellings."""
        sizes = [k * prediction_size(example, self.model.num_labels, True) for example in self.examples]
        if all(map(is_plain_chain, self.examples)) and 0 < max([0, *sizes]) <= room_for_numbers(on_host=True):
            return self._in_chunks(partial(self._ranked_chains, k), sizes, on_host=True)
        return [self._ranked_graph(k, number) for number in range(len(self.examples))]

    def _ranked_chains(self, k: int, chunk: slice) -> list[Ranking]:
        """Rank the labellings of plain chains, side by side."""
        rankings = [_ranking_of_nothing() for _ in self.examples[chunk]]
        lengths = self._lengths(chunk)
        numbers = np.flatnonzero(lengths)
        if not len(numbers):
            return rankings
        nodes = self._scores(chunk).nodes
        lengths = lengths[numbers]
        firsts = lengths.cumsum() - lengths
        table = self._chain_table()
        codes, totals = k_best_on_chains(
            nodes, np.broadcast_to(table, (len(nodes), *table.shape)), lengths, k
        )
        _require_feasible(chunk, np.isfinite(totals[0]).all())
        log_partitions = np.add.reduceat(self._chain_sums(chunk, nodes).bounds, firsts)
        probabilities = np.exp(np.minimum(totals / float(self.model.entropy.strength) - log_partitions, 0))
        for number, rows, chances in zip(numbers, np.hsplit(codes, firsts[1:]), probabilities.T, strict=True):
            rankings[number] = [*zip(rows[rows[:, 0] >= 0], chances.tolist(), strict=False)]
        return rankings

    def _ranked_graph(self, k: int, number: int) -> Ranking:
        """Rank the labellings of one example, which may be any narrow graph."""
        if not length(self.examples[number]):
            return _ranking_of_nothing()
        chunk = slice(number, number + 1)
        scores = self._scores(chunk)
        try:
            best = top_k(
                scores.nodes, scores.pairs, scores.edges, k, factors=scores.factors, node_mask=scores.mask
            )
        except MemoryError as error:
            raise MemoryError(f"Example {number} cannot be ranked. {error}") from error
        totals = np.asarray(best.scores, float)
        totals = totals[totals > -np.inf]  # The forbidden labellings come last.
        _require_feasible(chunk, len(totals))
        strength = self.model.entropy.strength
        _, log_partition = scores.marginals(Exact(strength))
        probabilities = np.exp(np.minimum(totals - float(log_partition), 0) / float(strength))
        return [*zip(np.asarray(best.labels), probabilities.tolist(), strict=False)]

    def spans(self) -> Iterator[list[Span]]:
        """Yield each chain's predicted spans."""
        for number, example in enumerate(self.examples):
            if not is_plain_chain(example):
                raise ValueError(
                    f"Spans need a sentence, an array or a data frame, but example {number} has edges, edge "
                    "features, factors or a mask of its own."
                )
        solve = partial(self._spans, SpanTags(self.crf.classes_.tolist()))
        return ([*filter(None, rows)] for rows in self._by_example(solve, np.zeros(0), jointly=False))

    def log_probabilities(self, targets: Targets) -> np.ndarray:
        """Return the log probability that each example's labels are among their candidates."""
        exact = Exact(self.model.entropy.strength)
        on_chains = all(map(is_plain_chain, self.examples))

        def shares(chunk: slice, scores: ModelScores) -> np.ndarray:
            candidates = targets.of(chunk)
            if on_chains:
                free = self._chain_sums(chunk, scores.nodes).bounds
                held = self._chain_sums(chunk, _only(candidates, scores.nodes)).bounds
            else:
                self._refuse_wide(chunk, scores)
                free, held = scores.log_partition_shares(exact, candidates)
            _require_feasible(chunk, free.sum() > -np.inf)
            return held - free

        if on_chains or max(map(length, self.examples)) <= _FEW_NODES:
            values = [*map(np.sum, self._by_example(shares, np.zeros(0), jointly=False))]
        else:
            values = [self._log_probability(number, targets) for number in range(len(self.examples))]
        return np.minimum(values, 0)

    def _refuse_wide(self, chunk: slice, scores: ModelScores) -> None:
        wide = too_wide(scores.edges, scores.factors, scores.mask, self.model.num_labels)
        if wide.any():
            number = chunk.start + self._lengths(chunk).cumsum().searchsorted(wide.argmax(), "right")
            raise ValueError(
                f"Example {number} is too wide to sum over exactly. dalcrf.log_partition_bounds bounds its "
                "log Z, and predict_proba gives the probabilities of single nodes."
            )

    def _log_probability(self, number: int, targets: Targets) -> float:
        """Sum over one example that may be any narrow graph."""
        if not length(self.examples[number]):
            return 0.0
        chunk = slice(number, number + 1)
        scores = self._scores(chunk)
        self._refuse_wide(chunk, scores)
        exact = Exact(self.model.entropy.strength)
        cost = loss(
            scores.nodes,
            scores.pairs,
            scores.edges,
            factors=scores.factors,
            entropy=exact,
            node_mask=scores.mask,
            allowed=targets.of(chunk),
        )
        return -float(cost) / float(exact.strength)

    def _spans(self, tags: SpanTags, chunk: slice, scores: ModelScores) -> np.ndarray:
        """Return an array of objects with each span at its first token, and None elsewhere."""
        codes = self._predicted(chunk, scores)
        positions = np.concatenate([*map(np.arange, self._lengths(chunk))])
        follows = positions > 0
        first, last = tags.spans(codes, follows)
        types = tags.types[codes[first]]
        table = self._chain_table() / float(self.model.entropy.strength)
        probabilities = tags.probabilities(
            (first, last, types), follows, self._chain_sums(chunk, scores.nodes), table
        )
        columns = positions[first], positions[last] + 1, tags.names[types], probabilities
        rows = np.full(len(codes), None)
        rows[first] = np.fromiter(zip(*map(np.ndarray.tolist, columns), strict=True), object)
        return rows

    def _chain_table(self) -> np.ndarray:
        """Return the scores of each edge of a plain chain."""
        table = np.asarray(self.model.edge_weights, float)[0, 0]
        return table if self.rules is None else _only(self.rules.pairs, table)

    def _chain_sums(self, chunk: slice, nodes: np.ndarray) -> ChainSums:
        """Sum over plain chains, given the scores of their nodes."""
        strength = float(self.model.entropy.strength)
        return sum_over_chains(nodes, self._chain_table(), self._lengths(chunk), strength)

    def _lengths(self, chunk: slice) -> np.ndarray:
        return np.array([*map(length, self.examples[chunk])])

    def _by_example(self, solve: Callable, empty: np.ndarray, jointly: bool) -> list[np.ndarray]:
        """Solve chunk by chunk, and deal the rows of each answer to its examples.

        Args:
            empty: The answer for a chunk with no nodes.
            jointly: Whether `solve` needs no marginals.
        """

        def answers(chunk: slice) -> list[np.ndarray]:
            ends = [0, *itertools.accumulate(map(length, self.examples[chunk]))]
            rows = solve(chunk, self._scores(chunk)) if ends[-1] else empty
            return [rows[start:end] for start, end in itertools.pairwise(ends)]

        if len(self.examples) == 1:
            return answers(slice(0, 1))
        # NumPy solves chains with no table for each edge.
        on_host = are_chains(self.examples) and (jointly or is_likelihood(self.model.entropy))
        sizes = [prediction_size(example, self.model.num_labels, not on_host) for example in self.examples]
        return self._in_chunks(answers, sizes, on_host=on_host)

    def _in_chunks(self, answers: Callable[[slice], list], sizes: list[int], *, on_host: bool) -> list:
        """Join the answers for all chunks. Those do not depend on the threads, so neither do the answers."""
        slices = chunks(sizes, on_host=on_host)
        largest = max([1, *(sum(sizes[chunk]) for chunk in slices)])
        threads = min(len(slices), thread_count(self.n_jobs), room_for_numbers(on_host=on_host) / largest)
        return [*itertools.chain(*in_threads(answers, slices, threads))]

    def _predicted(self, chunk: slice, scores: ModelScores) -> np.ndarray:
        return (self._best if self.crf._predicts_jointly() else self._most_likely)(chunk, scores)

    def _best(self, chunk: slice, scores: ModelScores) -> np.ndarray:
        has_only_pairs = self.rules is None and not scores.factors
        are_pictures = all(map(self._is_wide_picture, self.examples[chunk]))
        if has_only_pairs and are_pictures and not self.crf.searches_pictures_:
            return self._without_search(chunk, scores)
        labels, feasible = scores.best(key=self.crf._key())
        _require_feasible(chunk, feasible)
        return np.asarray(labels)

    def _is_wide_picture(self, example: Example) -> bool:
        if not isinstance(example, GridGraph):
            return False
        return example.num_nodes * math.log2(self.model.num_labels) > _WIDE_BITS * max(example.shape)

    def _without_search(self, chunk: slice, scores: ModelScores) -> np.ndarray:
        """Decode pictures, in which the search would take seconds to change a few pixels."""
        with held_warnings() as held:
            best = scores.decoded(key=self.crf._key(), time_limit=0)
        _require_feasible(chunk, best.status != Status.INFEASIBLE)
        if not float(best.gap) <= _HARMLESS_GAP * float(self.model.entropy.strength) * scores.mask.sum():
            for warning in held:
                warn(*warning)
        return np.asarray(best.labels)

    def _numpy_can_sum(self, chunk: slice, scores: ModelScores) -> bool:
        """Say whether graphs are chains of the model's table. Scores that overflowed are left to `infer`."""
        chains = len(scores.edges) > 0 and all(map(is_plain_chain, self.examples[chunk]))
        return chains and is_likelihood(self.model.entropy) and scores.nodes.max() < np.inf

    def _marginals(self, chunk: slice, scores: ModelScores) -> np.ndarray:
        if scores.lengths is None and self._numpy_can_sum(chunk, scores):
            scores = scores._replace(pairs=self._chain_table(), lengths=self._lengths(chunk))
        nodes, value = scores.predicted_marginals(self.model.entropy, leniency=LENIENCY, key=self.crf._key())
        _require_feasible(chunk, float(value) != -np.inf)
        return self.crf._tilted(np.array(nodes))

    def _most_likely(self, chunk: slice, scores: ModelScores) -> np.ndarray:
        """Return the allowed labelling with the greatest sum of marginals."""
        marginals = self._marginals(chunk, scores)
        if self.rules is None:
            return most_likely(marginals)
        nodes = _only(scores.nodes > -np.inf, marginals)
        pairs = _only(self.rules.pairs, nodes.dtype.type(0))
        return self._best(chunk, scores._replace(nodes=nodes, pairs=pairs, factors=()))

    def _scores(self, chunk: slice) -> ModelScores:
        """Score a chunk, with -inf for all that is ruled out."""
        score = self._graph_scores if self.crf.vocabulary_ is None else self._sentence_scores
        scores = score(self.examples[chunk], chunk.start)
        nodes = scores.nodes
        pairs = scores.pairs
        if self.known is not None:
            nodes = _only(self.known.of(chunk), nodes)
        if self.allowed is not None:
            nodes = _only(np.concatenate(self.allowed[chunk]), nodes)
        if self.rules is not None:
            nodes = _only(self.rules.labels(scores.edges, scores.mask), nodes)
            pairs = forbid_pairs(pairs, self.rules.pairs)
        return scores._replace(nodes=nodes, pairs=pairs)

    def _token_scores(self, sentences: list[Example], first: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens' scores and the table of all edges. The sentences are numbered from `first`."""
        rows = feature_rows(sentences, self.crf.vocabulary_, self.crf.spelling_)
        width = self.crf.n_features_in_
        weights = np.asarray(self.model.node_weights)[0]
        pairs = np.asarray(self.model.edge_weights)[0, 0]
        nodes = rows.times(weights[:width])
        if len(weights) > width:
            nodes += weights[width]
        if not math.isfinite(nodes.sum() + pairs.sum()):
            graph = sentence_graph(sentences, rows.sparse(width))
            refuse_non_finite(graph, graph.node_mask, sentences, first)
            raise ValueError("The model's weights are not finite, or the features are too large for them.")
        return nodes, pairs

    def _sentence_scores(self, sentences: list[Example], first: int) -> ModelScores:
        """Score tokens without a `Graph`, which takes longer to build than a sentence does to tag."""
        nodes, pairs = self._token_scores(sentences, first)
        mask = np.ones(len(nodes), bool)
        lengths = np.array([*map(length, sentences)]) if are_chains(sentences) else None
        return ModelScores(
            nodes=nodes, pairs=pairs, edges=sentence_edges(sentences), mask=mask, lengths=lengths
        )

    def _graph_scores(self, graphs: list[Example], first: int) -> ModelScores:
        width = self.crf.n_features_in_
        without_intercept = node_columns(self.model)[:width] or None
        columns = without_intercept, *self.model.columns[1:]
        graph = batch(in_column_order(example, columns, "training") for example in graphs)
        _, given = graph.node_features.shape
        if given != width:
            raise ValueError(f"The examples have {given} node features, but training had {width}.")
        refuse_non_finite(graph, graph.node_mask, graphs, first)
        return self.crf._model_scores(graph)


def _ranking_of_nothing() -> Ranking:
    return [(np.zeros(0, int), 1.0)]


def _only(allowed: np.ndarray, scores: Any) -> np.ndarray:
    """Forbid all that is not allowed."""
    return np.where(allowed, scores, -np.inf)


def _require_feasible(chunk: slice, feasible: Any) -> None:
    if not feasible:
        raise ValueError(
            f"No labelling of examples {chunk.start} to {chunk.stop - 1} meets the constraints, the known "
            "and allowed labels and the offsets all at once."
        )
