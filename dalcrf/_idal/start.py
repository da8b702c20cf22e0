"""Where solves start. The results are fresh arrays, which the driver is free to overwrite."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import FORBIDDEN, AtEnds, EdgeTables, Ends, Kept, NodeRows, Scalar, Tables, Tensor
from dalcrf._idal.base import CliqueSolver, multipliers_of, received_by_nodes, with_tables
from dalcrf._kernels.slots import leading_labels, pick, widen
from dalcrf._kernels.sweeps import map_blocks, scan_blocks
from dalcrf._kernels.tables import at_ends, largest, node_rows, node_tables, rows_by_block, total
from dalcrf._method.lagrangian import reparametrised_scores
from dalcrf._method.linear_maps import send_to_nodes
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.repair import in_simplex, refilled
from dalcrf._method.restriction import confine, on_all_labels
from dalcrf._runtime.engine import Multipliers


def start_learning(problem: Problem, solver: CliqueSolver, warm: State | None) -> State:
    """Start from the true labels with w = 0 and ξ = 0, or from what is allowed of an earlier state.

    From a state that holds only weights, each clique starts at its own maximiser.
    """

    def without_forbidden(nodes: Cliques, tables: Tables) -> Tables:
        allowed = jnp.where(_allowed(nodes), tables, 0)
        return allowed + total(tables - allowed) * nodes.truth()

    if warm is None:
        return solver.init(problem, _at_the_truth(problem, solver.kept))
    weights = problem.tied(warm.weights)
    if warm.nodes is None:
        state = _at_the_maximisers(problem, solver.kept, _zeros(problem).replace(weights=weights))
    else:
        nodes = map_blocks(without_forbidden, problem.nodes, warm.nodes)
        state = resize(problem, warm.replace(nodes=nodes, weights=weights), solver.kept)
    return solver.init(problem, jax.tree.map(jnp.copy, state))


def start_inference(problem: Problem, solver: CliqueSolver, warm: Multipliers | None) -> State:
    """Start each clique at its own maximiser, given earlier multipliers if there are any.

    Without those, projected steps get there as soon from uniform tables, which take less compiling.
    """
    if warm is None and solver.kept is None and not problem.entropy._entropic:
        return solver.init(problem, _at_the_truth(problem, None))
    warm = jax.tree.map(lambda array: jnp.where(jnp.isfinite(array), array, 0), warm)
    return solver.init(problem, _at_the_maximisers(problem, solver.kept, _zeros(problem, warm)))


def resize(problem: Problem, state: State, count: int | None) -> State:
    """Move a state's edge tables to the slots of `count` labels a node, or with None to whole tables."""
    if state.kept is None and count is None:
        return state
    labels = state.nodes.shape[1]
    everything = lax.broadcasted_iota(np.int32, state.nodes.shape, 1)
    old = everything if state.kept is None else state.kept.clip(0, labels - 1)
    kept = _best_labels(problem, state.nodes, count)

    def node_block(tables: Tables, old: Kept, new: Kept) -> tuple[Tables, Kept]:
        """Return the masses of the new labels, and their old slots. A label that had none gets -1."""
        numbers = widen(lax.broadcasted_iota(np.int32, old.shape, 0) + 1, old, labels)
        return pick(tables, new), pick(numbers, new) - 1

    nodes, sources = map_blocks(node_block, state.nodes, old, everything if kept is None else kept)
    nodes = in_simplex(nodes)
    rows = node_rows(nodes)
    sources = node_rows(sources)

    def edge_block(ends: Ends, tables: EdgeTables) -> EdgeTables:
        first, second = at_ends(sources, ends)
        entries = tables.at[first[:, None], second, jnp.arange(ends.shape[1])]
        tables = entries.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return refilled(tables, at_ends(rows, ends))

    edges = map_blocks(edge_block, problem.edges.ends, state.edges)
    return state.replace(nodes=on_all_labels(nodes, kept, labels), edges=edges, kept=kept)


