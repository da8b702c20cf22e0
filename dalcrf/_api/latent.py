"""Learning from partly labelled graphs."""

from typing import Any

import jax
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, as_count, check_graph
from dalcrf._api.fit import fit
from dalcrf._api.inference_task import as_scores
from dalcrf._api.learning_task import training_labels, with_margin
from dalcrf._api.outcome import ConvergenceWarning
from dalcrf._api.predict import predict, solver_scores
from dalcrf._api.results import FitResult
from dalcrf._data.arrays import as_array
from dalcrf._data.devices import on_inputs_device
from dalcrf._data.graph import Graph, edge_weight
from dalcrf._data.notices import warn
from dalcrf._data.public import public
from dalcrf._data.pytree import static
from dalcrf._data.sparse import Rows, SparseRows, from_scipy
from dalcrf._method.model import Model
from dalcrf._runtime.backends import TRACE, backend_for


@public()
class LatentResult(FitResult):
    """The result of the last convex step of `fit_latent`.

    Attributes:
        labels: [nodes], the completed labels that the certificate is about, with -1 for masked nodes.
        rounds: The number of convex steps on completed labels.
        settled: Whether completing the labels once more would have gained less than the tolerance.
    """

    labels: Array | np.ndarray
    rounds: int = static()
    settled: bool = static()

    __repr__ = FitResult.__repr__


@public()
@on_inputs_device
def fit_latent(
    graph: Graph,
    labels: Any,
    *,
    guess: Any = None,
    max_rounds: int = 20,
    num_labels: int | None = None,
    sample_weight: Any = None,
    margin: Any = 0.0,
    tolerance: Any = 1e-3,
    key: Any = None,
    **options: Any,
) -> LatentResult:
    """Learn a CRF from a partly labelled graph, keeping the unlabelled nodes as latent variables.

    `fit` drops an unlabelled node with its edges. This minimises `fit`'s objective over the weights and the
    missing labels together, by the concave-convex procedure: complete the labels by decoding with the known
    ones held, `fit` to the completed labels from a warm start, and repeat. It cannot be traced.

    **The certificate covers the last convex step alone.** `dual`, `gap`, `status` and `history` are about
    `fit`'s problem on `result.labels`. The joint objective is not convex: `primal` bounds its value at the
    model from above, but nothing bounds its minimum from below, and another `guess` may end lower.

    Args:
        graph: The training examples, joined by `batch`.
        labels: [nodes] integers. A negative label marks a latent node.
        guess: [nodes] labels that the latent nodes start from. Where there is none, or it is negative, they
            are decoded under a model fitted to the labelled nodes alone.
        max_rounds: The most convex steps to take on completed labels.
        num_labels: As in `fit`.
        sample_weight: As in `fit`. It also weighs the latent nodes.
        margin: As in `fit`, but for the labelled nodes alone.
        tolerance: That of each `fit`. The rounds stop when completing the labels again would lower the
            objective by at most tolerance · primal.
        key: As in `fit`.
        **options: The other options of `fit`, such as `regularization` and `pairwise`.

    Returns:
        A `FitResult` that also has the completed `labels`, `rounds` and `settled`.

    Example:
        >>> graph = Graph([[1.0], [0.5], [-0.5], [-1.0]], [[0, 1], [2, 3]])
        >>> fit_latent(graph, [0, -1, -1, 1]).labels.tolist()
        [0, 0, 1, 1]
    """
    check_graph(graph)
    if backend_for(graph, labels, guess, sample_weight, margin, tolerance, key, options) is TRACE:
        raise TypeError("fit_latent cannot be used under jit, vmap or grad. Call fit on its .labels there.")
    if "checkpoint" in options or "mesh" in options:
        raise TypeError("fit_latent takes no checkpoint or mesh. To resume, pass the last labels as guess.")
    checks, max_rounds = Checks(), as_count(max_rounds, "max_rounds", 1)
    weight = checks.weight(sample_weight, np.asarray(graph.node_mask), np.float64)
    graph = graph.replace(node_mask=weight > 0)
    known, count = training_labels(checks, graph, labels, num_labels)
    if not (known >= 0).any():
        raise ValueError("No node has a label, so there is nothing to learn from.")
    # Only the labelled nodes get a margin. One that followed the latent labels could raise the objective.
    graph = with_margin(
        checks, jax.tree.map(as_array, graph), known, margin, count, graph.node_features.dtype
    )
    result = options.pop("init", None)
    options |= {"num_labels": count, "sample_weight": weight, "tolerance": tolerance, "key": key}

    completed, weighted = known, _weighted(graph, weight)
    if guess is not None:
        completed = np.where(known < 0, checks.labels(guess, graph.node_mask, count, "guess"), known)
    if (graph.node_mask & (completed < 0)).any():
        model = fit(graph.replace(node_mask=completed >= 0), completed, **options).model
        completed = _complete(model, weighted, completed, key)

    for rounds in range(1, max_rounds + 1):
        result = fit(graph, completed, init=result, **options)
        better = _complete(result.model, weighted, known, key)
        settled = bool(_gain(result.model, weighted, completed, better) <= tolerance * float(result.primal))
        if settled or rounds == max_rounds:
            break
        completed = better
    if not settled:
        warn(
            f"fit_latent did not settle: {np.count_nonzero(better != completed):,} latent labels would still "
            f"change after {rounds} rounds. Raise max_rounds or tolerance.",
            ConvergenceWarning,
        )
    return LatentResult._assemble(**vars(result), labels=completed, rounds=rounds, settled=settled)


def _weighted(graph: Graph, weight: np.ndarray) -> Graph:
    """Return the graph on which any model scores each clique times its weight."""
    weight = np.where(graph.node_mask, weight, 1).astype(graph.node_features.dtype)
    if (weight == 1).all():
        return graph

    def scaled(features: Rows, factors: np.ndarray) -> Rows:
        if isinstance(features, SparseRows):
            return from_scipy(features.tocsr().multiply(factors[:, None]), "features")
        return features * factors[:, None]

    return graph.replace(
        node_features=scaled(graph.node_features, weight),
        edge_features=scaled(graph.edge_features, edge_weight(graph.edges, weight)),
        node_offsets=None if graph.node_offsets is None else graph.node_offsets * weight[:, None],
    )


def _complete(model: Model, graph: Graph, known: np.ndarray, key: Any) -> np.ndarray:
    """Return the best labels that keep the known ones."""
    if not (graph.node_mask & (known < 0)).any():
        return known
    return np.asarray(predict(model, graph, known=known, key=key))


def _gain(model: Model, graph: Graph, present: np.ndarray, better: np.ndarray) -> float:
    """Return how much more one labelling scores than another, without a table for each edge."""
    scores = solver_scores(model, graph, None, share=True, structured=True)
    nodes, pairs, edges, mask = as_scores(*scores, graph.edges, graph.node_mask)
    live = edge_weight(edges, mask.astype(nodes.dtype)) > 0

    def total(labels: np.ndarray) -> float:
        terms = nodes[mask, labels[mask]], pairs.at(labels[edges].T.clip(0))[live]
        return sum(np.sum(term, dtype=np.float64) for term in terms)

    return total(better) - total(present)
