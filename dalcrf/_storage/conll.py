"""Tagged text in columns, as the CoNLL shared tasks publish it."""

import csv
import itertools
import re

from dalcrf._data.pytree import public
from dalcrf._storage.text import FilePath, read_lines

Row = tuple[str, ...]
Rows = dict[int, Row]
"""The columns of each line, by its number. A line that ends a sentence has none."""

_CONLLU_ID = re.compile(r"(\d{1,9})(?:([-.])\d+)?")  # A word, a range of words, or an empty node.
_METADATA = re.compile(r"# *[\w.-]+ = |#(begin|end) document")


@public("dalcrf.io")
def read_conll(
    path: FilePath,
    *,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    comments: bool | str | None = None,
) -> list[list[tuple[str, ...]]]:
    """Read a file with a row for each token, such as CoNLL-2000 to 2003, CoNLL-U, GermEval or WNUT-17.

    A line with no columns ends a sentence. `-DOCSTART-` is left out, and so are CoNLL-U's ranges and empty
    nodes, if the words are numbered as in CoNLL-U.

    Args:
        path: The file, plain, `.gz` or `.xz`.
        encoding: As in `open`. CoNLL-2002 is in "latin-1".
        delimiter: The character between the columns of a spreadsheet's export, whose cells may be quoted. By
            default tabs separate the columns if the rows have any, and otherwise spaces do.
        comments: Whether the lines that start with `#` are comments, or the text that comments start with.
            By default they are if their columns or their place show it, and a token `#` stays.

    Returns:
        A list of sentences, each with a tuple of text for each token.

    Raises:
        ValueError: With the line, if a row has another number of columns than the first, or if the file can
            be read in two ways. It names the argument that settles which.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "train.txt")
        ...     _ = path.write_text("# sent_id = 1\\nin O\\nYork B-LOC\\n\\n# O\\n")
        ...     read_conll(path)
        [[('in', 'O'), ('York', 'B-LOC')], [('#', 'O')]]
    """
    if delimiter is not None and not (isinstance(delimiter, str) and len(delimiter) == 1):
        raise ValueError(f"delimiter must be one character, such as ',', not {delimiter!r}.")
    text = read_lines(path, encoding, "Pass its encoding=, such as 'latin-1' or 'utf-16',")
    lines = {
        number: "" if line.lstrip('"').startswith("-DOCSTART-") else line.rstrip()
        for number, line in enumerate(text, start=1)
        if not (comments and line.startswith("#" if comments is True else comments))
    }
    data = [line for line in lines.values() if line and not line.startswith("#")]
    separator = delimiter or ("\t" if any("\t" in line for line in data or lines.values()) else " ")
    if delimiter is None:
        _refuse_spreadsheet(path, data, separator)
    quoted = delimiter is not None and all(_cells(line, separator) for line in data)
    rows = {number: _columns(line, separator, quoted) for number, line in lines.items()}
    if comments is None:
        for number in _comments(path, lines, rows):
            del rows[number]
    for number in _ranges_and_empty_nodes(rows):
        del rows[number]

    start, width = next(((number, len(row)) for number, row in rows.items() if row), (0, 0))
    for number, row in rows.items():
        if row and len(row) != width:
            between = {"\t": "Tabs", " ": "Spaces"}.get(separator, repr(separator))
            marked = "#" in (lines[number][0], lines[start][0])
            advice = " If # starts a comment, pass comments=True." if marked else ""
            raise ValueError(
                f"{path}, line {number}: {lines[number][:80]!r} has {len(row)} columns, but line {start} has "
                f"{width}. {between} separate the columns of this file, which delimiter= changes.{advice}"
            )
    return [[rows[number] for number in sentence] for sentence in _sentences(rows)]


def _cells(line: str, delimiter: str) -> list[str]:
    """Read a line as a spreadsheet writes it. One whose quotes do not pair up has no cells."""
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True))
    except csv.Error:
        return []


def _columns(line: str, separator: str, quoted: bool) -> Row:
    """Split a line. In a `quoted` file, a comment whose quotes do not pair up is split plainly."""
    cells = _cells(line, separator) if quoted else []
    cells = cells or line.split(separator)
    # Other white space, such as a no-break space, may be a token or a part of one.
    if separator == " " or not any(cells):
        return tuple(filter(None, cells))
    return tuple(cell.strip(" ") or cell for cell in cells)


def _refuse_spreadsheet(path: FilePath, lines: list[str], separator: str) -> None:
    """Raise if every line is a row of a spreadsheet, which plain splitting would misread."""
    for delimiter in ",;\t":
        if delimiter == separator:
            quoted = all(line.startswith('"') or line.endswith('"') for line in lines)
            suspect = quoted or any(line.startswith('""""\t') for line in lines)
        else:
            # Spaces part the columns if every line has one, after a column that does not end in a delimiter.
            spaced = (" " in line and not line.split(" ")[0].endswith(delimiter) for line in lines)
            suspect = separator == " " and all(delimiter in line for line in lines) and not all(spaced)
        widths = {len(_cells(line, delimiter)) for line in lines if suspect}
        if len(widths) == 1 and min(widths) > 1:
            raise ValueError(
                f"{path} looks like a spreadsheet's export, with rows such as {lines[0][:80]!r}. Pass "
                f"delimiter={delimiter!r} to read it as one."
            )


def _comments(path: FilePath, lines: dict[int, str], rows: Rows) -> list[int]:
    """List the lines that start with `#` and are no tokens. Only those around a sentence can be comments."""
    marked = {number for number, line in lines.items() if line.startswith("#")}
    if not marked:
        return []
    data = [row for number, row in rows.items() if row and number not in marked]
    numbered = data and all(_CONLLU_ID.fullmatch(row[0]) for row in data)
    before: set[int] = set()
    after: set[int] = set()
    for sentence in _sentences(rows):
        before.update(itertools.takewhile(marked.__contains__, sentence))
        after.update(itertools.takewhile(marked.__contains__, reversed(sentence)))
    tags = {row[-1] for number, row in rows.items() if row and number not in before}
    comments = []
    for number in sorted(before | after):
        row = rows[number]
        other_columns = "\t" in row[0] or (data and len(row) != len(data[0]))
        if numbered or other_columns or _METADATA.match(lines[number]):
            comments.append(number)
        elif row[0] == "#" and data and row[-1] not in tags and len(row) > 1:
            raise ValueError(
                f"{path}, line {number}: {lines[number][:80]!r} may be a comment, or the token # with a tag "
                "that no other token has. Pass comments=True, or comments=False."
            )
    return comments


def _ranges_and_empty_nodes(rows: Rows) -> list[int]:
    """Return the lines of ranges and empty nodes, if the first column numbers the words as CoNLL-U does."""
    numbers = []
    for sentence in _sentences(rows):
        words = 0
        for number in sentence:
            match = _CONLLU_ID.fullmatch(rows[number][0])
            if not match or len(rows[number]) < 3:
                return []
            first_word, sign = match.groups()
            if not sign:
                words = int(first_word)
            elif int(first_word) == words + (sign == "-"):  # A range comes before its words.
                numbers.append(number)
            else:
                return []
    return numbers


def _sentences(rows: Rows) -> list[list[int]]:
    """Return the numbers of each sentence's lines."""
    return [list(run) for filled, run in itertools.groupby(rows, lambda number: bool(rows[number])) if filled]
