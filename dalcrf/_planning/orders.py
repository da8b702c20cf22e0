"""Orders of a graph's nodes, which direct every edge from an earlier node to a later one.

Each connected component is searched from its lowest-numbered node, and its order depends on nothing else. So
it has the same order alone, in a batch and under a trace.

Each loop here writes a big array and then reads what its next turn needs. The other order makes XLA copy the
array every turn.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from dalcrf._data.arrays import namespace
from dalcrf._data.segments import components
from dalcrf._data.shapes import EdgeList, Labels, Mask, Tensor
from dalcrf._kernels.platforms import by_platform
from dalcrf._kernels.sweeps import scramble


class Order(NamedTuple):
    """The order of a graph's nodes.

    Attributes:
        root: For each node, the first node of its component.
        level: For each node, the length of the longest directed path to it. Live edges lead to higher levels.
        flipped: For each edge, whether its second node is the earlier one.
    """

    root: Labels
    level: Labels
    flipped: Mask


def breadth_first(edges: EdgeList, live: Mask, num_nodes: int) -> Order:
    """Order the nodes by their distance from the root, and then by number. There must be a node."""
    root, depth = _search(edges, live, num_nodes)
    if namespace(edges, live) is np and _all_differ(depth, edges[live]):
        return Order(root=root, level=depth, flipped=_flipped(edges, live, depth))
    return _by_rank(edges, live, root, depth)


def colouring(edges: EdgeList, live: Mask, num_nodes: int) -> Order:
    """Order the nodes in few levels, which are their colours. A bipartite graph gets two."""
    xp = namespace(edges, live)
    root, depth = _search(edges, live, num_nodes)
    parity = depth % 2
    if xp is np and _all_differ(parity, edges[live]):
        return Order(root=root, level=parity, flipped=_flipped(edges, live, parity))
    # Paths along which a random rank rises are short.
    shuffle = scramble(xp.arange(num_nodes, dtype=np.int32) - root) >> 2
    return _by_rank(edges, live, root, (parity << 30) + shuffle.astype(np.int32))


def _all_differ(rank: Labels, edges: EdgeList) -> bool:
    return bool((rank[edges[:, 0]] != rank[edges[:, 1]]).all())


def _flipped(edges: EdgeList, live: Mask, rank: Labels) -> Mask:
    """Mark the live edges whose second node has the lower rank, or the same rank and the lower number."""
    first, second = edges.T
    return live & ((rank[first] > rank[second]) | ((rank[first] == rank[second]) & (first > second)))


def _by_rank(edges: EdgeList, live: Mask, root: Labels, rank: Labels) -> Order:
    xp = namespace(edges, live)
    flipped = _flipped(edges, live, rank)
    earlier, later = xp.where(flipped, edges.T[::-1], edges.T)
    spare = len(root)  # The edges that are not live lead to this extra node.
    steps = xp.stack([earlier, xp.where(live, later, spare)], 1)[xp.lexsort((later, rank[later]))]
    if xp is np:
        level = _levels_on_host(steps, spare + 1)
    else:
        level = by_platform(
            lambda: _levels_in_trace(steps, spare + 1), lambda: _levels_at_once(steps, spare + 1)
        )
    return Order(root=root, level=level[:spare], flipped=flipped)


def _search(edges: EdgeList, live: Mask, num_nodes: int) -> tuple[Labels, Labels]:
    """Return each node's root, and its distance from it along the `live` edges."""
    if namespace(edges, live) is np:
        return _search_on_host(edges[live], num_nodes)
    graph = jnp.asarray(edges), jnp.asarray(live), num_nodes
    return by_platform(lambda: _search_in_trace(*graph), lambda: _search_at_once(*graph))


