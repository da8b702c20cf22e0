import gzip
import itertools
import lzma

import numpy as np
import pytest
from scipy.special import logsumexp

from dalcrf.io import read_conll, read_uai

NETWORK = """MARKOV
3
2 3 2
6
1 0
2 0 1
2 1 0
0
1 0
2 2 1

2  0.5 2
6  1 2 3 4 0 6
6  7 8 9 1e1 11 12
1  3
2  5 7
6  1 2 3 4 5 6
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="network.uai"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def test_scores_are_the_log_of_the_product_of_factors(write):
    nodes, pairs, edges = read_uai(write(NETWORK))
    assert edges.tolist() == [[0, 1], [2, 1]]
    for a, b, c in itertools.product(range(3), repeat=3):
        product = 0
        if a < 2 and c < 2:
            product = (
                3 * [0.5 * 5, 2 * 7][a] * [1, 2, 3, 4, 0, 6][3 * a + b] * (7 + 2 * b + a) * (1 + 3 * c + b)
            )
        score = nodes[0, a] + nodes[1, b] + nodes[2, c] + pairs[0, a, b] + pairs[1, c, b]
        assert np.exp(score) == pytest.approx(product)
    assert np.isneginf(nodes[[0, 2], 2]).all() and np.isneginf(pairs[:, 2]).all()


def test_entries_beyond_float64_keep_their_logs(write):
    (nodes,), *_ = read_uai(write("MARKOV 1 6 1 1 0 6  1e-400 3E+400 7e-324 0.0 -0 0e-400"))
    expected = [-400 * np.log(10), np.log(3) + 400 * np.log(10), np.log(7) - 324 * np.log(10), *[-np.inf] * 3]
    np.testing.assert_allclose(nodes, expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("name", "pack"), [("a.LG", bytes), ("a.lg.gz", gzip.compress), ("a.LG.xz", lzma.compress)]
)
def test_a_file_of_logarithms_holds_the_scores_themselves(write, name, pack):
    nodes, pairs, _ = read_uai(write(pack(b"MARKOV 2 2 2 2 2 0 1 1 0  4 1 0 0 1  2 -inf -800"), name))
    assert pairs.tolist() == [[[1, 0], [0, 1]]] and nodes.tolist() == [[-np.inf, -800], [0, 0]]
    for word, message in [(b"nan", "finite or -inf"), (b"inf", "finite or -inf"), (b"0,5", "not a number")]:
        with pytest.raises(ValueError, match=f"line 2: .*{message}"):
            read_uai(write(pack(b"MARKOV 1 1 1 1 0\n1 " + word), name))


@pytest.mark.parametrize(("suffix", "pack"), [("gz", gzip.compress), ("xz", lzma.compress)])
def test_compressed_files_are_unpacked(write, suffix, pack):
    packed, name = pack(NETWORK.encode()), f"network.uai.{suffix}"
    read = read_uai(write(packed, name), evidence=write(pack(b"1 0 1"), f"evid.{suffix}"))
    np.testing.assert_equal(read, read_uai(write(NETWORK), evidence={0: 1}))
    for damaged in (packed[:-9], packed[:30] + bytes(9) + packed[39:], NETWORK):
        with pytest.raises(ValueError, match="cut off, damaged, or not compressed"):
            read_uai(write(damaged, name))


def test_comments_are_passed_over(write):
    text = "c 3 variables\n" + NETWORK.replace("\n\n", " # scopes 1 2\n  c\tthe tables\n") + "c end"
    read = read_uai(write(text), evidence=write("c one sample\n1 0 1", "evid"))
    np.testing.assert_equal(read, read_uai(write(NETWORK), evidence={0: 1}))


def test_a_bayesian_network_gives_its_joint_probabilities(write):
    nodes, (pair,), edges = read_uai(write("BAYES 2  2 2  2  1 1  2 1 0  2 .2 .8  4 .9 .1 .3 .7"))
    assert edges.tolist() == [[1, 0]]
    np.testing.assert_allclose(np.exp(nodes[1][:, None] + pair + nodes[0]), [[0.18, 0.02], [0.24, 0.56]])


def test_a_network_may_have_no_factors(write):
    assert [part.shape for part in read_uai(write("MARKOV 1 4 0"))] == [(1, 4), (0, 4, 4), (0, 2)]


@pytest.mark.parametrize(
    ("old", "new"), [("\n", "\r\n"), ("\n", "\r"), ("\n", " \n\n"), (" ", "\t "), ("M", "\ufeffM")]
)
def test_line_ends_and_spacing_do_not_matter(write, old, new):
    np.testing.assert_equal(read_uai(write(NETWORK.replace(old, new))), read_uai(write(NETWORK)))


@pytest.mark.parametrize("evidence", [{0: 1, 1: 0}, "2 0 1 1 0", "2\n0 1\n1 0\n", "1\r\n2 0 1 1 0\r\n\r\n"])
def test_evidence_forbids_the_other_values(write, evidence):
    expected = read_uai(write(NETWORK))[0]
    expected[0, 0] = expected[1, 1:] = -np.inf
    evidence = write(evidence, "evid") if isinstance(evidence, str) else evidence
    np.testing.assert_array_equal(read_uai(write(NETWORK), evidence=evidence)[0], expected)


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ("2\n1 0 1\n1 1 0\n", "2 samples"),
        ("2\n0\n1 1 0\n", "2 samples"),
        ("2 0 1 1", "cut off or holds several samples"),
        ("2 0 1", "cut off"),
        ("", "cut off"),
        ("1 0 1 1 0", "unexpected '1'"),
        ("2 0 1 0 0", "variable 0 is set to both 1 and 0"),
        ({-1: 0}, "variable -1, outside 0 to 2"),
        ({0: 2}, "variable 0 to 2, outside 0 to 1"),
    ],
)
def test_bad_evidence_names_its_cause(write, evidence, message):
    with pytest.raises(ValueError, match=message):
        read_uai(write(NETWORK), evidence=write(evidence, "evid") if isinstance(evidence, str) else evidence)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MARKOV", "FG", "MARKOV or BAYES, not 'FG'"),
        ("0.5", "-1e-400", "holds -1e-400; entries must be finite and not negative"),
        ("2  0.5", "c a comment\n2  inf", "line 13: table 0 holds inf"),
        ("2 2 1\n", "3 2 1 0\n", "line 10: factor 5 joins 3 variables"),
        ("2 2 1\n", "2 1 1\n", r"factor 5 needs different variables .* \[1, 1\]"),
        ("2 2 1\n", "2 3 1\n", r"from 0 to 2, but has \[3, 1\]"),
        ("2 3 2\n", "2 0 2\n", "label count of variable 1 must be an integer of at least 1"),
        ("0.5", "0,5", "line 12: table 0 holds '0,5', not a number"),
        ("0.5", "-0.5", "holds -0.5; entries must be finite and not negative"),
        ("0.5", "nan", "holds nan"),
        ("2  5 7", "3  5 7 1", "table 4 has 3 entries, but its variables need 2"),
        ("4 5 6\n", "4 5 6\n7", "line 18: unexpected '7'"),
    ],
)
def test_bad_files_name_their_cause(write, old, new, message):
    with pytest.raises(ValueError, match=message):
        read_uai(write(NETWORK.replace(old, new)))


def test_a_file_cut_off_at_any_word_says_so(write):
    words = NETWORK.split()
    for length in range(len(words)):
        with pytest.raises(ValueError, match="cut off"):
            read_uai(write(" ".join(words[:length])))


def test_other_encodings_are_refused(write):
    with pytest.raises(ValueError, match="not UTF-8"):
        read_uai(write(NETWORK.encode("utf-16")))


def test_huge_tables_are_refused_before_allocating(write):
    with pytest.raises(MemoryError, match="10,000,000 labels"):
        read_uai(write("MARKOV 2 10000000 2 1 2 0 1"))


def test_competition_networks_have_their_published_sizes(data):
    for name, variables, labels, edges in [
        ("Segmentation_11", 228, 2, 617),
        ("ObjectDetection_12", 60, 16, 150),
    ]:
        path = data / "uai" / f"{name}.uai"
        shapes = [part.shape for part in read_uai(path, evidence=f"{path}.evid")]
        assert shapes == [(variables, labels), (edges, labels, labels), (edges, 2)]


def test_elimination_gives_a_grids_published_partition_function(data):
    nodes, pairs, edges = read_uai(data / "uai" / "Grids_12.uai")
    # The table has an axis for each of the last 11 nodes, the newest last.
    table = np.zeros((1,) * 11)
    for node in range(100):
        table = logsumexp(table, axis=0)[..., None] + nodes[node]
        for edge in np.flatnonzero(edges.max(axis=1) == node):
            shape = np.ones(11, int)
            shape[edges[edge] - node - 1] = 2
            table = table + (pairs[edge] if edges[edge, 1] == node else pairs[edge].T).reshape(shape)
    assert logsumexp(table) / np.log(10) == pytest.approx(303.086, abs=1e-3)


COLUMNS = "-DOCSTART- -X- O\n\n# # O\n10\u00a0000 CD O\n\n\nin IN O\nZürich NNP B-LOC\n"
SENTENCES = [[("#", "#", "O"), ("10\u00a0000", "CD", "O")], [("in", "IN", "O"), ("Zürich", "NNP", "B-LOC")]]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        (" ", "\t"),
        (" ", " \t"),
        (" ", "   "),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", "\t\n"),
        ("-DOC", "\ufeff-DOC"),
        ("LOC\n", "LOC"),
        ("\n\n\n", "\n-DOCSTART-\n"),
    ],
)
def test_columns_are_read_however_they_were_saved(write, old, new):
    assert read_conll(write(COLUMNS.replace(old, new))) == SENTENCES


def test_conllu_keeps_its_words_alone(write):
    rows = [
        (number, form, *"________") for number, form in [("1-2", "du"), ("1", "de"), ("2", "#"), ("2.1", "_")]
    ]
    rows.append(("3", "New York", *"________"))
    text = "# text = du\tNew York\n" + "\n".join(map("\t".join, rows)) + "\n\n"
    assert read_conll(write(gzip.compress(2 * text.encode()), "a.gz")) == [[rows[1], rows[2], rows[4]]] * 2
    assert read_conll(write("")) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (COLUMNS.replace("in IN O", "in O"), "line 7: 'in O' has 2 columns, but line 3 has 3. Spaces"),
        ("a\tO\nb\t\n", "line 2: 'b' has 1 columns.*Tabs"),
        (COLUMNS.replace("\u00a0", "").encode("cp1252"), "line 8: this is not UTF-8"),
        (COLUMNS.encode("utf-16"), "line 1: this is not UTF-8"),
    ],
)
def test_bad_columns_name_their_line(write, text, message):
    with pytest.raises(ValueError, match=message):
        read_conll(write(text))


@pytest.mark.parametrize(
    ("name", "sentences", "tokens", "columns"),
    [
        ("conll2000/test.txt.gz", 2012, 47377, 3),
        ("ud_english_ewt/en_ewt-ud-dev.conllu.gz", 2001, 25147, 10),
        ("wnut17/wnut17train.conll.gz", 3394, 62730, 2),
        ("wnut17/emerging.test.annotated.gz", 1287, 23394, 2),
    ],
)
def test_corpora_have_their_published_sizes(data, name, sentences, tokens, columns):
    read = read_conll(data / name)
    assert (len(read), sum(map(len, read)), len(read[0][0])) == (sentences, tokens, columns)
