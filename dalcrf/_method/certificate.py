"""Bounds on the optimum that hold at any point, converged or not, whichever solver or start led to it.

primal = Σ [f_c(z_c) - ⟨z_c, y_c⟩] + r(w)                           with z = θ(w) - Aᵀξ
dual   = D(μ)                                                       with μ repaired
gap    = Σ [f_c(z_c) + f*_c(μ_c) - ⟨z_c, μ_c⟩] + r(w) + r*(-Ψ(μ - y)) + ⟨w, Ψ(μ - y)⟩
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dalcrf._data.shapes import (
    AtEnds,
    EdgeTables,
    NodeRows,
    PerClique,
    Tables,
    Tensor,
    Weights,
    divide,
    public,
)
from dalcrf._kernels.platforms import map_blocks, scan_blocks
from dalcrf._kernels.slots import pick
from dalcrf._kernels.tables import (
    IN_BOUNDS,
    largest,
    node_rows,
    node_tables,
    rows_by_block,
    scaled,
    total,
    totals,
)
from dalcrf._method.counts import Counts
from dalcrf._method.entropy import Entropy
from dalcrf._method.lagrangian import clique_conjugate, dual, dual_terms, reparametrised_scores
from dalcrf._method.linear_maps import moment_errors, send_to_nodes
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.repair import in_simplex, repair_block
from dalcrf._method.restriction import covering_multipliers, end_labels, misplaced, on_all_labels, restrict
from dalcrf._method.roundoff import accurate_sum, epsilon, exp_log_error, weight_noise, widened

_VAST = 1e15  # A larger error comes only with mass on a forbidden label, whose own term in the gap dwarfs it.


@public("dalcrf.ops")
class Certificate(NamedTuple):
    """dual ≤ optimum ≤ primal, and diagnostics.

    Attributes:
        primal: An upper bound on the objective at the current weights.
        dual: The dual objective at the tables, repaired into the local polytope.
        gap: A bound on how far that objective is above the optimum. It is primal - dual before those two
            are rounded outwards, added up from terms that are not negative, so that it does not cancel.
        residual: max |Aμ|, before the repair.
        violation: ‖Aμ‖², before the repair.
        inner_gap: The gap of the inner problem, in which the multipliers are fixed. It bounds nothing.
        unrepaired: max |Aμ| over the edges whose repair would use a forbidden pair. If this is not 0,
            `primal` still holds, but `dual` and `gap` are estimates.
    """

    primal: Array
    dual: Array
    gap: Array
    residual: Array
    violation: Array
    inner_gap: Array
    unrepaired: Array


class AllLabels(NamedTuple):
    """With slots, what the certificate finds about all K labels, in blocks.

    Attributes:
        multipliers: ξ, set afresh for the labels that have no mass.
        scores: The nodes' z under those.
        gaps: Each node's part of the gap.
    """

    multipliers: Tensor
    scores: Tensor
    gaps: Tensor


class Audit(NamedTuple):
    """A certificate, and what was found on the way to it.

    Attributes:
        certificate: The bounds.
        weights: The weights that they are about: the state's, inside their ties and alike on all devices.
            None if the problem has none.
        errors: Ψ(μ - y) at the solver's own tables, computed afresh.
        gaps: The gap of each connected component, or the one gap if they share weights.
        primals: Likewise, the upper bounds.
        unrepaired: Likewise, the certificate's `unrepaired`.
        found: What else the solver's `review` needs. With slots, that is an `AllLabels`.
        repaired: Ψ(μ - y) after the repair, if there is one.
    """

    certificate: Certificate
    weights: Any
    errors: Any
    gaps: Tensor
    primals: Tensor
    unrepaired: Tensor | float = 0.0
    found: Any = None
    repaired: Any = None


class _Terms(NamedTuple):
    """What a clique adds to each sum, per unit of its weight.

    Attributes:
        gap: To the gap.
        primal: To the upper bound.
        dual: To the lower bound.
        size: To the size of the numbers that those two were rounded from.
        inexact: 1 unless its table is exactly at its true label, where nothing is rounded.
        inner_gap: To the inner gap.
        violation: To ‖Aμ‖².
    """

    gap: PerClique
    primal: PerClique
    dual: PerClique
    size: PerClique
    inexact: PerClique
    inner_gap: PerClique
    violation: PerClique


class _Peaks(NamedTuple):
    """Maxima over the cliques: of |Aμ|, of that where unrepaired, of inexact weights and of 1/curvature."""

    residual: Tensor
    unrepaired: Tensor
    weight: Tensor
    softness: Tensor


_EdgeBlock = tuple[Cliques, Cliques | None, EdgeTables, AtEnds]


def certify(problem: Problem, state: State) -> Audit:
    """Bring the state to what the bounds assume, and compute them block by block, in little memory."""
    weights = problem.agreed(problem.tied(state.weights))
    nodes = in_simplex(state.nodes)
    slots = None
    rows = node_rows(nodes)
    zeros = jax.tree.map(jnp.zeros_like, weights)
    received = jnp.zeros_like(rows)
    if state.kept is not None:
        held = in_simplex(map_blocks(pick, state.nodes, state.kept))
        nodes = on_all_labels(held, state.kept, nodes.shape[1])
        rows = node_rows(held)
        slots = restrict(problem, state.kept).edges

    def edge_block(weights: Tensor, carry: tuple[Tensor, ...], block: _EdgeBlock) -> tuple[tuple, tuple]:
        received, parts, errors, repaired_errors = carry
        edges, slots, tables, whole = block
        tables = jnp.maximum(tables, 0)
        multipliers = whole
        if slots is not None:
            whole = covering_multipliers(problem, edges, slots, weights, whole, rows)
            edges = slots
            multipliers = pick(whole, end_labels(slots))
        repaired, terms, peaks = _edge_terms(problem, edges, tables, multipliers, rows, weights)
        errors += moment_errors(edges, tables)
        repaired_errors += moment_errors(edges, repaired)
        parts = _by_component(parts, edges.component, edges.weight, terms, peaks)
        carry = send_to_nodes(edges, whole, received), parts, errors, repaired_errors
        return carry, (_summary(edges.weight, terms, peaks), slots and whole)

    def node_block(carry: tuple[Tensor, ...], block: tuple[Cliques, Tables, NodeRows]) -> tuple[tuple, tuple]:
        parts, errors = carry
        cliques, tables, received = block
        whole = node_tables(received)
        peak = divide(largest(jnp.abs(whole if slots is None else whole * (tables > 0))), cliques.weight)
        terms, peaks = _clique_terms(problem.entropy, cliques, tables, weights[0], whole, peak)
        parts = _by_component(parts, cliques.component, cliques.weight, terms, None)
        found = slots and (reparametrised_scores(cliques, weights[0], whole), terms.gap * cliques.weight)
        return (parts, errors + moment_errors(cliques, tables)), (
            _summary(cliques.weight, terms, peaks),
            found,
        )

    hard = problem.edges.forbids or problem.counts is not None
    none = jnp.zeros((len(rows), 2), rows.dtype), jnp.zeros(len(rows), rows.dtype) if hard else None
    parts = None if problem.nodes.component is None else none
    summaries = []
    errors = []
    for group, own, w, zero in zip(problem.groups, state.groups, weights[1:], zeros[1:], strict=True):
        (received, parts, *sums), (summary, whole) = scan_blocks(
            partial(edge_block, w), (received, parts, zero, zero), (group, slots, *own), group.used
        )
        summaries.append(summary)
        errors.append(sums)
    if (counts := problem.counts) is not None:
        received -= counts.adjoint(state.counts, rows.shape)
        terms, peaks = _count_terms(counts, state.counts, rows)
        one = jnp.ones_like(counts.lower)
        parts = _by_component(parts, problem.nodes.component.ravel()[counts.owners], one, terms, peaks)  # type: ignore[union-attr]
        summaries.append(jax.tree.map(lambda part: part[None], _summary(one, terms, peaks)))
    node_blocks = problem.nodes, nodes, rows_by_block(received, len(nodes))
    (parts, node_errors), (on_nodes, on_labels) = scan_blocks(
        node_block, (parts, zeros[0]), node_blocks, problem.nodes.used
    )

    sums, peaks = jax.tree.map(lambda *own: jnp.concatenate(own), on_nodes, *summaries)
    sums, node_errors, errors = problem.add_up(
        (accurate_sum(sums.T)[0] if len(sums) > 2 else sums.sum(0), node_errors, errors)
    )
    own, repaired = ((node_errors, *side) for side in zip(*errors, strict=True))
    certificate = _bounds(
        problem, _Terms(*sums), _Peaks(*problem.maximum(peaks.max(0))), weights, own, repaired
    )
    gaps, primals = (certificate.gap, certificate.primal) if parts is None else parts[0].T
    unrepaired = parts[1] if parts and hard else certificate.unrepaired
    found = on_labels and AllLabels(whole, *on_labels)
    return Audit(certificate, weights, own, gaps, primals, unrepaired, found, repaired)


def _clique_terms(
    entropy: Entropy, cliques: Cliques, tables: Tables, weights: Tensor, multipliers: Tables, peak: PerClique
) -> tuple[_Terms, _Peaks]:
    """Evaluate feasible tables. `peak` is the largest multiplier in any one of a clique's scores."""
    scores = reparametrised_scores(cliques, weights, multipliers)
    truth = cliques.truth()
    unit = epsilon(tables)
    low, high = entropy.curvature(tables, cliques.degrees)
    # A one-hot table has no gap unless rounding could close its margin, so it is tried with that much less.
    terms = entropy._fenchel_gap(tables, scores - scaled(tables, 2 * unit * peak), cliques.degrees)
    gap = total(terms)  # One pass for all three sums would be too long for LLVM to vectorise.
    excess, level = totals(scores * (tables - truth), jnp.abs(scores) * (tables + truth))
    height = -clique_conjugate(entropy, cliques, tables)

    mixed = (gap > 0) | (height != 0)
    inexact = mixed | (excess != 0) | (cliques.labels < 0)
    coarseness = 1 if entropy._polynomial else exp_log_error(height)
    size = inexact * (level + 2 * peak + mixed * coarseness * (high + jnp.abs(height)))
    zero = jnp.zeros_like(gap)
    return _Terms(
        gap=widened(gap, mixed * jnp.minimum(unit * size, _VAST) ** 2 / low),
        primal=gap + height + excess,
        dual=dual_terms(entropy, cliques, tables),
        size=size,
        inexact=inexact.astype(gap.dtype),
        inner_gap=gap,
        violation=zero,
    ), _Peaks(zero, zero, inexact * cliques.weight, (cliques.weight > 0) / low)


