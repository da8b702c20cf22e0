"""Marginal inference on raw scores, and the loss built on it."""

import itertools
from typing import Any

import jax
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, Options, with_defaults, zero_unless
from dalcrf._api.engines import choose_engine
from dalcrf._api.factor_groups import factor_marginals
from dalcrf._api.inference_task import Posed, as_scores, pose, restrict, unless_failed, weighted_best
from dalcrf._api.results import Outcome, warn_unless_converged
from dalcrf._data.arrays import (
    FORBIDDEN,
    Labels,
    NodeRows,
    Scalar,
    Tensor,
    as_array,
    constant,
    is_traced,
    max_normalise,
    nan_unless,
)
from dalcrf._data.environment import entry_point
from dalcrf._data.missing import SIGNS, are_signs
from dalcrf._data.pytree import public
from dalcrf._idal.slots import slots_advice
from dalcrf._kernels.slots import SlotTables
from dalcrf._method.entropies import Bethe, Gini
from dalcrf._method.entropy import Entropy
from dalcrf._planning.task import Group, Task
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
        residual: max |Aμ|: how far the solver's edge tables disagree with their nodes.
        factors: For each group, a `Table`'s marginals [factors, k1, …, kn], a `Count`'s expected sums
            [factors], or for `AllDifferent` each label's expected count, [factors, K].
    """

    nodes: Array
    edges: Array
    value: Array
    residual: Array
    _multipliers: Array
    factors: tuple[Array, ...] = ()
    _factor_multipliers: tuple[tuple[Array, ...], Array | None] = ((), None)

    def __repr__(self) -> str:
        return self._describe("value")


def _whole(tables: Tensor | SlotTables) -> Array:
    return tables.whole() if isinstance(tables, SlotTables) else tables


# A result stores its slots, and builds whole tables when they are read. The property is set after the
# dataclass is made, which would take it for a default.
Inference.edges = property(  # type: ignore[assignment, misc]
    lambda result: _whole(vars(result)["edges"]), lambda result, tables: vars(result).update(edges=tables)
)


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
    """Compute the marginals of the nodes, edges and factors.

    The default entropy, `Gini`, gives exact zeros. For the CRF's own marginals pass `Exact()`, or on chains
    and trees `TreeReweighted()`, which is the same there.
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
    return _infer("infer", Wanted.TABLES, Options(**locals()))[1]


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
    For the CRF's log loss pass `Exact()`, or on chains and trees `TreeReweighted()`.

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
    return _infer("loss", Wanted.VALUE, Options(**locals()))[0]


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
    return _infer("loss_with_info", Wanted.TABLES, Options(**locals()))


def infer_nodes(
    *scores: Any, wanted: Wanted = Wanted.NODES, leniency: float = 1.0, **options: Any
) -> Inference:
    """Call `infer` for its nodes and its value, or what else is `wanted`. The result may lack the rest."""
    return _infer("infer", wanted, with_defaults(infer, *scores, **options), leniency)[1]


def _infer(name: str, wanted: Wanted, options: Options, leniency: float = 1.0) -> tuple[Array, Inference]:
    """Answer a call of `infer` or of a loss. `infer` gets None for the loss."""
    checks = Checks()
    scores = as_scores(options)
    nodes = scores.nodes
    live = scores.mask
    labels = options.labels
    if labels is not None:
        labels = checks.labels(labels, live, nodes.shape[1])
        if nodes.shape[1] == 2 and not is_traced(labels):
            checks.refuse(are_signs(options.labels, live), lambda _: SIGNS)
        live = labels >= 0
    weight = checks.weight(options.sample_weight, live, nodes.dtype)
    restriction = None
    if options.allowed is not None:
        restriction = restrict(checks, np.zeros(nodes.shape, nodes.dtype), options.allowed, weight > 0)
    elif labels is None and name != "infer":
        raise TypeError(f"{name} needs labels, or else allowed.")
    request = checks.request(options, nodes.dtype)
    posed = pose(checks, scores, options.entropy, weight)
    request = request.replace(
        wanted=wanted, leniency=leniency, multipliers=_warm_start(options.init, posed.task)
    )
    value, result = solve(posed, request, labels, restriction, options.slots, len(scores.edges))

    tables = vars(result)["edges"]
    first_advice = ""
    if isinstance(tables, SlotTables) and not is_traced(result) and not result.converged:
        first_advice = slots_advice(result.nodes, tables.kept.shape[-1])
    warn_unless_converged(
        result, name, _UNSETTLED if isinstance(options.entropy, Bethe) else {}, first_advice
    )
    return value, result


def solve(
    posed: Posed,
    request: Request,
    labels: Labels = None,
    restriction: NodeRows = None,
    slots: Any = None,
    edges: int = 0,
) -> tuple[Array, Inference]:
    """Return the loss, if there are `labels` or a `restriction`, and the maximum.

    Args:
        restriction: 0 for each label that a node may have had, and -inf for the others.
        edges: The number of edges that the user gave. Factors over two nodes follow them in the task.
    """
    backend = backend_for(posed, labels, restriction, request)
    engine = choose_engine(backend, posed.task, slots).plan_inference(backend, posed.task, request.wanted)
    request = request.replace(verdict=posed.verdict)
    return backend.enter(_answer, posed, engine, request, labels, restriction, edges=edges)


