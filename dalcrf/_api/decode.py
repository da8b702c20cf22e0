"""The best labelling, with a bound on all of them."""

from typing import Any

import jax
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, as_count, as_seed
from dalcrf._api.inference_task import Posed, as_scores, hold, pose, restrict, unless_failed
from dalcrf._api.outcome import Outcome, warn_unless_converged
from dalcrf._data.arrays import constant, namespace
from dalcrf._data.memory import memory_limit, require_memory
from dalcrf._data.public import public
from dalcrf._data.shapes import Labels, NodeRows
from dalcrf._decoding.decoder import Plan, find_best, make_plan
from dalcrf._decoding.progress import decoding_bar
from dalcrf._decoding.sequential import Watch
from dalcrf._kernels.pair_scores import PairScores
from dalcrf._method.entropies import Gini
from dalcrf._method.layout import table_bytes
from dalcrf._method.scores import Scores
from dalcrf._runtime.backends import HOST, Backend, backend_for
from dalcrf._runtime.engine import Request
from dalcrf._runtime.status import Status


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
    known: Any = None,
    init: Any = None,
    tolerance: Any = 1e-3,
    max_epochs: int = 5000,
    key: Any = None,
    progress: bool | None = None,
) -> Decoding:
    """Find a labelling with a high score, and bound the score of every labelling.

    Each connected component with no loop is solved exactly, by max-product. The others get ordered messages
    (TRW-S), which keep K numbers for each edge. Where those stall above the tolerance, it solves the
    relaxation at ever smaller entropy, or reports `stalled` if a table on each edge would not fit in memory.
    It works under `jit` and `vmap`.

    Args:
        allowed: [nodes, K] booleans, the labels that each node may take.
        known: [nodes] integers. A node whose entry is not negative is held at that label.
        init: [nodes] integers, a labelling that the result is at least as good as. Known labels replace
            its own, and a negative entry stands for the node's best label.
        tolerance: How close `bound` comes to the relaxation's value, per clique of each component, in
            units of the median lead of a table's best score over its next. Unpaid penalties do not count,
            and a lead too small for the precision counts as 30,000 rounding errors of a clique's score.
        max_epochs: The most passes over the cliques, over all stages. Messages there and back count as one.
        progress: Whether to show a bar, outside a trace. By default, one appears on a terminal or in a
            notebook after five seconds.

    The other arguments are those of `infer`.

    Example:
        >>> best = decode([[0.0, 0.0], [0.0, 0.0]], [[0.0, 5.0], [0.0, 0.0]], [[0, 1]])
        >>> best.labels.tolist(), float(best.score), float(best.bound)
        ([0, 1], 5.0, 5.0)
    """
    checks = Checks()
    nodes, pairs, edges, mask = as_scores(node_scores, edge_scores, edges, node_mask)
    _require_room(nodes, pairs, len(edges))
    nodes, labels = restrict(checks, nodes, allowed, mask), nodes.shape[1]
    init = None if init is None else checks.labels(init, mask, labels, "init")
    if known is not None:
        known = checks.labels(known, mask, labels, "known")
        nodes = hold(nodes, known)
        init = None if init is None else namespace(known, init).where(known >= 0, known, init)
    epochs = np.int32(as_count(max_epochs, "max_epochs", 0))
    request = Request(checks.number(tolerance, "tolerance", nodes.dtype), epochs, as_seed(key))
    posed = pose(checks, nodes, pairs, edges, mask.astype(nodes.dtype), Gini(1.0))

    backend, fits = (
        backend_for(posed, init, request),
        table_bytes(len(edges), labels, nodes.dtype) <= memory_limit(),
    )
    plan = backend.prepare(make_plan, constant(posed.task))
    with decoding_bar(progress if backend is HOST and plan.looped is not None else False) as watch:
        result = backend.enter(_answer, posed, plan, init, request, with_tables=fits, watch=watch)
    advice = "The bound holds, but the labelling may be poor or forbidden. Try another tolerance or key."
    if not fits:
        advice = "The bound holds. Going further needs a table on each edge, and those do not fit in memory."
    warn_unless_converged(result, "decode", {Status.STALLED: advice})
    return result


def _require_room(nodes: NodeRows, pairs: PairScores, edges: int) -> None:
    """Refuse a problem whose scores and messages, with their working copies, do not fit in memory."""
    count, labels = nodes.shape
    entries = max((count + edges) * labels, sum(array.size for array in jax.tree.leaves(pairs)))
    require_memory(
        6 * entries * nodes.dtype.itemsize,
        f"Decoding {count:,} nodes and {edges:,} edges with {labels:,} labels",
        "Pass fewer examples at a time, use fewer labels, or pass one of dalcrf.pairs in place of tables.",
    )


def _answer(
    backend: Backend,
    posed: Posed,
    plan: Plan,
    init: Labels | None,
    request: Request,
    *,
    with_tables: bool,
    watch: Watch,
) -> Decoding:
    task, xp = posed.task, backend.xp
    problem = constant((task, plan, init, request))
    best = find_best(
        backend, *problem, posed.status(posed.verdict, posed.dead), with_tables=with_tables, watch=watch
    )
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
        labels=xp.where((task.weight > 0) & (posed.verdict != int(Status.INVALID)), labels, -1),
        score=unless_failed(best.status, score, -np.inf),
        bound=bound,
        gap=gap,
        residual=residual,
        epochs=best.epochs,
        _code=best.status,
    )
