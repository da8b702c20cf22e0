"""Rules on which labels may follow which."""

import functools
import itertools
import re
from typing import Any, NamedTuple

import numpy as np

from dalcrf._data.graph import Graph
from dalcrf._estimators.labels import require_classes

# Each scheme's prefixes: of tags that continue a span, of tags that need a next one, and of all tags.
_SCHEMES = {
    "BIO": ("I", "", "BI"),
    "IOB1": ("B", "", "BI"),  # B only parts two spans of one type, so like BIO's I it follows one.
    "BILOU": ("IL", "BI", "BILU"),
    "IOBES": ("IE", "BI", "BIES"),
    "BMES": ("ME", "BM", "BMES"),
}


class Constraints(NamedTuple):
    """The labels that may start, end and follow one another.

    Attributes:
        first: [K], the labels of a node that no edge points to.
        last: [K], the labels of a node that no edge starts from.
        pairs: [K, K], the labels of an edge's first and second node.
    """

    first: np.ndarray
    last: np.ndarray
    pairs: np.ndarray

    def labels(self, edges: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return [nodes, K], the labels that each node's place among the edges allows."""
        leaving, entering = (np.bincount(ends, None, len(mask))[:, None] > 0 for ends in _live(edges, mask).T)
        return (entering | self.first) & (leaving | self.last)


def read_constraints(constraints: Any, classes: list[Any]) -> Constraints:
    """Read the name of a tagging scheme, or a collection of allowed pairs of labels."""
    if isinstance(constraints, str) and constraints in _SCHEMES:
        return _of_scheme(constraints, *classes)
    if not isinstance(constraints, list | tuple | set | frozenset | np.ndarray) or not all(
        isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2 for pair in constraints
    ):
        raise ValueError(
            f"constraints must be one of {[*_SCHEMES]} or a list of allowed pairs, not {constraints!r}."
        )
    allowed = set(map(tuple, constraints))
    if not allowed:
        raise ValueError(f"constraints allows no pair of the classes {classes}.")
    require_classes(itertools.chain(*allowed), classes, "constraints")
    every = np.ones(len(classes), bool)
    return Constraints(every, every, np.array([[(a, b) in allowed for b in classes] for a in classes]))


def refuse_breaches(constraints: Any, classes: list[Any], graph: Graph, codes: np.ndarray) -> None:
    """Refuse training labels that the constraints do not allow, since the model could never predict them."""
    edges = np.asarray(graph.edges)
    labelled = codes >= 0

    def breaches(given: Any) -> int:
        rules = read_constraints(given, classes)
        nodes = rules.labels(edges, np.asarray(graph.node_mask))[labelled, codes[labelled]]
        pairs = rules.pairs[*codes[_live(edges, labelled)].T]
        return (~nodes).sum() + (~pairs).sum()

    if count := breaches(constraints):
        other = {"BIO": "IOB1", "IOB1": "BIO"}.get(str(constraints))
        advice = (
            f"They follow constraints={other!r}, so pass that."
            if other and not breaches(other)
            else "Correct them, mark them as missing with None, or leave out constraints."
        )
        raise ValueError(f"The training labels break the constraints in {count:,} places. {advice}")


def refuse_unnamed_outside(classes: list[Any]) -> None:
    """Refuse span tags that have no "O", in a fit that is missing some: every token would be in a span."""
    if classes == ["B", "I"] or all(isinstance(tag, str) and re.match("[BIMESLU]-.", tag) for tag in classes):
        raise ValueError(
            f"The labels {classes} are all tags of spans, and the other tokens have no label. None means any "
            'label, so no token would be learned as outside. Tag the tokens that are outside as "O". To '
            'learn from the labels as they are, pass classes=, and list "O" there unless no token is outside.'
        )


@functools.lru_cache(16)
def _of_scheme(scheme: str, *names: Any) -> Constraints:
    """Return a tagging scheme's rules for the tags of these names."""
    continuing, unfinished, prefixes = _SCHEMES[scheme]
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(rf"O|[{prefixes}](-.*\S)?", name)):
            examples = ", ".join(f"'{prefix}-NP'" for prefix in prefixes)
            raise ValueError(
                f"constraints={scheme!r} needs tags such as 'O', {examples}, with no space around them, "
                f"but got {name!r}. For another scheme, list the allowed pairs."
            )
    first = np.array([name[0] not in continuing for name in names])
    last = np.array([name[0] not in unfinished for name in names])
    continues = [[tag[0] in "BIM" and tag[1:] == after[1:] for after in names] for tag in names]
    # A tag that may come first follows any that may come last. Another must continue a span of its type.
    return Constraints(first, last, np.where(first, last[:, None], continues))


def _live(edges: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Keep the edges that are not padding, and whose nodes the mask keeps."""
    return edges[((edges >= 0) & mask[edges]).all(1)]