def _search_on_host(edges: np.ndarray, num_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    nodes = np.arange(num_nodes, dtype=np.int32)
    root, (first, second) = nodes.copy(), edges.T.astype(np.int32, copy=False)  # SciPy 1.14 takes no other.
    root[np.maximum(first, second)] = np.minimum(first, second)
    depth = (root != nodes).astype(np.int32)
    if depth.sum() == len(edges):
        # No node has two lower neighbours, as in chains. Then each jump doubles how far a node has looked.
        while (further := depth[root]).any():
            depth = depth + further
            root = root[root]
        return root, depth
    graph = scipy.sparse.csr_array((np.ones(len(edges)), (first, second)), (num_nodes, num_nodes))
    component = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    roots = np.unique(component, return_index=True)[1].astype(np.int32)
    distance = scipy.sparse.csgraph.dijkstra(graph, False, roots, unweighted=True, min_only=True)
    return roots[component], distance.astype(np.int32)


def _levels_on_host(steps: np.ndarray, size: int) -> np.ndarray:
    level = [0] * size
    for earlier, later in zip(*steps.T.tolist(), strict=True):
        if level[later] <= level[earlier]:
            level[later] = level[earlier] + 1
    return np.array(level, np.int32)


class _Search(NamedTuple):
    """A breadth-first search that looks at one neighbour, or one possible root, a turn.

    Attributes:
        book: Each node's root and depth, or -1. The last row takes the writes that mean nothing.
        queue: The nodes found. Those from `head` to `tail` have neighbours left to look at.
        seen: How many neighbours of the node at `head` were looked at.
        unrooted: The lowest node that may still be a root.
        node: The node that the last turn found, or the last row.
        entry: Its row of the book.
    """

    book: Tensor
    queue: Tensor
    head: Tensor
    tail: Tensor
    seen: Tensor
    unrooted: Tensor
    node: Tensor
    entry: Tensor


def _search_in_trace(edges: EdgeList, live: Mask, num_nodes: int) -> tuple[Labels, Labels]:
    sources = jnp.where(live[:, None], edges, num_nodes).ravel()
    neighbours = jnp.append(edges[:, ::-1].ravel()[jnp.argsort(sources)], np.int32(num_nodes))
    degrees = jnp.zeros(num_nodes + 1, np.int32).at[sources].add(1)
    offsets = jnp.cumsum(degrees, dtype=np.int32) - degrees

    def turn(_: Tensor, search: _Search) -> _Search:
        book = search.book.at[search.node].set(search.entry)
        queue = search.queue.at[search.tail].set(search.node)
        tail = search.tail + (search.node < num_nodes)
        idle = search.head == tail
        current = queue[search.head]
        looking = ~idle & (search.seen < degrees[current])
        node = jnp.where(idle, search.unrooted, neighbours[offsets[current] + search.seen])
        return _Search(
            book=book,
            queue=queue,
            head=search.head + (~idle & ~looking),
            tail=tail,
            seen=jnp.where(looking, search.seen + 1, 0),
            unrooted=jnp.minimum(search.unrooted + idle, num_nodes),
            node=jnp.where((idle | looking) & (book[node, 0] < 0), node, num_nodes),
            entry=jnp.where(
                idle, node * np.array([1, 0], np.int32), book[current] + np.array([0, 1], np.int32)
            ),
        )

    zero = jnp.int32(0)
    nothing = jnp.full((num_nodes + 1, 2), -1, np.int32)
    start = _Search(nothing, jnp.zeros_like(degrees), zero, zero, zero, zero, zero + num_nodes, nothing[0])
    book = lax.fori_loop(0, 2 * num_nodes + len(sources), turn, start).book
    return book[:-1, 0], book[:-1, 1]


def _levels_in_trace(steps: EdgeList, size: int) -> Labels:
    def turn(carry: tuple[Labels, Tensor], step: tuple[Tensor, Tensor]) -> tuple[tuple[Labels, Tensor], None]:
        level, ends = carry
        own, following = step
        level = level.at[own[1]].set(jnp.maximum(ends[0] + 1, ends[1]))
        return (level, level[following]), None

    start = jnp.zeros(size, np.int32), jnp.zeros(2, np.int32)
    return lax.scan(turn, start, (steps, jnp.roll(steps, -1, 0)))[0][0]


def _search_at_once(edges: EdgeList, live: Mask, num_nodes: int) -> tuple[Labels, Labels]:
    """Reach a whole level of every component in each turn."""
    root = components(edges, live, num_nodes)
    ends = jnp.where(live[:, None], edges, 0)
    start = jnp.where(root == jnp.arange(num_nodes), 0, num_nodes).astype(np.int32)
    return root, _fixed_point(lambda depth: depth.at[ends].min(depth[ends[:, ::-1]] + 1), start)


def _levels_at_once(steps: EdgeList, size: int) -> Labels:
    return _fixed_point(
        lambda level: level.at[steps[:, 1]].max(level[steps[:, 0]] + 1), jnp.zeros(size, np.int32)
    )


def _fixed_point(update: Callable[[Labels], Labels], start: Labels) -> Labels:
    return lax.while_loop(
        lambda pair: (pair[0] != pair[1]).any(), lambda pair: (pair[1], update(pair[1])), (start - 1, start)
    )[1]
