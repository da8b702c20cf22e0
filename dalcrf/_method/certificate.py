"""Bounds on the optimum that hold at any point, converged or not, whichever solver or start led to it.

    primal = Σ [f_c(z_c) - ⟨z_c, y_c⟩] + r(w)                           with z = θ(w) - Aᵀξ
    dual   = D(μ)                                                       with μ repaired
    gap    = Σ [f_c(z_c) + f*_c(μ_c) - ⟨z_c, μ_c⟩] + r(w) + r*(-Ψ(μ - y)) + ⟨w, Ψ(μ - y)⟩

`_clique_bounds` and `_bounds` are these three lines. `certify` applies them block by block, and each function
after it is one step that they need: slots, the repair, hard constraints, components, devices or rounding.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from dalcrf._data.arrays import (
    AtEnds,
    EdgeTables,
    NodeRows,
    PerClique,
    Scalar,
    Tables,
    Tensor,
    Weights,
    divide,
)
from dalcrf._data.pytree import Pytree, public
from dalcrf._kernels.slots import pick
from dalcrf._kernels.sweeps import scan_blocks
from dalcrf._kernels.tables import (
    IN_BOUNDS,
    add_in_lanes,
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
from dalcrf._method.regulariser import Regulariser
from dalcrf._method.repair import in_simplex, repair_block
from dalcrf._method.restriction import confine, covering_multipliers, end_labels, misplaced, on_all_labels
from dalcrf._method.roundoff import accurate_sum, epsilon, exp_log_error, weight_noise, widened

_VAST = 1e15  # A larger error comes only with mass on a forbidden label, whose own term in the gap dwarfs it.
_SUMS = 7  # So many leading fields of `_Terms` are added up over the cliques. The others are maximised.


class _Terms(NamedTuple):
    """What each clique adds to the certificate per unit of its weight, or the totals over all cliques.

    Attributes:
        primal: The clique's term of the upper bound.
        dual: The clique's term of the lower bound.
        gap: The clique's term of the gap.
        size: The size of the numbers that the two bounds were rounded from.
        inexact: 1 unless the table is exactly at its true label, where nothing is rounded.
        inner_gap: The clique's term of the inner gap.
        violation: The clique's term of ‖Aμ‖².
        residual: The clique's largest |Aμ|. The total of this field, and of each later one, is a maximum.
        unrepaired: The `residual` of a clique that could not be repaired, and otherwise 0.
        heaviest: The weight of a clique that is `inexact`, and otherwise 0.
        softness: One over the lower bound on the curvature of the clique's entropy.
    """

    primal: PerClique
    dual: PerClique
    gap: PerClique
    size: PerClique = 0.0
    inexact: PerClique = 0.0
    inner_gap: PerClique = 0.0
    violation: PerClique = 0.0
    residual: PerClique = 0.0
    unrepaired: PerClique = 0.0
    heaviest: PerClique = 0.0
    softness: PerClique = 0.0


def _clique_bounds(
    entropy: Entropy, cliques: Cliques, tables: Tables, scores: Tables, doubt: Tables
) -> _Terms:
    """Return each clique's terms at feasible tables μ and scores z.

    The gap is f(z) + f*(μ) - ⟨z, μ⟩, at z less the `doubt` that rounding leaves about it. The primal
    f(z) - ⟨z, y⟩ is formed from the gap, so that f needs no closed form.
    """
    gap = total(entropy._fenchel_gap(tables, scores - doubt, cliques.degrees))
    return _Terms(
        primal=gap - clique_conjugate(entropy, cliques, tables) + total(scores * (tables - cliques.truth())),
        dual=dual_terms(entropy, cliques, tables),
        gap=gap,
    )


def _bounds(
    regulariser: Regulariser, sums: _Terms, weights: Weights, errors: Weights, noise: Weights
) -> _Terms:
    """Add the terms in w to the cliques' sums. `errors` is Ψ(μ - y), and `noise` the doubt about it."""
    return _Terms(
        primal=sums.primal + regulariser.value(weights),
        dual=dual(sums.dual, errors, regulariser),
        gap=sums.gap + regulariser.gap(weights, errors, noise),
    )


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

    primal: Scalar
    dual: Scalar
    gap: Scalar
    residual: Scalar = 0.0
    violation: Scalar = 0.0
    inner_gap: Scalar = 0.0
    unrepaired: Scalar = 0.0


