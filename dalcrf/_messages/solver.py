"""Sweeps of messages, as the driver runs them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from dalcrf._data.shapes import Count, PerClique, Scalar, Seed, Tables, namespace, static
from dalcrf._kernels.tables import IN_BOUNDS
from dalcrf._messages.anderson import Kind, Search, accelerated_sweep, full_relaxation
from dalcrf._messages.certificate import Findings, examine
from dalcrf._messages.potentials import Marginals, Network, Potentials
from dalcrf._messages.sweep import Sweeper
from dalcrf._messages.timetable import Timetable
from dalcrf._method.certificate import Audit, Certificate
from dalcrf._runtime.driver import Solver

_FEW_ENTRIES = 1 << 18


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
        first_steps: Those before the first certificate.
    """

    first_steps: Count
    kind: Kind = static()

    first_rate = 1.0
    certificate_cost = 1

    @classmethod
    def of(cls, kind: Kind, tolerance: Scalar, *, warm: bool) -> "Sweeps":
        """Put the first certificate where an easy problem ends: each step then gains a digit."""
        xp = namespace(tolerance)
        digits = xp.round(-xp.log10(xp.clip(tolerance, 1e-5, 0.1))).astype(np.int32)
        return cls(first_steps=xp.ones_like(digits) if warm or kind is Kind.REWEIGHTED else digits, kind=kind)

    def start(self, messages: Tables, like: PerClique) -> Iterate:
        """Start from some messages. `like` has an entry for each node."""
        xp = namespace(messages, like)
        return Iterate(
            search=Search.at(messages, xp.full_like(like, full_relaxation(self.kind))),
            findings=Findings(*(xp.zeros_like(like) for _ in Findings._fields)),
        )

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
        found = examine(network, messages, with_gap=self.kind is not Kind.PROPAGATION)
        primals, gaps = timetable.onto_roots(jnp.stack([found.values + found.rounding, found.gaps]))
        peaks = jnp.stack([found.residuals, found.unrepaired])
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
            certificate=certificate,
            weights=None,
            errors=None,
            gaps=gaps,
            primals=primals,
            unrepaired=unrepaired,
            found=(messages, found),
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
        return Iterate(search=search, findings=findings)


def passed_up(sweeper: Sweeper, messages: Tables) -> Tables:
    """Renew the messages up the breadth-first order, after which the value is `TreeReweighted`'s bound."""
    beliefs = Marginals.of(sweeper.network.beliefs(messages)).logs
    return sweeper.sweep(beliefs, messages, jnp.ones_like(messages[0]), half=True)[1]
