"""Rules on which labels may follow which."""

import re
from typing import Any, NamedTuple

import numpy as np

from dalcrf._data.graph import Graph

_TAG = re.compile(r"O|[BI](-.+)?")


class Constraints(NamedTuple):
    """What is allowed.

    Attributes:
        first: [K], the labels of a node that no edge points to.
        pairs: [K, K], the labels of an edge's first and second node.
    """

    first: np.ndarray
    pairs: np.ndarray

    @classmethod
    def of(cls, constraints: Any, classes: np.ndarray) -> "Constraints":
        """Read "BIO", or a collection of allowed pairs of labels."""
        names = classes.tolist()
        if isinstance(constraints, str) and constraints == "BIO":
            if odd := [name for name in names if not (isinstance(name, str) and _TAG.fullmatch(name))]:
                raise ValueError(
                    f"constraints='BIO' needs tags such as 'O', 'B-NP' and 'I-NP', but got {odd[0]!r}. "
                    "For another scheme, list the allowed pairs."
                )
            first = np.array([name[0] != "I" for name in names])
            return cls(first, first | [[a != "O" and a[1:] == b[1:] for b in names] for a in names])
        if not isinstance(constraints, list | tuple | set | frozenset | np.ndarray) or not all(
            isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2 for pair in constraints
        ):
            raise ValueError(f"constraints must be 'BIO' or a list of allowed pairs, not {constraints!r}.")
        allowed = set(map(tuple, constraints))
        pairs = np.array([[(a, b) in allowed for b in names] for a in names])
        if not pairs.any():
            raise ValueError(f"constraints allows no pair of the classes {names}.")
        return cls(np.ones(len(names), bool), pairs)

    def apply(self, graph: Graph, nodes: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Set the scores of what is not allowed to -inf."""
        allowed = self.first | ~_starts(graph)[:, None]
        return np.where(allowed, nodes, -np.inf), np.where(self.pairs, edges, -np.inf)

    def count_breaches(self, graph: Graph, codes: np.ndarray) -> int:
        """Count the labelled nodes and edges that are not allowed."""
        ends = codes[_live_edges(graph)]
        ends, starts = ends[(ends >= 0).all(axis=1)], codes[_starts(graph) & (codes >= 0)]
        return int((~self.pairs[*ends.T]).sum() + (~self.first[starts]).sum())


def _live_edges(graph: Graph) -> np.ndarray:
    edges = np.asarray(graph.edges)
    return edges[((edges >= 0) & np.asarray(graph.node_mask)[edges]).all(axis=1)]


def _starts(graph: Graph) -> np.ndarray:
    return np.bincount(_live_edges(graph)[:, 1], minlength=graph.num_nodes) == 0
