"""Bounds on log Z from both sides."""

from typing import Any

import jax
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, as_seed
from dalcrf._api.decode import allowed_labelling
from dalcrf._api.infer import solve
from dalcrf._api.inference_task import Posed, RawScores, as_scores, hold, pose, unless_failed
from dalcrf._api.widths import scopes_of, too_wide
from dalcrf._data.environment import entry_point
from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import Labels, Mask, Scalar, as_array, constant, namespace, possibly, public
from dalcrf._messages.conditionals import mean_field_bound
from dalcrf._messages.engine import MessageEngine
from dalcrf._method.entropies import Bethe, Exact, Shearer, TreeReweighted
from dalcrf._method.entropy import Entropy
from dalcrf._runtime.engine import Backend, Request, Wanted, backend_for

_TOLERANCE, _MOST_EPOCHS = 1e-4, 300  # The upper bound holds at any iterate.


@public()
@entry_point
def log_partition_bounds(
    node_scores: Any,
    edge_scores: Any = None,
    edges: Any = None,
    *,
    factors: Any = None,
    node_mask: Any = None,
) -> tuple[Array, Array]:
    """Return a lower and an upper bound on log Z, the logarithm of the sum of exp(score) over all labellings.

    Where `Exact` is cheap, both are its value. A connected component that is too wide gets mean field from
    below, and from above the lower of `TreeReweighted`'s and `Shearer`'s values. The lower bound is -inf if
    no allowed labelling was found. It works under `jit`, `vmap` and `grad`. The arguments are `infer`'s.

    Example:
        >>> import dalcrf
        >>> edges = dalcrf.grid_edges(30, 30)
        >>> lower, upper = log_partition_bounds(np.zeros((900, 2)), 0.3 * np.eye(2), edges)
        >>> round(float(lower)), round(float(upper))
        (885, 923)
    """
    scores = as_scores(node_scores, edge_scores, edges, node_mask, factors)
    wide = too_wide(scopes_of(scores.edges, scores.factors, scores.mask), scores.mask, scores.nodes.shape[1])
    lower = upper = np.zeros((), scores.nodes.dtype)
    if not wide.any() or (possibly(scores.mask) & ~wide).any():
        lower = upper = _maximum(_part(scores, ~wide, Exact()), Exact())
    if wide.any():
        posed = _part(scores, wide, Shearer())
        entropies = [Shearer(), TreeReweighted()] if posed.task.is_pairwise else [Shearer()]
        maxima = [_maximum(posed, entropy) for entropy in entropies]
        lower = lower + _lower_bound(posed)
        upper = upper + namespace(maxima).stack(maxima).min()
    return jax.device_put((lower, upper))


def _part(scores: RawScores, nodes: Mask, entropy: Entropy) -> Posed:
    mask = scores.mask & nodes
    return pose(Checks(), scores._replace(mask=mask), mask.astype(scores.nodes.dtype), entropy)


def _maximum(posed: Posed, entropy: Entropy) -> Scalar:
    request = Request(
        tolerance=np.array(_TOLERANCE, posed.task.dtype),
        max_epochs=np.int32(_MOST_EPOCHS),
        seed=as_seed(None),
    )
    return as_array(solve(posed.under(entropy), request, Wanted.VALUE)[1].value)


def _lower_bound(posed: Posed) -> Scalar:
    """Run mean field from a good labelling. The nodes of hard constraints keep their labels."""
    start = allowed_labelling(posed, as_seed(None))
    task = posed.task
    if (counts := task.counts) is not None:
        xp = namespace(task, start)
        constrained = sum_by(counts.nodes, (counts.weights != 0).astype(np.int32), len(start)) > 0
        held = hold(task.node_scores, xp.where(constrained, start, -1))
        held = xp.where(counts.broken(start).any(), -np.inf, held)
        posed = posed._replace(task=task.with_node_scores(held).replace(counts=None))
    posed, backend = posed.under(Bethe()), backend_for(posed, start)
    plan = MessageEngine().plan_inference(backend, posed.task, Wanted.VALUE)
    return as_array(backend.enter(_mean_field, posed, plan, start))


def _mean_field(backend: Backend, posed: Posed, plan: MessageEngine, start: Labels) -> Scalar:
    start = backend.xp.pad(start, (0, len(plan.timetable.root) - len(start)))
    value = as_array(backend.call(mean_field_bound, plan.potentials(posed.task), plan.timetable, start))
    value = value + posed.shift - constant(posed.rounding)
    return unless_failed(posed.status(posed.verdict, posed.dead), value, -np.inf)
