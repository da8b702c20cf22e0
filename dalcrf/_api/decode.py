"""The best labelling, with a bound on all of them."""

from typing import Any

import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, as_count, as_seed
from dalcrf._api.inference_task import Posed, as_scores, pose, restrict, unless_failed
from dalcrf._api.outcome import Outcome, warn_unless_converged
from dalcrf._data.arrays import constant
from dalcrf._data.public import public
from dalcrf._kernels.pair_scores import PairScores
from dalcrf._messages.rounding import Scores
from dalcrf._messages.schedule import Schedule
from dalcrf._method.entropies import Gini
from dalcrf._runtime.backends import Host, Trace, backend_for
from dalcrf._solvers.decoder import find_best
from dalcrf._solvers.inference import Request
from dalcrf._solvers.passing import prepare
from dalcrf._solvers.status import Status


@public()
class Decoding(Outcome):
    """A labelling, and how far from the best it can be. `gap` is `bound - score`.

    `converged` says that the relaxation was solved. Where it is not tight, a gap remains even so.

    Attributes:
        labels: [nodes], with -1 for masked nodes.
        score: The labelling's score.
        bound: No labelling scores more.
    """

    labels: Array
    score: Array
    bound: Array

    def __repr__(self) -> str:
        return self._describe("score", "bound")


@public()
def decode(
    node_scores: Any,
    edge_scores: Any,
    edges: Any,
    *,
    node_mask: Any = None,
    allowed: Any = None,
    tolerance: Any = 1e-3,
    max_epochs: int = 5000,
    key: Any = None,
) -> Decoding:
    """Find a labelling with a high score, and bound the score of every labelling.

    Each connected component with no loop is solved exactly, by max-product. For the others it solves the
    relaxation at ever smaller entropy, rounds each solution, and searches near the best. It works under
    `jit` and `vmap`.

    Args:
        allowed: [nodes, K] booleans, the labels that each node may take.
        tolerance: How close `bound` comes to the relaxation's value, per clique of each component, in
            units of the median lead of a table's best score over its next. Unpaid penalties do not count.
        max_epochs: The most passes over the cliques, over all stages.

    The other arguments are those of `infer`.

    Example:
        >>> best = decode([[0.0, 0.0], [0.0, 0.0]], [[0.0, 5.0], [0.0, 0.0]], [[0, 1]])
        >>> best.labels.tolist(), float(best.score), float(best.bound)
        ([0, 1], 5.0, 5.0)
    """
    checks = Checks()
    nodes, pairs, edges, mask = as_scores(
        node_scores, edge_scores, edges, node_mask, tables=not isinstance(edge_scores, PairScores)
    )
    nodes = restrict(checks, nodes, allowed, mask)
    epochs = np.int32(as_count(max_epochs, "max_epochs", 0))
    request = Request(checks.number(tolerance, "tolerance", nodes.dtype), epochs, as_seed(key))
    posed = pose(checks, nodes, pairs, edges, mask.astype(nodes.dtype), Gini(1.0))
    backend = backend_for(posed, request)
    result = backend.enter(_answer, posed, *backend.prepare(prepare, constant(posed.task)), request)
    advice = "The bound holds, but the labelling may be poor or forbidden. Try another tolerance or key."
    warn_unless_converged(result, "decode", {Status.STALLED: advice})
    return result


def _answer(
    backend: Host | Trace, posed: Posed, scores: Scores, plan: Schedule, request: Request
) -> Decoding:
    task, xp = posed.task, backend.xp
    best = find_best(backend, *constant((task, scores, plan, request)), posed.verdict)
    labels = best.labels[: task.graph.num_nodes]
    # Taken from the scores themselves, so that it has their derivative.
    score = Scores.of(task).total(labels) + posed.shift
    bound = constant(xp.where(best.exact, score, best.bound + posed.shift + posed.rounding))
    gap = xp.where(score > -np.inf, bound, np.inf) - xp.where(score > -np.inf, constant(score), 0)
    report = (
        unless_failed(best.status, bound, -np.inf),
        unless_failed(best.status, gap, np.inf),
        best.residual,
    )
    bound, gap, residual = backend.diagnostic(report, task)
    return Decoding(
        labels=xp.where((task.weight > 0) & (best.status != int(Status.INVALID)), labels, -1),
        score=unless_failed(best.status, score, -np.inf),
        bound=bound,
        gap=gap,
        residual=residual,
        epochs=best.epochs,
        _code=best.status,
    )
