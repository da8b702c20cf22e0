"""The solver that the driver runs: sweeps under Anderson's acceleration, in each component by itself.

A sweep starts from the mixture of the last three results whose residuals, mixed alike, are the least. One
that doubles the residual is taken back. Belief propagation only mixes between results, which damps it:
going beyond them would lead it to saddle points.
"""

import enum
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import Count, PerClique, Scalar, Seed, Tables, Tensor, divide
from dalcrf._data.pytree import static
from dalcrf._kernels.fusion import materialised, unfused
from dalcrf._kernels.tables import IN_BOUNDS, lanes, total, totals
from dalcrf._messages.certificate import Findings, examine
from dalcrf._messages.sweep import DEAD, Network, Potentials, Sweeper, passed_up, softmax
from dalcrf._messages.timetable import Timetable
from dalcrf._method.certificate import Audit, Certificate
from dalcrf._runtime.driver import Solver

_OVER_RELAXATION = 1.6
_LEAST_RELAXATION = 0.01
_SHRINK = 0.6  # The relaxation is multiplied by this after a plain sweep that failed,
_GROW = 1.03  # and by this after any sweep that did not.
_REACH = 100.0  # About the most by which a move may be multiplied.
_MOST_DAMPING = 0.8
_VAST = 1e15  # Larger changes come from labels that die.

_FEW_ENTRIES = 1 << 18  # With no more entries in all messages' tables, compiling takes longer than solving.


class Kind(enum.Enum):
    """What a sweep is under an entropy."""

    DESCENT = "Block descent on a convex bound, which over-relaxing speeds up."
    REWEIGHTED = (
        "A pass up the breadth-first order, which gives the bound, and a pass down that may overshoot."
    )
    PROPAGATION = "Belief propagation, which bounds nothing."

    @property
    def relaxation(self) -> float:
        """The relaxation of sweeps that go well."""
        return _OVER_RELAXATION if self is Kind.DESCENT else 1.0


class Search(NamedTuple):
    """Where the search for the messages stands. Arrays over nodes hold a component's value at its root.

    Attributes:
        messages: The last result that was accepted.
        moves: The last two differences between results, the latest first.
        residual: What the last sweep changed, less a constant in each message.
        residual_change: The residual, less the one before it.
        mixture: [2, nodes], the shares of the `moves` to take back before the next sweep.
        size: The weighted square of the residual.
        age: The sweeps since one was taken back, up to 2.
        relaxation: How far the next sweep goes towards each new message, or 0 if the component is solved.
    """

    messages: Tables
    moves: tuple[Tables, Tables]
    residual: Tables
    residual_change: Tables
    mixture: Tensor
    size: PerClique
    age: Tensor
    relaxation: PerClique

    @classmethod
    def at(cls, messages: Tables, relaxation: PerClique) -> "Search":
        """Start with no history."""
        # A solve overwrites each array, so no two fields may share their zeros.
        return cls(
            messages=messages,
            moves=(0 * messages, 0 * messages),
            residual=0 * messages,
            residual_change=0 * messages,
            mixture=np.zeros((2, 1), relaxation.dtype) * relaxation,
            size=0 * relaxation,
            age=0 * relaxation,
            relaxation=relaxation,
        )


def accelerated_sweep(sweeper: Sweeper, kind: Kind, search: Search) -> Search:
    """Mix, sweep, and choose the next mixture."""
    network = sweeper.network
    timetable = network.timetable
    component = lanes(timetable.root, timetable.receivers)
    relaxation = lanes(search.relaxation, component)
    heat = network.heat
    if kind is Kind.REWEIGHTED:  # The messages down decide those up.
        upward = timetable.turn < timetable.turns // 2
        relaxation = jnp.where(upward, 1, relaxation)
        heat = jnp.where(upward, 0, heat)

    latest, earlier = materialised(lanes(search.mixture, component))
    start = search.messages - latest * search.moves[0] - earlier * search.moves[1]
    before = network.marginals(start)
    # Mixing after each sweep of a descent would cost more, and in float32 would mix its rounding errors.
    sweeps = 3 if kind is Kind.DESCENT else 1
    beliefs, messages = lax.fori_loop(
        0, sweeps, lambda _, state: sweeper.sweep(state, relaxation), (before.logs, start)
    )
    lowest = network.potentials.lowest
    if lowest is not None:
        # Around a loop of hard constraints messages can double for ever, and would then pass for dead.
        messages = jnp.where(messages > DEAD, jnp.maximum(messages, lowest), messages)

    probabilities = (before.tables + softmax(beliefs).tables) / 2
    probabilities = unfused(lanes(probabilities, timetable.receivers))
    residual = _change(start, messages)
    residual -= materialised(total(probabilities * residual))
    change = residual - search.residual
    pairs = itertools.combinations_with_replacement((residual, change, search.residual_change), 2)
    by_slot = jnp.stack(totals(*(probabilities * first * second for first, second in pairs)))
    products = _Products(*timetable.onto_roots(timetable.onto_nodes(materialised(heat * by_slot))))

    failed = (search.age > 0) & ~(products.size <= 2 * search.size) & (kind is not Kind.PROPAGATION)
    usable = jnp.where(failed, 0, search.age)
    factor = jnp.where(failed, jnp.where(search.age == 1, _SHRINK, 1), _GROW)
    least = 1.0 if kind is Kind.DESCENT else _LEAST_RELAXATION
    next_relaxation = jnp.clip(search.relaxation * factor, least, kind.relaxation)
    taken_back = unfused(lanes(failed.astype(heat.dtype), component)) > 0
    mix = _damping if kind is Kind.PROPAGATION else _mixture
    return Search(
        messages=jnp.where(taken_back, search.messages, messages),
        moves=(_change(search.messages, messages), search.moves[0]),
        residual=residual,
        residual_change=change,
        mixture=mix(products, usable),
        size=products.size,
        age=jnp.where(failed, 0, jnp.minimum(search.age + 1, 2)),
        relaxation=jnp.where(search.relaxation > 0, next_relaxation, 0),
    )