class AllLabels(NamedTuple):
    """With slots, what the certificate finds about all K labels, in blocks.

    Attributes:
        multipliers: ξ, set afresh for the labels that have no mass.
        scores: The nodes' z under those multipliers.
        gaps: Each node's term of the gap.
    """

    multipliers: AtEnds
    scores: Tables
    gaps: PerClique


class Audit(Pytree):
    """A certificate, and what a solver can use of the work that went into it.

    Without `gaps`, the problem is judged as one component, whose figures are the certificate's.

    Attributes:
        certificate: The bounds.
        weights: The weights that the bounds are about: the state's, inside their ties and alike on all
            devices. None if the problem has none.
        errors: Ψ(μ - y) at the solver's own tables, computed afresh.
        gaps: The gap of each connected component.
        primals: The upper bound of each component.
        unrepaired: The certificate's `unrepaired`, for each component.
        found: What else the solver's `review` needs. With slots, that is an `AllLabels`.
        repaired: Ψ(μ - y) after the repair, if there is one.
    """

    certificate: Certificate
    weights: Any = None
    errors: Any = None
    gaps: Tensor = None
    primals: Tensor = None
    unrepaired: Tensor = 0.0
    found: Any = None
    repaired: Any = None

    def __post_init__(self) -> None:
        if self.gaps is None:
            whole = self.certificate
            vars(self).update(gaps=whole.gap, primals=whole.primal, unrepaired=whole.unrepaired)


def certify(problem: Problem, state: State) -> Audit:
    """Bring the state to what the bounds assume, and compute them block by block, in little memory."""
    weights = problem.agreed(problem.tied(state.weights))
    restricted, confined = confine(problem, state)
    slots = None if state.kept is None else restricted.edges
    nodes = in_simplex(confined.nodes)
    rows = node_rows(nodes)
    nodes = on_all_labels(nodes, state.kept, state.nodes.shape[1])

    # The nodes come last, since their scores need the multipliers that all other cliques send them.
    received = jnp.zeros_like(node_rows(nodes))
    components = None if problem.nodes.component is None else (received[:, 0],) * 3
    summaries = []
    errors = []
    for group, variables, group_weights in zip(problem.groups, state.groups, weights[1:], strict=True):
        zero = jnp.zeros_like(group_weights)
        (received, components, *group_errors), (summary, covering) = scan_blocks(
            partial(_visit_edges, problem, rows, group_weights),
            (received, components, zero, zero),
            (group, slots, *variables),
            group.used,
        )
        summaries.append(summary)
        errors.append(group_errors)
    if (counts := problem.counts) is not None:
        received -= counts.adjoint(state.counts, rows.shape)
        terms = _count_terms(counts, state.counts, rows)
        components = _by_component(components, problem.nodes.component.ravel()[counts.owners], 1, terms)
        summaries.append(_summary(1, terms))
    (components, node_errors), (summary, on_labels) = scan_blocks(
        partial(_visit_nodes, problem.entropy, weights[0], slots is not None),
        (components, jnp.zeros_like(weights[0])),
        (problem.nodes, nodes, rows_by_block(received, len(nodes))),
        problem.nodes.used,
    )

    node_errors, errors = problem.add_up((node_errors, errors))
    # The repair leaves the nodes as they are.
    unrepaired_errors, repaired_errors = zip((node_errors, node_errors), *errors, strict=True)
    certificate = _rounded_outwards(
        problem, _totals(problem, summary, *summaries), weights, unrepaired_errors, repaired_errors
    )
    audit = Audit(
        certificate=certificate,
        weights=weights,
        errors=unrepaired_errors,
        found=None if slots is None else AllLabels(covering, *on_labels),
        repaired=repaired_errors,
    )
    if components is None:
        return audit
    gaps, primals, unrepaired = components
    return audit.replace(gaps=gaps, primals=primals, unrepaired=unrepaired)


