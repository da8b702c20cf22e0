"""Moving values between nodes and the ends of edges. Edges look nodes up in an array with a row for each."""

from typing import TypedDict

import jax.numpy as jnp
from jax import Array

from dalcrf._data.shapes import AtEnds, Ends, NodeRows, Tables, Tensor
from dalcrf._kernels.fusion import out_of_place, unfused


class _Indexing(TypedDict):
    mode: str
    wrap_negative_indices: bool


IN_BOUNDS: _Indexing = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def lanes(array: Array, index: Tensor) -> Array:
    """Look up cliques along the last axis."""
    return jnp.asarray(array).at[..., index].get(**IN_BOUNDS)


def add_in_lanes(array: Array, index: Tensor, values: Array) -> Array:
    """Add to cliques along the last axis."""
    # XLA transposes the values. It does so several times faster in a kernel that also computes something.
    return array.at[..., index].add(out_of_place(values.T).T, **IN_BOUNDS)


def at_ends(rows: NodeRows, ends: Ends) -> AtEnds:
    """Look up the nodes at the ends of each edge or factor."""
    return unfused(rows.at[ends].get(**IN_BOUNDS).swapaxes(1, 2))


def add_at_ends(rows: NodeRows, ends: Ends, values: AtEnds) -> NodeRows:
    """Add each end's values to its node."""
    return rows.at[ends].add(unfused(values).swapaxes(1, 2), **IN_BOUNDS)


def node_rows(blocks: Tensor) -> NodeRows:
    """Turn node tables [blocks, K, nodes] into a row per node."""
    return blocks.swapaxes(1, 2).reshape(-1, blocks.shape[1])


def rows_by_block(rows: NodeRows, blocks: int) -> Tensor:
    """Cut rows into [blocks, nodes, K]. `node_tables` finishes undoing `node_rows`, a block at a time."""
    return rows.reshape(blocks, -1, rows.shape[1])


def node_tables(rows: NodeRows) -> Tables:
    """Put the clique axis of one block's rows last."""
    return unfused(rows.T)
