"""What any messages prove. With μ the nodes' marginals, each clique has the table

    p_c = exp(θ_c / t_c + Σ (log μ_s - message from c to s)) / Z_c, and

    value = Σ_s mass_s log Z_s + Σ_c a_c t_c log Z_c.

If the p_c are repaired to agree with μ, the objective there is the value less Σ a_c t_c KL(repaired ‖ p_c).
The value bounds the maximum from above if no temperature is negative, and under `TreeReweighted` after a pass
up. Tables are formed a few at a time, and none is kept.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import Flag, PerClique, Scalar, Tables
from dalcrf._kernels.maxima import log_alone
from dalcrf._kernels.sweeps import in_pieces
from dalcrf._kernels.tables import IN_BOUNDS, axis_sums, lanes, largest, outer_sum, total, totals
from dalcrf._messages.sweep import DEAD, Network, Potentials, Softmax, TemperedCliques, cavity, softmax
from dalcrf._messages.timetable import Timetable
from dalcrf._method.repair import repair
from dalcrf._method.roundoff import epsilon, exp_log_error


class Surroundings(NamedTuple):
    """Some cliques, and what they see of their nodes: a [labels, cliques] for each axis of their tables."""

    cliques: TemperedCliques
    marginals: list[Tables]
    cavities: list[Tables]

    def softmax(self) -> Softmax:
        """Form p. A clique that allows nothing gets the uniform table."""
        logits = self.cliques.scores.cooled(self.cliques.temperature) + outer_sum(*self.cavities)
        return softmax(jnp.maximum(logits, DEAD))

    def repaired(self, tables: Tables, forbidden: Scalar | None) -> tuple[Tables, Flag]:
        """Make tables agree with their nodes. Also mark those that are skipped for a forbidden entry."""
        agreeing = repair(tables, axis_sums((tables,), 0), self.marginals)
        if forbidden is None:
            return agreeing, np.False_
        skipped = total(jnp.where(self.cliques.scores.tables() < forbidden, agreeing, 0)) > 0
        return jnp.where(skipped, tables, agreeing), skipped


class NodeSide(NamedTuple):
    """What the cliques' tables need of some messages: the marginals [K, nodes] and cavities [K, slots]."""

    nodes: Tables
    cavities: Tables


def node_side(timetable: Timetable, marginals: Softmax, messages: Tables) -> NodeSide:
    """Take each message from its receiver's belief."""
    return NodeSide(marginals.tables, cavity(lanes(marginals.logs, timetable.receivers), messages))


def over_cliques(
    function: Callable, potentials: Potentials, timetable: Timetable, side: NodeSide, *by_group: Sequence
) -> list:
    """Call a function that forms tables on each group's `Surroundings`, a few cliques at a time.

    Its further arguments are that group's item of each of `by_group`.
    """
    results = []
    for cliques, slots, *more in zip(potentials.groups, timetable.slots, *by_group, strict=True):
        around = Surroundings(
            cliques, cliques.lines(side.nodes, cliques.nodes), cliques.lines(side.cavities, slots)
        )
        results.append(in_pieces(function, cliques.entries, around, *more))
    return results


def axis_marginals(tables: Tables) -> list[Tables]:
    """Return the marginals that some tables imply along each of their axes."""
    return [axis_sums((tables,), axis)[0] for axis in range(tables.ndim - 1)]


class Findings(NamedTuple):
    """What some messages prove, shared out among the nodes. A clique's share is at its first node.

    Attributes:
        values: The shares of the value. Their sum over a component is its value.
        rounding: What rounding may have taken from the values.
        gaps: How far the objective at the repaired tables lies below the value.
        residuals: max |Aμ| before the repair.
        unrepaired: The residuals of the cliques whose repair would use a forbidden entry. Their part of the
            gap is an estimate.
    """

    values: PerClique
    rounding: PerClique
    gaps: PerClique
    residuals: PerClique
    unrepaired: PerClique


def examine(network: Network, messages: Tables, *, with_gap: bool = True) -> Findings:
    """Evaluate messages. Without the gap, nothing is repaired."""
    potentials = network.potentials
    timetable = network.timetable
    marginals = network.marginals(messages)
    values = network.mass * jnp.maximum(marginals.normaliser, DEAD)
    sizes = abs(values) + network.mass * (1 + total(marginals.tables * abs(network.base.clip(DEAD))))
    # The first three findings add up over a node's cliques, and the last two are their maxima.
    sums = jnp.stack([values, 2 * epsilon(values) * sizes, jnp.zeros_like(values)])
    peaks = jnp.zeros_like(sums[:2])

    function = partial(_examine_cliques, potentials.forbidden, with_gap)
    by_group = over_cliques(function, potentials, timetable, node_side(timetable, marginals, messages))
    for cliques, findings in zip(potentials.groups, by_group, strict=True):
        first = cliques.nodes[0]
        sums = sums.at[:, first].add(
            cliques.weight * cliques.temperature * jnp.stack(findings[:3]), **IN_BOUNDS
        )
        peaks = peaks.at[:, first].max((cliques.weight > 0) * jnp.stack(findings[3:]), **IN_BOUNDS)
    return Findings(*sums, *peaks)


def _examine_cliques(forbidden: Scalar | None, with_gap: bool, around: Surroundings) -> Findings:
    """Return each clique's findings, with its sums per unit of heat."""
    tables, logs, normaliser = around.softmax()
    implied = jnp.concatenate(axis_marginals(tables))
    mismatch = implied - jnp.concatenate(around.marginals)
    cavities = jnp.concatenate(around.cavities)
    cavities = jnp.where(cavities > DEAD, cavities, 0)
    residual = largest(abs(mismatch))
    size, unpaid = totals(implied * abs(cavities), mismatch * cavities)
    size += abs(normaliser) + math.log(around.cliques.entries) + 1
    gap = jnp.zeros_like(size)
    skipped = np.False_
    if with_gap:
        agreeing, skipped = around.repaired(tables, forbidden)
        ratio = log_alone(jnp.maximum(agreeing, 1e-37)) - logs
        divergence = total(abs(agreeing * ratio + (tables - agreeing)))
        gap = jnp.where(skipped, abs(unpaid), divergence)
    return Findings(
        values=normaliser,
        rounding=2 * epsilon(size) * exp_log_error(size) * size,
        gaps=gap,
        residuals=residual,
        unrepaired=skipped * residual,
    )