def _edge_terms(
    problem: Problem, edges: Cliques, tables: EdgeTables, multipliers: AtEnds, rows: NodeRows, weights: Tensor
) -> tuple[EdgeTables, _Terms, _Peaks]:
    """Repair and evaluate a block. An edge that cannot be repaired pays ⟨ξ, Aμ⟩ in place of that."""
    repaired, skipped, violation = repair_block(edges, tables, rows, problem.forbidden)
    peak = len(multipliers) * largest(jnp.abs(multipliers))
    terms, peaks = _clique_terms(problem.entropy, edges, repaired, weights, multipliers, peak)
    square, cost = totals(violation * violation, multipliers * violation)
    residual = largest(jnp.abs(violation))
    unpaid = skipped * cost
    unrepaired_value = dual_terms(problem.entropy, edges, tables) - cost
    terms = terms._replace(
        gap=terms.gap + jnp.abs(unpaid),
        dual=terms.dual - unpaid - jnp.abs(unpaid),
        inner_gap=terms.inner_gap + terms.dual - unpaid - unrepaired_value,
        violation=square,
    )
    unrepaired = jnp.where(misplaced(problem, edges, repaired), jnp.inf, skipped * residual)
    return repaired, terms, peaks._replace(residual=residual, unrepaired=unrepaired)


