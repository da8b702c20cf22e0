"""The problem on the labels that each node keeps, and multipliers that make its bounds hold for all labels.

An entry of an edge's table whose reparametrised score is below the table's level gets no mass. So if the
labels that have no mass have high enough multipliers at every edge, f_c over all K² entries equals f_c over
the slots. The nodes receive those multipliers and are judged on all K labels, which is where a label that
should have been kept shows.
"""

from functools import partial

import jax
import jax.numpy as jnp

from dalcrf._data.arrays import (
    FORBIDDEN,
    AtEnds,
    EdgeTables,
    Kept,
    Mask,
    NodeRows,
    PerClique,
    Scalar,
    Tables,
    Tensor,
)
from dalcrf._kernels.features import Features
from dalcrf._kernels.fusion import materialised
from dalcrf._kernels.maxima import top
from dalcrf._kernels.slots import SlotFeatures, pick, potts_weight, slot_labels, widen
from dalcrf._kernels.sweeps import map_blocks
from dalcrf._kernels.tables import at_ends, largest, node_rows
from dalcrf._method.lagrangian import reparametrised_scores
from dalcrf._method.pair_kinds import Agreement
from dalcrf._method.pair_scores import PairScores, Tabled
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.roundoff import epsilon


def restrict(problem: Problem, kept: Tensor) -> Problem:
    """Confine each node to its `kept` labels, [blocks, R, nodes], of which the true one is the first."""
    nodes = problem.nodes
    edges = problem.edges
    rows = node_rows(kept)
    assert isinstance(nodes.features, Features) and isinstance(edges.features, Features)

    def on_edges(edges: Cliques) -> tuple[Kept, PairScores | None]:
        ends = at_ends(rows, edges.ends)
        if edges.offsets is None:
            return ends, None
        return ends, Tabled(jnp.maximum(edges.offsets.at(slot_labels(ends)), lowest_offset(problem)))

    ends, offsets = map_blocks(on_edges, edges)
    nodes = nodes.replace(
        features=SlotFeatures(nodes.features, kept),
        labels=jnp.minimum(nodes.labels, 0),
        offsets=jax.tree.map(lambda scores: map_blocks(pick, scores, kept), nodes.offsets),
    )
    edges = edges.replace(
        features=SlotFeatures(edges.features, ends, edges.ties == ("potts",)),
        labels=jnp.minimum(edges.labels, 0),
        offsets=offsets,
    )
    return problem.with_cliques([nodes, edges])


def confine(problem: Problem, state: State) -> tuple[Problem, State]:
    """Express a state in slots as one of the restricted problem. Any other stays as it is."""
    if state.kept is None:
        return problem, state
    problem = restrict(problem, state.kept)
    return problem, state.replace(
        nodes=map_blocks(pick, state.nodes, state.kept),
        multipliers=map_blocks(pick, state.multipliers, end_labels(problem.edges)),
        kept=None,
    )


def on_all_labels(nodes: Tensor, kept: Tensor | None, labels: int) -> Tensor:
    """Undo `confine` for the node tables."""
    return nodes if kept is None else map_blocks(partial(widen, labels=labels), nodes, kept)


def end_labels(slots: Cliques) -> Kept:
    """Return the labels that the ends of restricted edges keep."""
    assert isinstance(slots.features, SlotFeatures)
    return slots.features.kept


def lowest_offset(problem: Problem) -> Scalar:
    """Return the floor of the pair scores in slots. For a while, an edge's slots may all be forbidden."""
    return 2 * problem.forbidden


def pair_scores(edges: Cliques, weights: Tensor) -> PairScores:
    """Return θ on all K² entries. It is learned or fixed, and never both. Potts weights form no table."""
    assert isinstance(edges.features, Features)
    if edges.offsets is not None:
        return edges.offsets
    if edges.ties == ("potts",):
        return Agreement(
            potts_weight(edges.features, weights), jnp.zeros(1, weights.dtype), weights.shape[-1]
        )
    return Tabled(edges.features.times(weights))


def least_multiplier(
    scores: PairScores, others: Tables, end: int, level: PerClique, lowest: Scalar
) -> Tables:
    """Return the multipliers at one `end` whose entries just reach `level`, given the other end's."""
    sent = -materialised(others)
    peak = top(sent)
    best = scores.message(jnp.maximum(sent - peak, FORBIDDEN), end == 0) + peak
    return jnp.maximum(best - level, lowest)


def covering_multipliers(
    problem: Problem, edges: Cliques, slots: Cliques, weights: Tensor, whole: AtEnds, nodes: NodeRows
) -> AtEnds:
    """Keep the multipliers of labels with mass, and raise the others until no entry of theirs gets any.

    `whole` is ξ on all K labels. `slots` is the block of `edges`, restricted, and
    `nodes` holds the tables on the kept labels.
    """
    kept = end_labels(slots)
    scores = pair_scores(edges, weights)
    active = at_ends(nodes, edges.ends) > 0
    multipliers = pick(whole, kept)
    # Under `Gini`, an entry that scores below its table's level gets no mass.
    active_scores = jnp.where(
        active[0][:, None] & active[1], reparametrised_scores(slots, weights, multipliers), FORBIDDEN
    )
    best = problem.entropy._maximiser(active_scores, slots.degrees)
    level = largest(active_scores) - 2 * problem.entropy.strength * largest(best)
    size = abs(level) + largest(jnp.where(active, abs(multipliers), 0))
    fixed = widen(active.astype(whole.dtype), kept, whole.shape[1]) > 0

    def covering(end: int, others: Tables) -> Tables:
        least = least_multiplier(scores, others, end, level, lowest_offset(problem) - size)
        return jnp.where(fixed[end], whole[end], least + 4 * epsilon(least) * (size + abs(least)))

    second = covering(1, whole[0])
    return jnp.stack([covering(0, second), second])


def misplaced(problem: Problem, edges: Cliques, tables: EdgeTables) -> Mask:
    """Mark the edges with mass in a slot that scores `lowest_offset`, and so perhaps far less."""
    if edges.offsets is None or not isinstance(edges.features, SlotFeatures):
        return jnp.zeros((), bool)
    mass = jnp.where(edges.offsets.tables() <= lowest_offset(problem), tables, 0)
    return (edges.weight > 0) & (largest(mass) > 0)
