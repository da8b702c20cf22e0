"""Marginal inference on raw scores, and the loss built on it."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, as_count, as_seed
from dalcrf._api.engines import choose_engine
from dalcrf._api.factor_groups import factor_marginals
from dalcrf._api.inference_task import Posed, RawScores, as_scores, pose, restrict, unless_failed
from dalcrf._api.outcome import Outcome, warn_unless_converged
from dalcrf._data.environment import entry_point
from dalcrf._data.missing import SIGNS, are_signs
from dalcrf._data.shapes import (
    FORBIDDEN,
    Labels,
    Mask,
    NodeRows,
    PerClique,
    Scalar,
    Tensor,
    as_array,
    constant,
    is_traced,
    max_normalise,
    namespace,
    nan_unless,
    public,
)
from dalcrf._idal.slots import slots_advice
from dalcrf._kernels.slots import SlotTables
from dalcrf._method.entropies import Bethe, Gini
from dalcrf._method.entropy import Entropy
from dalcrf._planning.task import Task
from dalcrf._runtime.driver import RUNNING, Status
from dalcrf._runtime.engine import Backend, Engine, Multipliers, Request, Solution, Wanted, backend_for

_UNSETTLED = dict.fromkeys(
    (Status.OUT_OF_EPOCHS, Status.STALLED),
    "The messages of belief propagation have not settled, and may never. Raise max_epochs or tolerance, or "
    "use dalcrf.TreeReweighted() or dalcrf.Shearer(), whose maximum is unique.",
)


@public()
class Inference(Outcome):
    """The maximiser and the maximum over the local polytope of ⟨θ, μ⟩ + Σ h(μ).

    Attributes:
        nodes: [nodes, K] marginals, with zeros for masked nodes, and NaN throughout a connected component
            that allows no labelling.
        edges: [edges, K, K] marginals, with zeros for masked edges. With slots, each read builds them.
        value: An upper bound on the maximum, within `gap` of it. Under `Bethe`, an estimate of log Z.
        factors: For each group, a `Table`'s marginals [factors, k1, …, kn], a `Count`'s expected sums
            [factors], or for `AllDifferent` each label's expected count, [factors, K].
    """

    nodes: Array
    edges: Array
    value: Array
    _multipliers: Array
    factors: tuple[Array, ...] = ()
    _factor_multipliers: tuple[tuple[Array, ...], Array | None] = ((), None)

    def __repr__(self) -> str:
        return self._describe("value")


def _whole_tables(result: Inference) -> Array:
    held = vars(result)["edges"]
    return held.whole() if isinstance(held, SlotTables) else held


# Set after the dataclass is made, which would take it for a default.
Inference.edges = property(_whole_tables, lambda result, held: vars(result).update(edges=held))  # type: ignore[assignment, misc]


@public()
@entry_point
def infer(
    node_scores: Any,
    edge_scores: Any = None,
    edges: Any = None,
    *,
    factors: Any = None,
    entropy: Entropy = Gini(1.0),
    node_mask: Any = None,
    tolerance: Any = 1e-5,
    max_epochs: int = 1000,
    key: Any = None,
    init: Inference | None = None,
    slots: int | None = None,
) -> Inference:
    """Compute marginals: the structured counterpart of sparsemax, or with another entropy of softmax.

    The default entropy, `Gini`, is to the CRF what sparsemax is to softmax, and gives exact zeros. For the
    CRF's own marginals pass `Exact()`, or on chains and trees `TreeReweighted()`, which is the same there.
    On a graph that is too wide for `Exact`, those of `Bethe()` are mostly the nearest.

    It works under `jit` and `vmap`. The tables and the value have implicit derivatives in the scores and in
    the entropy's settings, forward and reverse, whose memory does not grow with the epochs. Where the linear
    solve behind the tables' derivative fails, that derivative is NaN.

    Args:
        node_scores: [nodes, K]. A score of -inf forbids a label.
        edge_scores: [edges, K, K], one [K, K] for all edges, or one of `dalcrf.pairs`. A score of -inf
            forbids a pair. Where pairs are forbidden, `gap` is an estimate, and edge tables match their
            nodes within `tolerance`.
        edges: [edges, 2]. A row of -1 is padding.
        factors: A list of groups from `dalcrf.factors`: tables over any number of nodes, and hard
            constraints. They need `Gini`, `Shearer`, `Shannon`, `Bethe` or `Exact`. Constraints are met as
            forbidden pairs are.
        entropy: h, with its strength γ. `TreeReweighted` is exact on chains and trees.
        node_mask: [nodes]. False is padding, and takes the node's edges with it.
        tolerance: Stop when each connected component's gap ≤ tolerance · γ · the number of its cliques,
            which under `Shearer` count by their shares. The `gap` reported also holds the rounding of
            `value`, which can be more than that. Under `Bethe`, stop when the `residual` is this small.
        max_epochs: The most passes over the cliques. Under `Shannon` and `Shearer` each is three sweeps.
        key: A JAX key for the order of the steps.
        init: An earlier result on the same edges, to start from.
        slots: The most entries to keep of each edge's table under `Gini`, as in `fit`. The default keeps
            whole tables in a trace, and where pairs are forbidden.

    Example:
        >>> out = infer([[2.0, 0.0], [0.0, 0.0]], [[3.0, 0.0], [0.0, 3.0]], [[0, 1]])
        >>> [round(float(p), 2) for p in out.nodes[:, 0]]
        [0.67, 0.67]
    """
    scores = as_scores(node_scores, edge_scores, edges, node_mask, factors)
    return _infer(
        "infer", scores, None, _Options(entropy, tolerance, max_epochs, key, init, slots), Wanted.TABLES
    )[1]


@public()
@entry_point
def loss(
    node_scores: Any,
    edge_scores: Any = None,
    edges: Any = None,
    labels: Any = None,
    *,
    factors: Any = None,
    entropy: Entropy = Gini(1.0),
    node_mask: Any = None,
    allowed: Any = None,
    sample_weight: Any = None,
    tolerance: Any = 1e-5,
    max_epochs: int = 1000,
    key: Any = None,
    init: Inference | None = None,
    slots: int | None = None,
) -> Array:
    """Return `infer`'s value less the true labels' score: the structured counterpart of cross-entropy.

    It is summed over the graph, is never negative, has the gradient μ - y in the scores, and has a Hessian.
    Under the default, `Gini`, it is to the CRF's log loss what the sparsemax loss is to cross-entropy. For
    the log loss itself pass `Exact()`, or on chains and trees `TreeReweighted()`.

    Args:
        labels: [nodes] integers. A negative label masks the node. Labels that are forbidden cost +inf.
            None goes with `allowed`.
        allowed: [nodes, K] booleans, the labels that each node may have had. Without `labels`, the loss is
            `infer`'s value less its value over those labels alone. For an exact entropy that is the negative
            marginal log-likelihood, with the gradient μ - μ_allowed. It is not convex.
        sample_weight: [nodes]. An edge takes the mean of its ends' weights, or 0 if either is 0.

    The other arguments are those of `infer`.

    Example:
        >>> round(float(loss([[9.0, 0.0], [9.0, 0.0]], [[1.0, 0.0], [0.0, 1.0]], [[0, 1]], [0, 0])), 3)
        0.0
    """
    scores = as_scores(node_scores, edge_scores, edges, node_mask, factors)
    options = _Options(entropy, tolerance, max_epochs, key, init, slots)
    return _infer("loss", scores, (labels, allowed, sample_weight), options, Wanted.VALUE)[0]


@public()
@entry_point
def loss_with_info(
    node_scores: Any,
    edge_scores: Any = None,
    edges: Any = None,
    labels: Any = None,
    *,
    factors: Any = None,
    entropy: Entropy = Gini(1.0),
    node_mask: Any = None,
    allowed: Any = None,
    sample_weight: Any = None,
    tolerance: Any = 1e-5,
    max_epochs: int = 1000,
    key: Any = None,
    init: Inference | None = None,
    slots: int | None = None,
) -> tuple[Array, Inference]:
    """Return `loss` and the `Inference` behind it, for `has_aux=True`."""
    scores = as_scores(node_scores, edge_scores, edges, node_mask, factors)
    options = _Options(entropy, tolerance, max_epochs, key, init, slots)
    return _infer("loss_with_info", scores, (labels, allowed, sample_weight), options, Wanted.TABLES)


def infer_nodes(
    node_scores: Any,
    edge_scores: Any,
    edges: Any,
    *,
    factors: Any = None,
    node_mask: Any = None,
    **options: Any,
) -> Inference:
    """Call `infer` for its nodes and its value. The result may lack the other tables."""
    if unknown := options.keys() - _Options._fields:
        raise TypeError(f"infer() got an unexpected keyword argument {min(unknown)!r}")
    scores = as_scores(node_scores, edge_scores, edges, node_mask, factors)
    return _infer("infer", scores, None, _Options(**options), Wanted.NODES)[1]


class _Options(NamedTuple):
    """The options that the three functions share, as the user gave them."""

    entropy: Any
    tolerance: Any = 1e-5
    max_epochs: Any = 1000
    key: Any = None
    init: Any = None
    slots: Any = None
    leniency: float = 1.0


class _Truth(NamedTuple):
    """What a loss holds the nodes to: `labels`, or else the labels to which `held` leaves a finite score."""

    labels: Labels | None
    held: NodeRows | None


def _infer(
    name: str, scores: RawScores, given: tuple[Any, Any, Any] | None, options: _Options, wanted: Wanted
) -> tuple[Array, Inference]:
    checks = Checks()
    nodes = scores.nodes
    mask = scores.mask
    labels, allowed, weight = given or (None, None, None)
    if given and labels is None and allowed is None:
        raise TypeError(f"{name} needs labels, or else allowed.")
    if labels is not None:
        given_labels = labels
        labels = checks.labels(labels, mask, nodes.shape[1])
        if nodes.shape[1] == 2 and not is_traced(labels):
            checks.refuse(are_signs(given_labels, mask), lambda _: SIGNS)
    weight = checks.weight(weight, mask if labels is None else labels >= 0, nodes.dtype)
    held = (
        None if allowed is None else restrict(checks, np.zeros(nodes.shape, nodes.dtype), allowed, weight > 0)
    )
    request = Request(
        tolerance=checks.number(options.tolerance, "tolerance", nodes.dtype, zero=True),
        max_epochs=np.int32(as_count(options.max_epochs, "max_epochs", 0)),
        seed=as_seed(options.key),
        leniency=options.leniency,
    )
    posed = pose(checks, scores, weight, options.entropy)
    truth = given and _Truth(labels, held)
    request = request.replace(multipliers=_warm_start(options.init, posed.task))
    value, out = solve(posed, request, wanted, truth=truth, slots=options.slots, edges=len(scores.edges))
    tables = vars(out)["edges"]
    in_slots = not is_traced(out) and isinstance(tables, SlotTables) and not out.converged
    advice = _UNSETTLED if isinstance(posed.task.entropy, Bethe) else {}
    warn_unless_converged(
        out, name, advice, slots_advice(out.nodes, tables.kept.shape[-1]) if in_slots else ""
    )
    return value, out


def solve(
    posed: Posed,
    request: Request,
    wanted: Wanted,
    *,
    truth: _Truth | None = None,
    slots: Any = None,
    edges: int = 0,
) -> tuple[Array, Inference]:
    """Return the loss, if there is a `truth`, and the maximum. `edges` counts those that the user gave."""
    backend = backend_for(posed, truth, request)
    engine = choose_engine(backend, posed.task, slots).plan_inference(backend, posed.task, wanted)
    return backend.enter(
        _answer, posed, engine, truth, request.replace(wanted=wanted, verdict=posed.verdict), edges=edges
    )


def _warm_start(init: Any, task: Task) -> Multipliers | None:
    if init is None:
        return None
    if not isinstance(init, Inference):
        raise TypeError(f"init must be the result of an earlier infer, not a {type(init).__name__}.")
    factors, counts = init._factor_multipliers
    warm = Multipliers((init._multipliers, *factors), counts)
    warm = jax.tree.map(lambda array: as_array(array).astype(task.dtype), warm)
    edges = warm.groups[0]
    if edges.shape != (len(task.edges), 2, task.num_labels):
        raise ValueError(
            f"init has {len(edges)} edges and {edges.shape[-1]} labels, "
            f"but this problem has {len(task.edges)} and {task.num_labels}."
        )
    zeros = Multipliers(
        groups=(edges, *(np.zeros((*nodes.shape, task.num_labels), task.dtype) for nodes in task.scopes[1:])),
        counts=None if task.counts is None else np.zeros(task.counts.lower.shape, task.dtype),
    )
    if not factors and counts is None:
        return zeros
    if jax.tree.map(np.shape, warm) != jax.tree.map(np.shape, zeros):
        raise ValueError("init comes from a problem with other factors.")
    return warm


def _answer(
    backend: Backend,
    posed: Posed,
    engine: Engine,
    truth: _Truth | None,
    request: Request,
    *,
    edges: int,
) -> tuple[Scalar, Inference]:
    task = posed.task
    xp = backend.xp
    excess = None
    found = engine.maximum(backend, task, request)
    infeasible = posed.infeasible(found.components, found.infeasible)
    rounding = posed.rounding * found.is_bound
    status = posed.status(found.status, infeasible)
    gap = _gap(found, request) + 2 * rounding
    value = unless_failed(status, found.value + posed.shift + rounding, -np.inf)
    if truth is not None:
        held = task if truth.held is None else task.with_node_scores(task.node_scores + truth.held)
        if truth.labels is not None:
            excess = found.value - held.score(truth.labels.clip(0, task.num_labels - 1))
        else:
            least, other = _held_value(backend, engine, held, request)
            excess = found.value - least
            gap = gap + _gap(other, request)
            status = xp.where((status == int(Status.CONVERGED)) & (least > -np.inf), other.status, status)
        # Only rounding and the solves' gaps can make this negative, so the correction has no derivative.
        excess = unless_failed(status, excess - constant(xp.minimum(excess, 0)), np.inf)
    count = len(task.edges) * (request.wanted is not Wanted.VALUE)
    multipliers = found.multipliers or Multipliers((xp.zeros((count, 2, task.num_labels), task.dtype),))
    gap, residual, multipliers = backend.diagnostic(
        (gap, xp.asarray(found.residual, task.dtype), multipliers), task
    )

    def shown(tables: Tensor, weight: PerClique, infeasible: Mask) -> Tensor:
        if tables is None:
            return None
        if isinstance(tables, SlotTables):
            return tables.replace(values=shown(tables.values, weight, infeasible))
        shape = (-1, *[1] * (tables.ndim - 1))
        live = weight > 0
        fill = xp.where(live, np.nan, 0).astype(tables.dtype).reshape(shape)
        return nan_unless(
            posed.verdict == RUNNING, xp.where((live & ~infeasible).reshape(shape), tables, fill)
        )

    nodes, pairs, *tables = (
        shown(own, group.weight, group.at_first(infeasible))
        for own, group in itertools.zip_longest(found.tables, task.cliques)
    )
    if posed.factors and request.wanted is Wanted.TABLES:
        pairs = pairs.whole() if isinstance(pairs, SlotTables) else pairs
        pairs, tables = (
            pairs[:edges],
            list(factor_marginals(posed.factors, task.weight, nodes, pairs[edges:], tables)),
        )
    return excess, Inference(
        nodes=nodes,
        edges=pairs,
        value=value,
        gap=gap,
        residual=residual,
        epochs=found.epochs,
        factors=tuple(tables) if request.wanted is Wanted.TABLES else (),
        _code=status,
        _multipliers=multipliers.groups[0],
        _factor_multipliers=(multipliers.groups[1:], multipliers.counts),
    )


def _gap(found: Solution, request: Request) -> Scalar:
    """Edges that could not be repaired, and still disagree, leave no lower bound."""
    gap = namespace(found, request).where(found.unrepaired > request.tolerance, np.inf, found.gap)
    return gap.astype(request.tolerance.dtype)


def _held_value(backend: Backend, engine: Engine, held: Task, request: Request) -> tuple[Scalar, Solution]:
    """Return the maximum over the allowed labels, which is -inf if they leave no labelling, and its solve."""
    xp = backend.xp
    live = held.weight > 0
    nodes, best = max_normalise(xp.where(live[:, None], held.node_scores, 0).T)
    found = engine.maximum(backend, held.with_node_scores(nodes.T), request.replace(wanted=Wanted.VALUE))
    empty = (live & (found.infeasible | (best <= FORBIDDEN))).any()
    value = found.value + (held.weight * xp.where(best > FORBIDDEN, best, 0)).sum()
    return value + xp.where(empty, -np.inf, 0).astype(value.dtype), found
