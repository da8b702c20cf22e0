"""The edges of a graph, sorted along its order and cut into chunks that do not depend on each other.

An edge's slot is its position in that sorted list. Concrete edges are sorted on the host, in NumPy.
"""

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import Count, EdgeList, Labels, Mask, Tensor, is_traced, namespace, pad_rows, surely
from dalcrf._data.edges import is_chain
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.segments import sum_by
from dalcrf._messages.timetable import has_hubs
from dalcrf._method.pair_scores import PairScores
from dalcrf._planning.orders import breadth_first
from dalcrf._planning.scores import Scores
from dalcrf._planning.task import Task, bucket
from dalcrf._runtime.engine import Backend

HUB_WIDTH = 32
"""The widest chunk in a graph with hubs, where each chunk compares all pairs of its receivers."""

_WIDTHS = 2, 4, 8, 16, 32, 64, 128
_SHARED_WIDTHS = 8, 128
_TRACED_WIDTH = 16
_OVERHEAD = 24  # A chunk costs as much as this many edges, before its own.
_MANY_LABELS = 100


@jax.tree_util.register_static
class FixedCount(int):
    """A number that JAX compiles in, so that a loop of so many turns has a reverse derivative."""


class Schedule(Pytree):
    """A slot for each edge, in the order of their later nodes' levels, and perhaps some spare slots.

    A chunk is at most `width` slots of one level, so none of its edges sends to the sender of another.

    Attributes:
        edge: The edge in each slot.
        slot: The slot of each edge.
        earlier: Each slot's earlier node.
        later: Each slot's later node.
        flipped: Whether the earlier node is the edge's second. None if it never is.
        live: Which slots count.
        starts: The first slot of each chunk, and then the end of the last.
        chunks: The number of chunks.
        root: For each node, the first node of its component.
        level: For each node, a number that rises along every live edge.
        width: The most slots in a chunk.
        forest: Whether the graph is known to have no loop. Under a trace it may have none without that.
        lanes: Whether the graph is `width` chains of one length, numbered one after another. Then a chunk is
            one position of every chain. Otherwise there are `width` spare slots at each end.
        hubs: Whether a node may have so many edges that sums over them must be compensated.
    """

    edge: Tensor
    slot: Tensor
    earlier: Tensor
    later: Tensor
    flipped: Mask | None
    live: Mask
    starts: Tensor
    chunks: Count
    root: Labels
    level: Labels
    width: int = static()
    forest: bool = static()
    lanes: bool = static(default=False)
    hubs: bool = static(default=False)

    def arrange(self, pairs: PairScores) -> PairScores:
        """Put the edges' scores in their slots."""

        def in_slots(array: Tensor) -> Tensor:
            if self.lanes:  # The gradient of a lookup would be a scatter.
                return array.reshape(*array.shape[:-1], self.width, -1).swapaxes(-1, -2).reshape(array.shape)
            return jnp.asarray(array)[..., self.edge]

        return pairs.map_edges(in_slots)

    def onto_later(self, values: Tensor) -> Tensor:
        """Sum a value for each slot over the live edges to each node from earlier ones."""
        xp = namespace(self, values)
        values = xp.where(self.live, values, 0)
        if self.lanes:
            by_chain = values.reshape(-1, self.width).T
            return xp.pad(by_chain, [(0, 0), (1, 0)]).ravel()
        return sum_by(self.later, values, len(self.root))

    def parents(self) -> Labels:
        """Count each node's live edges to earlier nodes."""
        return self.onto_later(self.live.astype(np.int32))

    def children(self) -> Labels:
        """Count each node's live edges to later nodes."""
        return sum_by(self.earlier, self.live.astype(np.int32), len(self.root))

    def in_trees(self) -> Mask:
        """Say of each node whether its component has no loop. A repeated edge is a loop."""
        loops = sum_by(self.root, (self.parents() > 1).astype(np.int32), len(self.root))
        return loops[self.root] == 0