def _visit_edges(
    problem: Problem, rows: NodeRows, weights: Array, carry: tuple, block: tuple
) -> tuple[tuple, tuple]:
    """Evaluate a block of edges or factors, and send their multipliers to the nodes.

    With slots, the edges are evaluated on those alone, under multipliers that cover all other entries.
    """
    received, components, errors, repaired_errors = carry
    edges, slots, tables, multipliers = block
    tables = jnp.maximum(tables, 0)
    covering = None
    if slots is not None:
        covering = covering_multipliers(problem, edges, slots, weights, multipliers, rows)
        multipliers = pick(covering, end_labels(slots))
        edges = slots
    repaired, terms = _edge_terms(problem, edges, tables, multipliers, rows, weights)
    errors += moment_errors(edges, tables)
    repaired_errors += moment_errors(edges, repaired)
    components = _by_component(components, edges.component, edges.weight, terms)
    received = send_to_nodes(edges, multipliers if slots is None else covering, received)
    return (received, components, errors, repaired_errors), (_summary(edges.weight, terms), covering)


def _visit_nodes(
    entropy: Entropy, weights: Array, has_slots: bool, carry: tuple, block: tuple
) -> tuple[tuple, tuple]:
    """Evaluate a block of nodes on all K labels, given the multipliers that they have received."""
    components, errors = carry
    nodes, tables, received = block
    received = node_tables(received)
    peak = divide(largest(abs(received * (tables > 0) if has_slots else received)), nodes.weight)
    scores = reparametrised_scores(nodes, weights, received)
    terms = _with_rounding(entropy, nodes, tables, scores, peak)
    errors += moment_errors(nodes, tables)
    components = _by_component(components, nodes.component, nodes.weight, terms)
    on_labels = (scores, terms.gap * nodes.weight) if has_slots else None
    return (components, errors), (_summary(nodes.weight, terms), on_labels)


def _edge_terms(
    problem: Problem, edges: Cliques, tables: EdgeTables, multipliers: AtEnds, rows: NodeRows, weights: Array
) -> tuple[EdgeTables, _Terms]:
    """Repair a block of edges or factors, and return its new tables and their terms.

    An edge that cannot be repaired pays ⟨ξ, Aμ⟩ in place of the repair.
    """
    repaired, skipped, violation = repair_block(edges, tables, rows, problem.forbidden)
    scores = reparametrised_scores(edges, weights, multipliers)
    terms = _with_rounding(
        problem.entropy, edges, repaired, scores, len(multipliers) * largest(abs(multipliers))
    )
    square, cost = totals(violation * violation, multipliers * violation)
    residual = largest(abs(violation))
    unpaid = skipped * cost
    unrepaired_value = dual_terms(problem.entropy, edges, tables) - cost
    return repaired, terms._replace(
        dual=terms.dual - unpaid - abs(unpaid),
        gap=terms.gap + abs(unpaid),
        inner_gap=terms.inner_gap + terms.dual - unpaid - unrepaired_value,
        violation=square,
        residual=residual,
        unrepaired=jnp.where(misplaced(problem, edges, repaired), jnp.inf, skipped * residual),
    )


def _count_terms(counts: Counts, multipliers: Tensor, rows: NodeRows) -> _Terms:
    """Return the terms of hard constraints. They have no repair, so each pays as a skipped edge does."""
    support = counts.support(multipliers)
    slack = support - multipliers * counts.accurate_sums(rows)
    violation = counts.violation(rows)
    return _Terms(
        primal=support,
        dual=slack - abs(slack),
        gap=abs(slack),
        size=2 * abs(support),
        violation=violation**2,
        residual=violation,
        unrepaired=violation,
    )


def _by_component(components: tuple | None, owners: Array, weight: PerClique, terms: _Terms) -> tuple | None:
    """Add each clique's gap and upper bound to those of its component, and note there what is unrepaired."""
    if components is None:
        return None
    gaps, primals, unrepaired = components
    return (
        add_in_lanes(gaps, owners, terms.gap * weight),
        add_in_lanes(primals, owners, (terms.primal + epsilon(primals) * terms.size) * weight),
        unrepaired.at[owners].max(terms.unrepaired, **IN_BOUNDS),
    )