class _Products(NamedTuple):
    """Each component's inner products of the residual r, its latest change u and the change v before that."""

    size: PerClique
    ru: PerClique
    rv: PerClique
    uu: PerClique
    uv: PerClique
    vv: PerClique


def _mixture(products: _Products, usable: Tensor) -> Tensor:
    """Minimise ‖r - m₁u - m₂v‖² and a small penalty on m, with so many of the changes."""
    ridge = products.size / _REACH**2 + 1e-5 * (products.uu + (usable > 1) * products.vv)
    scale = divide(1.0, products.uu + ridge)
    ru = jnp.where(usable > 0, products.ru * scale, 0)
    rv, uv = (jnp.where(usable > 1, product * scale, 0) for product in (products.rv, products.uv))
    second = divide(rv - uv * ru, (products.vv + ridge) * scale - uv**2)
    return jnp.stack([ru - uv * second, second])


def _damping(products: _Products, usable: Tensor) -> Tensor:
    """Minimise ‖r - m u‖² between the last two results."""
    share = jnp.clip(divide(products.ru, products.uu), 0, _MOST_DAMPING)
    return jnp.stack([jnp.where(usable > 0, share, 0), jnp.zeros_like(share)])


def _change(old: Tables, new: Tables) -> Tables:
    change = new - old
    return jnp.where(abs(change) < _VAST, change, 0)


class MessageProblem(NamedTuple):
    """Potentials, their timetable, and the gap that each component may have, at its root."""

    potentials: Potentials
    timetable: Timetable
    allowed: PerClique
    tolerance: Scalar


class Iterate(NamedTuple):
    """A search, and what the last certificate found about its messages."""

    search: Search
    findings: Findings


class Sweeps(Solver[Any, Iterate]):
    """Takes one `accelerated_sweep` in each step. Under belief propagation, residuals stand in for gaps.

    Attributes:
        first_steps: The steps before the first certificate.
    """

    first_steps: Count
    kind: Kind = static()

    first_rate = 1.0
    certificate_cost = 1

    def opening(self) -> Count:
        return self.first_steps

    def brief(self, problem: MessageProblem) -> bool:
        return len(problem.timetable.receivers) * len(problem.potentials.scores) ** 2 <= _FEW_ENTRIES

    def chunk(
        self, problem: MessageProblem, state: Iterate, steps: Callable[[Any, Iterate], Iterate]
    ) -> Iterate:
        return steps(Sweeper.of(Network.of(problem.potentials, problem.timetable)), state)

    def step(self, sweeper: Sweeper, state: Iterate, seed: Seed) -> Iterate:
        return state._replace(search=accelerated_sweep(sweeper, self.kind, state.search))

    def certify(self, problem: MessageProblem, state: Iterate) -> Audit:
        timetable = problem.timetable
        messages = state.search.messages
        network = Network.of(problem.potentials, timetable)
        if self.kind is Kind.REWEIGHTED:
            messages = passed_up(Sweeper.of(network), messages)
        findings = examine(network, messages, with_gap=self.kind is not Kind.PROPAGATION)
        primals, gaps = timetable.onto_roots(jnp.stack([findings.values + findings.rounding, findings.gaps]))
        peaks = jnp.stack([findings.residuals, findings.unrepaired])
        residuals, unrepaired = jnp.zeros_like(peaks).at[:, timetable.root].max(peaks, **IN_BOUNDS)
        gaps = residuals if self.kind is Kind.PROPAGATION else gaps
        primal = primals.sum()
        gap = gaps.sum()
        residual = residuals.max()
        certificate = Certificate(
            primal=primal,
            dual=primal - gap,
            gap=gap,
            residual=residual,
            violation=residual**2,
            inner_gap=gap,
            unrepaired=unrepaired.max(),
        )
        return Audit(
            certificate, gaps=gaps, primals=primals, unrepaired=unrepaired, found=(messages, findings)
        )

    def review(self, problem: MessageProblem, state: Iterate, audit: Audit, steps: Count) -> Iterate:
        """Hold the components still that are solved, since mixing may undo that for a while."""
        messages, findings = audit.found
        solved = (audit.gaps <= problem.allowed / 2) & (audit.unrepaired <= problem.tolerance)
        search = state.search._replace(
            messages=messages,
            mixture=jnp.where(solved, 0, state.search.mixture),
            relaxation=jnp.where(solved, 0, state.search.relaxation),
        )
        return Iterate(search, findings)