def _at_the_truth(problem: Problem, count: int | None) -> State:
    """Put each clique's mass on its true entry. One that has none spreads it over its allowed entries."""

    def first_tables(cliques: Cliques) -> Tables:
        truth = cliques.truth()
        # In inference, steps would leave a trace of mass on the entries that count as forbidden.
        lowest = FORBIDDEN if cliques.component is None else problem.forbidden
        allowed = jnp.broadcast_to(_allowed(cliques, lowest), truth.shape)
        uniform = (cliques.labels < 0) * allowed / total(allowed.astype(truth.dtype)).clip(1)
        return problem.entropy._start(truth + uniform, allowed)

    state = _zeros(problem)
    state = state.replace(kept=_best_labels(problem, state.nodes, count))
    confined, _ = confine(problem, state)
    return _filled(state, *(map_blocks(first_tables, cliques) for cliques in confined.cliques))


def _at_the_maximisers(problem: Problem, count: int | None, state: State) -> State:
    """Put each clique at its maximiser under a state's weights and multipliers."""

    def send(group: Cliques, multipliers: Tensor, received: NodeRows) -> NodeRows:
        blocks = group, multipliers
        return scan_blocks(lambda rows, block: (send_to_nodes(*block, rows), None), received, blocks)[0]

    def node_scores(nodes: Cliques, received: NodeRows) -> Tables:
        return reparametrised_scores(nodes, state.weights[0], node_tables(received))

    def group_tables(weights: Tensor, group: Cliques, multipliers: Tensor) -> Tensor:
        def maximiser(edges: Cliques, multipliers: AtEnds) -> EdgeTables:
            return problem.entropy._maximiser(
                reparametrised_scores(edges, weights, multipliers), edges.degrees
            )

        return map_blocks(maximiser, group, multipliers)

    received = received_by_nodes(problem, multipliers_of(state), send)
    scores = map_blocks(node_scores, problem.nodes, rows_by_block(received, len(state.nodes)))
    state = state.replace(nodes=scores, kept=_best_labels(problem, scores, count))
    confined, in_slots = confine(problem, state)
    nodes = map_blocks(problem.entropy._maximiser, in_slots.nodes, confined.nodes.degrees)
    groups = map(group_tables, state.weights[1:], confined.groups, multipliers_of(in_slots).groups)
    return _filled(state, nodes, *groups)


def _filled(state: State, nodes: Tensor, *groups: Tensor) -> State:
    """Give a state the tables of its nodes and of its groups, which cover its kept labels."""
    return with_tables(state, [on_all_labels(nodes, state.kept, state.nodes.shape[1]), *groups])


def _best_labels(problem: Problem, merits: Tensor, count: int | None) -> Tensor | None:
    """Choose the `count` labels that each node keeps: its true one, and then its best allowed ones."""
    if count is None:
        return None

    def of_block(nodes: Cliques, merits: Tables) -> Kept:
        merits = jnp.where(_allowed(nodes), merits, -jnp.inf)
        return leading_labels(jnp.where(nodes.truth() > 0, 2 * abs(largest(merits)) + 1, merits), count)

    return map_blocks(of_block, problem.nodes, merits)


def _allowed(cliques: Cliques, lowest: Scalar | float = FORBIDDEN) -> Tables:
    """Mark the entries whose offsets are above the `lowest`, in a mask that broadcasts to the tables."""
    offsets = cliques.fixed_scores()
    # A mask that is constant would make XLA work out its sums while compiling, which takes seconds.
    return cliques.truth() >= 0 if offsets is None else offsets > lowest


def _zeros(problem: Problem, multipliers: Multipliers | None = None) -> State:
    """Return a state of zeros that has no edge tables, with these `multipliers` if there are any."""
    zeros = partial(jnp.zeros, dtype=problem.nodes.weight.dtype)

    def on_labels(array: Tensor) -> Tensor:
        return zeros(np.insert(array.shape, -1, problem.nodes.features.table))

    if multipliers is None:
        counts = None if problem.counts is None else zeros(problem.counts.lower.shape)
        multipliers = Multipliers(tuple(on_labels(group.ends) for group in problem.groups), counts)
    weights = tuple(zeros(cliques.features.shape) for cliques in problem.cliques)
    state = State(on_labels(problem.nodes.weight), None, None, weights, counts=multipliers.counts)
    return state.with_groups((None, array) for array in multipliers.groups)
