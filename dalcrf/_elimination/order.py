"""Elimination orders of one connected graph. The search counts its work, so it always finds the same one."""

import functools
import heapq
import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import breadth_first_order

HOPELESS = 44  # The bits of a count of entries that no machine holds.
_PATCH = 4000  # A larger graph is first tried on so many nodes, which shows at once that an image is wide.
_SMALL_PATCH = 500  # Likewise, where only small tables are of use.
_SEARCH_SHARE, _LONGEST_SEARCH = 0.2, 2.0  # Of the time that the best order so far would take; seconds.
_REMEMBERED = 20_000  # The most ends of edges in a graph whose order is kept.
_PER_NEIGHBOUR = 3e-6  # The seconds that trying an order takes, for each node of each clique.


class EliminationOrder(NamedTuple):
    """An order, and what it costs.

    Attributes:
        nodes: First to last. In a hopeless order they may be a part of the graph only.
        width: The most neighbours that a node has when it is eliminated.
        bits: log₂ of the entries in all cliques.
        effort: The seconds that finding it took, as estimated.
    """

    nodes: list[int]
    width: int
    bits: float
    effort: float


def find_order(
    adjacency: scipy.sparse.csr_array, sizes: np.ndarray, per_entry: float, seconds: float
) -> EliminationOrder:
    """Try orders for a time in proportion to the cost of the best so far.

    Args:
        adjacency: Symmetric, with an empty diagonal.
        sizes: Each node's number of labels.
        per_entry: The seconds that each entry of a clique will cost.
        seconds: The most that an order may cost to be of use.
    """
    if len(sizes) > _PATCH:
        patch = breadth_first_order(adjacency, np.diff(adjacency.indptr).argmax())[0][:_PATCH]
        if (part := find_order(adjacency[patch][:, patch], sizes[patch], 0, 0)).bits > HOPELESS:
            return part
    indices, starts, labels = (tuple(own.tolist()) for own in (adjacency.indices, adjacency.indptr, sizes))
    return (_remembered if adjacency.nnz <= _REMEMBERED else _search)(
        indices, starts, labels, per_entry, seconds
    )


def fixed_orders(
    adjacency: scipy.sparse.csr_array, labels: int, most_entries: int
) -> Iterator[EliminationOrder]:
    """Yield the first two orders that `find_order` tries, or none if a part already needs a larger table."""
    count = adjacency.shape[0]
    if count > 2 * _SMALL_PATCH:
        patch = breadth_first_order(adjacency, np.diff(adjacency.indptr).argmax())[0][
            : count // 8 + _SMALL_PATCH
        ]
        parts = fixed_orders(adjacency[patch][:, patch], labels, most_entries)
        if all(labels ** (part.width + 1) > most_entries for part in parts):
            return
    neighbours = [row.tolist() for row in np.split(adjacency.indices, adjacency.indptr[1:-1])]
    bits = [math.log2(labels)] * count
    for nodes in itertools.islice(_candidates(adjacency, neighbours, bits), 2):
        yield _measure(nodes, neighbours, bits)


def _search(
    indices: tuple[int, ...],
    starts: tuple[int, ...],
    sizes: tuple[int, ...],
    per_entry: float,
    seconds: float,
) -> EliminationOrder:
    adjacency = scipy.sparse.csr_array(
        (np.ones(len(indices)), np.array(indices, np.int32), np.array(starts, np.int32)), (len(sizes),) * 2
    )
    neighbours = [list(indices[start:end]) for start, end in itertools.pairwise(starts)]
    bits = np.log2(sizes).tolist()
    best = None
    effort = 0.0
    for tries, nodes in enumerate(_candidates(adjacency, neighbours, bits), 1):
        order = _measure(nodes, neighbours, bits)
        best = order if best is None or order.bits < best.bits else best
        effort = effort + order.effort
        cost = per_entry * 2 ** min(best.bits, HOPELESS)
        if best.bits > HOPELESS or cost > 1000 * seconds:  # More luck with ties would not be enough.
            if tries > 1:
                break
        elif effort + order.effort > min(_SEARCH_SHARE * cost, seconds, _LONGEST_SEARCH) and (
            tries > 1 or effort > cost
        ):
            break
    assert best is not None
    return best._replace(effort=effort)


# A training loop solves the same graphs again and again.
_remembered = functools.lru_cache(64)(_search)


def _candidates(
    adjacency: scipy.sparse.csr_array, neighbours: list[list[int]], bits: list[float]
) -> Iterator[list[int]]:
    """Yield greedy orders, and breadth-first sweeps, which are far better on grids."""
    count = len(bits)
    chance = random.Random(0)
    for turn in itertools.count():
        if adjacency.nnz < 2 * HOPELESS * count:  # Some node of a denser graph has that many neighbours.
            fill_cost, noise = (chance.choice((1, 3, 10)), chance.choice((1, 4, 10))) if turn else (100, 0)
            yield _greedy(neighbours, bits, fill_cost, [noise * chance.random() for _ in bits])
        if turn % 8 == 0:
            far = breadth_first_order(adjacency, chance.randrange(count))[0][-1]
            yield breadth_first_order(adjacency, far)[0][::-1].tolist()


def _greedy(
    neighbours: list[list[int]], bits: list[float], fill_cost: float, noise: list[float]
) -> list[int]:
    """Always take the node with the least `fill_cost` · fill + the bits of its message + its `noise`."""
    near = [set(row) for row in neighbours]
    keys = [
        fill_cost * (len(own) * (len(own) - 1) - sum(len(own & near[other]) for other in own)) / 2
        + sum(bits[other] for other in own)
        + extra
        for own, extra in zip(near, noise, strict=True)
    ]
    heap = sorted(zip(keys, itertools.count()))
    order: list[int] = []
    while heap:
        key, node = heapq.heappop(heap)
        if key != keys[node]:
            continue
        if len(own := near[node]) > HOPELESS:
            return order + [node for node, key in enumerate(keys) if key < math.inf]
        changed = set(own)
        for first in own:
            for second in own - near[first] - {first}:
                changed |= (common := near[first] & near[second])
                for other in common:
                    keys[other] -= fill_cost
                for end, other in ((first, second), (second, first)):
                    keys[end] += fill_cost * (len(near[end]) - len(common)) + bits[other]
                    near[end].add(other)
        for other in own:
            keys[other] -= fill_cost * (len(near[other]) - len(own)) + bits[node]
            near[other].remove(node)
        keys[node] = math.inf
        order.append(node)
        for other in changed - {node}:
            heapq.heappush(heap, (keys[other], other))
    return order


def _measure(nodes: list[int], neighbours: list[list[int]], bits: list[float]) -> EliminationOrder:
    """Eliminate the nodes with no numbers, to find the cliques."""
    place = np.argsort(nodes).tolist()
    bits, mean = [bits[node] for node in nodes], sum(bits) / len(bits)
    scopes = [
        {place[other] for other in neighbours[node] if place[other] > at} for at, node in enumerate(nodes)
    ]
    widths = []
    cliques = []
    for at, scope in enumerate(scopes):
        scope.discard(at)
        widths.append(len(scope))
        cliques.append(
            bits[at] + (sum(bits[v] for v in scope) if len(scope) < HOPELESS else mean * len(scope))
        )
        if scope:
            parent = at + 1 if at + 1 in scope else min(scope)
            smaller, scopes[parent] = sorted((scope, scopes[parent]), key=len)
            scopes[parent] |= smaller
    effort = _PER_NEIGHBOUR * (sum(widths) + 2 * len(nodes))
    return EliminationOrder(nodes, max(widths), float(np.logaddexp2.reduce(cliques)), effort)
