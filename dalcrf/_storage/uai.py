"""Networks in the format of the UAI inference competitions."""

import collections
import decimal
import functools
import math
import re
import sys
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int

from dalcrf._data.arrays import refuse
from dalcrf._data.factors import Table, require_table_size
from dalcrf._data.memory import require_memory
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
        if scope[::-1] in pairs:
            pairs[scope[::-1]] += table.T
        else:
            pairs[scope] = pairs.get(scope, 0) + table
    labels = node_scores.shape[1]
    edge_scores = np.full((len(pairs), labels, labels), -np.inf)
    for padded, table in zip(edge_scores, pairs.values(), strict=True):
        padded[*map(slice, table.shape)] = table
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
        axes = _sorting(table.shape)
        table = table.transpose(axes)
        scopes[table.shape].append([scope[axis] for axis in axes])
        tables[table.shape].append(table)
    # The constructor would round the scores to JAX's float type.
    return node_scores, [
        Table._assemble(nodes=np.array(scopes[shape], np.int32), scores=np.array(tables[shape]))
        for shape in scopes
    ]


def _read(
    path: FilePath, evidence: Evidence, order: str | None, *, pairwise: bool
) -> tuple[np.ndarray, list[tuple[Scope, np.ndarray]]]:
    """Return the node scores, and the variables and scores of each factor over two or more."""
    if order not in (None, *_ORDERS):
        raise ValueError(f"order must be one of {[*_ORDERS]}, not {order!r}.")
    words = _Words(path)
    [kind] = words.take(1, "the header")
    if kind.upper() not in ("MARKOV", "BAYES"):
        raise words.error(f"the file must start with MARKOV or BAYES, not {kind[:40]!r}.")
    bayes = kind.upper() == "BAYES"
    variables = range(words.integer("the number of variables", least=1))
    sizes = [words.integer(f"the label count of variable {variable}", least=1) for variable in variables]
    count = words.integer("the number of factors")
    factors = [_Factor(words, number, sizes, pairwise) for number in range(count)]
    labels = max(sizes)
    edges = len({frozenset(factor.scope) for factor in factors if len(factor.scope) == 2}) * pairwise
    require_memory(
        8 * labels * (2 * len(sizes) + edges * labels),
        f"Reading {path}, with {len(sizes):,} variables and {labels:,} labels,",
        "Every variable is padded to the most labels."
        + " So is every table, but not by read_factors." * pairwise,
        on_host=True,
    )
    _read_tables(words, factors, logarithms=format_suffix(path) == ".lg")
    if order is None:
        _refuse_other_orders(path, factors, bayes)
    words.finish(f"the last of its {len(factors)} tables")

    node_scores = np.where(np.arange(labels) < np.c_[sizes], 0.0, -np.inf)
    joint = []
    for factor in factors:
        table = factor.scores(order, bayes)
        if len(factor.scope) > 1:
            joint.append((factor.scope, table))
        else:
            variable = max(factor.scope, default=0)
            node_scores[variable, : sizes[variable]] += table
    if evidence is not None:
        observed = evidence if isinstance(evidence, Mapping) else _read_evidence(evidence)
        for variable, value in observed.items():
            if variable not in variables:
                raise ValueError(f"The evidence names variable {variable!r}, outside 0 to {len(sizes) - 1}.")
            size = sizes[int(variable)]
            if value not in range(size):
                raise ValueError(
                    f"The evidence sets variable {variable} to {value!r}, outside 0 to {size - 1}."
                )
            node_scores[int(variable), np.arange(labels) != value] = -np.inf
    return node_scores, joint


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

    def comment(self) -> str:
        """Return the comment that follows the word taken last, or no text."""
        return self.comments.get(self.position, "")

    def finish(self, what: str) -> None:
        if self.position < len(self.words):
            [word] = self.take(1, what)
            raise self.error(f"unexpected {word!r} after {what}.")

    def error(self, message: str, back: int = 0) -> ValueError:
        """Describe a fault `back` words before the one taken last."""
        line = np.searchsorted(np.cumsum([*map(len, self.lines)]), self.position - back) + 1
        return ValueError(f"{self.path}, line {line}: {message}")


