"""Marginals under `TreeReweighted`: one pass each way on a forest, and with loops a descent on the bound."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import as_array, pad_rows
from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import Count, EdgeTables, Mask, NodeRows, PerClique, Scalar, Seed, Tables
from dalcrf._kernels.pair_scores import PairScores
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._method.certificate import Audit, Certificate
from dalcrf._method.task import Task
from dalcrf._runtime.backends import Backend
from dalcrf._runtime.driver import Goal
from dalcrf._runtime.engine import Request
from dalcrf._runtime.solver import Solver
from dalcrf._runtime.status import RUNNING, Status
from dalcrf._trees.descent import Descent, descend
from dalcrf._trees.passing import pass_messages
from dalcrf._trees.reweighted import Beliefs, Field, bound_rounding, feasible_point, sum_product
from dalcrf._trees.schedule import Schedule

_WIDEST_START = 1e4  # A warm start drops larger messages, since what they forbade may be allowed now.


class Solved(NamedTuple):
    """The end of a solve, in units of γ and in the schedule's slots.

    Attributes:
        beliefs: Those that the messages give.
        messages: The best found, or None on a forest.
        tables: The edges' tables, repaired, or None on a forest.
        gaps: [nodes], the shares of the gap.
        rounding: [nodes], what may have been lost from the beliefs' bounds.
    """

    beliefs: Beliefs
    messages: Tables | None
    tables: EdgeTables | None
    gaps: PerClique
    rounding: PerClique
    residual: Scalar
    unrepaired: Scalar
    epochs: Count
    status: Count
    infeasible: Mask


def maximise(backend: Backend, task: Task, field: Field, request: Request, verdict: Count) -> Solved:
    """Solve each component of a max-normalised task, whose scores are in the field."""
    plan, xp, zero = field.schedule, backend.xp, np.zeros((), field.nodes.dtype)
    if plan.forest:
        beliefs = pass_messages(backend, _on_forest, plan, field.nodes, field.pairs, passes=4)
        none, empty = np.zeros(len(field.nodes), zero.dtype), beliefs.bounds < FORBIDDEN / 2
        status = xp.where(verdict == RUNNING, np.int32(Status.CONVERGED), verdict)
        return Solved(beliefs, None, None, none, none, zero, zero, np.int32(0), status, empty)

    count, (tolerance, max_epochs, seed, warm) = len(field.nodes), request
    live = (task.weight > 0).astype(zero.dtype)
    task = task.replace(weight=live, components=plan.root[: len(live)])
    allowed = tolerance * task.per_component((1, 1), count)
    floors = task.floors(count) / task.entropy.strength
    goal = Goal(
        zero,
        backend.put(allowed),
        tolerance,
        backend.put(xp.maximum(floors, FORBIDDEN / 2) if task.forbids else floors),
        max_epochs,
        verdict,
    )
    messages = xp.zeros((field.nodes.shape[1], len(plan.edge)), zero.dtype)
    if warm is not None:
        given = pad_rows(warm.edges[:, 0], len(plan.slot))[plan.edge].T
        messages = xp.where((xp.abs(given) < _WIDEST_START) & plan.live, given, 0)

    field = backend.put(field)
    run = backend.solve(field, _Descend(), goal, seed, backend.call(_start, field, messages))
    found = jax.tree.map(as_array, run.state[1])
    marks = {"unrepaired": run.certificate.unrepaired, "infeasible": run.at_nodes(plan.root)}
    return found._replace(epochs=run.steps, status=run.status, **marks)


def _on_forest(plan: Schedule, nodes: NodeRows, pairs: PairScores) -> Beliefs:
    return sum_product(Field(plan, nodes, pairs), None)


def _start(field: Field, messages: Tables) -> tuple[Descent, Solved]:
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(_examine, field, messages))
    return Descent.at(messages + 0, jnp.ones_like(field.nodes[:, 0])), nothing


@jax.jit  # So that it is traced once.
def _examine(field: Field, messages: Tables) -> Solved:
    beliefs = sum_product(field, messages)
    point, zero = feasible_point(field, beliefs), jnp.int32(0)
    rounding = jnp.where(field.schedule.in_trees(), 0, bound_rounding(field, beliefs, messages))
    residuals = point.residual.max(), point.residual * point.unrepaired
    return Solved(beliefs, messages, point.tables, point.gaps, rounding, *residuals, zero, zero, np.False_)


class _Descend(Solver[Field, tuple[Descent, Solved]]):
    """Lets the driver run `descend`. The state also holds what the last certificate found."""

    def step(self, field: Field, state: tuple[Descent, Solved], seed: Seed) -> tuple[Descent, Solved]:
        return descend(field, state[0])[0], state[1]

    def review(
        self, field: Field, state: tuple[Descent, Solved], audit: Audit, steps: Count
    ) -> tuple[Descent, Solved]:
        return state[0], audit.found

    def certify(self, field: Field, state: tuple[Descent, Solved]) -> Audit:
        found, root = _examine(field, state[0].messages), field.schedule.root
        gaps, primals = (
            sum_by(root, part, len(root)) for part in (found.gaps, found.beliefs.bounds + found.rounding)
        )
        primal, gap = primals.sum(), gaps.sum()
        certificate = Certificate(
            primal, primal - gap, gap, found.residual, found.residual**2, gap, found.unrepaired.max()
        )
        unrepaired = jnp.zeros_like(gaps).at[root[field.schedule.later]].max(found.unrepaired)
        return Audit(certificate, None, None, gaps, primals, unrepaired, found)
