"""Files as other tools and people write them are read rightly, or refused with the argument that helps."""

import re

import numpy as np
import pytest

import dalcrf
from dalcrf.io import read_conll, read_factors, read_uai

ROWS = [[("Marta", "NNP", "B-PER"), ("#", "SYM", "O")], [("#", "SYM", "O"), ("Cádiz", "NNP", "B-LOC")]]


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "file").write_text(text, encoding=encoding)
        return tmp_path / "file"

    return write


def joined(sentences, separator, before="", after="", blank=""):
    blocks = ("".join(separator.join(row) + "\n" for row in rows) for rows in sentences)
    return f"{blank}\n".join(before + block + after for block in blocks)


@pytest.mark.parametrize("separator", [" ", "\t"])
@pytest.mark.parametrize("width", [2, 3, 4, 5])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# sent_id = 1\n", ""),
        ("# sent_id = 1\n# text = Marta # Cádiz\n", ""),
        ("#begin document (a); part 000\n", "#end document\n"),
        ("#\thttp://example.org\t[2009-10-17] is a b c\td\te\tf\n", ""),
    ],
)
def test_comments_are_skipped_and_the_token_stays(file, separator, width, before, after):
    sentences = [[(row[0], *["_"] * (width - 2), row[2]) for row in rows] for rows in ROWS]
    assert read_conll(file(joined(sentences, separator, before, after))) == sentences


def test_a_line_that_may_be_either_asks_for_comments(file):
    path = file("# first part\nMarta NNP B-PER\n")
    with pytest.raises(ValueError, match="comments=True"):
        read_conll(path)
    assert [len(read_conll(path, comments=own)[0]) for own in (True, "# first", False)] == [1, 1, 2]


def test_only_the_numbering_of_conllu_drops_rows(file):
    def first_column(*ids, width):
        path = file(joined([[(own, *["_"] * (width - 1)) for own in ids]], "\t"))
        return [row[0] for row in read_conll(path)[0]]

    assert first_column("1", "3.5", "10-12", width=10) == ["1", "3.5", "10-12"]
    for width in (10, 4):
        assert first_column("1-2", "1", "2", "2.1", "3", width=width) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("delimiter", "quote", "gap"),
    [(",", "", ""), (";", "", ""), (",", "", " "), (",", '"', ""), ("\t", '"', "")],
)
def test_a_spreadsheets_export_names_its_delimiter(file, delimiter, quote, gap):
    cells = [[[quote + cell + quote for cell in row] for row in rows] for rows in ROWS]
    path = file(joined(cells, delimiter + gap, blank=2 * delimiter))
    with pytest.raises(ValueError, match=re.escape(f"delimiter={delimiter!r}")):
        read_conll(path)
    assert read_conll(path, delimiter=delimiter) == ROWS


def test_quotes_that_do_not_pair_up_are_tokens(file):
    assert read_conll(file('"\tO\nhi\tO\n'), delimiter="\t") == [[('"', "O"), ("hi", "O")]]
    assert read_conll(file('",",O\n"""",O\n'), delimiter=",") == [[(",", "O"), ('"', "O")]]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_another_encoding(file, encoding):
    path = file(joined(ROWS, " "), encoding)
    with pytest.raises(ValueError, match="encoding="):
        read_conll(path)
    assert read_conll(path, encoding=encoding) == ROWS


def marginals(path, **options):
    nodes, factors = read_factors(path, **options)
    return np.asarray(dalcrf.infer(nodes, factors=factors, entropy=dalcrf.Exact()).nodes)


# P(c = 0 | a, b), and a network of a, b and c as each tool writes it.
GIVEN = np.array([[0.11, 0.12, 0.13], [0.71, 0.82, 0.93]])
TABLE = np.stack([GIVEN, 1 - GIVEN], -1)
WRITERS = {
    "pgmpy": ("1 0\n1 1\n3 0 1 2", TABLE.transpose(2, 1, 0)),
    "pyagrum": ("1 0   # a\n1 1   # b\n3 0 1 2   # c", TABLE.transpose(1, 0, 2)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_another_writers_order_is_named_and_read(file, writer):
    scopes, table = WRITERS[writer]
    path = file(f"BAYES\n3\n2 3 2\n3\n{scopes}\n2 .9 .1\n3 .2 .3 .5\n12 {' '.join(map(str, table.ravel()))}")
    with pytest.raises(ValueError, match=f"order='{writer}'"):
        read_factors(path)
    expected = np.array([0.9, 0.1]) @ GIVEN @ [0.2, 0.3, 0.5]
    assert marginals(path, order=writer)[2, 0] == pytest.approx(expected, abs=1e-6)
    assert marginals(path, order="uai")[2, 0] != pytest.approx(expected, abs=0.003)


def test_pairwise_files_have_the_same_orders(file):
    path = file("BAYES 2 2 2 2 1 0 2 0 1 2 .9 .1 4 .8 .3 .2 .7")
    with pytest.raises(ValueError, match="order='pgmpy'"):
        read_uai(path)
    assert dalcrf.infer(*read_uai(path, order="pgmpy"), entropy=dalcrf.Exact()).nodes[1, 0] == pytest.approx(
        0.75
    )
    assert (
        len(read_uai(file("BAYES 2 2 2 2 1 0 2 0 1 2 .9 .1 4 .8 .3 .9 .7"))[2]) == 1
    )  # Normalised neither way.


def test_pyagrums_markov_tables_follow_their_comments(file):
    path = file("MARKOV\n2 # nbr Nodes\n2 3\n1\n2 0 1\n6 # {0, 1}\n10 20\n11 21\n12 22")
    with pytest.raises(ValueError, match="order='pyagrum'"):
        read_factors(path)
    np.testing.assert_allclose(
        np.exp(read_factors(path, order="pyagrum")[1][0].scores), [[[10, 11, 12], [20, 21, 22]]]
    )


def test_evidence_that_is_switched_off(file, tmp_path):
    (tmp_path / "evidence").write_text("0\n0 1\n")
    assert read_uai(file("MARKOV 1 2 0"), evidence=tmp_path / "evidence")[0].tolist() == [[0, 0]]


def test_absurd_sizes_are_named(file):
    with pytest.raises(ValueError, match="the label count of variable 0"):
        read_uai(file(f"MARKOV 1 {'9' * 400} 0"))
    with pytest.raises(ValueError, match="factor 0 joins 65 nodes"):
        read_factors(file(f"MARKOV 65 {'1 ' * 65} 1 65 {' '.join(map(str, range(65)))} 1 1"))
