"""Learning."""

import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._api.checks import Checks, as_count, as_seed
from dalcrf._api.learning_task import learning_task, warn_if_edges_are_lost, whiten
from dalcrf._api.outcome import warn_unless_converged
from dalcrf._api.results import FitResult, Interrupted
from dalcrf._autodiff import sensitivity
from dalcrf._autodiff.unsupported import diagnostic
from dalcrf._data.arrays import as_array, is_traced, namespace
from dalcrf._data.graph import Graph
from dalcrf._data.memory import require_memory
from dalcrf._data.public import public
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy
from dalcrf._method.model import Model
from dalcrf._method.task import Task
from dalcrf._method.whitening import rotate_weights
from dalcrf._runtime.checkpoint import Checkpoint
from dalcrf._runtime.placement import OneDevice, OnMesh, Snapshot
from dalcrf._runtime.progress import deferred_interrupt, progress_bar
from dalcrf._solvers import driver
from dalcrf._solvers.control import staged
from dalcrf._solvers.idal import IDAL
from dalcrf._solvers.solver import BlockSolver, as_block_solver
from dalcrf._solvers.status import RUNNING, Status

_ADVICE = {
    Status.OUT_OF_EPOCHS: "The bounds still hold. Resume with init=result, raise max_epochs, tolerance or "
    "regularization, or standardise the features.",
    Status.STALLED: "The bounds still hold. Raise regularization or tolerance, standardise the features, or "
    "use float64 (jax_enable_x64).",
}


