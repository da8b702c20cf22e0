"""Networks in the format of the UAI inference competitions."""

import collections
import decimal
import math
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dalcrf._data.environment import require_memory
from dalcrf._data.factors import Table, require_table_size
from dalcrf._data.pytree import public
from dalcrf._storage.text import FilePath, format_suffix, read_lines

Scope = tuple[int, ...]
Evidence = FilePath | Mapping[int, int] | None

_ORDERS = ("uai", "pgmpy", "pyagrum")
_VARIABLES = re.compile(r"\{\d+(, \d+)*\}")


@public("dalcrf.io")
def read_uai(
    path: FilePath, *, evidence: Evidence = None, order: str | None = None
) -> tuple[
    Float[np.ndarray, "nodes labels"], Float[np.ndarray, "edges labels labels"], Int[np.ndarray, "edges 2"]
]:
    """Read a pairwise MARKOV or BAYES network as scores for `dalcrf.infer` and `dalcrf.decode`.

    A labelling's total score is the natural log of the product of the file's factors. So zeros become
    −inf, factors on the same variables are added up, and constant factors go to variable 0. Variables
    with fewer labels than the largest are padded with −inf. Entries may lie outside float64's range, as
    1e-400 does. A line that starts with `c` is a comment, and so is all that follows a `#`.

    Args:
        path: The file, plain, `.gz` or `.xz`. If its name ends in `.LG`, its entries are already natural
            logarithms, and are the scores as they stand.
        evidence: Observed values, as {variable: value} or the path of an evidence file that holds one
            sample, with or without a leading count of samples. Other values of those variables get −inf.
            A file that starts with 0 holds none.
        order: How a table's entries are laid out: "uai", in which the last variable changes fastest, or as
            "pgmpy" or "pyagrum" write them. The default is "uai", but a file that shows another writer is
            refused.

    Returns:
        Node scores and edge scores in float64, and the edges.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "pair.uai")
        ...     _ = path.write_text("MARKOV  2  2 2  1  2 0 1  4  1 0 1 1")
        ...     node_scores, edge_scores, edges = read_uai(path, evidence={1: 0})
        >>> node_scores.tolist(), edge_scores.tolist(), edges.tolist()
        ([[0.0, 0.0], [0.0, -inf]], [[[0.0, -inf], [0.0, 0.0]]], [[0, 1]])
    """
    node_scores, factors = _read(path, evidence, order, pairwise=True)
    pairs: dict[Scope, np.ndarray] = {}
    for scope, table in factors:
        scope, table = (scope[::-1], table.T) if scope[::-1] in pairs else (scope, table)
        pairs[scope] = pairs.get(scope, 0) + table
    labels = node_scores.shape[1]
    edge_scores = np.full((len(pairs), labels, labels), -np.inf)
    for padded, table in zip(edge_scores, pairs.values(), strict=True):
        padded[: table.shape[0], : table.shape[1]] = table
    return node_scores, edge_scores, np.array(list(pairs), np.int32).reshape(-1, 2)


@public("dalcrf.io")
def read_factors(
    path: FilePath, evidence: Evidence = None, *, order: str | None = None
) -> tuple[Float[np.ndarray, "nodes labels"], list[Table]]:
    """Read any MARKOV or BAYES network, as node scores and `factors` for `dalcrf.infer` and `dalcrf.decode`.

    The arguments and the scores are those of `read_uai`. Factors over two or more variables are grouped by
    the shape of their tables, which are not padded. Each lists its variables by their number of labels.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "triple.uai")
        ...     _ = path.write_text("MARKOV  3  2 2 2  1  3 0 1 2  8  1 2 2 1 2 1 1 2")
        ...     node_scores, factors = read_factors(path)
        >>> factors[0].nodes.tolist(), factors[0].shape
        ([[0, 1, 2]], (2, 2, 2))
    """
    node_scores, factors = _read(path, evidence, order, pairwise=False)
    scopes = collections.defaultdict(list)
    tables = collections.defaultdict(list)
    for scope, table in factors:
        axes = np.argsort(table.shape, kind="stable")
        shape = tuple(sorted(table.shape))
        scopes[shape].append(np.take(scope, axes))
        tables[shape].append(table.transpose(axes))
    # The constructor would round the scores to JAX's float type.
    return node_scores, [
        Table._assemble(nodes=np.array(scopes[shape], np.int32), scores=np.stack(tables[shape]))
        for shape in scopes
    ]


