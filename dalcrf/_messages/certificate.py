"""What any messages prove. With μ the nodes' marginals, each clique has the table

    p_c = exp(θ_c / t_c + Σ (log μ_s - message from c to s)) / Z_c, and

    value = Σ_s mass_s log Z_s + Σ_c a_c t_c log Z_c.

If the p_c are repaired to agree with μ, the objective there is the value less Σ a_c t_c KL(repaired ‖ p_c).
The value bounds the maximum from above if no temperature is negative, and under `TreeReweighted` after a pass
up. Tables are formed a few at a time, and none is kept.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from dalcrf._data.shapes import Flag, PerClique, Scalar, Tables, Tensor
from dalcrf._kernels.maxima import log_alone, softmax_and_logs
from dalcrf._kernels.platforms import in_pieces
from dalcrf._kernels.tables import IN_BOUNDS, axis_sums, lanes, largest, outer_sum, total, totals
from dalcrf._messages.potentials import DEAD, Marginals, Network, TemperedCliques, cavity
from dalcrf._messages.timetable import Timetable
from dalcrf._method.repair import repair
from dalcrf._method.roundoff import epsilon, exp_log_error


class Surroundings(NamedTuple):
    """What some cliques see of their nodes. Each field has a [labels, cliques] for each axis."""

    cavities: tuple[Tables, ...]
    marginals: tuple[Tables, ...]


class Softmax(NamedTuple):
    """Some cliques' p, its logarithm, and log Z."""

    values: Tables
    logs: Tables
    normaliser: PerClique


class Findings(NamedTuple):
    """What some messages prove, shared out among the nodes. A clique's share is at its first node.

    Attributes:
        values: Their sum over a component is its value.
        rounding: What that may have lost.
        gaps: How far the objective at the repaired tables lies below the value.
        residuals: max |Aμ| before the repair.
        unrepaired: Likewise, over the cliques whose repair would use a forbidden entry. Their part of the gap
            is an estimate.
    """

    values: PerClique
    rounding: PerClique
    gaps: PerClique
    residuals: PerClique
    unrepaired: PerClique


def cavities_of(timetable: Timetable, marginals: Marginals, messages: Tables) -> Tables:
    """Return each slot's `cavity`."""
    return cavity(lanes(marginals.logs, timetable.receivers), messages)


def surroundings(
    cliques: TemperedCliques, slots: Tensor, marginals: Tables, cavities: Tables
) -> Surroundings:
    """Look up the nodes' marginals and the slots' cavities, in the order of a group's cliques."""
    return Surroundings(
        cavities=tuple(
            lanes(cavities[:length], own) for own, length in zip(slots, cliques.shape, strict=True)
        ),
        marginals=tuple(
            lanes(marginals[:length], own) for own, length in zip(cliques.nodes, cliques.shape, strict=True)
        ),
    )


def table(cliques: TemperedCliques, cavities: Sequence[Tables]) -> Softmax:
    """Form p. A clique that allows nothing gets the uniform table."""
    logits = jnp.maximum(cliques.scores.cooled(cliques.heat) + outer_sum(*cavities), DEAD)
    values, logs = softmax_and_logs(logits)
    return Softmax(values=values, logs=logs, normaliser=largest(logits) - largest(logs))


def repaired(
    cliques: TemperedCliques, tables: Tables, ends: Surroundings, forbidden: Scalar | None
) -> tuple[Tables, Flag]:
    """Make tables agree with their nodes. Also mark those that are skipped, to spare a forbidden entry."""
    agreeing = repair(tables, axis_sums((tables,), 0), ends.marginals)
    if forbidden is None:
        return agreeing, np.False_
    skipped = total(jnp.where(cliques.scores.tables() < forbidden, agreeing, 0)) > 0
    return jnp.where(skipped, tables, agreeing), skipped


def examine(network: Network, messages: Tables, *, with_gap: bool = True) -> Findings:
    """Evaluate messages. Without the gap, nothing is repaired."""
    potentials = network.potentials
    timetable = network.timetable
    marginals = Marginals.of(network.beliefs(messages))
    cavities = cavities_of(timetable, marginals, messages)
    values = network.mass * jnp.maximum(marginals.normaliser, DEAD)
    sizes = jnp.abs(values) + network.mass * (1 + total(marginals.tables * jnp.abs(network.base.clip(DEAD))))
    found = Findings(values, 2 * epsilon(values) * sizes, *jnp.zeros_like(values, shape=(3, len(values))))

    for cliques, slots in zip(potentials.groups, timetable.slots, strict=True):
        ends = surroundings(cliques, slots, marginals.tables, cavities)
        own = in_pieces(
            partial(_examine_cliques, potentials.forbidden, with_gap), math.prod(cliques.shape), cliques, ends
        )
        first = cliques.nodes[0]
        heat = cliques.weight * cliques.heat
        live = cliques.weight > 0
        sums = jnp.stack(found[:3]).at[:, first].add(heat * jnp.stack(own[:3]), **IN_BOUNDS)
        peaks = jnp.stack(found[3:]).at[:, first].max(live * jnp.stack(own[3:]), **IN_BOUNDS)
        found = Findings(*sums, *peaks)
    return found


def _examine_cliques(
    forbidden: Scalar | None, with_gap: bool, cliques: TemperedCliques, ends: Surroundings
) -> Findings:
    """Return each clique's findings, with its sums per unit of a · t."""
    own = table(cliques, ends.cavities)
    lines = [axis_sums((own.values,), axis)[0] for axis in range(len(ends.marginals))]
    mismatch = jnp.concatenate(lines) - jnp.concatenate(ends.marginals)
    cavities = jnp.concatenate(ends.cavities)
    cavities = jnp.where(cavities > DEAD, cavities, 0)
    residual = largest(jnp.abs(mismatch))
    size, unpaid = totals(jnp.concatenate(lines) * jnp.abs(cavities), mismatch * cavities)
    size += jnp.abs(own.normaliser) + math.log(math.prod(cliques.shape)) + 1
    gap = jnp.zeros_like(size)
    skipped = np.False_
    if with_gap:
        agreeing, skipped = repaired(cliques, own.values, ends, forbidden)
        ratio = log_alone(jnp.maximum(agreeing, 1e-37)) - own.logs
        divergence = total(jnp.abs(agreeing * ratio + (own.values - agreeing)))
        gap = jnp.where(skipped, jnp.abs(unpaid), divergence)
    return Findings(
        values=own.normaliser,
        rounding=2 * epsilon(size) * exp_log_error(size) * size,
        gaps=gap,
        residuals=residual,
        unrepaired=skipped * residual,
    )
