"""The best labelling, with a bound on all of them."""

from typing import Any

import jax
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, Options
from dalcrf._api.inference_task import Posed, RawScores, as_scores, hold, pose, restrict, unless_failed
from dalcrf._api.results import Outcome, warn_unless_converged
from dalcrf._data.arrays import Labels, Scalar, Scopes, Seed, as_array, constant, namespace, surely
from dalcrf._data.environment import entry_point, for_caller
from dalcrf._data.memory import require_memory
from dalcrf._data.pytree import public
from dalcrf._decoding.decoder import Best, Plan, find_best, make_plan
from dalcrf._decoding.matching import best_matching, matching_rows
from dalcrf._decoding.rounds import Watch, decoding_bar
from dalcrf._method.entropies import Gini
from dalcrf._runtime.driver import RUNNING, Status
from dalcrf._runtime.engine import HOST, Backend, Request, backend_for

# The budget of `allowed_labelling`.
_BRIEF_EPOCHS = 50
_BRIEF_SECONDS = 1.0


@public()
class Decoding(Outcome):
    """A labelling, and how far from the best it can be. `gap` is `bound - score`.

    `converged` says that the gap is within the tolerance.

    Attributes:
        labels: [nodes], with -1 for masked nodes, and throughout a component that allows no labelling.
        score: The labelling's score, which is -inf if it breaks a constraint.
        bound: No labelling scores more.
        optimal: Whether the bound proves the labelling best, to within the rounding of its sums.
    """

    labels: Array
    score: Array
    bound: Array
    optimal: Array | bool = False

    def __repr__(self) -> str:
        return self._describe("score", "bound")


@public()
@entry_point
def decode(
    node_scores: Any,
    edge_scores: Any = None,
    edges: Any = None,
    *,
    factors: Any = None,
    node_mask: Any = None,
    allowed: Any = None,
    known: Any = None,
    init: Any = None,
    tolerance: Any = 1e-3,
    max_epochs: int = 5000,
    time_limit: float = 5.0,
    key: Any = None,
    progress: bool | None = None,
) -> Decoding:
    """Find a labelling with a high score, and bound the score of every labelling.

    Each connected component is solved exactly if it has no loop, or is narrow. The others get ordered
    messages (TRW-S), which keep K numbers for each edge. Where a gap remains it anneals, solves narrow parts
    exactly, and branches and cuts. It works under `jit` and `vmap`. There, nodes and edges alone get
    messages and annealing, on the device, and a problem with `factors` calls back to the host for the rest.
    Rows of `AllDifferent` alone, which share no node, are solved as assignment problems, with no callback.

    Args:
        allowed: [nodes, K] booleans, the labels that each node may take.
        known: [nodes] integers. A node whose entry is not negative is held at that label.
        init: [nodes] integers, a labelling that the result is at least as good as. Known labels replace
            its own, and a negative entry stands for the node's best label.
        tolerance: The gap to allow, per clique of each component, in
            units of the median margin between a table's top two scores. Unpaid penalties do not count,
            and a margin too small for the precision counts as 30,000 rounding errors of a clique's score.
            A component with `factors` has to be solved exactly.
        max_epochs: The most rounds of messages, there and back.
        time_limit: About the most seconds for elimination, and again for the search. Each component that
            still breaks a constraint gets a tenth of it at least. 0 leaves both out. A search that is cut off
            may end differently on another machine.
        progress: Whether to show a bar, outside a trace. By default, one appears on a terminal or in a
            notebook after five seconds.

    The other arguments are those of `infer`.

    Example:
        >>> best = decode([[0.0, 0.0], [0.0, 0.0]], [[0.0, 5.0], [0.0, 0.0]], [[0, 1]])
        >>> best.labels.tolist(), float(best.score), float(best.bound)
        ([0, 1], 5.0, 5.0)
    """
    options = Options(**locals())
    checks = Checks()
    scores = as_scores(options)
    _require_room(scores)
    nodes = restrict(checks, scores.nodes, allowed, scores.mask)
    if init is not None:
        init = checks.labels(init, scores.mask, nodes.shape[1], "init")
    if known is not None:
        known = checks.labels(known, scores.mask, nodes.shape[1], "known")
        nodes = hold(nodes, known)
        init = None if init is None else namespace(known, init).where(known >= 0, known, init)
    request = checks.request(options, nodes.dtype, zero=False)
    seconds = checks.number(time_limit, "time_limit", nodes.dtype, zero=True)
    seconds = None if surely(seconds == 0) else seconds  # So that a traced call holds no callback.
    rows = None if len(scores.edges) else matching_rows(scores.factors, nodes.shape[1])
    if rows is None:
        result = _solve(pose(checks, scores._replace(nodes=nodes), Gini()), init, request, seconds, progress)
    else:
        posed = pose(checks, scores._replace(nodes=nodes, factors=()), Gini())
        result = backend_for(posed).enter(_answer_matching, posed, rows)
    advice = "The bound holds, and a better labelling may exist. " + for_caller(
        "Raise time_limit, or try another key.",
        predict="Try another key, or pass the model's scores to decode, which can search for longer.",
        estimator="Try another random_state, or method='marginal'.",
    )
    warn_unless_converged(result, "decode", {Status.STALLED: advice})
    return result