def _read(
    path: FilePath, evidence: Evidence, order: str | None, *, pairwise: bool
) -> tuple[np.ndarray, list[tuple[Scope, np.ndarray]]]:
    """Return the node scores, and the variables and scores of each factor over two or more."""
    if order not in (None, *_ORDERS):
        raise ValueError(f"order must be one of {[*_ORDERS]}, not {order!r}.")
    words = _Words(path)
    sizes, scopes, scope_comments = _read_preamble(words, pairwise)
    labels = max(sizes)
    factors = []
    edges = len({frozenset(scope) for scope in scopes if len(scope) == 2}) * pairwise
    require_memory(
        8 * labels * (2 * len(sizes) + edges * labels),
        f"Reading {path}, with {len(sizes):,} variables and {labels:,} labels,",
        "Every variable is padded to the most labels."
        + " So is every table, but not by read_factors." * pairwise,
        on_host=True,
    )
    node_scores = np.where(np.arange(labels) < np.array(sizes)[:, None], 0.0, -np.inf)
    logarithms = format_suffix(path) == ".lg"
    written = []
    for factor, (scope, scope_comment) in enumerate(zip(scopes, scope_comments, strict=True)):
        table_comment = words.comments.get(words.position + 1)
        table = _read_table(words, factor, [sizes[variable] for variable in scope], logarithms)
        written.append(
            _WrittenTable(scope=scope, scores=table, scope_comment=scope_comment, table_comment=table_comment)
        )
    bayes = words.words[0].upper() == "BAYES"
    if order is None and (sign := _other_writer(written, bayes)):
        raise ValueError(
            f"{path} may not be in the UAI order: {sign} to read it so, or order='uai' to have the last "
            "variable change fastest."
        )
    for entry in written:
        scope = entry.scope
        table = entry.read_as(order or "uai", bayes)
        if len(scope) > 1:
            factors.append((scope, table))
        else:
            variable = scope[0] if scope else 0
            node_scores[variable, : sizes[variable]] += table
    words.finish(f"the last of its {len(scopes)} tables")

    if evidence is None:
        return node_scores, factors
    observed = evidence if isinstance(evidence, Mapping) else _read_evidence(evidence)
    for variable, value in observed.items():
        if variable not in range(len(sizes)):
            raise ValueError(f"The evidence names variable {variable!r}, outside 0 to {len(sizes) - 1}.")
        if value not in range(size := sizes[int(variable)]):
            raise ValueError(f"The evidence sets variable {variable} to {value!r}, outside 0 to {size - 1}.")
        node_scores[int(variable), np.arange(labels) != value] = -np.inf
    return node_scores, factors


class _WrittenTable(NamedTuple):
    """A factor as a file has it.

    Attributes:
        scope: Its variables. In a BAYES file the last is the child.
        scores: Its logarithms, read as if the last variable changed fastest.
        scope_comment: What follows its variables. pyAgrum names the child there.
        table_comment: What follows its size. pyAgrum lists MARKOV variables there, the fastest first.
    """

    scope: Scope
    scores: np.ndarray
    scope_comment: str | None
    table_comment: str | None

    def listed_axes(self) -> list[int] | None:
        """Return the axes in the order of pyAgrum's comment, if there is one."""
        if not _VARIABLES.fullmatch(comment := self.table_comment or ""):
            return None
        listed = [int(variable) for variable in comment.strip("{}").split(",")]
        return [*map(self.scope.index, listed)] if sorted(listed) == sorted(self.scope) else None

    def read_as(self, order: str, bayes: bool) -> np.ndarray:
        """Return the scores with an axis for each variable of the scope."""
        slowest_first = list(range(len(self.scope)))
        if order == "pgmpy" and bayes:
            slowest_first.reverse()
        elif order == "pyagrum" and bayes:
            slowest_first[:-1] = slowest_first[-2::-1]
        elif order == "pyagrum" and len(self.scope) > 1:
            if (listed := self.listed_axes()) is None:
                raise ValueError(f"The table over {list(self.scope)} lacks pyAgrum's comment on its order.")
            slowest_first = listed[::-1]
        written = self.scores.reshape([self.scores.shape[axis] for axis in slowest_first])
        return written.transpose(np.argsort(slowest_first).tolist())


class _Words:
    """A file's words, taken in order. Errors name the file and the line."""

    def __init__(self, path: FilePath) -> None:
        self.path = path
        self.position = 0
        self.lines = []
        self.words: list[str] = []
        self.comments = {}  # The comment that ends a line, by the number of words up to there.
        for line in read_lines(path):
            text, _, comment = line.partition("#")
            words = [] if text.lstrip().startswith("c") else text.split()
            self.lines.append(words)
            self.words += words
            if words and comment:
                self.comments[len(self.words)] = comment.strip()

    def take(self, count: int, what: str) -> list[str]:
        if self.position + count > len(self.words):
            raise ValueError(f"{self.path} is cut off: it ends before the end of {what}.")
        self.position += count
        return self.words[self.position - count : self.position]

    def integer(self, what: str, least: int = 0) -> int:
        [word] = self.take(1, what)
        if not word.isdecimal() or len(word) > 18 or int(word) < least:
            raise self.error(
                f"{what} must be an integer of at least {least}, and below 1e18, not {word[:40]!r}."
            )
        return int(word)

    def finish(self, what: str) -> None:
        if self.position < len(self.words):
            [word] = self.take(1, what)
            raise self.error(f"unexpected {word!r} after {what}.")

    def error(self, message: str, back: int = 0) -> ValueError:
        """Describe a fault `back` words before the one taken last."""
        line = np.searchsorted(np.cumsum([len(line) for line in self.lines]), self.position - back) + 1
        return ValueError(f"{self.path}, line {line}: {message}")