def _count_terms(counts: Counts, multipliers: Tensor, rows: NodeRows) -> tuple[_Terms, _Peaks]:
    """No repair is known for hard constraints, so a broken one pays as an edge that has none does."""
    sums = counts.sums(rows)
    support = counts.support(multipliers)
    slack = support - multipliers * sums
    violation = counts.violation(rows)
    gap = jnp.abs(slack)
    zero = jnp.zeros_like(sums)
    terms = _Terms(gap, support, slack - gap, 2 * jnp.abs(support), zero, zero, violation**2)
    return terms, _Peaks(violation, violation, zero, zero)


def _summary(weight: PerClique, terms: _Terms, peaks: _Peaks) -> tuple[Tensor, Tensor]:
    # XLA adds in a few long rows, where equal terms would err by more than the bounds allow for.
    return accurate_sum(jnp.stack(terms) * weight)[0], jnp.stack(peaks).max(1)


def _by_component(
    parts: Any, component: Tensor, weight: PerClique, terms: _Terms, peaks: _Peaks | None
) -> Any:
    """Add each clique's gap and upper bound to its component's, and note there what is unrepaired."""
    if parts is None:
        return None
    sums, unrepaired = parts
    own = jnp.stack([terms.gap, terms.primal + epsilon(sums) * terms.size], 1) * weight[:, None]
    if unrepaired is not None and peaks is not None:
        unrepaired = unrepaired.at[component].max(peaks.unrepaired, **IN_BOUNDS)
    return sums.at[component].add(own, **IN_BOUNDS), unrepaired


