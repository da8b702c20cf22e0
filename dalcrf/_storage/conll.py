"""Tagged text in columns, as the CoNLL shared tasks publish it."""

import itertools
import os
import re

from dalcrf._data.public import public
from dalcrf._storage.text import read_lines

_CONLLU_COLUMNS = 10
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")  # A word, a range of words, or an empty node.


@public("dalcrf.io")
def read_conll(path: str | os.PathLike[str]) -> list[list[tuple[str, ...]]]:
    """Read a file with a row for each token, such as CoNLL-2000, CoNLL-2003, CoNLL-U or WNUT-17.

    Tabs separate the columns if the rows have any, and otherwise spaces do. A line of white space ends a
    sentence. `-DOCSTART-` is left out, and so are CoNLL-U's comments, ranges and empty nodes. In other
    files `#` is a token like any other.

    Args:
        path: A UTF-8 file, plain, `.gz` or `.xz`.

    Returns:
        A list of sentences, each with a tuple of text for each token.

    Raises:
        ValueError: With the line, if a row has another number of columns than the first, or is not UTF-8.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "train.txt")
        ...     _ = path.write_text("in O\\nYork B-LOC\\n\\n# O\\n")
        ...     read_conll(path)
        [[('in', 'O'), ('York', 'B-LOC')], [('#', 'O')]]
    """
    lines = ["" if line.startswith("-DOCSTART-") else line.rstrip() for line in read_lines(path)]
    tabs = any("\t" in line for line in lines)
    rows = {number: _columns(line, tabs) for number, line in enumerate(lines, start=1)}
    first = next((row for row in rows.values() if row and not row[0].startswith("#")), ())
    conllu = len(first) == _CONLLU_COLUMNS and _CONLLU_ID.fullmatch(first[0])
    if conllu:
        rows = {number: row for number, row in rows.items() if not _is_no_word(row)}
    start, width = next(((number, len(row)) for number, row in rows.items() if row), (0, 0))
    for number, row in rows.items():
        if row and len(row) != width:
            raise ValueError(
                f"{path}, line {number}: {lines[number - 1][:80]!r} has {len(row)} columns, but line {start} "
                f"has {width}. {'Tabs' if tabs else 'Spaces'} separate the columns of this file."
            )
    return [list(sentence) for filled, sentence in itertools.groupby(rows.values(), bool) if filled]


def _columns(line: str, tabs: bool) -> tuple[str, ...]:
    # Other white space, such as a no-break space, may be a token or a part of one.
    if tabs and line:
        return tuple(column.strip(" ") or column for column in line.split("\t"))
    return tuple(filter(None, line.split(" ")))


def _is_no_word(row: tuple[str, ...]) -> bool:
    """Say whether a row of CoNLL-U is a comment, a range or an empty node."""
    return bool(row) and (
        row[0].startswith("#") or bool(_CONLLU_ID.fullmatch(row[0]) and not row[0].isdecimal())
    )