def _read_preamble(words: _Words, pairwise: bool) -> tuple[list[int], list[Scope], list[str | None]]:
    """Return each variable's number of labels, each factor's variables, and any comment after those."""
    [kind] = words.take(1, "the header")
    if kind.upper() not in ("MARKOV", "BAYES"):
        raise words.error(f"the file must start with MARKOV or BAYES, not {kind[:40]!r}.")
    variables = words.integer("the number of variables", least=1)
    sizes = [words.integer(f"the label count of variable {v}", least=1) for v in range(variables)]
    scopes = []
    comments = []
    for factor in range(words.integer("the number of factors")):
        order = words.integer(f"the variable count of factor {factor}")
        if pairwise and order > 2:
            raise words.error(
                f"factor {factor} joins {order} variables, and read_uai takes pairs. Use read_factors."
            )
        require_table_size(order, f"{words.path}: factor {factor}")
        scope = tuple(words.integer(f"a variable of factor {factor}") for _ in range(order))
        if len(set(scope)) < order or max(scope, default=0) >= variables:
            raise words.error(
                f"factor {factor} needs different variables from 0 to {variables - 1}, but has {list(scope)}."
            )
        scopes.append(scope)
        comments.append(words.comments.get(words.position))
    return sizes, scopes, comments


def _read_table(words: _Words, factor: int, shape: list[int], logarithms: bool) -> np.ndarray:
    """Return the log of a factor's table, in which the last variable changes fastest."""
    count = words.integer(f"the size of table {factor}")
    if count != math.prod(shape):
        raise words.error(f"table {factor} has {count} entries, but its variables need {math.prod(shape)}.")
    logs = []
    for position, word in enumerate(words.take(count, f"table {factor}"), start=1):
        try:
            score = float(word) if logarithms else _log(word)
        except (ValueError, decimal.InvalidOperation):
            raise words.error(f"table {factor} holds {word!r}, not a number.", count - position) from None
        if not score < math.inf:
            rule = (
                "logarithms must be finite or -inf"
                if logarithms
                else "entries must be finite and not negative. Name a file of logs *.LG"
            )
            raise words.error(f"table {factor} holds {word}; {rule}.", count - position)
        logs.append(score)
    return np.reshape(logs, shape)


def _log(word: str) -> float:
    """Return the log of a number as written, even if float64 cannot hold it. A negative one gives NaN."""
    entry = float(word)
    if sys.float_info.min <= entry < math.inf:
        return math.log(entry)
    return float(decimal.Decimal(word).ln(decimal.Context(prec=20, traps=[])))


def _read_evidence(path: FilePath) -> dict[int, int]:
    """Read `count variable value ...`, which older files put after a count of samples."""
    words = _Words(path)
    if words.words[:1] == ["0"]:  # Merlin's files switch their evidence off so, and keep its pairs.
        return {}
    header, *rows = [line for line in words.lines if line] or [[]]
    # Several samples can also spell one longer sample, so only the lines tell them apart.
    if (
        len(rows) > 1
        and header == [str(len(rows))]
        and all(row[0] == f"{(len(row) - 1) / 2:g}" for row in rows)
    ):
        raise ValueError(f"{path} holds {len(rows)} samples of evidence. Pass one, as {{variable: value}}.")
    # One sample has an odd number of words, so an even number starts with the count of samples.
    if len(words.words) % 2 == 0 and (count := words.integer("the evidence")) != 1:
        raise words.error(
            f"this is neither {count} pairs of variable and value, nor one sample: the file is cut off or "
            "holds several samples. Pass one, as {variable: value}."
        )
    observed: dict[int, int] = {}
    for _ in range(count := words.integer("the number of observed variables")):
        variable = words.integer("an observed variable")
        value = words.integer("an observed value")
        if observed.setdefault(variable, value) != value:
            raise words.error(f"variable {variable} is set to both {observed[variable]} and {value}.")
    words.finish(f"its {count} observed variables")
    return observed


def _other_writer(tables: list[_WrittenTable], bayes: bool) -> str | None:
    """Describe any sign that another tool wrote the tables, and name the `order` that reads them."""
    joint = [table for table in tables if len(table.scope) > 1]

    def normalised(order: str) -> bool:
        sums = (np.exp(table.read_as(order, bayes).clip(max=1)).sum(-1) for table in joint)
        return all(abs(total - 1).max() < 0.02 for total in sums)

    if not bayes:
        if any(table.listed_axes() for table in joint):
            return (
                "it has pyAgrum's comments, which give each table an order of its own. Pass order='pyagrum'"
            )
    elif not normalised("uai") and normalised("pgmpy"):
        return "its tables sum to 1 only with the child first. Pass order='pgmpy'"
    elif all(table.scope_comment for table in tables) and any(len(table.scope) > 2 for table in joint):
        return (
            "it has a comment after each factor, like pyAgrum's, whose first parent is fastest. "
            "Pass order='pyagrum'"
        )
    return None