class _Factor:
    """A factor as a file has it. The preamble gives its variables, and its table comes later.

    Attributes:
        scope: Its variables. In a BAYES file the last is the child.
        shape: Their numbers of labels.
        comment: What follows its variables. pyAgrum names the child there.
        places: Those of its entries among the file's words.
        logs: The logarithms of its entries, in the file's order.
        listed_axes: The axes in the order of the comment after the table's size, or none. pyAgrum lists
            the variables of a MARKOV factor there, the fastest first.
    """

    logs: np.ndarray

    def __init__(self, words: _Words, number: int, sizes: list[int], pairwise: bool) -> None:
        count = words.integer(f"the variable count of factor {number}")
        if pairwise and count > 2:
            raise words.error(
                f"factor {number} joins {count} variables, and read_uai takes pairs. Use read_factors."
            )
        require_table_size(count, f"{words.path}: factor {number}")
        self.scope = scope = tuple(words.integer(f"a variable of factor {number}") for _ in range(count))
        if len(set(scope)) < count or max(scope, default=0) >= len(sizes):
            raise words.error(
                f"factor {number} needs different variables from 0 to {len(sizes) - 1}, but has {[*scope]}."
            )
        self.shape = [sizes[variable] for variable in scope]
        self.comment = words.comment()

    def find_table(self, words: _Words, number: int) -> None:
        """Read the table's size and the comment after that, and pass over its entries."""
        count = words.integer(f"the size of table {number}")
        if count != math.prod(self.shape):
            raise words.error(
                f"table {number} has {count} entries, but its variables need {math.prod(self.shape)}."
            )
        comment = words.comment()
        listed = [*map(int, comment.strip("{}").split(","))] if _VARIABLES.fullmatch(comment) else []
        self.listed_axes = [*map(self.scope.index, listed)] if sorted(listed) == sorted(self.scope) else []
        words.take(count, f"table {number}")
        self.places = slice(words.position - count, words.position)

    def scores(self, order: str | None, bayes: bool) -> np.ndarray:
        """Return the table with an axis for each variable of the scope, if the file has this `order`."""
        slowest_first = list(range(len(self.scope)))
        if order == "pgmpy" and bayes:
            slowest_first.reverse()
        elif order == "pyagrum" and bayes:
            slowest_first[:-1] = slowest_first[-2::-1]
        elif order == "pyagrum" and len(self.scope) > 1:
            if not self.listed_axes:
                raise ValueError(f"The table over {list(self.scope)} lacks pyAgrum's comment on its order.")
            slowest_first = self.listed_axes[::-1]
        written = self.logs.reshape([self.shape[axis] for axis in slowest_first])
        return written.transpose(_sorting(slowest_first))


def _sorting(values: Sequence[int]) -> list[int]:
    """Return a stable `argsort`, which for a few numbers is quicker than NumPy's."""
    return sorted(range(len(values)), key=values.__getitem__)


def _read_tables(words: _Words, factors: list[_Factor], *, logarithms: bool) -> None:
    """Give each factor its `logs`. All the file's numbers are converted at once, after its first word."""

    def error(place: int, fault: str) -> ValueError:
        table = sum(factor.places.stop <= place for factor in factors)
        return words.error(f"table {table} holds {fault}.", back=words.position - 1 - place)

    for number, factor in enumerate(factors):
        factor.find_table(words, number)
    entries = [1.0]
    try:
        for word in words.words[1 : words.position]:
            entries.append(float(word))
    except ValueError:
        raise error(len(entries), f"{word!r}, not a number") from None
    scores = np.array(entries)
    rule = "logarithms must be finite or -inf"
    if not logarithms:
        rule = "entries must be finite and not negative. Name a file of logs *.LG"
        in_range = (scores >= sys.float_info.min) & (scores < np.inf)
        np.log(scores, out=scores, where=in_range)
        scores[~in_range] = [_log(words.words[place]) for place in np.flatnonzero(~in_range)]
    refuse(~(scores < np.inf), lambda place: str(error(place, f"{words.words[place]}; {rule}")))
    for factor in factors:
        factor.logs = scores[factor.places]


def _refuse_other_orders(path: FilePath, factors: list[_Factor], bayes: bool) -> None:
    """Raise at any sign that another tool wrote the tables, and name the `order` that reads them."""
    joint = [factor for factor in factors if len(factor.scope) > 1]

    def normalised(order: str) -> bool:
        sums = (np.exp(factor.scores(order, bayes).clip(max=1)).sum(-1) for factor in joint)
        return all(abs(total - 1).max() < 0.02 for total in sums)

    has_two_parents = any(len(factor.scope) > 2 for factor in joint)
    if not bayes and any(factor.listed_axes for factor in joint):
        sign = "it has pyAgrum's comments, which give each table an order of its own. Pass order='pyagrum'"
    elif bayes and not normalised("uai") and normalised("pgmpy"):
        sign = "its tables sum to 1 only with the child first. Pass order='pgmpy'"
    elif bayes and all(factor.comment for factor in factors) and has_two_parents:
        sign = (
            "it has a comment after each factor, like pyAgrum's, whose first parent is fastest. "
            "Pass order='pyagrum'"
        )
    else:
        return
    raise ValueError(
        f"{path} may not be in the UAI order: {sign} to read it so, or order='uai' to have the last "
        "variable change fastest."
    )


@functools.lru_cache(16)  # Most such numbers are 0.
def _log(word: str) -> float:
    """Return the log of a number as written, even if float64 cannot hold it. A negative one gives NaN."""
    context = decimal.Context(prec=20, traps=[])
    return float(decimal.Decimal(word, context).ln(context))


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
    if len(words.words) % 2 == 0 and words.integer("the evidence") != 1:
        raise words.error(
            f"this is neither {words.words[0]} pairs of variable and value, nor one sample: the file is cut "
            "off or holds several samples. Pass one, as {variable: value}."
        )
    observed: dict[int, int] = {}
    count = words.integer("the number of observed variables")
    for _ in range(count):
        variable = words.integer("an observed variable")
        value = words.integer("an observed value")
        if observed.setdefault(variable, value) != value:
            raise words.error(f"variable {variable} is set to both {observed[variable]} and {value}.")
    words.finish(f"its {count} observed variables")
    return observed
