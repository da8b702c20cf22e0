"""Elimination orders of one connected graph. The search counts its work, so it always finds the same one.

Work is counted in entries of a clique: one unit is the time that a pass spends on one entry.
"""

import functools
import heapq
import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from dalcrf._elimination.contraction import Scope

HOPELESS = 44  # The bits of a count of entries that no machine holds.
_PATCH = 4000  # A larger graph is first tried on so many nodes, which shows at once that an image is wide.
_SMALL_PATCH = 500  # The same, where only small tables are of use.
_SEARCH_SHARE = 0.2  # The search may take this share of the work that the best order so far would.
_LONGEST_SEARCH = 5e8
_PER_NEIGHBOUR = 750  # The work of trying an order, for each node of each clique.
_REMEMBERED = 10_000  # The most links in a graph whose order is kept.


class EliminationOrder(NamedTuple):
    """An order and its costs. The cheaper of two orders compares as the lesser.

    Attributes:
        bits: log₂ of the entries in all cliques.
        width: The most neighbours that a node has when it is eliminated.
        effort: The work of finding the order.
        nodes: First to last. In a hopeless order they may be a part of the graph only.
        largest_bits: log₂ of the entries in the largest clique.
    """

    bits: float
    width: int
    effort: float
    nodes: list[int]
    largest_bits: float

    def fits(self, entries: float) -> bool:
        """Say whether no clique has more entries, whatever the rounding of their logarithms."""
        return self.largest_bits <= math.log2(entries) + 1e-9

    @property
    def entries(self) -> float:
        """The entries in all cliques, counted up to a hopeless number."""
        return 2 ** min(self.bits, HOPELESS)


class BucketTree(NamedTuple):
    """What an order makes of a graph's factors. Each node has a bucket, whose message goes to its parent's.

    Attributes:
        sizes: Each node's number of labels.
        factors: The nodes of each factor.
        order: The nodes, as they are eliminated.
        homes: The node in whose bucket each factor lies.
        cliques: The nodes of each node's bucket, in that order. So the second is its parent.
    """

    sizes: Scope
    factors: tuple[Scope, ...]
    order: Scope
    homes: list[int]
    cliques: list[Scope]


def bucket_tree(factors: tuple[Scope, ...], sizes: Scope, order: Scope) -> BucketTree:
    """Put each factor in the bucket of its first node, and each bucket's other nodes in its parent's."""
    place = np.argsort(order).tolist()
    homes = [min(scope, key=place.__getitem__) for scope in factors]
    members: list[set[int]] = [set() for _ in place]
    for scope, node in zip(factors, homes, strict=True):
        members[node].update(scope)
    for node in order[:-1]:
        separator = members[node] - {node}
        members[min(separator, key=place.__getitem__)] |= separator
    cliques = [tuple(sorted(clique, key=place.__getitem__)) for clique in members]
    return BucketTree(sizes=sizes, factors=factors, order=order, homes=homes, cliques=cliques)


def find_order(links: np.ndarray, sizes: np.ndarray, uses: float, budget: float) -> EliminationOrder:
    """Try orders for a time in proportion to the cost of the best so far.

    Args:
        links: [pairs, 2], the nodes that share a factor.
        sizes: Each node's number of labels.
        uses: How often each entry of a clique will be visited.
        budget: The most work that an order may cost to be of use.
    """
    search = _remembered if len(links) <= _REMEMBERED else _search
    return search(links.astype(np.int32).tobytes(), tuple(sizes.tolist()), uses, budget)


