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
from dalcrf._api.checks import Checks
from dalcrf._api.learning_task import learning_task, whiten
from dalcrf._kernels.fusion import in_big_loop
from dalcrf._kernels.tables import divide
from dalcrf._method.certificate import Certificate, certify
from dalcrf._method.consistency import add_at_ends, at_ends, edge_marginals, spread
from dalcrf._method.problem import Problem, State, node_blocks, node_rows
from dalcrf._solvers.control import compiled
from dalcrf._solvers.driver import CHUNK, steps_ahead
from experiments.common.workloads import Workload

_OPTIMIZER = optax.lbfgs()


def solve(work: Workload, tolerance: float = 1e-3, max_iterations: int = 1000) -> tuple[Certificate, int]:
    """Return the last certificate, and the iterations taken."""
    defaults = {
        "num_labels": None,
        "regularization": 1.0,
        "entropy": dalcrf.Gini(),
        "pairwise": "full",
        "sample_weight": None,
        "margin": 0.0,
    }
    task, _ = whiten(learning_task(Checks(), work.graph, work.labels, **(defaults | work.options)))
    problem = jax.device_put(task.problem(dalcrf.IDAL()._layout(task.sizes())))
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
    bounds = certify(problem, _evaluate(problem, carry[0])[2])[0]
    fall = jnp.where(done == 0, bounds.primal, last_gap) / bounds.gap
    return carry, bounds, steps_ahead(done + count, count, fall, bounds.gap / (tolerance * bounds.primal))


def _evaluate(problem: Problem, point: Any) -> tuple[jax.Array, Any, State]:
    """Return Σ f(θ - Aᵀξ) - ⟨θ, y⟩ + λ/2 ‖w‖², its gradient, and the maximisers."""
    entropy, strength = problem.entropy, problem.regularization
    scales = [(strength + 0.15 * gram / entropy.strength) ** -0.5 for gram in problem.gram]
    weights, multipliers = tuple(w * scale for w, scale in zip(point[0], scales, strict=True)), point[1]
    (blocks, size), labels = problem.nodes.weight.shape, multipliers.shape[2]

    def sweep(side: int, extra: Any) -> Any:
        def block(errors: jax.Array, index: jax.Array) -> Any:
            index = in_big_loop(index)
            cliques = (problem.nodes, problem.edges)[side].block(index)
            tables = entropy._maximiser(
                cliques.scores(weights[side]) + extra(cliques, index), cliques.degrees
            )
            value = jnp.vdot(cliques.weight, cliques.value(entropy, tables))
            return errors + cliques.errors(tables), (value, tables, edge_marginals(tables) if side else None)

        return lax.scan(
            block, jnp.zeros_like(weights[side]), jnp.arange(len(multipliers) if side else blocks)
        )

    prices = multipliers * problem.edges.weight[:, None, None]
    pull, _ = lax.scan(
        lambda pull, block: (add_at_ends(pull, *block), None),
        jnp.zeros((blocks * size, labels)),
        (problem.ends, prices),
    )
    pull = node_blocks(pull, blocks)
    node_errors, (node_values, nodes, _) = sweep(
        0, lambda cliques, index: divide(pull[index], cliques.weight)
    )
    edge_errors, (edge_values, edges, marginals) = sweep(1, lambda _, index: -spread(multipliers[index]))
    rows, errors = node_rows(nodes), (node_errors, edge_errors)
    mismatch = marginals - lax.map(lambda ends: at_ends(rows, ends), problem.ends)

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
