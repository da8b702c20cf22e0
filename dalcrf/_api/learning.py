"""Running a checked fit, on the host or in a trace, and wrapping its result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._api.results import FitResult, Interrupted
from dalcrf._autodiff.likelihood import at_optimum
from dalcrf._data.arrays import constant, namespace, pad_rows
from dalcrf._data.shapes import Count, Seed
from dalcrf._data.sparse import SparseRows
from dalcrf._kernels.blocks import close_bucket
from dalcrf._method.layout import Layout, Snapshot
from dalcrf._method.model import Model
from dalcrf._method.problem import State
from dalcrf._method.task import Task
from dalcrf._method.whitening import rotate_weights, whiten
from dalcrf._runtime.backends import HOST, Host, Trace
from dalcrf._runtime.checkpoint import Checkpoint
from dalcrf._runtime.mesh import OnMesh, outside_any_mesh
from dalcrf._runtime.placement import OneDevice, Placement
from dalcrf._runtime.progress import deferred_interrupt, progress_bar
from dalcrf._runtime.tree_placement import TreesOnMesh, TreesOnOneDevice
from dalcrf._solvers import driver
from dalcrf._solvers.idal import IDAL
from dalcrf._solvers.solver import BlockSolver
from dalcrf._solvers.status import RUNNING, Status
from dalcrf._solvers.trees.sdca import TreeSDCA


class Job(NamedTuple):
    """What to learn, with which solver, and how far."""

    task: Task
    solver: BlockSolver
    goal: driver.Goal
    seed: Seed


def learn_on_host(
    job: Job,
    warm: Snapshot | None,
    mesh: jax.sharding.Mesh | None,
    store: Checkpoint | None,
    progress: bool | None,
) -> FitResult:
    """Solve chunk by chunk, with a progress bar, checkpoints and Ctrl-C in between."""
    task, solver, goal, seed = job
    placement = _placement(HOST, solver, mesh)

    def snapshot(run: driver.Run) -> Snapshot:
        return _with_columns(_rotated(task, placement.snapshot(run.state), back=True), job.task)

    def watch(run: driver.Run) -> bool:
        show(run)
        stop = bool(placement.gather(np.array(pressed.is_set())).any())
        if store and (stop or store.due() or run.status != RUNNING) and run.status != Status.NON_FINITE:
            store.write(lambda: snapshot(run))
        return stop

    with outside_any_mesh():
        _check_agreement(task, placement)
        task = whiten(task, lambda partial: placement.gather(partial).sum(0))
        if isinstance(solver, IDAL):
            task = _with_spare_columns(task)
        problem, state = placement.place(task, solver, warm and _rotated(task, _with_columns(warm, task)))
        with (
            progress_bar(progress, int(goal.max_steps * solver.passes), solver.passes) as show,
            deferred_interrupt() as pressed,
        ):
            run, history = driver.solve_on_host(
                problem,
                solver,
                goal,
                seed,
                state,
                watch=watch,
                advance=placement.advance,
                rehouse=placement.rehouse,
            )
            result = jax.device_put(_result(task, solver, run, history, snapshot(run)))
    if pressed.is_set() or run.status == RUNNING:
        raise Interrupted(result)
    return result


def learn_in_trace(backend: Trace, job: Job, warm: State | None, *, layout: Layout, steps: int) -> FitResult:
    """Solve inside the caller's program, and attach the derivatives of the exact optimum."""
    task, placement = whiten(job.task), _placement(backend, job.solver, None)
    (frozen, solver, goal, seed), warm = constant((job._replace(task=task), warm))
    problem, state = placement.place(
        frozen, solver, None if warm is None else _rotated(frozen, (warm, layout))
    )
    run, history = driver.solve_in_trace(
        problem, solver, goal, seed, state, rows=-(-steps // driver.CHUNK) + 1
    )

    # Nothing of an invalid fit may pass for an answer.
    invalid = run.status == int(Status.INVALID)
    weights, bounds = jax.tree.map(
        lambda x: jnp.where(invalid, jnp.nan, x), (run.state.weights, run.certificate)
    )
    state, layout = placement.snapshot(run.state)
    values = jnp.stack([bounds.primal, bounds.dual])
    if isinstance(solver, TreeSDCA):
        (primal, dual), weights = at_optimum(task, solver, run.state.replace(weights=weights), values)
    else:
        solved = layout.collect(state).replace(weights=weights)
        (primal, dual), weights = (
            backend.optimal_value(task, solved, values),
            backend.optimum(task, solved)[2],
        )
    bounds, history = backend.diagnostic((bounds, history), task)
    run = run._replace(certificate=bounds._replace(primal=primal, dual=dual))
    state = state.replace(weights=weights)
    return _result(task, solver, run, history, _rotated(task, (state, layout), back=True))


def _placement(backend: Host | Trace, solver: BlockSolver, mesh: jax.sharding.Mesh | None) -> Placement:
    if isinstance(solver, TreeSDCA):
        return TreesOnOneDevice(backend) if mesh is None else TreesOnMesh(mesh)  # type: ignore[return-value]
    return OneDevice(backend) if mesh is None else OnMesh(mesh)


def _check_agreement(task: Task, placement: Placement) -> None:
    shapes = placement.gather(np.concatenate(task.weight_shapes()))
    if (shapes != shapes[0]).any():
        raise ValueError(
            f"The processes disagree on the shapes of the weights: {shapes.tolist()}. Give each the same "
            "num_labels, num_node_types, num_edge_types and feature widths."
        )


def _result(
    task: Task, solver: BlockSolver, run: driver.Run, history: driver.History, snapshot: Snapshot
) -> FitResult:
    xp, certificate, (state, layout) = namespace(run.steps), run.certificate, snapshot

    def epochs(steps: Count) -> Count:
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


def _rotated(task: Task, snapshot: Snapshot, *, back: bool = False) -> Snapshot:
    """Move a snapshot's weights into the whitened basis, or back out of it."""
    state, layout = snapshot
    return state.replace(weights=rotate_weights(task, state.weights, back=back)), layout


def _with_spare_columns(task: Task) -> Task:
    """Add unused sparse columns, so that vocabularies of nearly equal size share a compiled program."""
    if not isinstance(rows := task.graph.node_features, SparseRows):
        return task
    return task.replace(graph=task.graph.replace(node_features=rows.replace(width=close_bucket(rows.width))))


def _with_columns(snapshot: Snapshot, task: Task) -> Snapshot:
    """Give a snapshot's node weights as many features as the task has."""
    (state, layout), width = snapshot, task.graph.node_features.shape[1]
    nodes, edges = state.weights
    if nodes.shape[1] != width:
        nodes = pad_rows(np.asarray(nodes).swapaxes(0, 1)[:width], width).swapaxes(0, 1)
    return state.replace(weights=(nodes, edges)), layout
