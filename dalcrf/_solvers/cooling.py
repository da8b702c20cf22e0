"""Decoding with loops: solve the relaxation at ever smaller γ, and round each solution.

Every component is measured in its own scale, the median lead of a table's best score over its next. Where
most leads are penalties that the best labellings do not pay, that scale is far too coarse. The first result
shows it, and the component is then solved again in the scale of its other leads.
"""

from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import as_array, pad_rows
from dalcrf._data.groups import median_by, sum_by
from dalcrf._data.shapes import Count, EndRows, Flag, Labels, Mask, NodeRows, PerClique, Scalar, Seed, Tensor
from dalcrf._kernels.pair_scores import Rescaled, scale
from dalcrf._kernels.scores import leads
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._messages.rounding import Scores, round_labels, search
from dalcrf._method.entropies import Gini
from dalcrf._method.problem import State
from dalcrf._method.task import Task
from dalcrf._solvers.annealing import anneal
from dalcrf._solvers.backend import Backend
from dalcrf._solvers.driver import Goal
from dalcrf._solvers.idal import IDAL
from dalcrf._solvers.inference import Request
from dalcrf._solvers.start import start_inference
from dalcrf._solvers.status import RUNNING, Status

# These are in units of a component's scale.
_FIRST_STRENGTH = 0.25  # γ in the first stage.
_REMOTE = 100.0  # The repair treats a pair this far below its table's best as a forbidden one.
_UNPAID = 0.01  # The scale is too coarse if the mean loss of a clique is less than this.
_FINER = 0.1  # The next scale then comes from the leads below this.

_COOLING = 0.2  # γ in each stage, over γ in the one before.
_STAGE_TOLERANCE = 0.05  # A stage's gap per clique, in units of its γ.
_HUGE = 1e18  # A larger lead stands for -inf from the start.
_CONVERGED = np.int32(Status.CONVERGED)


class Found(NamedTuple):
    """Each component's best labelling and lowest bound so far. `Scores.shares` describes the three sums."""

    labels: Labels
    scores: PerClique
    bounds: PerClique
    rounding: PerClique
    residual: Scalar
    epochs: Count
    status: Count


