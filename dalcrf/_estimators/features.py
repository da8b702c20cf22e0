"""From tokens, which name their features, to the rows of a sparse matrix."""

import collections
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dalcrf._data.missing import is_missing
from dalcrf._estimators.labels import positions

_UNSEEN = -1
_TEXT = (str, bytes)
_NUMBERS = {float, bool, int}
_FEW_PRODUCTS = 20_000  # NumPy adds up so many in the time that making a sparse array takes.


class Sentence(NamedTuple):
    """An example whose nodes are tokens.

    Attributes:
        tokens: For each node, a dict of features or a collection of their names.
        edges: [edges, 2], or None for a chain.
        from_crfsuite: Whether CRFsuite has already flattened the tokens, and spelled their names its way.
    """

    tokens: list[Any]
    edges: np.ndarray | None = None
    from_crfsuite: bool = False


class TokenRows(NamedTuple):
    """The entries of a CSR matrix with a row per token."""

    values: np.ndarray
    columns: np.ndarray
    ends: np.ndarray

    def sparse(self, width: int) -> csr_array:
        """Return the matrix."""
        return csr_array(self, (len(self.ends) - 1, width))

    @np.errstate(all="ignore")  # The caller refuses scores that are not finite.
    def times(self, weights: np.ndarray) -> np.ndarray:
        """Multiply by [features, K]. `reduceat` cannot sum an empty row."""
        starts = self.ends[:-1]
        if len(self.values) * weights.shape[1] > _FEW_PRODUCTS or (starts == self.ends[1:]).any():
            return self.sparse(len(weights)) @ weights
        return np.add.reduceat(weights.take(self.columns, 0) * self.values[:, None], starts)


def is_token(token: Any) -> bool:
    """Say whether this is a dict of features, or a collection of their names."""
    if isinstance(token, list | tuple | set | frozenset | np.ndarray):
        return all(isinstance(name, _TEXT) for name in token)
    return isinstance(token, Mapping)


def _text(name: Any) -> str:
    return name.decode(errors="backslashreplace") if isinstance(name, bytes) else str(name)


def _escaped(key: Any) -> str:
    return _text(key).replace("=", "\\=")


# How a dict's key is written, and what stands between it and a value that is text. Files of format 1 are
# "unescaped". These names are part of the file format.
_SPELLINGS: dict[str, tuple[Callable[[Any], str], str]] = {
    "escaped": (_escaped, "="),
    "unescaped": (str, "="),
    "crfsuite": (_text, ":"),
}
EITHER = "either"
"""For names that came from outside: CRFsuite's spelling, or ours for a feature that it does not find."""


def spelling_of(names: list[str], given: str | None) -> str:
    """Return the `given` spelling of names that came from outside, or else the one that they show."""
    if given not in (None, EITHER, *_SPELLINGS):
        raise ValueError(f"spelling must be one of {[*_SPELLINGS]}, not {given!r}.")
    if given is not None:
        return given
    text = " ".join(names)
    if "\\=" in text:
        return "escaped"
    return EITHER if "=" in text else "crfsuite"


def learn_vocabulary(
    sentences: list[Sentence], min_count: int, repeats: np.ndarray
) -> tuple[dict[str, int], str, csr_array]:
    """Number the features in the order of their names. Return their columns, spelling and the tokens' rows.

    Towards `min_count`, a token counts as often as its weight in `repeats`, and once if that is a fraction.
    """
    spelling = "crfsuite" if any(sentence.from_crfsuite for sentence in sentences) else "escaped"
    seen: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    entries = _entries(sentences, spelling, lambda names, _: map(seen.__getitem__, names))
    rows = entries.sparse(len(seen))
    rows.sum_duplicates()
    names = list(seen)
    if min_count > 1:
        counts = np.ceil(repeats) @ (rows != 0)
        names = list(itertools.compress(names, counts >= min_count))
    if seen and not names:
        raise ValueError(f"There is nothing to learn from: no feature occurs in {min_count} or more tokens.")
    names.sort()
    return positions(names), spelling, rows[:, [seen[name] for name in names]]