def allowed_labelling(posed: Posed, seed: Seed) -> Labels:
    """Return a good labelling soon. It searches only where factors make it hard to find an allowed one."""
    task = posed.task
    request = Request(tolerance=np.array(1e-3, task.dtype), max_epochs=np.int32(_BRIEF_EPOCHS), seed=seed)
    is_hard = task.counts is not None or (task.forbids and len(task.groups) > 1)
    seconds = np.array(_BRIEF_SECONDS, task.dtype) if is_hard else None
    return as_array(_solve(constant(posed), None, request, seconds, progress=False).labels).clip(0)


def _solve(
    posed: Posed, init: Labels | None, request: Request, seconds: Scalar | None, progress: bool | None
) -> Decoding:
    backend = backend_for(posed, init, request, seconds)
    plan = backend.prepare(make_plan, constant(posed.task))
    with decoding_bar(progress if backend is HOST and plan.looped is not None else False) as watch:
        return backend.enter(_answer, posed, plan, init, request, seconds, watch=watch)


def _require_room(scores: RawScores) -> None:
    """Refuse a problem whose scores and messages, with their working copies, do not fit in memory."""
    count, labels = scores.nodes.shape
    edges = len(scores.edges)
    entries = max((count + edges) * (labels + 6), sum(array.size for array in jax.tree.leaves(scores.pairs)))
    require_memory(
        6 * entries * scores.nodes.dtype.itemsize,
        f"Decoding {count:,} nodes and {edges:,} edges with {labels:,} labels",
        "Pass fewer examples at a time, use fewer labels, or pass one of dalcrf.pairs in place of tables.",
    )


def _answer(
    backend: Backend,
    posed: Posed,
    plan: Plan,
    init: Labels | None,
    request: Request,
    seconds: Scalar | None,
    *,
    watch: Watch,
) -> Decoding:
    task = posed.task
    valid = posed.verdict == RUNNING
    task = (
        task.replace(components=plan.components[: task.num_nodes])
        if task.is_pairwise
        else task.by_component()
    )
    request = request.replace(max_epochs=request.max_epochs * valid)
    seconds = None if seconds is None else backend.xp.where(valid, seconds, 0)
    best = find_best(backend, *constant((task, plan, init, request, seconds)), watch)
    return _as_decoding(backend, posed, best)


def _answer_matching(backend: Backend, posed: Posed, rows: Scopes) -> Decoding:
    return _as_decoding(backend, posed, best_matching(backend, constant(posed.task), rows))


def _as_decoding(backend: Backend, posed: Posed, best: Best) -> Decoding:
    task = posed.task
    xp = backend.xp
    infeasible = posed.infeasible(best.components, best.infeasible)
    status = posed.status(best.status, infeasible)
    # Taken from the scores themselves, so that it has their derivative.
    score = task.score(best.labels) + posed.shift
    reached = constant(score)
    bound = constant(xp.where(best.exact, score, best.bound + posed.shift + posed.rounding))
    gap = xp.where(reached > -np.inf, bound, np.inf) - xp.where(reached > -np.inf, reached, 0)
    bound, gap = backend.diagnostic(
        (unless_failed(status, bound, -np.inf), unless_failed(status, gap, np.inf)), task
    )
    return Decoding(
        labels=xp.where((task.weight > 0) & (posed.verdict == RUNNING) & ~infeasible, best.labels, -1),
        score=unless_failed(status, score, -np.inf),
        bound=bound,
        optimal=best.optimal & (status == int(Status.CONVERGED)),
        gap=gap,
        epochs=best.epochs,
        _code=status,
    )
