"""Rules on which labels may follow which."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from dalcrf._estimators.classes import require_classes

# Each scheme's prefixes: of tags that continue a span, of tags that need a next one, and of all tags.
_SCHEMES = {
    "BIO": ("I", "", "BI"),
    "IOB1": ("B", "", "BI"),  # B only parts two spans of one type, so like BIO's I it follows one.
    "BILOU": ("IL", "BI", "BILU"),
    "IOBES": ("IE", "BI", "BIES"),
    "BMES": ("ME", "BM", "BMES"),
}


class Constraints(NamedTuple):
    """What is allowed.

    Attributes:
        first: [K], the labels of a node that no edge points to.
        last: [K], the labels of a node that no edge starts from.
        pairs: [K, K], the labels of an edge's first and second node.
    """

    first: np.ndarray
    last: np.ndarray
    pairs: np.ndarray

    @classmethod
    def of(cls, constraints: Any, classes: np.ndarray) -> "Constraints":
        """Read the name of a tagging scheme, or a collection of allowed pairs of labels."""
        names = classes.tolist()
        if isinstance(constraints, str) and constraints in _SCHEMES:
            return _of_scheme(constraints, tuple(names))
        if not isinstance(constraints, list | tuple | set | frozenset | np.ndarray) or not all(
            isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2 for pair in constraints
        ):
            raise ValueError(
                f"constraints must be one of {[*_SCHEMES]} or a list of allowed pairs, not {constraints!r}."
            )
        allowed = set(map(tuple, constraints))
        require_classes((label for pair in allowed for label in pair), classes, "constraints")
        pairs = np.array([[(a, b) in allowed for b in names] for a in names])
        if not pairs.any():
            raise ValueError(f"constraints allows no pair of the classes {names}.")
        return cls(np.ones(len(names), bool), np.ones(len(names), bool), pairs)

    def labels(self, edges: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return [nodes, K], the labels that each node's place among the edges allows."""
        starts, ends = _live(edges, mask).T
        allowed = np.ones((2, len(mask), len(self.first)), bool) & np.stack([self.first, self.last])[:, None]
        allowed[0, ends] = allowed[1, starts] = True
        return allowed[0] & allowed[1]

    def count_breaches(self, edges: np.ndarray, mask: np.ndarray, codes: np.ndarray) -> int:
        """Count the labelled nodes and edges that are not allowed."""
        (labelled,) = (codes >= 0).nonzero()
        pairs = self.pairs[*codes[_live(edges, codes >= 0)].T]
        return int((~pairs).sum() + (~self.labels(edges, mask)[labelled, codes[labelled]]).sum())


def refuse_breaches(
    constraints: Any, classes: np.ndarray, edges: np.ndarray, mask: np.ndarray, codes: np.ndarray
) -> None:
    """Refuse training labels that the constraints do not allow, since the model could never predict them."""

    def breaches(rules: Any) -> int:
        return Constraints.of(rules, classes).count_breaches(edges, mask, codes)

    if count := breaches(constraints):
        other = {"BIO": "IOB1", "IOB1": "BIO"}.get(constraints) if isinstance(constraints, str) else None
        advice = (
            f"They follow constraints={other!r}, so pass that."
            if other and not breaches(other)
            else "Correct them, mark them as missing with None, or leave out constraints."
        )
        raise ValueError(f"The training labels break the constraints in {count:,} places. {advice}")


@functools.lru_cache(maxsize=16)
def _of_scheme(scheme: str, names: tuple[Any, ...]) -> Constraints:
    continuing, unfinished, prefixes = _SCHEMES[scheme]
    tag = re.compile(rf"O|[{prefixes}](-.*\S)?")
    if odd := [name for name in names if not (isinstance(name, str) and tag.fullmatch(name))]:
        examples = ", ".join(f"'{prefix}-NP'" for prefix in prefixes)
        raise ValueError(
            f"constraints={scheme!r} needs tags such as 'O', {examples}, with no space around them, "
            f"but got {odd[0]!r}. "
            "For another scheme, list the allowed pairs."
        )
    first = np.array([name[0] not in continuing for name in names])
    last = np.array([name[0] not in unfinished for name in names])
    joined = np.array([[a[0] in "BIM" and a[1:] == b[1:] for b in names] for a in names])
    return Constraints(first, last, np.where(first, last[:, None], joined))


def _live(edges: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return edges[((edges >= 0) & mask[edges]).all(axis=1)]