def feature_rows(sentences: list[Sentence], vocabulary: dict[str, int], spelling: str) -> TokenRows:
    """Return a row per token, without the features that the vocabulary gives no column."""

    def look_up(names: list[str], from_crfsuite: bool) -> Iterable[int]:
        if from_crfsuite and spelling not in ("crfsuite", EITHER):
            return map(translate, names)
        return map(vocabulary.get, names, itertools.repeat(_UNSEEN))

    def translate(name: str) -> int:
        """Find a name in which CRFsuite wrote a colon for our `=`. Any of its colons may be that one."""
        plain = name.replace("\\=", "=")
        spell, _ = _SPELLINGS[spelling]
        splits = (f"{spell(plain[:i])}={plain[i + 1 :]}" for i, sign in enumerate(plain) if sign == ":")
        return next((vocabulary[guess] for guess in (name, plain, *splits) if guess in vocabulary), _UNSEEN)

    values, columns, ends = _entries(sentences, "crfsuite" if spelling == EITHER else spelling, look_up)
    if spelling == EITHER:
        _, ours, _ = _entries(sentences, "escaped", look_up)
        columns = np.where(columns == _UNSEEN, ours, columns)
    (kept,) = (columns != _UNSEEN).nonzero()
    return TokenRows(
        values=values[kept], columns=columns[kept], ends=kept.searchsorted(ends).astype(np.int32)
    )


def _entries(
    sentences: list[Sentence], spelling: str, look_up: Callable[[list[str], bool], Iterable[int]]
) -> TokenRows:
    """Return a row per token.

    Args:
        look_up: Gives the columns of a sentence's features, from their names and its `from_crfsuite`.
    """
    # Tagging spends most of its time here, so the common cases call no function of ours.
    spell, separator = _SPELLINGS[spelling]
    columns: list[int] = []
    ends = [0]
    values = {}  # The entries that are not listed here, by their place, are 1.
    for tokens, _, from_crfsuite in sentences:
        names = []
        first = len(columns)
        for token in tokens:
            if type(token) is not dict and not isinstance(token, Mapping):
                names += [name if type(name) is str else _text(name) for name in token]
            else:
                for key, value in token.items():
                    if type(key) is not str or "=" in key:
                        key = spell(key)
                    if type(value) is str:
                        names.append(f"{key}{separator}{value}")
                    elif type(value) in _NUMBERS:
                        if value != 1:
                            values[first + len(names)] = value
                        names.append(key)
                    else:
                        for name, number in _flatten(key, value, spelling):
                            values[first + len(names)] = number
                            names.append(name)
            ends.append(first + len(names))
        columns += look_up(names, from_crfsuite)
    data = np.ones(len(columns), np.float32)
    if values:
        with np.errstate(over="ignore"):  # What is not finite is refused later, with its place.
            data[list(values)] = list(values.values())
    return TokenRows(
        values=data, columns=np.fromiter(columns, np.int32, len(columns)), ends=np.array(ends, np.int32)
    )


def _flatten(name: str, value: Any, spelling: str) -> Iterator[tuple[str, Any]]:
    """Yield the name and the number of each feature in a value of any kind."""
    spell, separator = _SPELLINGS[spelling]
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, _TEXT):
        yield name + separator + (_text(value) if isinstance(value, bytes) else value), 1
    elif isinstance(value, numbers.Number):
        yield name, value
    elif isinstance(value, Mapping):
        for key, entry in value.items():
            yield from _flatten(f"{name}:{spell(key)}", entry, spelling)
    elif isinstance(value, Iterable):
        for position, entry in enumerate(value):
            is_text = isinstance(entry, _TEXT)
            if not is_text and isinstance(value, set | frozenset):
                raise TypeError(f"Feature {name!r} is a set that holds {entry!r}. Make it text, or a list.")
            yield from _flatten(name if is_text else f"{name}:{position}", entry, spelling)
    elif is_missing(value):
        yield name, np.nan
    else:
        raise TypeError(
            f"Feature {name!r} is a {type(value).__name__}, but a value is a number, a boolean, text, "
            "or a list, array or dict of those."
        )
