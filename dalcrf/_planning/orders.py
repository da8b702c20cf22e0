"""Orders of a graph's nodes, which direct every edge from an earlier node to a later one.

Each connected component is searched from its lowest-numbered node, and its order depends on nothing else. So
it has the same order alone, in a batch and under a trace.

Depths and levels each have three forms. The host uses SciPy or plain Python. A trace on a CPU takes one edge
a turn, since a pass over all edges for each level takes 100 times as long on a chain of 10,000 nodes. An
accelerator takes those passes, since each turn of a loop costs it a launch.

A loop that takes one edge a turn writes its big array first, and then reads what its next turn needs. The
other order makes XLA copy the array every turn.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from dalcrf._data.arrays import Count, EdgeList, Labels, Mask, is_traced, namespace
from dalcrf._data.segments import components, until_unchanged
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
    return _by_rank(edges, live, root, rank=depth, likely_level=depth)


def colouring(edges: EdgeList, live: Mask, num_nodes: int) -> Order:
    """Order the nodes in few levels, which are their colours. A bipartite graph gets two."""
    root, depth = _search(edges, live, num_nodes)
    parity = depth & 1
    # Paths along which a random rank rises are short.
    shuffle = scramble(namespace(root).arange(num_nodes, dtype=np.int32) - root) >> 2
    return _by_rank(edges, live, root, rank=(parity << 30) + shuffle.astype(np.int32), likely_level=parity)


def _by_rank(edges: EdgeList, live: Mask, root: Labels, rank: Labels, likely_level: Labels) -> Order:
    """Order the nodes by rank, and then by number. `likely_level` is right if every live edge changes it."""
    xp = namespace(edges, live)
    first, second = edges.T
    rise = rank[second] - rank[first]
    flipped = live & (xp.where(rise == 0, second - first, rise) < 0)
    if xp is np and (likely_level[first] != likely_level[second])[live].all():
        return Order(root=root, level=likely_level, flipped=flipped)
    earlier, later = xp.where(flipped, edges.T[::-1], edges.T)
    spare = len(root)  # The edges that are not live lead to this extra node.
    arcs = xp.stack([earlier, xp.where(live, later, spare)], 1)[xp.lexsort((later, rank[later]))]
    zeros = xp.zeros(spare + 1, np.int32)
    level: Labels
    if xp is np:
        level = _levels_on_host(arcs, zeros.tolist())
    else:
        level = by_platform(
            lambda: _levels_arc_by_arc(arcs, zeros),
            lambda: until_unchanged(lambda level: level.at[arcs[:, 1]].max(level[arcs[:, 0]] + 1), zeros),
        )
    return Order(root=root, level=level[:spare], flipped=flipped)


def _levels_on_host(arcs: np.ndarray, level: list[int]) -> np.ndarray:
    for earlier, later in zip(*arcs.T.tolist(), strict=True):
        if level[later] <= level[earlier]:
            level[later] = level[earlier] + 1
    return np.array(level, np.int32)


def _levels_arc_by_arc(arcs: Array, zeros: Array) -> Array:
    def turn(carry: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        level, at_ends = carry
        later, next_arc = step
        level = level.at[later].set(jnp.maximum(at_ends[0] + 1, at_ends[1]))
        return (level, level[next_arc]), None

    (level, _), _ = lax.scan(turn, (zeros, zeros[:2]), (arcs[:, 1], jnp.roll(arcs, -1, 0)))
    return level


def _search(edges: EdgeList, live: Mask, num_nodes: int) -> tuple[Labels, Labels]:
    """Return each node's root, and its distance from it along the `live` edges."""
    if not is_traced(edges, live):
        return _search_on_host(edges[live], num_nodes)
    graph = jnp.asarray(edges), jnp.asarray(live), num_nodes
    return by_platform(lambda: _search_arc_by_arc(*graph), lambda: _search_by_levels(*graph))


def _search_on_host(edges: np.ndarray, num_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    nodes = np.arange(num_nodes, dtype=np.int32)
    first, second = edges.T.astype(np.int32, copy=False)  # SciPy 1.14 takes no other type.
    root = nodes.copy()
    root[np.maximum(first, second)] = np.minimum(first, second)
    depth = (root != nodes).astype(np.int32)
    if depth.sum() == len(edges):
        # No node has two lower neighbours, as in chains. Then each jump doubles how far a node has looked.
        while (further := depth[root]).any():
            depth += further
            root = root[root]
        return root, depth
    graph = scipy.sparse.csr_array((np.ones(len(edges)), (first, second)), (num_nodes, num_nodes))
    component = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    roots = np.unique(component, return_index=True)[1].astype(np.int32)
    distance = scipy.sparse.csgraph.dijkstra(graph, False, roots, unweighted=True, min_only=True)
    return roots[component], distance.astype(np.int32)


class _Search(NamedTuple):
    """A breadth-first search that looks at one neighbour, or one possible root, a turn.

    It finds the roots itself, since asking `components` for them would compile 0.3 s longer.

    Attributes:
        book: Each node's root and depth, or -1. The last row takes the writes that mean nothing.
        queue: The nodes reached. Those from `head` to `tail` have neighbours left to look at.
        seen: How many neighbours of the node at `head` were looked at.
        unrooted: The lowest node that may still be a root.
        node: The node that the last turn reached, or the last row.
        entry: That node's row of the book.
    """

    book: Array
    queue: Array
    entry: Array
    node: Count
    head: Count = np.int32(0)
    tail: Count = np.int32(0)
    seen: Count = np.int32(0)
    unrooted: Count = np.int32(0)


def _search_arc_by_arc(edges: Array, live: Array, num_nodes: int) -> tuple[Array, Array]:
    sources = jnp.where(live[:, None], edges, num_nodes).ravel()
    neighbours = jnp.append(edges[:, ::-1].ravel()[jnp.argsort(sources)], np.int32(num_nodes))
    degrees = jnp.zeros(num_nodes + 1, np.int32).at[sources].add(1)
    offsets = jnp.cumsum(degrees, dtype=np.int32) - degrees
    root_column, depth_column = np.eye(2, dtype=np.int32)

    def turn(_: Array, search: _Search) -> _Search:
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
            entry=jnp.where(idle, node * root_column, book[current] + depth_column),
        )

    blank = jnp.full((num_nodes + 1, 2), -1, np.int32)
    start = _Search(book=blank, queue=jnp.zeros_like(degrees), entry=blank[0], node=np.int32(num_nodes))
    book = lax.fori_loop(0, 2 * num_nodes + len(sources), turn, start).book
    return book[:-1, 0], book[:-1, 1]


def _search_by_levels(edges: Array, live: Array, num_nodes: int) -> tuple[Array, Array]:
    """Reach a whole level of every component in each turn."""
    root = components(edges, live, num_nodes)
    ends = jnp.where(live[:, None], edges, 0)
    start = jnp.where(root == jnp.arange(num_nodes), 0, num_nodes).astype(np.int32)
    return root, until_unchanged(lambda depth: depth.at[ends].min(depth[ends[:, ::-1]] + 1), start)
