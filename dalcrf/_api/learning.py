"""Running a fit of a checked task, on the host or in a trace, and wrapping its result."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._api.checks import Checks, Options
from dalcrf._api.engines import choose_learner
from dalcrf._api.results import FitResult
from dalcrf._data.arrays import Count, Mask, as_array, constant, namespace, refuse
from dalcrf._method.model import Model
from dalcrf._method.problem import State
from dalcrf._planning.blocks import Layout, Snapshot
from dalcrf._planning.task import Task
from dalcrf._planning.whitening import rotate_weights, whiten
from dalcrf._runtime import driver
from dalcrf._runtime.checkpoint import Checkpoint
from dalcrf._runtime.derivatives import refused
from dalcrf._runtime.driver import RUNNING, Status
from dalcrf._runtime.engine import TRACE, Trace, backend_for
from dalcrf._runtime.host import deferred_interrupt, one_blas_thread, progress_bar
from dalcrf._runtime.placement import Learner, Placement, outside_any_mesh

# With fewer multiplications in the features' Gram matrix, BLAS's threads would save less on whitening than
# they cost by spinning after it.
_THREADED_WHITENING = 1e9


def learn(checks: Checks, task: Task, options: Options, allowed: Mask = None) -> tuple[FitResult, Any, bool]:
    """Check the options of `fit` that do not change the objective, and minimise it.

    Args:
        allowed: If labels are to be summed over, those that each node may have had.

    Returns:
        The result, the solver's last state (None in a trace), and whether Ctrl-C stopped the fit.
    """
    dtype = task.dtype
    request = checks.request(options, dtype)
    warm = _warm_start(options.init, task)
    solver = checks.solver(options.solver, dtype)
    seconds = checks.number(options.checkpoint_every, "checkpoint_every", np.float64, zero=True)
    backend = backend_for(task, warm, solver, request, checks.valid)
    has_file_or_mesh = options.checkpoint is not None or options.mesh is not None
    if backend is TRACE and has_file_or_mesh:
        raise ValueError("checkpoint and mesh cannot be used under jit, vmap or grad.")
    placement = Placement(backend, options.mesh)
    learner = choose_learner(placement, task, options.slots, solver, request.tolerance, allowed)
    steps = int(request.max_epochs / learner.passes)
    # Where no node has a choice the optimum is 0, so no relative gap is within reach.
    choices = task.num_labels if task.node_scores is None else (task.node_scores > -np.inf).sum(1)
    goal = driver.Goal(
        relative=request.tolerance,
        absolute=request.tolerance * ((choices <= 1) | (task.weight == 0)).all(),
        residual=dtype.type(np.inf),
        floor=dtype.type(-np.inf),
        max_steps=np.int32(steps),
        verdict=checks.verdict(),
        seed=request.seed,
    )

    checkpoint = None
    if options.checkpoint is not None:
        checkpoint = Checkpoint(options.checkpoint, task, float(seconds))
        warm = checkpoint.read() or warm
    copies = 2 if warm is not None or has_file_or_mesh else 1
    learner = learner.plan_fit(task, placement, warm, copies)
    if backend is TRACE:
        state, layout = warm or (None, None)
        result = TRACE.enter(_learn_in_trace, task, learner, goal, state, layout=layout, steps=steps)
        return result, None, False
    return _learn_on_host(task, learner, goal, warm, placement, checkpoint, options.progress)


def _warm_start(init: Any, task: Task) -> Snapshot | None:
    """Check that an earlier model or result suits the task, and give its floats the task's type."""
    if init is None:
        return None
    dtype = task.dtype
    if isinstance(init, Model):
        weights = tuple(array.astype(dtype) for array in init._weights())
        if (shapes := tuple(w.shape for w in weights)) != task.weight_shapes:
            raise ValueError(
                f"init has weights of shapes {shapes}, but this problem needs {task.weight_shapes}."
            )
        refuse(
            ~(abs(sum(array.sum() for array in weights)) < np.inf),
            lambda _: "init's weights are not finite.",
        )
        return Snapshot.of_weights(task, weights)
    if not isinstance(init, FitResult):
        raise TypeError(f"init must be a Model or the result of an earlier fit, not a {type(init).__name__}.")
    earlier = (
        *(blocks.cliques for blocks in init._layout.cliques),
        tuple(w.shape for w in init._state.weights),
    )
    present = *map(len, task.cliques), task.weight_shapes
    if earlier != present:
        raise ValueError(
            f"init must come from the same graph. Its numbers of cliques and weight shapes are {earlier}, "
            f"but this problem's are {present}. To start from its weights alone, pass init=result.model."
        )
    if init._readable() and init.status in (Status.NON_FINITE, Status.INVALID):
        raise ValueError(f"init has the status {init.status}, so there is nothing to start from.")
    floats = jax.tree.map(
        lambda x: x if x.dtype == dtype else as_array(x).astype(dtype), init._state.replace(kept=None)
    )
    return Snapshot(floats.replace(kept=init._state.kept), init._layout)