@public()
def fit(
    graph: Graph,
    labels: Any,
    *,
    num_labels: int | None = None,
    regularization: Any = 1.0,
    entropy: Entropy = Gini(1.0),
    pairwise: str | Sequence[str] = "full",
    sample_weight: Any = None,
    margin: Any = 0.0,
    solver: Any = IDAL(),
    tolerance: Any = 1e-3,
    max_epochs: int = 1000,
    key: Any = None,
    init: FitResult | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 60.0,
    mesh: jax.sharding.Mesh | None = None,
) -> FitResult:
    """Learn a CRF, and certify how close the result is to the best one.

    It minimises λ/2 ‖w‖² + the maximum over the local polytope of ⟨θ(w), μ - y⟩ + Σ h(μ). The loss is
    summed, and features are used as given, with no intercept and no scaling. It works under `jit`, `vmap`
    and `grad`: the model, `primal` and `dual` have the derivatives of the exact optimum.

    Args:
        graph: The training examples, joined by `batch`.
        labels: [nodes] integers. A negative label masks the node and its edges.
        num_labels: K. The default is the width of the offsets, or else the largest label + 1. Required
            when the labels are traced.
        regularization: λ.
        entropy: h, with its strength γ. Without offsets or a margin, only λγ changes predictions.
        pairwise: "full", "symmetric", "antisymmetric" or "potts" (a multiple of the identity), or one of
            these for each edge feature.
        sample_weight: [nodes]. An edge takes the mean of its ends' weights, or 0 if either is 0.
        margin: The cost of a wrong label in training: a number, or [K, K] indexed by (true, predicted).
        solver: `IDAL`, `ScalarIDAL`, or any object with `init` and `step`.
        tolerance: Stop when gap ≤ tolerance · primal.
        max_epochs: The most passes over the cliques.
        key: A JAX key for the order of the steps. The default is `jax.random.key(0)`.
        init: An earlier result on the same graph, to resume it or to walk a path of λ. It stays usable.
        progress: Whether to show a bar. The default is to show one on a terminal or in a notebook.
        checkpoint: A file to keep the solver's state in. If it exists, the fit resumes from it.
        checkpoint_every: The seconds between two checkpoints. One is also written at the end.
        mesh: Devices to spread the examples over. With several processes, each passes its own examples.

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
    task = learning_task(
        checks,
        graph,
        labels,
        num_labels=num_labels,
        regularization=regularization,
        entropy=entropy,
        pairwise=pairwise,
        sample_weight=sample_weight,
        margin=margin,
    )
    dtype = task.weight.dtype
    block_solver = as_block_solver(checks.solver(solver, dtype))
    tolerance = checks.number(tolerance, "tolerance", dtype, zero=True)
    steps = math.floor(as_count(max_epochs, "max_epochs", 0) / block_solver.passes)
    seconds = checks.number(checkpoint_every, "checkpoint_every", np.float64, zero=True)
    warm, seed = _warm_start(init, task), as_seed(key)
    zero = np.zeros((), dtype)
    goal = driver.Goal(tolerance, zero, zero + np.inf, zero - np.inf, np.int32(steps), checks.verdict())
    require_memory(
        task.sizes().memory(copies=1 if warm is None and mesh is None else 2),
        f"Learning {task.num_labels:,} labels on {graph.num_nodes:,} nodes and {graph.num_edges:,} edges",
        "Use fewer labels or edges (superpixels, for images), or several hosts with mesh=.",
    )
    warn_if_edges_are_lost(task)

    if staged(task, block_solver, goal, seed, warm):
        if checkpoint is not None or mesh is not None:
            raise ValueError("checkpoint and mesh cannot be used under jit, vmap or grad.")
        warm_state, warm_layout = warm or (None, None)
        return _fit_in_trace(task, block_solver, goal, seed, warm_state, warm_layout, steps)

    placement = OneDevice() if mesh is None else OnMesh(mesh)
    store = None if checkpoint is None else Checkpoint(checkpoint, task, float(seconds))
    result = _fit_on_host(task, block_solver, goal, seed, warm, placement, store, progress)
    warn_unless_converged(result, "fit", _ADVICE)
    return result


def _fit_on_host(
    task: Task,
    solver: BlockSolver,
    goal: driver.Goal,
    seed: Any,
    warm: Snapshot | None,
    placement: OneDevice | OnMesh,
    store: Checkpoint | None,
    progress: bool | None,
) -> FitResult:
    shapes = placement.gather(np.concatenate(task.weight_shapes()))
    if (shapes != shapes[0]).any():
        raise ValueError(
            f"The processes disagree on the shapes of the weights: {shapes.tolist()}. Give each the same "
            "num_labels, num_node_types, num_edge_types and feature widths."
        )
    task, bases = whiten(task, lambda partial: placement.gather(partial).sum(0))
    problem, state = placement.place(task, solver, _rotated((store and store.read()) or warm, bases))

    def snapshot(run: driver.Run) -> Snapshot:
        return _rotated(placement.snapshot(run.state), bases, back=True)

    with (
        progress_bar(progress, int(goal.max_steps * solver.passes), solver.passes) as show,
        deferred_interrupt() as pressed,
    ):

        def watch(run: driver.Run) -> bool:
            show(run)
            stop = bool(placement.gather(np.array(pressed.is_set())).any())
            if store and (stop or store.due() or run.status != RUNNING) and run.status != Status.NON_FINITE:
                store.write(*snapshot(run))
            return stop

        run, history = driver.solve_on_host(
            problem, solver, goal, seed, state, watch=watch, advance=placement.advance
        )
        result = jax.device_put(_result(task, solver, run, history, *snapshot(run)))
    if pressed.is_set() or run.status == RUNNING:
        raise Interrupted(result)
    return result


@jax.jit(static_argnums=(5, 6))
def _fit_in_trace(
    task: Task, solver: BlockSolver, goal: driver.Goal, seed: Any, warm: Any, warm_layout: Any, steps: int
) -> FitResult:
    task, bases = whiten(task)
    frozen, solver, goal, warm = jax.lax.stop_gradient((task, solver, goal, warm))
    placement = OneDevice()
    problem, state = placement.place(frozen, solver, _rotated(warm and (warm, warm_layout), bases))
    run, history = driver.solve_in_trace(
        problem, solver, goal, seed, state, rows=-(-steps // driver.CHUNK) + 1
    )

    # Nothing of an invalid fit may pass for an answer.
    invalid = run.status == int(Status.INVALID)
    weights, bounds = jax.tree.map(
        lambda x: jnp.where(invalid, jnp.nan, x), (run.state.weights, run.certificate)
    )
    state, layout = placement.snapshot(run.state)
    solved = layout.collect(state).replace(weights=weights)
    primal, dual = sensitivity.optimal_value(task, solved, jnp.stack([bounds.primal, bounds.dual]))
    bounds, history = diagnostic((bounds, history), task)
    run = run._replace(certificate=bounds._replace(primal=primal, dual=dual))
    state = state.replace(weights=sensitivity.optimum(task, solved)[2])
    return _result(task, solver, run, history, *_rotated((state, layout), bases, back=True))


def _result(
    task: Task, solver: BlockSolver, run: driver.Run, history: Any, state: Any, layout: Any
) -> FitResult:
    xp, certificate = namespace(run.steps), run.certificate

    def epochs(steps: Any) -> Any:
        return xp.ceil(steps * solver.passes).astype(np.int32)

    return FitResult(
        model=Model(state.weights[0], state.weights[1], task.entropy),
        primal=certificate.primal,
        dual=certificate.dual,
        gap=certificate.gap,
        residual=certificate.residual,
        epochs=epochs(run.steps),
        history=history | {"epoch": epochs(history["epoch"])},
        _code=xp.where(run.status == RUNNING, np.int32(Status.OUT_OF_EPOCHS), run.status),
        _state=state,
        _layout=layout,
    )


def _warm_start(init: FitResult | None, task: Task) -> Snapshot | None:
    if init is None:
        return None
    if not isinstance(init, FitResult):
        raise TypeError(f"init must be the result of an earlier fit, not a {type(init).__name__}.")
    earlier = (
        init._layout.nodes.cliques,
        init._layout.edges.cliques,
        tuple(w.shape for w in init._state.weights),
    )
    if earlier != (present := (task.graph.num_nodes, task.graph.num_edges, task.weight_shapes())):
        raise ValueError(
            f"init must come from the same graph. Its nodes, edges and weight shapes are {earlier}, "
            f"but this problem's are {present}."
        )
    if not is_traced(init._code) and init.status in (Status.NON_FINITE, Status.INVALID):
        raise ValueError(f"init has the status {init.status}, so there is nothing to start from.")
    dtype = task.weight.dtype
    return jax.tree.map(
        lambda x: x if x.dtype == dtype else as_array(x).astype(dtype), init._state
    ), init._layout


def _rotated(snapshot: Any, bases: Any, *, back: bool = False) -> Any:
    """Move a snapshot's weights into the whitened basis, or back out of it."""
    if snapshot is None:
        return None
    state, layout = snapshot
    weights = (
        rotate_weights(as_array(w), basis, back=back) for w, basis in zip(state.weights, bases, strict=True)
    )
    return state.replace(weights=tuple(weights)), layout