class Relaxation:
    """The components of a lowered task that have loops. The others have a weight of 0.

    `scores` and `components` are the task's, with padding.
    """

    def __init__(
        self, backend: Backend, task: Task, scores: Scores, components: Labels, request: Request
    ) -> None:
        self.backend, self.task, self.request = backend, task, request
        self.scores, self.on_device = scores, backend.put(scores)
        self.layout = IDAL()._layout(task.sizes()._replace(bucketed=backend.bucketed))
        self.count = self.layout.nodes.number * self.layout.nodes.size
        self.components, self.looped = (
            components.clip(0, self.count - 1),
            pad_rows(task.weight > 0, len(components)),
        )
        assert task.edge_offsets is not None
        self.pairs = task.edge_offsets
        self.sizes, self.floors = task.per_component(1, 1, self.count), task.floors(self.count)
        xp, sides = (
            backend.xp,
            (
                (task.weight, leads(scores.nodes[: len(task.weight)].T)),
                (task.edge_weight(), self.pairs.leads()),
            ),
        )
        self.leads = xp.concatenate([xp.where(weight > 0, lead, np.inf) for weight, lead in sides])
        self.owners = xp.concatenate([task.components, task.edge_components()])

    def search(self, labels: Labels, verdict: Count) -> Found:
        """Improve on these labels. With no multipliers, the bound of a lowered task is 0."""
        backend, xp, shares = self.backend, self.backend.xp, self.scores.shares(labels)
        status = xp.where(verdict == RUNNING, _CONVERGED, verdict)
        found = Found(labels, shares, 0 * shares, 0 * shares, 0 * self.request.tolerance, np.int32(0), status)

        def attempt(carry: tuple[Mask, Tensor, Found]) -> tuple[Mask, Tensor, Found]:
            wanted, unit, found = carry
            found = self._cool(wanted, unit, found)
            loss = -self._sum(found.bounds) / xp.maximum(
                self.sizes, 1
            )  # The least that a clique loses, on average.
            # A labelling near its bound ends the stages early, when the bound may still be far too high.
            most = xp.where(
                self._open(unit, found), loss, -self._sum(found.scores) / xp.maximum(self.sizes, 1)
            )
            finer = self._typical_lead(_FINER * unit)
            coarse = wanted & (most < _UNPAID * unit) & (finer < np.inf) & (found.status == _CONVERGED)
            unit = xp.where(coarse, xp.maximum(finer, loss), unit)
            return backend.freeze(~carry[0].any(), carry, (coarse & self._open(unit, found), unit, found))

        unit = self._typical_lead(xp.full_like(self.sizes, _HUGE))
        unit = xp.where(unit < np.inf, unit, 1)
        start = (self.sizes > 0) & (verdict == RUNNING), unit, found
        _, unit, found = backend.repeat(lambda carry: carry[0].any(), attempt, start)

        wanted = (self._open(unit, found) & (verdict == RUNNING))[self.components] & self.looped
        labels = anneal(
            backend,
            self.scores,
            self.components,
            unit[self.components],
            wanted,
            found.labels,
            self.request.seed,
        )
        lost = (self.scores.shares(labels) <= FORBIDDEN).any() & (found.status == _CONVERGED)
        return found._replace(labels=labels, status=xp.where(lost, np.int32(Status.STALLED), found.status))

    def _cool(self, wanted: Mask, unit: Tensor, found: Found) -> Found:
        """Lower γ in stages, each starting where the last ended, until the bounds are close or reached."""
        backend, xp, task, layout, solver = self.backend, self.backend.xp, self.task, self.layout, IDAL()
        (tolerance, max_epochs, seed, _), zero = self.request, 0 * self.request.tolerance
        on_nodes, on_edges = unit[task.components][:, None], unit[task.edge_components()]
        scaled = task.replace(
            graph=task.graph.replace(node_offsets=scale(task.graph.node_offsets, 1 / on_nodes)),
            edge_offsets=Rescaled(self.pairs, 1 / on_edges),
            weight=task.weight * wanted[task.components],
        )
        problem = backend.put(scaled.problem(layout).replace(remote=zero + _REMOTE))
        floors = xp.where(wanted, (self.floors + 1) / unit - 1, -np.inf)

        def stage(carry: tuple[Flag, Mask, Found, State, Scalar]) -> tuple[Flag, Mask, Found, State, Scalar]:
            going, pending, found, state, strength = carry
            allowed = xp.where(pending, _STAGE_TOLERANCE * strength * self.sizes, np.inf)
            verdict = xp.where(going, np.int32(RUNNING), _CONVERGED)
            goal = Goal(zero, allowed, zero + _STAGE_TOLERANCE, floors, max_epochs - found.epochs, verdict)
            run = backend.solve(problem.replace(entropy=Gini(strength)), solver, goal, seed, state)

            multipliers = layout.edges.collect(as_array(run.state.multipliers)) * on_edges[:, None, None]
            preference = 2 * strength * layout.nodes.collect(as_array(run.state.nodes)) * on_nodes
            padded = (
                pad_rows(multipliers, len(self.scores.ends)),
                pad_rows(preference, len(self.scores.nodes)),
            )
            new = self._better(
                pending, found, *map(as_array, backend.call(_round, self.on_device, *padded, seed))
            )
            left = pending & self._open(unit, new)
            status = xp.where(left.any(), run.status, _CONVERGED)
            new = new._replace(
                residual=run.certificate.residual, epochs=found.epochs + run.steps, status=status
            )
            again = left.any() & (status == _CONVERGED) & (strength > tolerance)
            return *backend.freeze(~going, carry[:3], (again, left, new)), run.state, strength * _COOLING

        strength = zero + _FIRST_STRENGTH
        state = backend.call(start_inference, problem.replace(entropy=Gini(strength)), solver, None)
        return backend.repeat(lambda carry: carry[0], stage, (wanted.any(), wanted, found, state, strength))[
            2
        ]

    def _better(self, wanted: Mask, found: Found, labels: Labels, *sums: PerClique) -> Found:
        """Take a new labelling, and a new bound, in each wanted component where it is better."""
        xp, (scores, bounds, rounding) = self.backend.xp, sums
        higher = (wanted & (self._sum(scores - found.scores) >= 0))[self.components] & self.looped
        lower = (wanted & (self._sum(bounds + rounding - found.bounds - found.rounding) < 0))[self.components]
        return found._replace(
            labels=xp.where(higher, labels, found.labels),
            scores=xp.where(higher, scores, found.scores),
            bounds=xp.where(lower, bounds, found.bounds),
            rounding=xp.where(lower, rounding, found.rounding),
        )

    def _open(self, unit: Tensor, found: Found) -> Mask:
        """Mark the components whose labelling is not yet near its bound, whose own error grows with size."""
        return (self.sizes > 0) & (
            self._sum(found.bounds - found.scores) > self.request.tolerance * unit * self.sizes**0.5
        )

    def _typical_lead(self, below: Tensor) -> Tensor:
        usable = self.backend.xp.where(self.leads < below[self.owners], self.leads, np.inf)
        return median_by(self.owners, usable, self.count)

    def _sum(self, shares: PerClique) -> Tensor:
        return sum_by(self.components, self.backend.xp.where(self.looped, shares, 0), self.count)


def _round(scores: Scores, multipliers: EndRows, preference: NodeRows, seed: Seed) -> tuple[Tensor, ...]:
    labels = search(scores, round_labels(scores, multipliers, preference, seed[1]), 0.0, 0, seed[1])
    return labels, scores.shares(labels), *scores.bound(multipliers)
