"""Bounds on the optimum that hold at any point, converged or not."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from dalcrf._data.public import public
from dalcrf._kernels.fusion import in_big_loop
from dalcrf._kernels.tables import divide, largest, total, totals
from dalcrf._method.consistency import add_at_ends, at_ends, edge_marginals, repair, spread
from dalcrf._method.problem import Cliques, Problem, State, Weights, node_blocks, node_rows, take

# A pair this many times max(γ, 1) below its table's best is treated like a forbidden one by the repair:
# the rounding error that it would receive costs more than any tolerance.
_REMOTE = 5e3


@public("dalcrf.ops")
class Certificate(NamedTuple):
    """dual ≤ optimum ≤ primal, and diagnostics.

    Attributes:
        primal: An upper bound on the objective at the current weights.
        dual: The dual objective at the tables, repaired into the local polytope.
        gap: primal - dual, added up from terms that are not negative, so that it does not cancel.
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


def certify(problem: Problem, state: State) -> tuple[Certificate, Weights]:
    """Return the certificate, and Ψ(μ - y) computed afresh. It works block by block, in little memory."""
    nodes = _normalised(state.nodes)
    rows = node_rows(nodes)
    zeros = jax.tree.map(jnp.zeros_like, state.weights)

    def edge_block(carry: Any, index: Array) -> Any:
        (pull, errors, repaired_errors), index = carry, in_big_loop(index)
        edges, ends = problem.edges.block(index), take(problem.ends, index)
        tables, multipliers = jnp.maximum(take(state.edges, index), 0), take(state.multipliers, index)
        wanted = at_ends(rows, ends)
        repaired, kept, mismatch = _repair_if_allowed(problem, edges, tables, wanted)
        mismatch *= edges.weight > 0
        violation, price = totals(mismatch * mismatch, multipliers * mismatch)
        residual = largest(jnp.abs(mismatch))
        scores = edges.scores(state.weights[1]) - spread(multipliers)
        shortfall = total(problem.entropy._shortfall(repaired, scores, edges.degrees))
        value = edges.value(problem.entropy, repaired)
        lost = edges.value(problem.entropy, tables) - value - price + kept * price
        terms = shortfall, value, lost, violation, kept * price, kept * jnp.abs(price)
        carry = (
            add_at_ends(pull, ends, multipliers * edges.weight),
            errors + edges.errors(tables),
            repaired_errors + edges.errors(repaired),
        )
        return carry, (_weighted_sums(edges, terms), largest(jnp.stack([residual, kept * residual], 1)))

    start = jnp.zeros_like(rows), zeros[1], zeros[1]
    (pull, edge_errors, repaired_errors), (edge_sums, peaks) = lax.scan(
        edge_block, start, jnp.arange(len(state.edges))
    )
    pull = node_blocks(pull, len(nodes))

    def node_block(errors: Array, index: Array) -> Any:
        index = in_big_loop(index)
        cliques, tables = problem.nodes.block(index), take(nodes, index)
        scores = cliques.scores(state.weights[0]) + divide(take(pull, index), cliques.weight)
        shortfall = total(problem.entropy._shortfall(tables, scores, cliques.degrees))
        return errors + cliques.errors(tables), _weighted_sums(
            cliques, (shortfall, cliques.value(problem.entropy, tables))
        )

    node_errors, node_sums = lax.scan(node_block, zeros[0], jnp.arange(len(nodes)))

    node_sums, edge_sums, errors, repaired_errors = problem.add_up(
        (node_sums.sum(0), edge_sums.sum(0), (node_errors, edge_errors), repaired_errors)
    )
    shortfall, value = node_sums + edge_sums[:2]
    lost, violation, slack, doubt = edge_sums[2:]
    residual, unrepaired = problem.maximum(peaks.max(0))
    feasible, weights, strength = (errors[0], repaired_errors), state.weights, problem.regularization

    def square(tree: Weights) -> Array:
        return optax.tree.norm(tree, squared=True)

    def imbalance(errors: Weights) -> Array:
        return square(optax.tree.add_scale(errors, strength, weights)) / (2 * strength)

    certificate = Certificate(
        primal=value
        + shortfall
        - slack
        + optax.tree.vdot(weights, feasible)
        + strength / 2 * square(weights),
        dual=value - slack - doubt - square(feasible) / (2 * strength),
        gap=shortfall + doubt + imbalance(feasible),
        residual=residual,
        violation=violation,
        inner_gap=shortfall - lost - (weights[1] * (errors[1] - feasible[1])).sum() + imbalance(errors),
        unrepaired=unrepaired,
    )
    return certificate, errors


def feasible_tables(problem: Problem, state: State) -> tuple[Array, Array]:
    """Return the node and edge tables at which `certify` takes the dual."""
    nodes = _normalised(state.nodes)
    rows = node_rows(nodes)

    def edge_block(index: Array) -> Array:
        index = in_big_loop(index)
        wanted = at_ends(rows, take(problem.ends, index))
        return _repair_if_allowed(problem, problem.edges.block(index), take(state.edges, index), wanted)[0]

    return nodes, lax.map(edge_block, jnp.arange(len(state.edges)))


def _normalised(nodes: Array) -> Array:
    # Here and in the edges, clipping keeps the dual true even if a solver has left the simplex.
    nodes = jnp.maximum(nodes, 0)
    return nodes / nodes.sum(1, keepdims=True)


def _weighted_sums(cliques: Cliques, terms: tuple[Array, ...]) -> Array:
    return jnp.matmul(jnp.stack(terms), cliques.weight, precision="highest")


def _repair_if_allowed(
    problem: Problem, edges: Cliques, tables: Array, wanted: Array
) -> tuple[Array, Any, Array]:
    """Repair the edges, but keep and mark those on which that would use a forbidden pair. Also return Aμ."""
    marginals = edge_marginals(tables)
    repaired, kept = repair(tables, marginals, wanted), False
    if edges.offsets is not None:
        remote = edges.offsets < -_REMOTE * jnp.maximum(problem.entropy.strength, 1)
        kept = total(jnp.where(remote, repaired, 0)) > 0  # type: ignore[assignment]
        repaired = jnp.where(kept, tables, repaired)
    return repaired, kept, marginals - wanted