def _learn_on_host(
    task: Task,
    learner: Learner,
    goal: driver.Goal,
    warm: Snapshot | None,
    placement: Placement,
    checkpoint: Checkpoint | None,
    progress: bool | None,
) -> tuple[FitResult, Any, bool]:
    """Solve chunk by chunk, with a progress bar, checkpoints and Ctrl-C in between."""

    def snapshot(run: driver.Run) -> Snapshot:
        return _rotated(task, start.snapshot(run.state), back=True)

    def watch(run: driver.Run) -> bool:
        show(run)
        stop = bool(placement.gather(np.array(pressed.is_set())).any())
        is_last = stop or run.status != RUNNING
        if checkpoint and (is_last or checkpoint.due()) and run.status != Status.NON_FINITE:
            checkpoint.write(lambda: snapshot(run))
        return stop

    with outside_any_mesh():
        shapes = placement.gather(np.concatenate(task.weight_shapes))
        if (shapes != shapes[0]).any():
            raise ValueError(
                f"The processes disagree on the shapes of the weights: {shapes.tolist()}. Give each the same "
                "num_labels, num_node_types, num_edge_types and feature widths."
            )
        if learner.whitens:
            is_small = task.num_nodes * task.cliques[0].width ** 2 < _THREADED_WHITENING
            with one_blas_thread() if is_small else contextlib.nullcontext():
                task = whiten(task, placement.add_up)
        start = learner.start(task, placement, None if warm is None else _rotated(task, warm))
        with (
            progress_bar(progress, int(goal.max_steps * learner.passes), learner.passes) as show,
            deferred_interrupt() as pressed,
        ):
            run, history = driver.solve_on_host(
                start.problem,
                start.solver,
                goal,
                start.state,
                watch=watch,
                advance=start.advance,
                call=placement.call,
            )
            result = jax.device_put(_result(task, learner, run, history, snapshot(run)))
    return result, run.state, pressed.is_set() or bool(run.status == RUNNING)


def _learn_in_trace(
    backend: Trace,
    task: Task,
    learner: Learner,
    goal: driver.Goal,
    warm: State | None,
    *,
    layout: Layout,
    steps: int,
) -> FitResult:
    """Solve inside the caller's program, and attach the derivatives of the exact optimum."""
    task = whiten(task)
    frozen, learner, goal, warm = constant((task, learner, goal, warm))
    first = None if warm is None else _rotated(frozen, Snapshot(warm, layout))
    rows = -(-steps // driver.CHUNK) + 1
    whole = Layout.whole(task)
    start = learner.start(frozen, Placement(backend), first)
    run, history = driver.solve_in_trace(start.problem, start.solver, goal, start.state, rows=rows)
    state, blocks = start.snapshot(run.state)
    if blocks != whole:
        state = whole.partition(blocks.collect(state))
    # Nothing of an invalid fit may pass for an answer.
    invalid = run.status == int(Status.INVALID)
    weights, bounds = jax.tree.map(lambda x: jnp.where(invalid, jnp.nan, x), (state.weights, run.certificate))
    solved = Snapshot(state.replace(weights=weights), whole)
    values = jnp.stack([bounds.primal, bounds.dual])
    if task.regulariser.l1 is None:
        (primal, dual), weights = learner.optimum(
            task, run.state, solved, values, run.spare_steps(goal.max_steps)
        )
    else:
        (primal, dual), weights = refused((values, weights), task, "A fit with l1 has no derivative.")
    bounds, history = backend.diagnostic((bounds, history), task)
    run = run._replace(certificate=bounds._replace(primal=primal, dual=dual))
    return _result(task, learner, run, history, _rotated(task, solved.with_weights(weights), back=True))


def _result(
    task: Task, learner: Learner, run: driver.Run, history: driver.History, snapshot: Snapshot
) -> FitResult:
    xp = namespace(run.steps)
    certificate = run.certificate
    state, layout = snapshot
    nodes, edges, *factors = state.weights

    def epochs(steps: Count) -> Count:
        return xp.ceil(steps * learner.passes).astype(np.int32)

    return FitResult(
        model=Model(
            nodes,
            edges,
            task.entropy,
            factor_weights=[weights[0] for weights in factors],
            columns=task.columns,
        ),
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


def _rotated(task: Task, snapshot: Snapshot, *, back: bool = False) -> Snapshot:
    """Move a snapshot's weights into the whitened basis, or back out of it."""
    return snapshot.with_weights(rotate_weights(task, snapshot.state.weights, back=back))
