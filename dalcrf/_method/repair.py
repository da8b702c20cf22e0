"""From any tables to a point of the local polytope."""

from typing import NamedTuple

import jax.numpy as jnp

from dalcrf._data.shapes import AtEnds, EdgeTables, Mask, NodeRows, Scalar, Tables, Tensor
from dalcrf._kernels.edge_tables import outer, scale_columns, scale_rows
from dalcrf._kernels.ends import at_ends, node_rows
from dalcrf._kernels.sweeps import map_blocks
from dalcrf._kernels.tables import divide, scaled, sums, total
from dalcrf._method.consistency import edge_marginals, mismatch
from dalcrf._method.problem import Edges, Problem, State
from dalcrf._method.restriction import confine, on_all_labels


class Repair(NamedTuple):
    """One block of edges, repaired.

    Attributes:
        tables: The new tables.
        skipped: The edges whose repair would use a forbidden pair. Their tables are only normalised.
        violation: Aμ before the repair, which is 0 on masked edges.
    """

    tables: EdgeTables
    skipped: Mask
    violation: AtEnds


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

    This is the rounding of Altschuler, Weed and Rigollet (2017): scale down the rows, then the columns,
    that hold too much, and add the outer product of what rows and columns still lack.
    """
    tables = scale_rows(tables, jnp.minimum(divide(nodes[0], marginals[0]), 1))
    (columns,) = sums((tables,), 0)
    tables = scale_columns(tables, jnp.minimum(divide(nodes[1], columns), 1))
    row_lack = jnp.maximum(nodes[0] - sums((tables,), 1)[0], 0)
    column_lack = jnp.maximum(nodes[1] - columns, 0)
    return tables + outer(row_lack, divide(column_lack, total(column_lack)))


def repair_block(edges: Edges, tables: EdgeTables, rows: NodeRows, remote: Scalar) -> Repair:
    """Repair tables that are not negative. A pair that scores below `-remote` must not gain any mass."""
    marginals, nodes, offsets = edge_marginals(tables), at_ends(rows, edges.ends), edges.fixed_scores()
    repaired, skipped = repair(tables, marginals, nodes), jnp.zeros((), bool)
    if offsets is not None:
        skipped = total(jnp.where(offsets < -remote, repaired, 0)) > 0
        repaired = jnp.where(skipped, scaled(tables, 1 / total(marginals[0])), repaired)
    return Repair(repaired, skipped, mismatch(marginals, nodes) * (edges.weight > 0))


def feasible_tables(problem: Problem, state: State) -> tuple[Tables, Tables]:
    """Return the node and edge tables at which the certificate takes the dual."""
    labels, kept = state.nodes.shape[1], state.kept
    problem, state = confine(problem, state)
    nodes = in_simplex(state.nodes)
    rows = node_rows(nodes)

    def block(edges: Edges, tables: EdgeTables) -> EdgeTables:
        return repair_block(edges, jnp.maximum(tables, 0), rows, problem.remote).tables

    return on_all_labels(nodes, kept, labels), map_blocks(block, problem.edges, state.edges)
