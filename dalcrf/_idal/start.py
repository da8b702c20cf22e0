"""Where solves start. The results are fresh arrays, which the driver is free to overwrite."""

from functools import partial

import jax
import jax.numpy as jnp

from dalcrf._data.shapes import FORBIDDEN, AtEnds, EdgeTables, Ends, Kept, NodeRows, Scalar, Tables, Tensor
from dalcrf._idal.base import CliqueSolver
from dalcrf._kernels.platforms import map_blocks, scan_blocks
from dalcrf._kernels.slots import leading_labels, pick, place
from dalcrf._kernels.tables import at_ends, largest, node_rows, node_tables, rows_by_block, total
from dalcrf._method.lagrangian import reparametrised_scores, scores
from dalcrf._method.linear_maps import send_to_nodes
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.repair import in_simplex, refilled
from dalcrf._method.restriction import confine, on_all_labels, restrict
from dalcrf._runtime.engine import Multipliers


def start_learning(problem: Problem, solver: CliqueSolver, warm: State | None) -> State:
    """Start from the true labels with w = 0 and ξ = 0, or from what is allowed of an earlier state.

    From a state that holds only weights, each clique starts at its own maximiser.
    """

    def allowed_part(nodes: Cliques, tables: Tables) -> Tables:
        allowed = jnp.where(_allowed(nodes), tables, 0)
        return allowed + total(tables - allowed) * nodes.truth()

    if warm is None:
        return solver.init(problem, _at_the_truth(problem, solver.active))
    weights = jax.tree.map(jnp.copy, problem.tied(warm.weights))
    if warm.nodes is None:
        return solver.init(
            problem, _maximisers(problem, solver.active, _zeros(problem).replace(weights=weights))
        )
    warm = warm.replace(nodes=map_blocks(allowed_part, problem.nodes, warm.nodes), weights=weights)
    return solver.init(problem, jax.tree.map(jnp.copy, resize(problem, solver, warm)))


def start_inference(problem: Problem, solver: CliqueSolver, warm: Multipliers | None) -> State:
    """Start each clique at its own maximiser, given earlier multipliers if there are any.

    Without those, projected steps get there as soon from uniform tables, which take less compiling.
    """
    if warm is None and solver.active is None and not problem.entropy._entropic:
        return solver.init(problem, _at_the_truth(problem, None))
    state = _zeros(problem)
    if warm is not None:
        warm = jax.tree.map(lambda own: jnp.where(jnp.isfinite(own), own, 0), warm)
        state = state.replace(counts=warm.counts).with_groups((None, own) for own in (warm.groups))
    return solver.init(problem, _maximisers(problem, solver.active, state, cold=warm is None))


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
        # In inference, steps would leave a trace of mass on the entries that count as forbidden.
        lowest = FORBIDDEN if cliques.component is None else problem.forbidden
        allowed = jnp.broadcast_to(_allowed(cliques, lowest), truth.shape)
        uniform = (cliques.labels < 0) * allowed / jnp.maximum(total(allowed.astype(truth.dtype)), 1)
        return problem.entropy._start(truth + uniform, allowed)

    state = _zeros(problem)
    (labels,) = problem.nodes.features.table
    kept = _keep(problem, jnp.zeros((1, labels, 1), problem.nodes.weight.dtype), count)
    held = problem if kept is None else restrict(problem, kept)
    return state.replace(
        nodes=on_all_labels(map_blocks(cold, held.nodes), kept, labels), kept=kept
    ).with_groups(
        (map_blocks(cold, group), own) for group, (_, own) in zip(held.groups, state.groups, strict=True)
    )


def _maximisers(problem: Problem, count: int | None, state: State, *, cold: bool = True) -> State:
    """Give tables to a state that has only weights and multipliers, which are 0 if it is `cold`."""

    def send(received: NodeRows, block: tuple[Cliques, AtEnds]) -> tuple[NodeRows, None]:
        return send_to_nodes(*block, received), None

    def node_scores(nodes: Cliques, received: NodeRows) -> Tables:
        return (
            scores(nodes, state.weights[0])
            if cold
            else reparametrised_scores(nodes, state.weights[0], node_tables(received))
        )

    def maximiser(weights: Tensor, group: Cliques, multipliers: AtEnds) -> EdgeTables:
        own = scores(group, weights) if cold else reparametrised_scores(group, weights, multipliers)
        return problem.entropy._maximiser(own, group.degrees)

    (labels,) = problem.nodes.features.table
    weight = problem.nodes.weight
    received = jnp.zeros((weight.size, labels), weight.dtype)
    for group, (_, multipliers) in zip(problem.groups, state.groups, strict=True):
        received = scan_blocks(send, received, (group, multipliers))[0]
    if problem.counts is not None:
        received -= problem.counts.adjoint(state.counts, received.shape)
    merits = map_blocks(node_scores, problem.nodes, rows_by_block(received, len(weight)))
    kept = _keep(problem, merits, count)
    held, scored = confine(problem, state.replace(nodes=merits, kept=kept))
    nodes = on_all_labels(
        map_blocks(problem.entropy._maximiser, scored.nodes, held.nodes.degrees), kept, labels
    )
    sides = zip(state.weights[1:], held.groups, scored.groups, state.groups, strict=True)
    return state.replace(nodes=nodes, kept=kept).with_groups(
        (map_blocks(partial(maximiser, weights), group, own[1]), whole[1])
        for weights, group, own, whole in sides
    )


def _allowed(cliques: Cliques, lowest: Scalar | float = FORBIDDEN) -> Tables:
    offsets = cliques.fixed_scores()
    return cliques.truth() >= 0 if offsets is None else offsets > lowest


def _zeros(problem: Problem) -> State:
    """Return w = 0 and ξ = 0, with no tables."""
    (labels,) = problem.nodes.features.table
    zeros = partial(jnp.zeros, dtype=problem.nodes.weight.dtype)
    weights = tuple(zeros(cliques.features.shape) for cliques in problem.cliques)
    counts = problem.counts and jnp.zeros_like(problem.counts.lower)
    return State(None, None, None, weights, counts=counts).with_groups(
        (None, zeros((*group.ends.shape[:2], labels, group.ends.shape[2]))) for group in problem.groups
    )
