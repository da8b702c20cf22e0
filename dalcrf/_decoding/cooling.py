"""Where messages stall: solve the relaxation at ever smaller γ, and round each solution."""

from collections.abc import Callable

import numpy as np

from dalcrf._data.arrays import as_array, pad_rows
from dalcrf._data.shapes import EndRows, Flag, Mask, NodeRows, Scalar, Seed, Tensor
from dalcrf._decoding.incumbent import Found, Standings
from dalcrf._decoding.rounding import round_labels, search
from dalcrf._idal.solver import IDAL, BlockIDAL
from dalcrf._idal.start import start_inference
from dalcrf._kernels.pair_scores import Rescaled, scale
from dalcrf._method.entropies import Gini
from dalcrf._method.problem import State
from dalcrf._method.scores import Scores
from dalcrf._method.task import Task
from dalcrf._runtime.driver import Goal
from dalcrf._runtime.engine import Request
from dalcrf._runtime.status import RUNNING, Status

# These are in a component's unit.
_FIRST_STRENGTH = 0.25  # γ in the first stage.
_REMOTE = 100.0  # The repair treats a pair this far below its table's best as a forbidden one.

_COOLING = 0.2  # γ in each stage, over γ in the one before.
_STAGE_TOLERANCE = 0.05  # A stage's gap per clique, in units of its γ.
_CONVERGED = np.int32(Status.CONVERGED)


def relax(
    standings: Standings,
    task: Task,
    scores: Scores,
    found: Found,
    wanted: Mask,
    request: Request,
    watch: Callable[[Found], None],
) -> Found:
    """Solve the wanted components of a task, and again wherever that shows a unit too coarse."""
    backend, xp = standings.backend, standings.backend.xp

    def attempt(carry: tuple[Mask, Found]) -> tuple[Mask, Found]:
        wanted, found = carry[0], _cool(standings, task, scores, carry[1], carry[0], request, watch)
        # A labelling near its bound ends the stages early, when the bound may still be far too high.
        shown = xp.where(standings.open(found)[standings.components], found.bounds, found.scores)
        new = standings.refined(found, wanted & (found.status == _CONVERGED), shown)
        return backend.freeze(~wanted.any(), carry, ((new.unit < found.unit) & standings.open(new), new))

    return backend.repeat(lambda carry: carry[0].any(), attempt, (wanted, found))[1]


def _cool(
    standings: Standings,
    task: Task,
    scores: Scores,
    found: Found,
    wanted: Mask,
    request: Request,
    watch: Callable[[Found], None],
) -> Found:
    """Lower γ in stages, each starting where the last ended, until the bounds are close or reached."""
    backend, xp, solver, size = (
        standings.backend,
        standings.backend.xp,
        BlockIDAL(IDAL()),
        task.graph.num_nodes,
    )
    (tolerance, max_epochs, seed, _), zero = request, 0 * request.tolerance
    components = standings.components[:size]
    task = task.replace(weight=task.weight * wanted[components], components=components)
    layout = solver.layout(task.sizes()._replace(bucketed=backend.bucketed))
    count = layout.nodes.number * layout.nodes.size

    on_nodes, on_edges = found.unit[components][:, None], found.unit[task.edge_components()]
    assert task.edge_offsets is not None
    scaled = task.replace(
        graph=task.graph.replace(node_offsets=scale(task.graph.node_offsets, 1 / on_nodes)),
        edge_offsets=Rescaled(task.edge_offsets, 1 / on_edges),
    )
    problem = backend.put(scaled.problem(layout).replace(remote=zero + _REMOTE))
    floors = xp.where(wanted[:size], (task.floors(size) + 1) / found.unit[:size] - 1, -np.inf)
    floors, on_device = pad_rows(floors, count, -np.inf), backend.put(scores)

    def stage(carry: tuple[Flag, Mask, Found, State, Scalar]) -> tuple[Flag, Mask, Found, State, Scalar]:
        going, pending, found, state, strength = carry
        allowed = xp.where(pending, _STAGE_TOLERANCE * strength * standings.sizes, np.inf)
        allowed, verdict = (
            pad_rows(allowed[:size], count, np.inf),
            xp.where(going, np.int32(RUNNING), _CONVERGED),
        )
        goal = Goal(zero, allowed, zero + _STAGE_TOLERANCE, floors, max_epochs - found.epochs, verdict)
        run = backend.solve(problem.replace(entropy=Gini(strength)), solver, goal, seed, state)

        multipliers = layout.edges.collect(as_array(run.state.multipliers)) * on_edges[:, None, None]
        preference = 2 * strength * layout.nodes.collect(as_array(run.state.nodes)) * on_nodes
        padded = pad_rows(multipliers, len(scores.ends)), pad_rows(preference, len(scores.nodes))
        new = standings.better(pending, found, *map(as_array, backend.call(_round, on_device, *padded, seed)))
        left = pending & standings.open(new)
        status = xp.where(left.any(), run.status, _CONVERGED)
        new = new._replace(residual=run.certificate.residual, epochs=found.epochs + run.steps, status=status)
        watch(new)
        again = left.any() & (status == _CONVERGED) & (strength > tolerance)
        return *backend.freeze(~going, carry[:3], (again, left, new)), run.state, strength * _COOLING

    strength = zero + _FIRST_STRENGTH
    state = backend.call(start_inference, problem.replace(entropy=Gini(strength)), solver, None)
    return backend.repeat(lambda carry: carry[0], stage, (wanted.any(), wanted, found, state, strength))[2]


def _round(scores: Scores, multipliers: EndRows, preference: NodeRows, seed: Seed) -> tuple[Tensor, ...]:
    labels = search(scores, round_labels(scores, multipliers, preference, seed[1]), 0.0, 0, seed[1])
    return labels, sum(scores.bound(multipliers))
