"""The spans that tags mark, by the rules of conlleval. The metrics and the tagger both read them here."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.special import softmax

from dalcrf._data.arrays import FORBIDDEN
from dalcrf._forests.host_chains import ChainSums

_TAG = re.compile(r"O|([BIMESLU])(?:-(.+))?")


class SpanTags:
    """What some tags say of spans.

    Attributes:
        prefixes: [K], the letter of each tag.
        names: The types of span. That of "O" is "", and that of a letter alone is "_".
        types: [K], the place of each tag's type among the names.
        joins: [K, K], whether a tag and the next one lie in one span.
    """

    def __init__(self, tags: Iterable[Any]) -> None:
        """Read tags of any scheme."""
        self.prefixes, names = np.transpose([*map(_parsed, tags)])
        self.names, self.types = np.unique(names, return_inverse=True)
        self.joins = (self.types[:, None] == self.types) & self.among("BIM")[:, None] & self.among("IMEL")

    def among(self, prefixes: str) -> np.ndarray:
        """Mark the tags that have one of these prefixes."""
        return np.isin(self.prefixes, list(prefixes))

    def spans(self, codes: np.ndarray, follows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and the last token of each span, in sentences that lie end to end.

        Args:
            codes: The place of each token's tag.
            follows: Whether each token is in the sentence of the one before it.
        """
        inside = self.prefixes[codes] != "O"
        joined = follows & self.joins[np.roll(codes, 1), codes]
        return np.flatnonzero(inside & ~joined), np.flatnonzero(inside & ~np.roll(joined, -1))

    def probabilities(
        self, spans: tuple[np.ndarray, ...], follows: np.ndarray, sums: ChainSums, table: np.ndarray
    ) -> np.ndarray:
        """Return the probability that each span is one of those that a chain's tags mark.

        That is the probability that its tokens have its type and are joined, and that the tokens before and
        after it are not joined to them. Read backwards the tags are a Markov chain, so this walks from each
        span's end to its start.

        Args:
            spans: The first token, the last token and the type of each.
            follows: As in `spans`.
            sums: The sums over the sentences.
            table: [K, K], the scores of pairs of tags from which they came.
        """
        firsts, lasts, types = spans
        forward = sums.forward()

        def step_back(tokens: np.ndarray, tags: np.ndarray, mass: np.ndarray) -> np.ndarray:
            """Move the mass on these tags to the tags of the tokens before, where the two are joined."""
            scores = forward[tokens - 1, :, None] + table[:, tags]
            conditionals = softmax(scores.clip(FORBIDDEN), 1)[:, tags] * self.joins[np.ix_(tags, tags)]
            return np.einsum("skl,sl,s->sk", conditionals, mass, follows[tokens])

        probabilities = np.zeros(len(types))
        for span_type in np.unique(types):
            tags = np.flatnonzero(self.types == span_type)
            first = firsts[types == span_type]
            last = lasts[types == span_type]
            after = (last + 1) % len(follows)
            mass = sums.nodes[last[:, None], tags] - step_back(after, tags, sums.nodes[after[:, None], tags])
            for distance in range((last - first).max()):
                longer = last - distance > first
                mass[longer] = step_back(last[longer] - distance, tags, mass[longer])
            probabilities[types == span_type] = (mass - step_back(first, tags, mass)).sum(1)
        return probabilities.clip(0, 1)


def _parsed(tag: Any) -> tuple[str, str]:
    """Split a tag into its prefix and its type."""
    text = tag.decode() if isinstance(tag, bytes) else str(tag)
    if text != text.strip():
        raise ValueError(
            f"The tag {text!r} has space around it, and would not equal {text.strip()!r}. Strip it."
        )
    match = _TAG.fullmatch(text)
    if match is None:
        raise ValueError(f"Spans need tags such as 'O', 'B-NP' and 'I-NP', but got {tag!r}.")
    return ("O", "") if text == "O" else (match[1], match[2] or "_")
