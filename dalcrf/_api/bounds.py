"""A lower and an upper bound on log Z, for any graph."""

from typing import Any

import jax
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, Options, as_seed, marked
from dalcrf._api.decode import allowed_labelling
from dalcrf._api.engines import too_wide
from dalcrf._api.infer import solve
from dalcrf._api.inference_task import Posed, as_scores, hold, pose, unless_failed
from dalcrf._api.sampling import by_conditionals
from dalcrf._data.arrays import Labels, Scalar, as_array, constant, namespace, pad_rows, possibly
from dalcrf._data.environment import entry_point
from dalcrf._data.pytree import public
from dalcrf._messages.conditionals import mean_field_bound
from dalcrf._messages.engine import MessageEngine
from dalcrf._method.entropies import Exact, Shearer, TreeReweighted
from dalcrf._runtime.engine import Backend, Request, Wanted

# The upper bound on log Z holds at any iterate, so its solve may be short.
_TOLERANCE = 1e-4
_MOST_EPOCHS = 300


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
    scores = as_scores(Options(**locals()))
    wide = too_wide(scores.edges, scores.factors, scores.mask, scores.nodes.shape[1])
    lower = upper = np.zeros((), scores.nodes.dtype)
    if not wide.any() or (possibly(scores.mask) & ~wide).any():
        lower = upper = _maximum(pose(Checks(), scores._replace(mask=scores.mask & ~wide), Exact()))
    if wide.any():
        posed = pose(Checks(), scores._replace(mask=scores.mask & wide), Shearer())
        maxima = [_maximum(posed)]
        if posed.task.is_pairwise:
            maxima.append(_maximum(posed.under(TreeReweighted())))
        lower = lower + _lower_bound(posed)
        upper = upper + namespace(maxima).stack(maxima).min()
    return jax.device_put((lower, upper))


def _maximum(posed: Posed) -> Scalar:
    request = Request(
        tolerance=np.array(_TOLERANCE, posed.task.dtype),
        max_epochs=np.int32(_MOST_EPOCHS),
        seed=as_seed(None),
        wanted=Wanted.VALUE,
    )
    return as_array(solve(posed, request)[1].value)


def _lower_bound(posed: Posed) -> Scalar:
    """Run mean field from a good labelling. The nodes of hard constraints keep their labels."""
    start = allowed_labelling(posed, as_seed(None))
    task = posed.task
    if (counts := task.counts) is not None:
        xp = namespace(task, start)
        constrained = marked(counts.nodes, counts.weights != 0, len(start))
        nodes = hold(task.node_scores, xp.where(constrained, start, -1))
        nodes = xp.where(counts.broken(start).any(), -np.inf, nodes)
        posed = posed._replace(task=task.with_node_scores(nodes).replace(counts=None))
    return as_array(by_conditionals(_mean_field, posed, start))


def _mean_field(backend: Backend, posed: Posed, plan: MessageEngine, start: Labels) -> Scalar:
    start = pad_rows(start, len(plan.timetable.root))
    value = as_array(backend.call(mean_field_bound, plan.potentials(posed.task), plan.timetable, start))
    return unless_failed(posed.judged().verdict, value + posed.shift - constant(posed.rounding), -np.inf)
