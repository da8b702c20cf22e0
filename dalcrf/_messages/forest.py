"""Exact max-product on forests, in time linear in their size.

Each loop here writes a big array and then reads what its next turn needs. The other order makes XLA copy
the array every turn.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Peeling(NamedTuple):
    """An order in which to remove leaves. Each `active` turn cuts `edge`, between `leaf` and `parent`."""

    leaf: Array
    parent: Array
    edge: Array
    active: Array


def peel(edges: Array, live: Array, num_nodes: int) -> Peeling:
    """Remove leaves until none is left. The graph is a forest if that cuts every live edge."""
    # Each node keeps its degree and the sum of its edges' indices. In a leaf, that sum is its one edge.
    marks = (
        jnp.stack([jnp.ones(len(edges), int), jnp.arange(len(edges))], 1).astype(jnp.int32) * live[:, None]
    )
    book = jnp.zeros((num_nodes, 2), jnp.int32).at[edges].add(marks[:, None])
    is_leaf = book[:, 0] == 1
    (queue,) = jnp.nonzero(is_leaf, size=num_nodes + 1)

    def fetch(head: Array, tail: Array, book: Array, queue: Array) -> Any:
        leaf = queue[head].astype(jnp.int32)
        active = (head < tail) & (book[leaf, 0] == 1)
        edge = jnp.where(active, book[leaf, 1], 0)
        parent = jnp.where(active, edges[edge, 0] + edges[edge, 1] - leaf, leaf)
        return Peeling(leaf, parent, edge, active), book[parent]

    def cut(carry: Any, head: Array) -> Any:
        tail, book, queue, (turn, entry) = carry
        entry -= turn.active * jnp.stack([jnp.int32(1), turn.edge])
        book, queue = book.at[turn.parent].set(entry), queue.at[tail].set(turn.parent)
        tail += turn.active & (entry[0] == 1)
        return (tail, book, queue, fetch(head + 1, tail, book, queue)), turn

    start = is_leaf.sum(), book, queue
    return lax.scan(cut, (*start, fetch(jnp.int32(0), *start)), jnp.arange(num_nodes))[1]


def best_on_forest(node_scores: Array, edge_scores: Array, edges: Array, order: Peeling) -> Array:
    """Return a best labelling. `edge_scores` is [edges, K, K], or [1, K, K] for all edges."""

    def send(carry: Any, turn: Any) -> Any:
        (beliefs, own), (turn, next_leaf) = carry, turn
        table = edge_scores[jnp.minimum(turn.edge, len(edge_scores) - 1)]
        joint = own[:, None] + jnp.where(edges[turn.edge, 0] == turn.leaf, table, table.T)
        message = joint.max(0)
        # Messages are kept near 0, so that a long chain loses no precision.
        message = jnp.where(turn.active, message - jnp.nan_to_num(message.max()), 0)
        beliefs = beliefs.at[turn.parent].add(message)
        return (beliefs, beliefs[next_leaf]), joint.argmax(0).astype(jnp.int32)

    start = node_scores, node_scores[order.leaf[0]]
    (beliefs, _), choices = lax.scan(send, start, (order, jnp.roll(order.leaf, -1)))

    def assign(carry: Any, turn: Any) -> Any:
        (labels, given), (turn, choice, next_parent) = carry, turn
        labels = labels.at[turn.leaf].set(jnp.where(turn.active, choice[given], given))
        return (labels, labels[next_parent]), None

    labels = beliefs.argmax(1).astype(jnp.int32)
    turns = order, choices, jnp.roll(order.parent, 1)
    return lax.scan(assign, (labels, labels[order.parent[-1]]), turns, reverse=True)[0][0]
