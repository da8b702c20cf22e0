"""The best labelling, with a bound on all of them."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

from dalcrf._api.checks import Checks, as_count, as_seed
from dalcrf._api.inference_task import as_scores, pose, unless_failed
from dalcrf._api.outcome import Outcome, warn_unless_converged
from dalcrf._autodiff.unsupported import diagnostic
from dalcrf._data.arrays import is_traced, namespace
from dalcrf._data.graph import components
from dalcrf._data.public import public
from dalcrf._messages.rounding import Scores
from dalcrf._method.entropies import Gini
from dalcrf._method.task import edge_weight
from dalcrf._solvers.control import staged
from dalcrf._solvers.decoder import Request, find_best
from dalcrf._solvers.status import Status

_find_best_in_trace = jax.jit(find_best, static_argnames=("forest", "traced"))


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
    tolerance: Any = 1e-3,
    max_epochs: int = 5000,
    key: Any = None,
) -> Decoding:
    """Find a labelling with a high score, and bound the score of every labelling.

    On a forest this is exact, by max-product. With loops it solves the relaxation at ever smaller entropy,
    rounds each solution, and searches near the best. It works under `jit` and `vmap`.

    Args:
        tolerance: How close `bound` comes to the relaxation's value, per clique and in units of the median
            lead of a table's best score over its next.
        max_epochs: The most passes over the cliques, over all stages.

    The other arguments are those of `infer`.

    Example:
        >>> best = decode([[0.0, 0.0], [0.0, 0.0]], [[0.0, 5.0], [0.0, 0.0]], [[0, 1]])
        >>> best.labels.tolist(), float(best.score), float(best.bound)
        ([0, 1], 5.0, 5.0)
    """
    checks = Checks()
    nodes, pairs, edges, mask = as_scores(node_scores, edge_scores, edges, node_mask)
    tolerance = checks.number(tolerance, "tolerance", nodes.dtype)
    posed = pose(checks, nodes, pairs, edges, mask.astype(nodes.dtype), Gini(1.0))
    epochs = np.int32(as_count(max_epochs, "max_epochs", 0))
    request = Request(posed.task, posed.floor, posed.verdict, tolerance, epochs, as_seed(key))
    if traced := staged(request):
        best = _find_best_in_trace(lax.stop_gradient(request), forest=_is_forest(edges, mask), traced=True)
    else:
        best = jax.tree.map(np.asarray, find_best(request, forest=_is_forest(edges, mask), traced=False))

    xp, labels = namespace(best), best.labels[: len(nodes)]
    # Taken from the scores themselves, so that it has their derivative.
    score = Scores.of(posed.task).total(labels) + posed.shift
    bound = xp.maximum(best.bound + posed.shift, score)
    gap = xp.where(score > -np.inf, bound, np.inf) - xp.where(score > -np.inf, score, 0)
    report = (
        unless_failed(best.status, bound, -np.inf),
        unless_failed(best.status, gap, np.inf),
        best.residual,
    )
    bound, gap, residual = diagnostic(report, posed.task) if traced else report
    result = Decoding(
        labels=xp.where(mask & (best.status != int(Status.INVALID)), labels, -1),
        score=unless_failed(best.status, score, -np.inf),
        bound=bound,
        gap=gap,
        residual=residual,
        epochs=best.epochs,
        _code=best.status,
    )
    advice = "The bound holds, but the labelling may be poor or forbidden. Try another tolerance or key."
    warn_unless_converged(result, "decode", {Status.STALLED: advice})
    return result if traced else jax.device_put(result)


def _is_forest(edges: Any, mask: Any) -> bool | None:
    """Say whether the live edges form a forest, or None if that depends on traced values."""
    if is_traced(edges):
        return None
    nodes = len(mask)
    if is_traced(mask):
        return _is_forest(edges, np.ones(nodes, bool)) or None
    live = edges[edge_weight(edges, mask.astype(np.float32)) > 0]
    return len(live) == nodes - components(live, nodes)[0]
