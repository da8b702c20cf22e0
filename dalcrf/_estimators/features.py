"""From tokens, which name their features, to the rows of a sparse matrix."""

import collections
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from dalcrf._data.missing import is_missing

_UNSEEN = -1
_TEXT = (str, bytes)
_NUMBERS = frozenset({float, bool, int})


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
    if given is not None and given not in (*_SPELLINGS, EITHER):
        raise ValueError(f"spelling must be one of {[*_SPELLINGS]}, not {given!r}.")
    if given is not None:
        return given
    if any("\\=" in name for name in names):
        return "escaped"
    return EITHER if any("=" in name for name in names) else "crfsuite"


class Vocabulary(NamedTuple):
    """The column of each named feature, and how the names are spelled: a key of `_SPELLINGS`, or `EITHER`."""

    columns: dict[str, int]
    spelling: str

    @classmethod
    def learn(
        cls, sentences: list[Sentence], min_count: int, repeats: np.ndarray | None = None
    ) -> tuple["Vocabulary", scipy.sparse.csr_array]:
        """Number the features in the order of their names, and return the tokens' rows as well.

        A token counts as often as its weight in `repeats`, and once if that is a fraction.
        """
        spelling = "crfsuite" if any(sentence.from_crfsuite for sentence in sentences) else "escaped"
        seen: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        entries = _Entries(spelling)
        for sentence in sentences:
            entries.columns += map(seen.__getitem__, entries.add(sentence.tokens))
        rows = entries.rows(len(seen))
        rows.sum_duplicates()
        occurrences = rows.data != 0
        if repeats is not None and min_count > 1:
            occurrences = occurrences * np.ceil(repeats).repeat(np.diff(rows.indptr))
        counts = np.bincount(rows.indices, occurrences, len(seen)).clip(min=1)
        names = sorted(itertools.compress(seen, counts >= min_count))
        if seen and not names:
            raise ValueError(
                f"There is nothing to learn from: no feature occurs in {min_count} or more tokens."
            )
        order = np.array([seen[name] for name in names], int)
        return cls(dict(zip(names, itertools.count())), spelling), rows[:, order]

    def rows(self, sentences: list[Sentence]) -> scipy.sparse.csr_array:
        """Return a row per token, without the features that have no column."""
        spelling = "crfsuite" if self.spelling == EITHER else self.spelling
        entries = _Entries(spelling)
        column = self.columns.get
        for tokens, _, from_crfsuite in sentences:
            names = entries.add(tokens)
            if from_crfsuite and spelling != "crfsuite":
                entries.columns += map(self._column_of_crfsuite, names)
            elif self.spelling == EITHER:
                ours = map(column, _Entries("escaped").add(tokens), itertools.repeat(_UNSEEN))
                entries.columns += map(column, names, ours)
            else:
                entries.columns += map(column, names, itertools.repeat(_UNSEEN))
        return entries.rows(len(self.columns))

    def _column_of_crfsuite(self, name: str) -> int:
        """Find a name in which CRFsuite wrote a colon for our `=`. Any of its colons may be that one."""
        plain = name.replace("\\=", "=")
        spell = _SPELLINGS[self.spelling][0]
        splits = (f"{spell(plain[:i])}={plain[i + 1 :]}" for i, sign in enumerate(plain) if sign == ":")
        return next((self.columns[n] for n in (name, plain, *splits) if n in self.columns), _UNSEEN)


class _Entries:
    """The columns and values of tokens' features, in the order of a CSR matrix."""

    def __init__(self, spelling: str) -> None:
        self.spell, self.separator = _SPELLINGS[spelling]
        self.columns: list[int] = []
        self.ends = [0]
        self.places: list[int] = []  # Of the entries that have a value. The others are 1.
        self.values: list[float] = []

    def add(self, tokens: list[Any]) -> list[str]:
        """Add a row per token, and return the names of its entries, whose columns the caller adds."""
        # Tagging spends most of its time here, so the common cases call no function of ours.
        names: list[str] = []
        first = self.ends[-1]
        separator = self.separator
        places = self.places
        values = self.values
        for token in tokens:
            if type(token) is not dict and not isinstance(token, Mapping):
                names += [name if type(name) is str else _text(name) for name in token]
            else:
                for key, value in token.items():
                    if type(key) is not str or "=" in key:
                        key = self.spell(key)
                    if type(value) is str:
                        names.append(f"{key}{separator}{value}")
                    elif type(value) in _NUMBERS:
                        if value != 1:
                            places.append(first + len(names))
                            values.append(value)
                        names.append(key)
                    else:
                        for name, number in self._flatten(key, value):
                            places.append(first + len(names))
                            values.append(number)
                            names.append(name)
            self.ends.append(first + len(names))
        return names

    def rows(self, width: int) -> scipy.sparse.csr_array:
        columns = np.fromiter(self.columns, np.int32, len(self.columns))
        values = np.ones(len(columns), np.float32)
        kept = columns != _UNSEEN
        with np.errstate(over="ignore"):  # What is not finite is refused later, with its place.
            values[self.places] = np.array(self.values, np.float32)
        ends = np.array(self.ends, np.int32)
        ends -= np.flatnonzero(~kept).searchsorted(ends)
        return scipy.sparse.csr_array((values[kept], columns[kept], ends), (len(ends) - 1, width))

    def _flatten(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if hasattr(value, "__array__"):
            value = np.asarray(value).tolist()
        if isinstance(value, _TEXT):
            yield name + self.separator + (_text(value) if isinstance(value, bytes) else value), 1
        elif isinstance(value, numbers.Number):
            yield name, value
        elif isinstance(value, Mapping):
            for key, inner in value.items():
                yield from self._flatten(f"{name}:{self.spell(key)}", inner)
        elif isinstance(value, Iterable):
            for position, entry in enumerate(value):
                if not isinstance(entry, _TEXT) and isinstance(value, set | frozenset):
                    raise TypeError(
                        f"Feature {name!r} is a set that holds {entry!r}. Make it text, or a list."
                    )
                yield from self._flatten(name if isinstance(entry, _TEXT) else f"{name}:{position}", entry)
        elif is_missing(value):
            yield name, np.nan
        else:
            raise TypeError(
                f"Feature {name!r} is a {type(value).__name__}, but a value is a number, a boolean, text, "
                "or a list, array or dict of those."
            )
