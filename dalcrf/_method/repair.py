"""The repair, which turns any tables into a point of the local polytope, where the dual is a lower bound."""

import jax.numpy as jnp

from dalcrf._data.arrays import AtEnds, EdgeTables, Mask, NodeRows, Scalar, Tensor, divide
from dalcrf._kernels.sweeps import map_blocks
from dalcrf._kernels.tables import (
    at_ends,
    axis_sums,
    edge_marginals,
    node_rows,
    outer,
    scale_axis,
    scaled,
    total,
)
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.restriction import confine, on_all_labels

_MOST_GROWTH = 1e3


def in_simplex(nodes: Tensor) -> Tensor:
    """Clip and normalise node tables [blocks, K, nodes], wherever a solver has left them."""
    nodes = jnp.maximum(nodes, 0)
    return nodes / nodes.sum(1, keepdims=True)


def refilled(tables: EdgeTables, nodes: AtEnds) -> EdgeTables:
    """Bring tables that have lost entries back to a sum of 1, with the product of their nodes' tables."""
    mass = total(tables)
    missing = jnp.where(mass < 1 - 1e-3, 1 - mass, 0)
    return scaled(tables, 1 / (mass + missing)) + outer(nodes[0] * missing, nodes[1])


def repair(tables: EdgeTables, marginals: AtEnds, nodes: AtEnds) -> EdgeTables:
    """Change edge tables a little, so that their `marginals` become exactly those of their `nodes`.

    This is the rounding of Altschuler, Weed and Rigollet (2017): along each axis in turn, scale down the
    labels that hold too much, and then add the outer product of what the axes still lack. The first axis
    is scaled up too, which leaves less for that product to put on entries that had no mass.
    """
    wanted = [node[:length] for node, length in zip(nodes, tables.shape, strict=False)]
    for axis, target in enumerate(wanted):
        mass = axis_sums((tables,), axis)[0] if axis else marginals[0][: len(target)]
        tables = scale_axis(tables, jnp.minimum(divide(target, mass), 1 if axis else _MOST_GROWTH), axis)
    # The last axis lacks what it did before it was scaled down.
    masses = [*(axis_sums((tables,), axis)[0] for axis in range(len(wanted) - 1)), mass]
    first, *others = (jnp.maximum(target - mass, 0) for target, mass in zip(wanted, masses, strict=True))
    return tables + outer(first, *(divide(lack, total(lack)) for lack in others))


def repair_block(
    edges: Cliques, tables: EdgeTables, rows: NodeRows, forbidden: Scalar
) -> tuple[EdgeTables, Mask, AtEnds]:
    """Repair tables that are not negative. An entry that scores below `forbidden` must not gain any mass.

    Returns:
        The new tables. The edges that were skipped, and only normalised, because their repair would use a
        forbidden pair. Aμ before the repair, which is 0 on masked edges.
    """
    marginals = edge_marginals(tables, rows.shape[1])
    nodes = at_ends(rows, edges.ends)
    repaired = repair(tables, marginals, nodes)
    skipped = jnp.zeros((), bool)
    if edges.forbids:
        skipped = total(jnp.where(edges.fixed_scores() < forbidden, repaired, 0)) > 0
        repaired = jnp.where(skipped, scaled(tables, 1 / total(marginals[0])), repaired)
    return repaired, skipped, (marginals - nodes) * (edges.weight > 0)


def feasible_point(problem: Problem, state: State) -> State:
    """Return the state with the tables at which the certificate takes the dual."""
    restricted, confined = confine(problem, state)
    nodes = in_simplex(confined.nodes)
    rows = node_rows(nodes)

    def repaired(edges: Cliques, tables: EdgeTables) -> EdgeTables:
        return repair_block(edges, jnp.maximum(tables, 0), rows, problem.forbidden)[0]

    state = state.with_groups(
        (map_blocks(repaired, group, tables), multipliers)
        for group, (tables, multipliers) in zip(restricted.groups, state.groups, strict=True)
    )
    return state.replace(nodes=on_all_labels(nodes, state.kept, state.nodes.shape[1]), memory=None)