def fixed_orders(adjacency: csr_array, sizes: np.ndarray, most_entries: float) -> Iterator[EliminationOrder]:
    """Yield the first two orders that `find_order` tries, or none if a patch already needs a larger table."""
    count = adjacency.shape[0]
    if count > 2 * _SMALL_PATCH:
        patch = _patch(adjacency, count // 8 + _SMALL_PATCH)
        orders = fixed_orders(adjacency[patch][:, patch], sizes[patch], most_entries)
        if not any(order.fits(most_entries) for order in orders):
            return
    yield from itertools.islice(_orders(adjacency, np.log2(sizes).tolist()), 2)


def adjacency_of(links: np.ndarray, count: int) -> csr_array:
    """Return the symmetric matrix of some links between `count` nodes."""
    ends = np.concatenate([links, links[:, ::-1]], dtype=np.int32)
    return csr_array((np.ones(len(ends)), tuple(ends.T)), (count, count))


def _patch(adjacency: csr_array, size: int) -> np.ndarray:
    """List the nodes nearest to the one with the most neighbours."""
    return breadth_first_order(adjacency, np.diff(adjacency.indptr).argmax())[0][:size]


def _search(links: bytes, sizes: tuple[int, ...], uses: float, budget: float) -> EliminationOrder:
    """Do the work of `find_order`, on arguments that can be hashed."""
    adjacency = adjacency_of(np.frombuffer(links, np.int32).reshape(-1, 2), len(sizes))
    bits = np.log2(sizes)
    if len(sizes) > _PATCH:
        patch = _patch(adjacency, _PATCH)
        best = min(itertools.islice(_orders(adjacency[patch][:, patch], bits[patch].tolist()), 2))
        if best.bits > HOPELESS:
            return best
    orders = _orders(adjacency, bits.tolist())
    best = next(orders)
    effort = best.effort
    if uses * best.entries < effort:
        return best
    for order in itertools.islice(orders, len(sizes) ** 2):  # A small graph has few to find.
        best = min(best, order)
        effort += order.effort
        cost = uses * best.entries
        beyond_luck = best.bits > HOPELESS or cost > 1000 * budget
        if beyond_luck or effort + order.effort > min(_SEARCH_SHARE * cost, budget, _LONGEST_SEARCH):
            break
    return best._replace(effort=effort)


# A training loop solves the same graphs again and again.
_remembered = functools.lru_cache(64)(_search)


def _orders(adjacency: csr_array, bits: list[float]) -> Iterator[EliminationOrder]:
    """Yield greedy orders without end, and now and then a breadth-first sweep, which suits grids."""
    indices = adjacency.indices.tolist()
    neighbours = [indices[start:end] for start, end in itertools.pairwise(adjacency.indptr.tolist())]
    rng = random.Random(0)
    for turn in itertools.count():
        if adjacency.nnz < 2 * HOPELESS * len(bits):  # Some node of a denser graph has that many neighbours.
            fill_cost = rng.choice((1, 3, 10)) if turn else 100
            noise = rng.choice((1, 4, 10)) if turn else 0
            nodes = _greedy(neighbours, bits, fill_cost, [noise * rng.random() for _ in bits])
            yield _measure(nodes, neighbours, bits)
        if turn % 8 == 0:
            far = breadth_first_order(adjacency, rng.randrange(len(bits)))[0][-1]
            yield _measure(breadth_first_order(adjacency, far)[0][::-1].tolist(), neighbours, bits)


def _greedy(
    neighbours: list[list[int]], bits: list[float], fill_cost: float, noise: list[float]
) -> list[int]:
    """Always take the node with the least `fill_cost` · fill + the bits of its message + its `noise`."""
    near = [*map(set, neighbours)]
    keys = [
        fill_cost * (math.comb(len(scope), 2) - sum(len(scope & near[other]) for other in scope) / 2)
        + sum(bits[other] for other in scope)
        + extra
        for scope, extra in zip(near, noise, strict=True)
    ]
    heap = sorted(zip(keys, itertools.count()))
    order: list[int] = []
    while heap:
        key, node = heapq.heappop(heap)
        if key != keys[node]:
            continue
        scope = near[node]
        if len(scope) > HOPELESS:
            return order + [node for node, key in enumerate(keys) if key < math.inf]
        changed = set(scope)
        for first in scope:
            for second in scope - near[first] - {first}:
                common = near[first] & near[second]
                changed |= common
                for other in common:
                    keys[other] -= fill_cost
                for end, other in ((first, second), (second, first)):
                    keys[end] += fill_cost * (len(near[end]) - len(common)) + bits[other]
                    near[end].add(other)
        for other in scope:
            keys[other] -= fill_cost * (len(near[other]) - len(scope)) + bits[node]
            near[other].remove(node)
        keys[node] = math.inf
        order.append(node)
        for other in changed - {node}:
            heapq.heappush(heap, (keys[other], other))
    return order


def _measure(nodes: list[int], neighbours: list[list[int]], bits: list[float]) -> EliminationOrder:
    """Eliminate the nodes with no numbers, to find the cliques. Scopes hold places in the order."""
    place = np.argsort(nodes).tolist()
    mean = sum(bits) / len(bits)
    bits = [bits[node] for node in nodes]
    scopes = [
        {place[other] for other in neighbours[node] if place[other] > at} for at, node in enumerate(nodes)
    ]
    widths = []
    cliques = []
    for at, scope in enumerate(scopes):
        scope.discard(at)
        width = len(scope)
        widths.append(width)
        cliques.append(bits[at] + (sum(bits[other] for other in scope) if width < HOPELESS else mean * width))
        if scope:
            parent = at + 1 if at + 1 in scope else min(scope)
            smaller, scopes[parent] = sorted((scope, scopes[parent]), key=len)
            scopes[parent] |= smaller
    return EliminationOrder(
        bits=float(np.logaddexp2.reduce(cliques)),
        width=max(widths),
        effort=_PER_NEIGHBOUR * (sum(widths) + 2 * len(nodes)),
        nodes=nodes,
        largest_bits=max(cliques),
    )
