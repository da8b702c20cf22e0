"""Where solves start. The results are fresh arrays, which the driver is free to overwrite."""

import jax
import jax.numpy as jnp

from dalcrf._data.shapes import AtEnds, NodeRows, Tables, Tensor, Weights
from dalcrf._kernels.ends import node_tables, rows_by_block
from dalcrf._kernels.sweeps import map_blocks, scan_blocks
from dalcrf._kernels.tables import FORBIDDEN, total
from dalcrf._method.consistency import send_to_nodes
from dalcrf._method.lagrangian import priced_scores
from dalcrf._method.problem import Cliques, Edges, Problem, State
from dalcrf._method.ties import tie
from dalcrf._solvers.solver import BlockSolver


def start_learning(problem: Problem, solver: BlockSolver, warm: State | None) -> State:
    """Start from the true labels with w = 0 and ξ = 0, or from what is allowed of an earlier state.

    From a state that holds only weights, each clique starts at its own maximiser.
    """

    def cold(cliques: Cliques) -> Tables:
        truth = cliques.truth()
        return problem.entropy._start(truth + (cliques.labels < 0) / truth[..., 0].size, _allowed(cliques))

    def allowed_part(nodes: Cliques, tables: Tables) -> Tables:
        kept = jnp.where(_allowed(nodes), tables, 0)
        return kept + total(tables - kept) * nodes.truth()

    if warm is not None:
        warm = warm.replace(weights=(warm.weights[0], tie(warm.weights[1], problem.edges.ties)))
    if warm is None:
        state = State(
            map_blocks(cold, problem.nodes), map_blocks(cold, problem.edges), *_zero_prices(problem)
        )
    elif warm.nodes is None:
        state = _maximisers(problem, _zero_prices(problem)[0], jax.tree.map(jnp.copy, warm.weights))
    else:
        nodes = map_blocks(allowed_part, problem.nodes, warm.nodes)
        state = jax.tree.map(jnp.copy, warm.replace(nodes=nodes))
    return solver.init(problem, state)


def start_inference(problem: Problem, solver: BlockSolver, multipliers: Tensor | None) -> State:
    """Start each clique at its own maximiser, given earlier multipliers if there are any."""
    zeros, weights = _zero_prices(problem)
    multipliers = zeros if multipliers is None else jnp.where(jnp.isfinite(multipliers), multipliers, 0)
    return solver.init(problem, _maximisers(problem, multipliers, weights))


def _maximisers(problem: Problem, multipliers: Tensor, weights: Weights) -> State:
    def send(received: NodeRows, block: tuple[Edges, AtEnds]) -> tuple[NodeRows, None]:
        return send_to_nodes(*block, received), None

    def maximiser(cliques: Cliques, weights: Tensor, prices: Tables) -> Tables:
        return problem.entropy._maximiser(priced_scores(cliques, weights, prices), cliques.degrees)

    empty = jnp.zeros((problem.nodes.weight.size, multipliers.shape[2]), multipliers.dtype)
    received = rows_by_block(
        scan_blocks(send, empty, (problem.edges, multipliers))[0], len(problem.nodes.weight)
    )
    nodes = map_blocks(
        lambda nodes, rows: maximiser(nodes, weights[0], node_tables(rows)), problem.nodes, received
    )
    edges = map_blocks(lambda edges, prices: maximiser(edges, weights[1], prices), problem.edges, multipliers)
    return State(nodes, edges, multipliers, weights)


def _allowed(cliques: Cliques) -> Tables:
    offsets = cliques.fixed_scores()
    return cliques.truth() >= 0 if offsets is None else offsets > FORBIDDEN


def _zero_prices(problem: Problem) -> tuple[Tensor, Weights]:
    (blocks, size), dtype = problem.edges.weight.shape, problem.edges.weight.dtype
    weights = jnp.zeros(problem.nodes.features.shape, dtype), jnp.zeros(problem.edges.features.shape, dtype)
    return jnp.zeros((blocks, 2, problem.nodes.features.shape[2], size), dtype), weights