def _summary(weight: PerClique, terms: _Terms) -> tuple[Array, Array]:
    """Reduce the terms of one block to their weighted sums and their maxima."""
    fields = jnp.broadcast_arrays(*terms)
    # XLA adds in a few long rows, where equal terms would err by more than the bounds allow for.
    return accurate_sum(jnp.stack(fields[:_SUMS]) * weight)[0], jnp.stack(fields[_SUMS:]).max(1)


def _totals(problem: Problem, *summaries: tuple[Array, Array]) -> _Terms:
    """Combine the summaries of all blocks, on all devices."""
    sums, peaks = map(jnp.vstack, zip(*summaries, strict=True))
    sums = accurate_sum(sums.T)[0] if len(sums) > 2 else sums.sum(0)
    return _Terms(*problem.add_up(sums), *problem.maximum(peaks.max(0)))


def _with_rounding(
    entropy: Entropy, cliques: Cliques, tables: Tables, scores: Tables, peak: PerClique
) -> _Terms:
    """Return the `_clique_bounds`, and what rounding may have cost them.

    `peak` is the most that multipliers add to any one of a clique's scores.
    """
    unit = epsilon(tables)
    # A one-hot table has no gap unless rounding could close its margin, so it is tried with that much less.
    terms = _clique_bounds(entropy, cliques, tables, scores, scaled(tables, 2 * unit * peak))
    low, high = entropy.curvature(tables, cliques.degrees)
    height = abs(clique_conjugate(entropy, cliques, tables))
    mixed = (terms.gap > 0) | (height != 0)
    inexact = mixed | (terms.primal != 0) | (cliques.labels < 0)
    score_size = total(abs(scores) * (tables + cliques.truth()))
    coarseness = 1 if entropy._polynomial else exp_log_error(height)
    size = inexact * (score_size + 2 * peak + mixed * coarseness * (high + height))
    return terms._replace(
        gap=widened(terms.gap, mixed * jnp.minimum(unit * size, _VAST) ** 2 / low),
        size=size,
        inexact=inexact,
        inner_gap=terms.gap,
        heaviest=inexact * cliques.weight,
        softness=(cliques.weight > 0) / low,
    )


def _rounded_outwards(
    problem: Problem, sums: _Terms, weights: Weights, errors: Weights, repaired: Weights
) -> Certificate:
    """Return the `_bounds`, each moved by what rounding may have cost it.

    `errors` is Ψ(μ - y) before the repair, and `repaired` is the same after it.
    """
    regulariser = problem.regulariser
    unit = epsilon(sums.gap)
    noise = weight_noise(problem.raw_gram, weights, sums.heaviest)
    sums = sums._replace(gap=widened(sums.gap, noise.all_scores * sums.softness / 2))
    bounds = _bounds(regulariser, sums, weights, repaired, noise.moments)

    rounding = unit * sums.size + jnp.sqrt(sums.inexact) * jnp.sqrt(noise.worst_scores)
    above = rounding + 2 * unit * regulariser.value(weights) + 2 * unit * abs(bounds.primal)
    below = rounding + regulariser.conjugate(repaired, noise.moments) - regulariser.conjugate(repaired)
    below += 2 * unit * (abs(bounds.dual) + abs(sums.dual))
    # The gap and the bounds are found apart from each other. Where they disagree, the worse one stands.
    gap = jnp.maximum(bounds.gap, bounds.primal - bounds.dual - above - below)
    groups = zip(weights[1:], errors[1:], repaired[1:], strict=True)
    moved_by_repair = sum((w * (before - after)).sum() for w, before, after in groups)
    return Certificate(
        primal=bounds.primal + above,
        dual=jnp.minimum(bounds.dual - below, bounds.primal + above - gap),
        gap=gap,
        residual=sums.residual,
        violation=sums.violation,
        inner_gap=sums.inner_gap + (regulariser.gap(weights, errors) - moved_by_repair),
        unrepaired=sums.unrepaired,
    )
