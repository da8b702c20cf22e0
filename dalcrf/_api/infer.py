"""Marginal inference on raw scores, and the loss built on it."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, as_count, as_seed
from dalcrf._api.engines import choose_engine
from dalcrf._api.inference_task import Posed, RawScores, as_scores, pose, unless_failed
from dalcrf._api.outcome import Outcome, warn_unless_converged
from dalcrf._data.arrays import as_array, constant, namespace
from dalcrf._data.graph import at_nodes
from dalcrf._data.public import public
from dalcrf._data.shapes import EndRows, Labels, Mask, PerClique, Scalar, Tensor
from dalcrf._idal.stores import slots_advice
from dalcrf._kernels.slots import SlotTables
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy
from dalcrf._method.scores import Scores
from dalcrf._method.task import Task
from dalcrf._runtime.backends import HOST, Backend, backend_for
from dalcrf._runtime.engine import Engine, Request
from dalcrf._runtime.status import RUNNING


@public()
class Inference(Outcome):
    """The maximiser and the maximum over the local polytope of ⟨θ, μ⟩ + Σ h(μ).

    Attributes:
        nodes: [nodes, K] marginals, with zeros for masked nodes.
        edges: [edges, K, K] marginals, with zeros for masked edges. With slots, each read builds them.
        value: An upper bound on the maximum, within `gap` of it.
    """

    nodes: Array
    edges: Array
    value: Array
    _multipliers: Array

    def __repr__(self) -> str:
        return self._describe("value")


class Multipliers(NamedTuple):
    """An `init` that was not found by `infer`."""

    multipliers: EndRows


def _whole_tables(result: Inference) -> Array:
    held = vars(result)["edges"]
    return held.whole() if isinstance(held, SlotTables) else held


# Set after the dataclass is made, which would take it for a default.
Inference.edges = property(_whole_tables, lambda result, held: vars(result).update(edges=held))  # type: ignore[assignment, misc]


@public()
def infer(
    node_scores: Any,
    edge_scores: Any,
    edges: Any,
    *,
    entropy: Entropy = Gini(1.0),
    node_mask: Any = None,
    tolerance: Any = 1e-5,
    max_epochs: int = 1000,
    key: Any = None,
    init: Inference | None = None,
    slots: int | None = None,
) -> Inference:
    """Compute marginals: the structured counterpart of a softmax.

    It works under `jit` and `vmap`. The tables and the value have implicit derivatives in the scores and in
    the entropy's settings, forward and reverse, whose memory does not grow with the epochs. Where the linear
    solve behind the tables' derivative fails, that derivative is NaN.

    Args:
        node_scores: [nodes, K]. A score of -inf forbids a label.
        edge_scores: [edges, K, K], one [K, K] for all edges, or one of `dalcrf.pairs`. A score of -inf
            forbids a pair. Where pairs are forbidden, `gap` is an estimate, and edge tables match their
            nodes within `tolerance`.
        edges: [edges, 2]. A row of -1 is padding.
        entropy: h, with its strength γ. `TreeReweighted` is exact on chains and trees.
        node_mask: [nodes]. False is padding, and takes the node's edges with it.
        tolerance: Stop when each connected component's gap ≤ tolerance · γ · the number of its cliques.
            The `gap` reported also holds the rounding of `value`, which can be more than that.
        max_epochs: The most passes over the cliques.
        key: A JAX key for the order of the steps.
        init: An earlier result on the same edges, to start from.
        slots: The most entries to keep of each edge's table under `Gini`, as in `fit`. The default keeps
            whole tables in a trace, and where pairs are forbidden.

    Example:
        >>> out = infer([[2.0, 0.0], [0.0, 0.0]], [[3.0, 0.0], [0.0, 3.0]], [[0, 1]])
        >>> [round(float(p), 2) for p in out.nodes[:, 0]]
        [0.67, 0.67]
    """
    scores = as_scores(node_scores, edge_scores, edges, node_mask)
    return _infer("infer", scores, None, None, entropy, tolerance, max_epochs, key, init, slots)[1]


@public()
def loss(
    node_scores: Any,
    edge_scores: Any,
    edges: Any,
    labels: Any,
    *,
    entropy: Entropy = Gini(1.0),
    node_mask: Any = None,
    sample_weight: Any = None,
    tolerance: Any = 1e-5,
    max_epochs: int = 1000,
    key: Any = None,
    init: Inference | None = None,
    slots: int | None = None,
) -> Array:
    """Return `infer`'s value less the true labels' score: the structured counterpart of cross-entropy.

    It is summed over the graph, is never negative, has the gradient μ - y in the scores, and has a Hessian.

    Args:
        labels: [nodes] integers. A negative label masks the node. Labels that are forbidden cost +inf.
        sample_weight: [nodes]. An edge takes the mean of its ends' weights, or 0 if either is 0.

    The other arguments are those of `infer`.

    Example:
        >>> round(float(loss([[9.0, 0.0], [9.0, 0.0]], [[1.0, 0.0], [0.0, 1.0]], [[0, 1]], [0, 0])), 3)
        0.0
    """
    scores = as_scores(node_scores, edge_scores, edges, node_mask)
    return _infer("loss", scores, labels, sample_weight, entropy, tolerance, max_epochs, key, init, slots)[0]


@public()
def loss_with_info(
    node_scores: Any,
    edge_scores: Any,
    edges: Any,
    labels: Any,
    *,
    entropy: Entropy = Gini(1.0),
    node_mask: Any = None,
    sample_weight: Any = None,
    tolerance: Any = 1e-5,
    max_epochs: int = 1000,
    key: Any = None,
    init: Inference | None = None,
    slots: int | None = None,
) -> tuple[Array, Inference]:
    """Return `loss` and the `Inference` behind it, for `has_aux=True`."""
    scores = as_scores(node_scores, edge_scores, edges, node_mask)
    return _infer(
        "loss_with_info", scores, labels, sample_weight, entropy, tolerance, max_epochs, key, init, slots
    )


def _infer(
    name: str,
    scores: RawScores,
    labels: Any,
    weight: Any,
    entropy: Any,
    tolerance: Any,
    max_epochs: Any,
    key: Any,
    init: Any,
    slots: Any,
) -> tuple[Array, Inference]:
    checks, (nodes, pairs, edges, mask) = Checks(), scores
    if init is not None and not isinstance(init, Inference | Multipliers):
        raise TypeError(f"init must be the result of an earlier infer, not a {type(init).__name__}.")
    if isinstance(init, Inference) and init._multipliers.shape != (len(edges), 2, nodes.shape[1]):
        raise ValueError(
            f"init has {len(init._multipliers)} edges and {init.nodes.shape[1]} labels, "
            f"but this problem has {len(edges)} and {nodes.shape[1]}."
        )
    warm = init and (init.multipliers if isinstance(init, Multipliers) else init._multipliers)
    if name != "infer":
        labels = checks.labels(labels, mask, nodes.shape[1])
    weight = checks.weight(weight, mask if labels is None else labels >= 0, nodes.dtype)
    request = Request(
        tolerance=checks.number(tolerance, "tolerance", nodes.dtype, zero=True),
        max_epochs=np.int32(as_count(max_epochs, "max_epochs", 0)),
        seed=as_seed(key),
        multipliers=None if warm is None else as_array(warm).astype(nodes.dtype),
    )
    posed = pose(checks, nodes, pairs, edges, weight, entropy)
    backend = backend_for(posed, labels, request)
    with_tables = name != "loss"
    engine = choose_engine(posed.task, slots).plan_inference(backend, posed.task, with_tables)
    value, out = backend.enter(_answer, posed, engine, labels, request, with_tables=with_tables)
    held = vars(out)["edges"]
    in_slots = backend is HOST and isinstance(held, SlotTables) and not out.converged
    warn_unless_converged(out, name, {}, slots_advice(out.nodes, held.kept.shape[-1]) if in_slots else "")
    return value, out


def _answer(
    backend: Backend,
    posed: Posed,
    engine: Engine,
    labels: Labels | None,
    request: Request,
    *,
    with_tables: bool,
) -> tuple[Scalar, Inference]:
    task, xp = posed.task, backend.xp
    found = engine.maximum(backend, task, request, posed.verdict, with_tables)
    infeasible = posed.infeasible(found.components, found.infeasible)
    found = found._replace(status=posed.status(found.status, infeasible))
    failed = infeasible | (posed.verdict != RUNNING)
    rounding = posed.rounding * found.is_bound
    # Edges that could not be repaired, and still disagree, leave no lower bound.
    gap = xp.where(found.unrepaired > request.tolerance, np.inf, found.gap + 2 * rounding)
    gap, residual, multipliers = backend.diagnostic((gap, found.residual, found.multipliers), task)

    def shown(tables: Tensor, weight: PerClique, failed: Mask) -> Tensor:
        if tables is None:
            return None
        if isinstance(tables, SlotTables):
            return tables.replace(values=shown(tables.values, weight, failed))
        shape, fill = (-1, *[1] * (tables.ndim - 1)), xp.where(failed, np.nan, 0).astype(tables.dtype)
        return xp.where(((weight > 0) & ~failed).reshape(shape), tables, fill.reshape(shape))

    out = Inference(
        nodes=shown(found.nodes, task.weight, failed),
        edges=shown(found.edges, task.edge_weight(), at_nodes(failed, task.graph.edges[:, 0].clip(0))),
        value=unless_failed(found.status, found.value + posed.shift + rounding, -np.inf),
        gap=gap,
        residual=residual,
        epochs=found.epochs,
        _code=found.status,
        _multipliers=multipliers,
    )
    if labels is None:
        return None, out
    excess = found.value - _true_score(task, labels)
    # Only rounding can make this negative, so the correction has no derivative.
    return unless_failed(found.status, excess - constant(xp.minimum(excess, 0)), np.inf), out


def _true_score(task: Task, labels: Labels) -> Scalar:
    xp = namespace(task, labels)
    on_nodes, on_edges = Scores.of(task).terms(labels.clip(0, task.num_labels - 1))
    # A forbidden label scores -inf, which must not meet a weight's derivative.
    terms = [xp.where(xp.isfinite(t), t, 0) for t in (on_nodes, on_edges)]
    finite = xp.isfinite(on_nodes).all() & xp.isfinite(on_edges).all()
    total = (task.weight * terms[0]).sum() + (task.edge_weight() * terms[1]).sum()
    return total + xp.where(finite, 0, -np.inf).astype(total.dtype)