def schedule(
    edges: EdgeList,
    live: Mask,
    num_nodes: int,
    *,
    shared: bool = False,
    lanes: bool = True,
    width: int | None = None,
) -> Schedule:
    """Schedule the `live` edges of a graph with at least one node and one edge. The others may be padding.

    Concrete edges that form a forest are ordered on the host even if `live` is traced. Components that only
    `live` divides then keep one `root`.

    Args:
        shared: Whether to keep to a few static forms, so that graphs of one size share compiled programs.
        lanes: Whether chains of one length may be scheduled `in_lanes`, unless `shared`.
        width: The most edges in a chunk, for other concrete graphs. The default is the cheapest.
    """
    if is_traced(live) and not is_traced(edges):
        whole = schedule(edges, edges[:, 0] >= 0, num_nodes, shared=shared, lanes=lanes, width=width)
        if whole.forest:
            return whole.replace(live=whole.live & live[whole.edge])
    chains = num_nodes - len(edges)
    if lanes and not shared and chains > 0 and num_nodes % chains == 0 and surely(live.all()):
        plan = in_lanes(chains, num_nodes // chains)
        if surely((np.stack([plan.earlier, plan.later]) == edges[plan.edge].T).all()):
            return plan
    widths = _SHARED_WIDTHS if shared else _WIDTHS
    return _by_levels(edges, live, num_nodes, (width,) if width else widths)


def in_lanes(chains: int, length: int) -> Schedule:
    """Schedule chains of one length, at least 2, which are numbered one after another."""
    nodes = np.arange(chains * length, dtype=np.int32)
    places = nodes[: chains * (length - 1)]
    earlier = nodes.reshape(chains, length).T[:-1].ravel()
    return Schedule(
        edge=places.reshape(chains, -1).T.ravel(),
        slot=places.reshape(-1, chains).T.ravel(),
        earlier=earlier,
        later=earlier + 1,
        flipped=None,
        live=np.ones(len(places), bool),
        starts=nodes[::chains],
        chunks=np.int32(length - 1),
        root=nodes - nodes % length,
        level=nodes % length,
        width=chains,
        forest=True,
        lanes=True,
    )


def _by_levels(edges: EdgeList, live: Mask, num_nodes: int, widths: tuple[int, ...]) -> Schedule:
    xp = namespace(edges, live)
    count = len(edges)
    edges = xp.where(live[:, None], edges, 0)
    root, level, flipped = breadth_first(edges, live, num_nodes)
    earlier, later = xp.where(flipped, edges.T[::-1], edges.T)

    keys = xp.where(live, level[later], num_nodes)
    edge = xp.argsort(keys, stable=True).astype(np.int32)
    keys = keys[edge]
    places = xp.arange(count, dtype=np.int32)
    within = places - xp.searchsorted(keys, keys)  # Each edge's place within its level.
    counted = keys < num_nodes
    hubs = has_hubs(edges, live)
    width = min(_TRACED_WIDTH, max(count, 2))
    if xp is np:
        tally = np.bincount(within[counted])
        width = min(widths, key=lambda width: tally[::width].sum() * (width + _OVERHEAD))
        width = min(width, HUB_WIDTH) if hubs else width
    opens = (within % width == 0) & counted
    starts = xp.sort(xp.append(xp.where(opens, places, live.sum()), live.sum()))

    def in_slots(values: Tensor) -> Tensor:
        spare = np.zeros(width, values.dtype)
        return xp.concatenate([spare, values[edge], spare])

    return Schedule(
        edge=in_slots(places),
        slot=xp.argsort(edge).astype(np.int32) + width,
        earlier=in_slots(earlier),
        later=in_slots(later),
        flipped=None if surely(~flipped.any()) else in_slots(flipped),
        live=in_slots(live),
        starts=pad_rows(starts.astype(np.int32) + width, count + 2, width),
        chunks=opens.sum().astype(np.int32),
        root=root,
        level=level,
        width=width,
        forest=surely(live.sum() == (level > 0).sum()),
        hubs=hubs,
    )


def ordered_scores(backend: Backend, task: Task) -> tuple[Scores, Schedule]:
    """Pad and order a max-normalised task. Concrete edges are ordered on the host, even for a trace."""
    nodes, rows = task.padded_sizes(backend.bucketed)[:2]
    if backend.bucketed and task.num_nodes > 1 and task.weight.all() and is_chain(task.edges, task.num_nodes):
        scores = Scores.of(task).padded(nodes, nodes - 1)  # One lane takes any chain of up to this length.
        return scores, in_lanes(1, nodes).replace(live=scores.live)
    scores = Scores.of(task).padded(nodes, rows)
    edges = pad_rows(task.edges, len(scores.ends), -1)
    live = edges[:, 0] >= 0 if surely(task.weight.all()) else scores.live
    # Spare slots for huge tables would take more memory than the few that are live.
    width = 2 if task.num_labels > _MANY_LABELS and len(edges) <= bucket(1) else None
    return scores, schedule(edges, live, len(scores.nodes), shared=backend.bucketed, width=width)
