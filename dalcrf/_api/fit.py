"""`fit`: its arguments, and their checks."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from dalcrf._api.checked_graph import training_set
from dalcrf._api.checks import Checks, as_count, as_seed
from dalcrf._api.engines import choose_learner
from dalcrf._api.learning import Job, Learnt, learn_in_trace, learn_on_host
from dalcrf._api.learning_task import learning_task, refuse_lost_edges
from dalcrf._api.outcome import warn_unless_converged
from dalcrf._api.results import FitResult, Interrupted
from dalcrf._data.environment import entry_point, for_caller
from dalcrf._data.graph import Graph
from dalcrf._data.shapes import Flag, Mask, as_array, namespace, public, refuse
from dalcrf._idal.slots import slots_advice
from dalcrf._idal.solver import IDAL
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy
from dalcrf._method.model import Model
from dalcrf._planning.blocks import Snapshot
from dalcrf._planning.task import Task
from dalcrf._runtime.archive import Checkpoint
from dalcrf._runtime.driver import Goal, Status
from dalcrf._runtime.engine import TRACE, backend_for
from dalcrf._runtime.placement import Placement

Result = TypeVar("Result", bound=FitResult)


@public()
@entry_point
def fit(
    graph: Graph,
    labels: Any,
    *,
    num_labels: int | None = None,
    regularization: Any = 1.0,
    l1: Any = 0.0,
    entropy: Entropy = Gini(1.0),
    pairwise: str | Sequence[str] = "full",
    sample_weight: Any = None,
    margin: Any = 0.0,
    solver: Any = IDAL(),
    slots: int | None = None,
    tolerance: Any = 1e-3,
    max_epochs: int = 1000,
    key: Any = None,
    init: FitResult | Model | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 60.0,
    mesh: jax.sharding.Mesh | None = None,
) -> FitResult:
    """Learn a CRF, and certify how close the result is to the best one.

    It minimises λ/2 ‖w‖² + λ₁ ‖w‖₁ + the maximum over the local polytope of ⟨θ(w), μ - y⟩ + Σ h(μ). The loss
    is summed, and features are used as given, with no intercept and no scaling. It works under `jit`, `vmap`
    and `grad`: the model, `primal` and `dual` have the derivatives of the exact optimum.

    The default entropy, `Gini`, is to the CRF what sparsemax is to softmax: its marginals have exact zeros.
    `Exact()` learns the CRF itself, by maximum likelihood, as does `TreeReweighted()` on chains and trees.

    Args:
        graph: The training examples, joined by `batch`.
        labels: [nodes] integers. A negative label masks the node and its edges. If that would take nine in
            ten of the edges, it is refused: `fit_latent` keeps such nodes.
        num_labels: K. The default is the width of the offsets, or else the largest label + 1. Required
            when the labels are traced.
        regularization: λ, above 0.
        l1: λ₁, which is CRFsuite's c1. It makes weights exactly 0.
        entropy: h, with its strength γ. Without offsets or a margin, only λγ changes predictions.
        pairwise: "full", "symmetric", "antisymmetric" or "potts" (a multiple of the identity), or one of
            these for each edge feature.
        sample_weight: [nodes]. An edge takes the mean of its ends' weights, or 0 if either is 0.
        margin: The cost of a wrong label in training: a number, or [K, K] indexed by (true, predicted).
        solver: `IDAL`, `ScalarIDAL`, or any object with `init` and `step`.
        slots: The most entries to keep of each edge's table, for `IDAL` with `Gini`. Each node then keeps
            √slots labels at a time, and the certificate still covers all K² entries. The default uses slots
            where they are quicker, and adds more when they fill. In a trace, or with several processes, it
            keeps whole tables.
        tolerance: Stop when gap ≤ tolerance · primal.
        max_epochs: The most passes over the cliques.
        key: A JAX key for the order of the steps. The default is `jax.random.key(0)`.
        init: An earlier result on the same graph, to resume it or to walk a path of λ. Any other
            argument may differ too. It stays usable. Or a `Model` with weights of the same shapes, even
            one from other examples.
        progress: Whether to show a bar. The default is to show one on a terminal or in a notebook.
        checkpoint: A file to keep the solver's state in. If it exists, the fit resumes from it.
        checkpoint_every: The seconds between two checkpoints. One is also written at the end. One that
            cannot be written warns, and the fit goes on.
        mesh: Devices to spread the examples over. With several processes, each passes its own examples.
            More than one device needs `IDAL`.

    Returns:
        The model with its certificate. Outside a trace, a fit that does not converge also warns.

    Raises:
        Interrupted: On Ctrl-C. It carries the result so far.

    Example:
        >>> graph = Graph([[1.0], [0.2], [-0.1], [-1.0]], [[0, 1], [1, 2], [2, 3], [3, 0]])
        >>> result = fit(graph, [0, 0, 1, 1])
        >>> result.converged, bool(result.gap <= 1e-3 * result.primal)
        (True, True)
    """
    checks = Checks()
    data = training_set(checks, graph, labels, num_labels, sample_weight)
    task = learning_task(
        checks, data, entropy=entropy, regularization=regularization, l1=l1, pairwise=pairwise, margin=margin
    )
    refuse_lost_edges(data.graph, data.labels)
    options = Options(
        solver, slots, tolerance, max_epochs, key, init, progress, checkpoint, checkpoint_every, mesh
    )
    learnt = learn(checks, task, options)
    return reported(learnt.result, learnt.interrupted, task)


def reported(result: Result, interrupted: bool, task: Task) -> Result:
    """Return a result, with a warning if it has not converged. If it was interrupted, raise with it."""
    if interrupted:
        raise Interrupted(result)
    full = ""
    if result._readable() and not result.converged and (kept := result._state.kept) is not None:
        nodes = result._layout.nodes.collect(np.asarray(result._state.nodes))
        full = slots_advice(nodes[task.weight > 0], kept.shape[1])
    resume = for_caller("Resume with init=result", estimator="Fit again with warm_start=True")
    advice = {
        Status.OUT_OF_EPOCHS: f"The bounds still hold. {resume}, raise max_epochs, tolerance or "
        "regularization, or centre and standardise the features.",
        Status.STALLED: "The bounds still hold. Raise regularization or tolerance, centre and standardise "
        "the features, or use float64 (jax_enable_x64).",
    }
    warn_unless_converged(result, "fit", advice, full)
    return result


class Options(NamedTuple):
    """The arguments of `fit` that do not change the objective, as the user gave them."""

    solver: Any = IDAL()
    slots: Any = None
    tolerance: Any = 1e-3
    max_epochs: Any = 1000
    key: Any = None
    init: Any = None
    progress: bool | None = None
    checkpoint: Any = None
    checkpoint_every: Any = 60.0
    mesh: Any = None


def learn(checks: Checks, task: Task, options: Options, allowed: Mask | None = None) -> Learnt:
    """Check the options, and minimise the objective."""
    dtype = task.dtype
    seed = as_seed(options.key)
    warm = _warm_start(options.init, task)
    solver = checks.solver(options.solver, dtype)
    tolerance = checks.number(options.tolerance, "tolerance", dtype, zero=True)
    seconds = checks.number(options.checkpoint_every, "checkpoint_every", np.float64, zero=True)
    backend = backend_for(task, warm, solver, tolerance, seed, checks.valid)
    mesh = options.mesh
    if backend is TRACE and (options.checkpoint is not None or mesh is not None):
        raise ValueError("checkpoint and mesh cannot be used under jit, vmap or grad.")
    placement = Placement(backend, mesh)
    engine = choose_learner(placement, task, options.slots, solver, tolerance, allowed)
    steps = np.int32(math.floor(as_count(options.max_epochs, "max_epochs", 0) / engine.passes))
    zero = np.zeros((), dtype)
    # Where no node has a choice the optimum is 0, of which no share is within reach.
    goal = Goal(
        relative=tolerance,
        absolute=tolerance * _has_no_choice(task),
        residual=zero + np.inf,
        floor=zero - np.inf,
        max_steps=steps,
        verdict=checks.verdict(),
        seed=seed,
    )

    file = None if options.checkpoint is None else Checkpoint(options.checkpoint, task, float(seconds))
    warm = (file and file.read()) or warm
    copies = 1 if warm is None and mesh is None and file is None else 2
    job = Job(task, engine.plan_fit(task, placement, warm, copies), goal)
    if backend is TRACE:
        state, layout = warm or (None, None)
        return Learnt(TRACE.enter(learn_in_trace, job, state, layout=layout, steps=int(steps)))
    return learn_on_host(job, warm, placement, file, options.progress)


def _has_no_choice(task: Task) -> Flag:
    offsets = task.node_scores
    choices = task.num_labels if offsets is None else (offsets > -np.inf).sum(1)
    return ((choices <= 1) | (task.weight == 0)).all()


def _warm_start(init: Any, task: Task) -> Snapshot | None:
    if init is None:
        return None
    dtype = task.dtype
    if isinstance(init, Model):
        weights = tuple(own.astype(dtype) for own in init._weights())
        if (shapes := tuple(w.shape for w in weights)) != task.weight_shapes:
            raise ValueError(
                f"init has weights of shapes {shapes}, but this problem needs {task.weight_shapes}."
            )
        refuse(
            ~namespace(weights).isfinite(sum(own.sum() for own in weights)),
            lambda _: "init's weights are not finite.",
        )
        return Snapshot.of_weights(task, weights)
    if not isinstance(init, FitResult):
        raise TypeError(f"init must be a Model or the result of an earlier fit, not a {type(init).__name__}.")
    earlier = (
        *(blocks.cliques for blocks in init._layout.cliques),
        tuple(w.shape for w in init._state.weights),
    )
    if earlier != (present := (*map(len, task.cliques), task.weight_shapes)):
        raise ValueError(
            f"init must come from the same graph. Its numbers of cliques and weight shapes are {earlier}, "
            f"but this problem's are {present}. To start from its weights alone, pass init=result.model."
        )
    if init._readable() and init.status in (Status.NON_FINITE, Status.INVALID):
        raise ValueError(f"init has the status {init.status}, so there is nothing to start from.")
    floats = init._state.replace(kept=None)
    floats = jax.tree.map(lambda x: x if x.dtype == dtype else as_array(x).astype(dtype), floats)
    return Snapshot(floats.replace(kept=init._state.kept), init._layout)
