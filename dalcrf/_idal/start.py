"""Where solves start. The results are fresh arrays, which the driver is free to overwrite."""

import jax
import jax.numpy as jnp

from dalcrf._data.shapes import AtEnds, EdgeTables, Ends, Kept, NodeRows, Tables, Tensor, Weights
from dalcrf._idal.cliques import CliqueSolver
from dalcrf._kernels.ends import at_ends, node_rows, node_tables, rows_by_block
from dalcrf._kernels.slots import leading_labels, pick, place
from dalcrf._kernels.sweeps import map_blocks, scan_blocks
from dalcrf._kernels.tables import FORBIDDEN, largest, total
from dalcrf._method.consistency import send_to_nodes
from dalcrf._method.lagrangian import reparametrised_scores
from dalcrf._method.problem import Cliques, Edges, Problem, State
from dalcrf._method.repair import in_simplex, refilled
from dalcrf._method.restriction import confine, on_all_labels, restrict
from dalcrf._method.ties import tie


def start_learning(problem: Problem, solver: CliqueSolver, warm: State | None) -> State:
    """Start from the true labels with w = 0 and ξ = 0, or from what is allowed of an earlier state.

    From a state that holds only weights, each clique starts at its own maximiser.
    """

    def allowed_part(nodes: Cliques, tables: Tables) -> Tables:
        allowed = jnp.where(_allowed(nodes), tables, 0)
        return allowed + total(tables - allowed) * nodes.truth()

    if warm is None:
        return solver.init(problem, _at_the_truth(problem, solver.active))
    weights = jax.tree.map(jnp.copy, (warm.weights[0], tie(warm.weights[1], problem.edges.ties)))
    if warm.nodes is None:
        return solver.init(
            problem, _maximisers(problem, solver.active, _zero_multipliers(problem)[0], weights)
        )
    warm = warm.replace(nodes=map_blocks(allowed_part, problem.nodes, warm.nodes), weights=weights)
    return solver.init(problem, jax.tree.map(jnp.copy, resize(problem, solver, warm)))


def start_inference(problem: Problem, solver: CliqueSolver, multipliers: Tensor | None) -> State:
    """Start each clique at its own maximiser, given earlier multipliers if there are any."""
    zeros, weights = _zero_multipliers(problem)
    multipliers = zeros if multipliers is None else jnp.where(jnp.isfinite(multipliers), multipliers, 0)
    return solver.init(problem, _maximisers(problem, solver.active, multipliers, weights))


def resize(problem: Problem, solver: CliqueSolver, state: State) -> State:
    """Move a state's edge tables, whole or in any number of slots, to the store that the solver uses."""
    if state.kept is None and solver.active is None:
        return state
    labels = state.nodes.shape[1]
    everything = jnp.broadcast_to(jnp.arange(labels, dtype=jnp.int32)[:, None], state.nodes.shape)
    old = everything if state.kept is None else state.kept.clip(0, labels - 1)
    kept = _keep(problem, state.nodes, solver.active)

    def node_block(tables: Tables, old: Kept, new: Kept) -> tuple[Tables, Kept]:
        slots = jnp.broadcast_to(jnp.arange(len(old), dtype=old.dtype)[:, None], old.shape)
        return pick(tables, new), pick(place(slots, old, jnp.full(tables.shape, len(old), old.dtype)), new)

    nodes, source = map_blocks(node_block, state.nodes, old, everything if kept is None else kept)
    nodes = in_simplex(nodes)
    rows = node_rows(nodes), node_rows(source)

    def edge_block(ends: Ends, tables: EdgeTables) -> EdgeTables:
        nodes, (first, second) = (at_ends(part, ends) for part in rows)
        tables = tables.at[first[:, None], second, jnp.arange(ends.shape[1])].get(mode="fill", fill_value=0)
        return refilled(tables, nodes)

    edges = map_blocks(edge_block, problem.edges.ends, state.edges)
    moved = state.replace(nodes=on_all_labels(nodes, kept, labels), edges=edges, kept=kept)
    return moved if state.memory is None else solver.resume(moved)


def _keep(problem: Problem, merits: Tensor, count: int | None) -> Tensor | None:
    """Choose each node's true label, and then its best allowed ones."""

    def block(nodes: Cliques, merits: Tables) -> Kept:
        merits = jnp.where(_allowed(nodes), merits, -jnp.inf)
        merits = jnp.where(nodes.truth() > 0, 2 * jnp.abs(largest(merits)) + 1, merits)
        return leading_labels(merits, count or 0)

    return None if count is None else map_blocks(block, problem.nodes, merits)


def _at_the_truth(problem: Problem, count: int | None) -> State:
    def cold(cliques: Cliques) -> Tables:
        truth = cliques.truth()
        return problem.entropy._start(truth + (cliques.labels < 0) / truth[..., 0].size, _allowed(cliques))

    prices, (labels,) = _zero_multipliers(problem), problem.nodes.features.table
    kept = _keep(problem, jnp.zeros((1, labels, 1), prices[0].dtype), count)
    held = problem if kept is None else restrict(problem, kept)
    nodes = on_all_labels(map_blocks(cold, held.nodes), kept, labels)
    return State(nodes, map_blocks(cold, held.edges), *prices, kept=kept)


def _maximisers(problem: Problem, count: int | None, multipliers: Tensor, weights: Weights) -> State:
    def send(received: NodeRows, block: tuple[Edges, AtEnds]) -> tuple[NodeRows, None]:
        return send_to_nodes(*block, received), None

    def node_scores(nodes: Cliques, received: NodeRows) -> Tables:
        return reparametrised_scores(nodes, weights[0], node_tables(received))

    def edge_maximiser(edges: Edges, prices: AtEnds) -> EdgeTables:
        return problem.entropy._maximiser(reparametrised_scores(edges, weights[1], prices), edges.degrees)

    labels = multipliers.shape[2]
    empty = jnp.zeros((problem.nodes.weight.size, labels), multipliers.dtype)
    received = scan_blocks(send, empty, (problem.edges, multipliers))[0]
    scores = map_blocks(node_scores, problem.nodes, rows_by_block(received, len(problem.nodes.weight)))
    kept = _keep(problem, scores, count)
    held, scored = confine(problem, State(scores, None, multipliers, weights, kept=kept))
    nodes = map_blocks(problem.entropy._maximiser, scored.nodes, held.nodes.degrees)
    edges = map_blocks(edge_maximiser, held.edges, scored.multipliers)
    return State(on_all_labels(nodes, kept, labels), edges, multipliers, weights, kept=kept)


def _allowed(cliques: Cliques) -> Tables:
    offsets = cliques.fixed_scores()
    return cliques.truth() >= 0 if offsets is None else offsets > FORBIDDEN


def _zero_multipliers(problem: Problem) -> tuple[Tensor, Weights]:
    (blocks, size), dtype = problem.edges.weight.shape, problem.edges.weight.dtype
    weights = jnp.zeros(problem.nodes.features.shape, dtype), jnp.zeros(problem.edges.features.shape, dtype)
    return jnp.zeros((blocks, 2, *problem.nodes.features.table, size), dtype), weights
