"""`optax.lbfgs` on the smooth primal in (w, ξ), with whitened weights.

To be fair to it, it is built from the solver's own private parts: the same rotation, cache-sized blocks,
projection, Ψ, code generator, certificate, and rule for when to certify. It is not compiled `blockwise`,
which does not speed it up: much of its work is on whole vectors.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import dalcrf
from dalcrf._api.checks import Checks, with_defaults
from dalcrf._api.learning_task import learning_task, training_set
from dalcrf._idal.base import choose_layout
from dalcrf._kernels.platforms import compiled
from dalcrf._kernels.sweeps import map_blocks, scan_blocks
from dalcrf._kernels.tables import at_ends, edge_marginals, node_rows, node_tables, rows_by_block
from dalcrf._method.certificate import Certificate, certify
from dalcrf._method.lagrangian import dual_terms, reparametrised_scores
from dalcrf._method.linear_maps import moment_errors, send_to_nodes
from dalcrf._method.problem import Problem, State
from dalcrf._planning.blocks import in_blocks
from dalcrf._planning.whitening import whiten
from dalcrf._runtime.driver import CHUNK, Solver, steps_ahead
from experiments.common.workloads import Workload

_OPTIMIZER = optax.lbfgs()


def solve(work: Workload, tolerance: float = 1e-3, max_iterations: int = 1000) -> tuple[Certificate, int]:
    """Return the last certificate, and the iterations taken."""
    options = with_defaults(dalcrf.fit, work.graph, work.labels, **work.options)
    checks = Checks()
    task = whiten(learning_task(checks, training_set(checks, options), options))
    problem = jax.device_put(in_blocks(task, choose_layout(task)))
    carry, iterations, count, gap = _start(problem), 0, np.int32(CHUNK), np.inf
    while True:
        carry, bounds, ahead = _advance(problem, carry, iterations, count, np.float32(gap), tolerance)
        iterations, count, gap = iterations + int(count), np.int32(ahead), float(bounds.gap)
        if gap <= tolerance * float(bounds.primal) or iterations >= max_iterations:
            return bounds, iterations


@compiled
def _start(problem: Problem) -> Any:
    (blocks, size), labels = problem.edges.weight.shape, problem.nodes.features.shape[2]
    weights = tuple(jnp.zeros(cliques.features.shape) for cliques in (problem.nodes, problem.edges))
    point = weights, jnp.zeros((blocks, 2, labels, size))
    return point, _OPTIMIZER.init(point)


@compiled
def _advance(problem: Problem, carry: Any, done: Any, count: Any, last_gap: Any, tolerance: Any) -> Any:
    @jax.custom_vjp
    def objective(point: Any) -> jax.Array:
        return _evaluate(problem, point)[0]

    objective.defvjp(
        lambda point: _evaluate(problem, point)[:2],
        lambda gradient, scale: (optax.tree.scale(scale, gradient),),
    )

    def iterate(_: jax.Array, carry: Any) -> Any:
        point, memory = carry
        value, gradient = optax.value_and_grad_from_state(objective)(point, state=memory)
        update, memory = _OPTIMIZER.update(
            gradient, memory, point, value=value, grad=gradient, value_fn=objective
        )
        return optax.apply_updates(point, update), memory

    carry = lax.fori_loop(0, count, iterate, carry)
    bounds = certify(problem, _evaluate(problem, carry[0])[2]).certificate
    fall = jnp.where(done == 0, bounds.primal, last_gap) / bounds.gap
    return (
        carry,
        bounds,
        steps_ahead(Solver(), done + count, count, fall, bounds.gap / (tolerance * bounds.primal)),
    )


def _evaluate(problem: Problem, point: Any) -> tuple[jax.Array, Any, State]:
    """Return Σ f(θ - Aᵀξ) - ⟨θ, y⟩ + λ/2 ‖w‖², its gradient, and the maximisers."""
    entropy, strength = problem.entropy, problem.regulariser.strength
    scales = [(strength + 0.15 * gram / entropy.strength) ** -0.5 for gram in problem.gram]
    weights, multipliers = tuple(w * scale for w, scale in zip(point[0], scales, strict=True)), point[1]
    (blocks, size), labels = problem.nodes.weight.shape, multipliers.shape[2]

    def sweep(side: int, prices: jax.Array) -> Any:
        def block(errors: jax.Array, block: Any) -> Any:
            cliques, prices = block[0], block[1] if side else node_tables(block[1])
            tables = entropy._maximiser(
                reparametrised_scores(cliques, weights[side], prices), cliques.degrees
            )
            value = jnp.vdot(cliques.weight, dual_terms(entropy, cliques, tables))
            return errors + moment_errors(cliques, tables), (
                value,
                tables,
                edge_marginals(tables) if side else None,
            )

        return scan_blocks(
            block, jnp.zeros_like(weights[side]), ((problem.nodes, problem.edges)[side], prices)
        )

    received, _ = scan_blocks(
        lambda received, block: (send_to_nodes(*block, received), None),
        jnp.zeros((blocks * size, labels)),
        (problem.edges, multipliers),
    )
    node_errors, (node_values, nodes, _) = sweep(0, rows_by_block(received, blocks))
    edge_errors, (edge_values, edges, marginals) = sweep(1, multipliers)
    rows, errors = node_rows(nodes), (node_errors, edge_errors)
    mismatch = marginals - map_blocks(lambda ends: at_ends(rows, ends), problem.edges.ends)
    prices = multipliers * problem.edges.weight[:, None, None]

    value = node_values.sum() + edge_values.sum() - jnp.vdot(prices, mismatch)
    value += optax.tree.vdot(weights, optax.tree.add_scale(errors, strength / 2, weights))
    slopes = tuple(
        g * scale for g, scale in zip(optax.tree.add_scale(errors, strength, weights), scales, strict=True)
    )
    return (
        value,
        (slopes, -mismatch * problem.edges.weight[:, None, None]),
        State(nodes, edges, multipliers, weights),
    )
