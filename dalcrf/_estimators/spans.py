"""The spans that tags mark, by the rules of conlleval."""

import re
from typing import Any

import numpy as np

from dalcrf._estimators.comparison import Comparison

_TAG = re.compile(r"O|([BIMESLU])(?:-(.+))?")
_OPEN, _CONTINUING = list("BIM"), list("IMEL")  # The prefixes that may have a next tag, and an earlier one.


def span_counts(nodes: Comparison) -> tuple[list[str], np.ndarray]:
    """Return the types in order, and [types, 3]: the weight of the right, true and predicted spans."""
    used = set(np.union1d(nodes.true, nodes.guessed).tolist())
    tags = [_parsed(name if place in used else "O") for place, name in enumerate(nodes.names)]
    prefixes, names = np.array([*tags, _parsed("O")]).T  # The last is that of a missing prediction.
    types, kinds = np.unique(names, return_inverse=True)
    totals = np.append(0, nodes.weight.cumsum())

    def spans(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the first node of each span its end and its type, and every other node an end of 0."""
        inside = (prefixes != "O")[codes]
        kind = kinds[codes]
        joined = np.isin(prefixes, _OPEN)[codes[:-1]] & np.isin(prefixes, _CONTINUING)[codes[1:]]
        joined &= (np.diff(kind) == 0) & (np.diff(nodes.examples) == 0)
        ends = np.zeros(len(codes), int)
        ends[inside & ~np.append(False, joined)] = np.flatnonzero(inside & ~np.append(joined, False)) + 1
        return ends, kind

    def weigh(ends: np.ndarray, kind: np.ndarray) -> np.ndarray:
        (starts,) = ends.nonzero()
        means = (totals[ends[starts]] - totals[starts]) / (ends[starts] - starts)
        return np.bincount(kind[starts], means, len(types))

    ends, kind = spans(nodes.true)
    guessed = spans(nodes.guessed)
    right = np.where((ends == guessed[0]) & (kind == guessed[1]), ends, 0)
    return types.tolist(), np.column_stack([weigh(right, kind), weigh(ends, kind), weigh(*guessed)])


def _parsed(tag: Any) -> tuple[str, str]:
    text = tag.decode() if isinstance(tag, bytes) else str(tag)
    if text != text.strip():
        raise ValueError(
            f"The tag {text!r} has space around it, and would not equal {text.strip()!r}. Strip it."
        )
    if not (match := _TAG.fullmatch(text)):
        raise ValueError(f"Spans need tags such as 'O', 'B-NP' and 'I-NP', but got {tag!r}.")
    return match[1] or "O", match[2] or "_"