def _bounds(
    problem: Problem, sums: _Terms, peaks: _Peaks, weights: Weights, errors: Weights, repaired: Weights
) -> Certificate:
    """Add the terms in the weights, and allow for rounding. `repaired` is Ψ(μ - y) after the repair."""
    regulariser = problem.regulariser
    unit = epsilon(sums.gap)
    upper = sums.primal
    lower = sums.dual
    gap = sums.gap
    inner_gap = sums.inner_gap
    above = below = unit * sums.size
    if problem.has_weights:
        noise = weight_noise(problem.raw_gram, weights, peaks.weight)
        penalty = regulariser.value(weights)
        upper = upper + penalty
        lower = dual(lower, repaired, regulariser)
        gap = widened(gap, noise.all_scores * peaks.softness / 2)
        gap += regulariser.gap(weights, repaired, noise.moments)
        rounding = above + jnp.sqrt(sums.inexact) * jnp.sqrt(noise.worst_scores)
        above = rounding + 2 * unit * penalty
        below = rounding + regulariser.conjugate(repaired, noise.moments) - regulariser.conjugate(repaired)
        groups = zip(weights[1:], errors[1:], repaired[1:], strict=True)
        inner_gap += regulariser.gap(weights, errors) - sum((w * (own - new)).sum() for w, own, new in groups)
    above = above + 2 * unit * jnp.abs(upper)
    below = below + 2 * unit * (jnp.abs(lower) + jnp.abs(sums.dual))
    # The gap and the bounds are found apart from each other. Where they disagree, the worse one stands.
    gap = jnp.maximum(gap, upper - lower - above - below)
    return Certificate(
        primal=upper + above,
        dual=jnp.minimum(lower - below, upper + above - gap),
        gap=gap,
        residual=peaks.residual,
        violation=sums.violation,
        inner_gap=inner_gap,
        unrepaired=peaks.unrepaired,
    )