def _warm_start(init: Any, task: Task) -> Multipliers | None:
    """Return the multipliers of an earlier result. If it had no factors, those of the task start from 0."""
    if init is None:
        return None
    if not isinstance(init, Inference):
        raise TypeError(f"init must be the result of an earlier infer, not a {type(init).__name__}.")
    edges, (factors, counts) = jax.tree.map(
        lambda array: as_array(array).astype(task.dtype), (init._multipliers, init._factor_multipliers)
    )
    if edges.shape != (len(task.edges), 2, task.num_labels):
        raise ValueError(
            f"init has {len(edges)} edges and {edges.shape[-1]} labels, "
            f"but this problem has {len(task.edges)} and {task.num_labels}."
        )
    zeros = (
        tuple(np.zeros((*nodes.shape, task.num_labels), task.dtype) for nodes in task.scopes[1:]),
        None if task.counts is None else np.zeros(task.counts.lower.shape, task.dtype),
    )
    if not factors and counts is None:
        factors, counts = zeros
    if jax.tree.map(np.shape, (factors, counts)) != jax.tree.map(np.shape, zeros):
        raise ValueError("init comes from a problem with other factors.")
    return Multipliers((edges, *factors), counts)


def _answer(
    backend: Backend,
    posed: Posed,
    engine: Engine,
    request: Request,
    labels: Labels,
    restriction: NodeRows,
    *,
    edges: int,
) -> tuple[Scalar, Inference]:
    """Do what `solve` does, once the engine has its plan. In a trace, this is one staged program."""
    task = posed.task
    xp = backend.xp

    def gap_of(solution: Solution) -> Scalar:
        """Edges that could not be repaired, and still disagree, leave no lower bound."""
        return xp.where(solution.unrepaired > request.tolerance, np.inf, solution.gap).astype(task.dtype)

    solution = engine.maximum(backend, task, request)
    infeasible = posed.infeasible(solution.components, solution.infeasible)
    rounding = posed.rounding * solution.is_bound
    status = posed.status(solution.status, infeasible)
    gap = gap_of(solution) + 2 * rounding
    value = unless_failed(status, solution.value + posed.shift + rounding, -np.inf)

    excess = None
    restricted = task if restriction is None else task.with_node_scores(task.node_scores + restriction)
    if labels is not None:
        excess = solution.value - restricted.score(labels.clip(0, task.num_labels - 1))
    elif restriction is not None:
        least, other = _restricted_maximum(backend, engine, restricted, request)
        excess = solution.value - least
        gap = gap + gap_of(other)
        status = xp.where((status == int(Status.CONVERGED)) & (least > -np.inf), other.status, status)
    if excess is not None:
        # Only rounding and the solves' gaps can make this negative, so the correction has no derivative.
        excess = unless_failed(status, excess - constant(xp.minimum(excess, 0)), np.inf)

    count = len(task.edges) * (request.wanted is not Wanted.VALUE)
    multipliers = solution.multipliers or Multipliers((xp.zeros((count, 2, task.num_labels), task.dtype),))
    gap, residual, multipliers = backend.diagnostic(
        (gap, xp.asarray(solution.residual, task.dtype), multipliers), task
    )

    def shown(tables: Tensor, group: Group) -> Tensor:
        """Put 0 in the tables of masked cliques, and NaN in those of components that allow nothing."""
        if tables is None:
            return None
        if isinstance(tables, SlotTables):
            return tables.replace(values=shown(tables.values, group))
        shape = (-1, *[1] * (tables.ndim - 1))
        live = group.weight.reshape(shape) > 0
        fill = xp.where(live, np.nan, 0).astype(tables.dtype)
        solved = live & ~group.at_first(infeasible).reshape(shape)
        return nan_unless(posed.verdict == RUNNING, xp.where(solved, tables, fill))

    nodes, pairs, *tables = itertools.starmap(shown, itertools.zip_longest(solution.tables, task.cliques))
    factors: tuple = ()
    if posed.factors and request.wanted is Wanted.TABLES:
        pairs = _whole(pairs)
        factors = tuple(factor_marginals(posed.factors, nodes, pairs[edges:], tables))
        pairs = pairs[:edges]
    return excess, Inference(
        nodes=nodes,
        edges=pairs,
        value=value,
        gap=gap,
        residual=residual,
        epochs=solution.epochs,
        factors=factors,
        _code=status,
        _multipliers=multipliers.groups[0],
        _factor_multipliers=(multipliers.groups[1:], multipliers.counts),
    )


def _restricted_maximum(
    backend: Backend, engine: Engine, task: Task, request: Request
) -> tuple[Scalar, Solution]:
    """Return the maximum over the allowed labels, which is -inf if they leave no labelling, and its solve."""
    live = task.weight > 0
    nodes, best = max_normalise(zero_unless(live, task.node_scores).T)
    solution = engine.maximum(backend, task.with_node_scores(nodes.T), request.replace(wanted=Wanted.VALUE))
    empty = (live & (solution.infeasible | (best <= FORBIDDEN))).any()
    value = solution.value + weighted_best(task.weight, best).sum()
    return value + backend.xp.where(empty, -np.inf, 0).astype(value.dtype), solution
