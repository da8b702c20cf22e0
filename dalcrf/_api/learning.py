"""Running a checked fit, on the host or in a trace, and wrapping its result."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._api.results import FitResult
from dalcrf._data.shapes import Count, constant, namespace
from dalcrf._kernels.platforms import on_its_platform
from dalcrf._method.model import Model
from dalcrf._method.problem import State
from dalcrf._planning.blocks import Layout, Snapshot
from dalcrf._planning.task import Task
from dalcrf._planning.whitening import rotate_weights, whiten
from dalcrf._runtime import driver
from dalcrf._runtime.archive import Checkpoint
from dalcrf._runtime.derivatives import refused
from dalcrf._runtime.driver import RUNNING, Status
from dalcrf._runtime.engine import Trace
from dalcrf._runtime.host import deferred_interrupt, one_blas_thread, progress_bar
from dalcrf._runtime.placement import Learner, Placement, outside_any_mesh


class Job(NamedTuple):
    """What to learn, with which engine, and how far."""

    task: Task
    engine: Learner
    goal: driver.Goal


class Learnt(NamedTuple):
    """A fit's result. On the host, it also has the solver's last state, and says whether Ctrl-C came."""

    result: FitResult
    state: Any = None
    interrupted: bool = False


def learn_on_host(
    job: Job,
    warm: Snapshot | None,
    placement: Placement,
    store: Checkpoint | None,
    progress: bool | None,
) -> Learnt:
    """Solve chunk by chunk, with a progress bar, checkpoints and Ctrl-C in between."""
    task, engine, goal = job

    def snapshot(run: driver.Run) -> Snapshot:
        return _rotated(task, start.snapshot(run.state), back=True)

    def watch(run: driver.Run) -> bool:
        show(run)
        stop = bool(placement.gather(np.array(pressed.is_set())).any())
        if store and (stop or store.due() or run.status != RUNNING) and run.status != Status.NON_FINITE:
            store.write(lambda: snapshot(run))
        return stop

    with outside_any_mesh():
        _check_agreement(task, placement)
        if engine.whitens:
            with one_blas_thread() if _is_small(task) else contextlib.nullcontext():
                task = whiten(task, placement.add_up)
        start = engine.start(task, placement, warm and _rotated(task, warm))
        with (
            progress_bar(progress, int(goal.max_steps * engine.passes), engine.passes) as show,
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
            result = jax.device_put(_result(task, engine, run, history, snapshot(run)))
    return Learnt(result, run.state, interrupted=pressed.is_set() or bool(run.status == RUNNING))


def learn_in_trace(backend: Trace, job: Job, warm: State | None, *, layout: Layout, steps: int) -> FitResult:
    """Solve inside the caller's program, and attach the derivatives of the exact optimum."""
    task = whiten(job.task)
    (frozen, engine, goal), warm = constant((job._replace(task=task), warm))
    first = None if warm is None else _rotated(frozen, Snapshot(warm, layout))
    rows = -(-steps // driver.CHUNK) + 1
    whole = Layout.whole(task)

    def solve(accelerator: bool) -> tuple[driver.Run, driver.History, State]:
        start = engine.start(frozen, Placement(backend, accelerator=accelerator), first)
        run, history = driver.solve_in_trace(start.problem, start.solver, goal, start.state, rows=rows)
        state, own = start.snapshot(run.state)
        state = state if own == whole else whole.partition(own.collect(state))
        return run._replace(state=None) if len(platforms) > 1 else run, history, state

    platforms = engine.platforms(task)
    run, history, state = on_its_platform(solve, platforms)
    # Nothing of an invalid fit may pass for an answer.
    invalid = run.status == int(Status.INVALID)
    weights, bounds = jax.tree.map(lambda x: jnp.where(invalid, jnp.nan, x), (state.weights, run.certificate))
    solved = Snapshot(state.replace(weights=weights), whole)
    values = jnp.stack([bounds.primal, bounds.dual])
    if task.regulariser.l1 is None:
        (primal, dual), weights = engine.optimum(
            task, run.state, solved, values, run.spare_steps(goal.max_steps)
        )
    else:
        (primal, dual), weights = refused((values, weights), task, "A fit with l1 has no derivative.")
    bounds, history = backend.diagnostic((bounds, history), task)
    run = run._replace(certificate=bounds._replace(primal=primal, dual=dual))
    state = state.replace(weights=weights)
    return _result(task, engine, run, history, _rotated(task, Snapshot(state, whole), back=True))


_THREADED_WHITENING = 1e9  # Multiplications in the features' Gram matrix.


def _is_small(task: Task) -> bool:
    """Say whether BLAS's threads would save less on whitening than they cost by spinning after it."""
    return task.num_nodes * task.cliques[0].width ** 2 < _THREADED_WHITENING


def _check_agreement(task: Task, placement: Placement) -> None:
    shapes = placement.gather(np.concatenate(task.weight_shapes))
    if (shapes != shapes[0]).any():
        raise ValueError(
            f"The processes disagree on the shapes of the weights: {shapes.tolist()}. Give each the same "
            "num_labels, num_node_types, num_edge_types and feature widths."
        )


def _result(
    task: Task, engine: Learner, run: driver.Run, history: driver.History, snapshot: Snapshot
) -> FitResult:
    xp = namespace(run.steps)
    certificate = run.certificate
    state, layout = snapshot

    def epochs(steps: Count) -> Count:
        return xp.ceil(steps * engine.passes).astype(np.int32)

    return FitResult(
        model=Model(
            state.weights[0],
            state.weights[1],
            task.entropy,
            factor_weights=[own[0] for own in state.weights[2:]],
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
