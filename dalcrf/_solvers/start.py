"""Where solves start. The results are fresh arrays, which the driver is free to overwrite."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._kernels.fusion import in_big_loop
from dalcrf._kernels.tables import FORBIDDEN, divide, total
from dalcrf._method.consistency import add_at_ends, spread
from dalcrf._method.problem import Cliques, Problem, State, node_blocks
from dalcrf._solvers.control import compiled
from dalcrf._solvers.solver import BlockSolver


def start_learning(problem: Problem, solver: BlockSolver, warm: State | None) -> State:
    """Start from the true labels with w = 0 and ξ = 0, or from a copy of an earlier state."""

    def cold(cliques: Cliques) -> Array:
        truth = cliques.truth()
        return problem.entropy._start(truth + (cliques.labels < 0) / truth[..., 0].size, _allowed(cliques))

    def allowed_part(nodes: Cliques, tables: Array) -> Array:
        kept = jnp.where(_allowed(nodes), tables, 0)
        return kept + total(tables - kept) * nodes.truth()

    if warm is None:
        state = State(
            _each_block(cold, problem.nodes), _each_block(cold, problem.edges), *_zero_prices(problem)
        )
    else:
        state = jax.tree.map(
            jnp.copy, warm.replace(nodes=_each_block(allowed_part, problem.nodes, warm.nodes))
        )
    return solver.init(problem, state)


@compiled
def start_inference(problem: Problem, solver: BlockSolver, multipliers: Array | None) -> State:
    """Start each clique at its own maximiser, given earlier multipliers if there are any."""
    zeros, weights = _zero_prices(problem)
    multipliers = zeros if multipliers is None else jnp.copy(multipliers)
    blocks, size = problem.nodes.weight.shape
    empty = jnp.zeros((blocks * size, zeros.shape[2]), zeros.dtype)
    prices = multipliers * problem.edges.weight[:, None, None]
    pull, _ = lax.scan(lambda pull, block: (add_at_ends(pull, *block), None), empty, (problem.ends, prices))

    def node_tables(nodes: Cliques, pull: Array) -> Array:
        return problem.entropy._maximiser(
            nodes.scores(weights[0]) + divide(pull, nodes.weight), nodes.degrees
        )

    def edge_tables(edges: Cliques, prices: Array) -> Array:
        return problem.entropy._maximiser(edges.scores(weights[1]) - spread(prices), edges.degrees)

    nodes = _each_block(node_tables, problem.nodes, node_blocks(pull, blocks))
    return solver.init(
        problem, State(nodes, _each_block(edge_tables, problem.edges, multipliers), multipliers, weights)
    )


def _each_block(function: Any, cliques: Cliques, *arrays: Array) -> Array:
    indices = jnp.arange(len(cliques.weight))
    return lax.map(
        lambda block: function(cliques.block(in_big_loop(block[0])), *block[1:]), (indices, *arrays)
    )


def _allowed(cliques: Cliques) -> Any:
    return cliques.truth() >= 0 if cliques.offsets is None else cliques.offsets > FORBIDDEN


def _zero_prices(problem: Problem) -> Any:
    (blocks, size), dtype = problem.edges.weight.shape, problem.edges.weight.dtype
    weights = tuple(jnp.zeros(cliques.features.shape, dtype) for cliques in (problem.nodes, problem.edges))
    return jnp.zeros((blocks, 2, problem.nodes.features.shape[2], size), dtype), weights
