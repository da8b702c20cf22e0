"""The probabilities of spans and of labellings, against enumeration."""

import collections
import itertools

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.pipeline import make_pipeline

import dalcrf
from dalcrf import CRFClassifier

BIO = ["O", "B-A", "I-A", "B-B", "I-B"]
IOBES = ["O", "B-A", "I-A", "E-A", "S-A", "S-B"]
BMES = ["B", "M", "E", "S"]
BILOU = ["O", "B-A", "I-A", "L-A", "U-A"]
LISTED = [pair for pair in itertools.product(BIO, BIO) if pair[1] != "B-B" and pair != ("O", "O")]
LENGTHS = [4, 1, 0, 3, 4, 2, 4, 4]


def random_tagger(tags, scale=1.0, **options):
    """Return a tagger, its sentences, their node scores and its table. No two tokens share a feature."""
    rng = np.random.default_rng(len(tags))
    table = (scale * rng.normal(size=(len(tags), len(tags)))).astype(np.float32)
    table[:, 2] += scale  # So that spans are long.
    scores = [(scale * rng.normal(size=(length, len(tags)))).astype(np.float32) for length in LENGTHS]
    sentences = [[[f"{number}/{at}"] for at in range(length)] for number, length in enumerate(LENGTHS)]
    states = {
        (f"{number}/{at}", tags[code]): score
        for number, rows in enumerate(scores)
        for (at, code), score in np.ndenumerate(rows)
    }
    pairs = {(tags[first], tags[second]): score for (first, second), score in np.ndenumerate(table)}
    return CRFClassifier.from_weights(states, pairs, classes=tags, **options), sentences, scores, table


def entities(tags):
    """Read spans with seqeval, in the letters that it knows."""
    tags = [tag[0].translate(str.maketrans("MLU", "IES")) + tag[1:] for tag in tags]
    return [(first, last + 1, name) for name, first, last in get_entities(tags)]


def written(spans, length, scheme):
    """Return the one tagging that a scheme has for these spans."""
    tags = ["O"] * length
    for start, stop, name in spans:
        alone, first, middle, last = {"IOBES": "SBIE", "BMES": "SBME", "BILOU": "UBIL"}.get(scheme, "BBII")
        if scheme == "IOB1" and not (start and tags[start - 1][2:] == name):
            alone = first = "I"
        letters = alone if stop - start == 1 else first + middle * (stop - start - 2) + last
        tags[start:stop] = [f"{letter}-{name}".removesuffix("-_") for letter in letters]
    return tags


def distribution(tags, scores, table, constraints=None, strength=1.0):
    """Map each allowed tagging to its probability."""
    totals = {}
    for codes in map(list, itertools.product(range(len(tags)), repeat=len(scores))):
        tagging = [tags[code] for code in codes]
        if isinstance(constraints, str) and written(entities(tagging), len(codes), constraints) != tagging:
            continue
        if isinstance(constraints, list) and not set(itertools.pairwise(tagging)) <= set(constraints):
            continue
        terms = [*scores[range(len(codes)), codes], *table[codes[:-1], codes[1:]]]
        totals[tuple(tagging)] = np.sum(terms, dtype=float) / strength
    return dict(zip(totals, softmax([*totals.values()]), strict=True))


def assert_spans(spans, tags, probabilities):
    expected = collections.Counter()
    for tagging, probability in probabilities.items():
        expected.update(dict.fromkeys(entities(tagging), probability))
    assert [span[:3] for span in spans] == entities(tags)
    assert [span[3] for span in spans] == pytest.approx([expected[span[:3]] for span in spans], abs=1e-7)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("tags", "scale", "options"),
    [
        *((tags, 1, {}) for tags in (BIO, IOBES, BMES, BILOU)),
        (BIO, 1, {"constraints": "BIO"}),
        (BIO, 1, {"constraints": "IOB1"}),
        (BIO, 1, {"constraints": LISTED}),
        (IOBES, 1, {"constraints": "IOBES"}),
        (BMES, 1, {"constraints": "BMES"}),
        (BILOU, 1, {"constraints": "BILOU"}),
        (BIO, 20, {}),
        (BIO, 2000, {"constraints": "BIO"}),
        (BIO, 1, {"class_weight": {"B-B": 20}}),
        (BIO, 1, {"method": "marginal", "constraints": "BIO"}),
        (BIO, 1, {"entropy": dalcrf.Gini(2.0)}),
    ],
)
def test_a_span_has_the_probability_of_all_taggings_that_mark_it(tags, scale, options):
    crf, sentences, scores, table = random_tagger(tags, scale, **options)
    strength = float(crf.entropy_.strength)
    predicted = crf.predict(sentences)
    few, many = crf.predict_spans(sentences), crf.predict_spans(sentences * 9)  # Many are summed in pieces.
    assert any(few) and crf.predict_spans([]) == [] and crf.predict_spans([[]]) == [[]]
    log_probabilities = crf.score_samples(sentences * 9, [*predicted] * 9)
    for number, rows in enumerate(scores):
        probabilities = distribution(tags, rows, table, crf.constraints, strength)
        assert_spans(few[number], predicted[number], probabilities)
        assert_spans(many[number - len(scores)], predicted[number], probabilities)
        expected = probabilities[tuple(predicted[number])]
        assert np.exp(log_probabilities[number :: len(scores)]) == pytest.approx(expected, abs=1e-7)


def test_spans_are_conditioned_on_known_tags():
    crf, sentences, scores, table = random_tagger(BIO, constraints="BIO")
    known = [[None, None, "I-B", None]]
    scores[0][2, :4] = -np.inf
    (spans,) = crf.predict_spans(sentences[:1], known=known)
    assert_spans(
        spans, crf.predict(sentences[:1], known=known)[0], distribution(BIO, scores[0], table, "BIO")
    )
    with pytest.raises(ValueError, match="No labelling"):
        crf.predict_spans(sentences[:1], known=[["I-B", None, None, None]])


@pytest.mark.parametrize("pairwise", ["full", "potts"])
def test_an_array_has_the_spans_of_the_same_sentence(pairwise):
    rng = np.random.default_rng(0)
    arrays, tags = rng.normal(size=(2, 300, 2)), rng.choice(BIO, (2, 300))
    crf = CRFClassifier(pairwise=pairwise).fit(arrays, tags)
    states = {(str(column), tag): weight for (column, tag), weight in crf.state_features_.items()}
    tagger = CRFClassifier.from_weights(states, crf.transition_features_)
    arrays = [*arrays, arrays[0, :1]]
    sentences = [[{"0": first, "1": second} for first, second in rows.tolist()] for rows in arrays]
    for ours, theirs in zip(crf.predict_spans(arrays), tagger.predict_spans(sentences), strict=True):
        assert [span[:3] for span in ours] == [span[:3] for span in theirs]
        assert [span[3] for span in ours] == pytest.approx([span[3] for span in theirs], abs=1e-5)
    for other in (dalcrf.pad(dalcrf.chain(arrays[2]), nodes=2), dalcrf.Graph(arrays[0], [[0, 2]])):
        with pytest.raises(ValueError, match="example 1 has edges"):
            crf.predict_spans([arrays[0], other])


def test_spans_need_tags():
    with pytest.raises(ValueError, match="Spans need tags.*'NOUN'"):
        CRFClassifier.from_weights({}, {}, classes=["NOUN", "VERB"]).predict_spans([[{}]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("own_edges", [False, True])
def test_the_log_probability_sums_over_what_is_not_known(own_edges):
    options = {"constraints": "BIO", "entropy": dalcrf.Exact(0.5), "ignore_label": "?"}
    crf, sentences, scores, table = random_tagger(BIO, **options)
    labels = [[None, {"I-A", "I-B"}, "?", "O"], ["I-A"], [], [None] * 3, ["O", "I-A", None, None]]
    examples = sentences[:5]
    if own_edges:
        examples = [(tokens, dalcrf.chain_edges(len(tokens))) for tokens in examples]
    probabilities = distribution(BIO, scores[0], table, "BIO", 0.5)
    first = sum(value for tags, value in probabilities.items() if tags[1][0] == "I" and tags[3] == "O")
    expected = [np.log(first), -np.inf, 0, 0, -np.inf]
    np.testing.assert_allclose(crf.score_samples(examples, labels), expected, atol=1e-5)
    assert crf.score_samples([], []).shape == (0,)
    with pytest.raises(ValueError, match="y holds 'B-C'"):
        crf.score_samples(examples[1:2], [["B-C"]])


def test_the_log_probability_is_exact_on_narrow_graphs_and_refuses_wide_ones():
    rng = np.random.default_rng(0)
    triple = dalcrf.factors.Learned([[0, 1, 3]])
    graph = dalcrf.Graph(rng.normal(size=(4, 2)), [[0, 1], [1, 2], [2, 0]], factors=[triple])
    labels = np.array([0, 1, 1, 0])
    crf = CRFClassifier(fit_intercept=False).fit([graph], [labels])
    nodes, pairs = map(np.asarray, dalcrf.scores(crf.model_, graph))

    def total(codes):
        codes = np.array(codes)
        factor = crf.model_.factor_weights[0][0, *codes[[0, 1, 3]]]
        return nodes[range(4), codes].sum() + pairs[range(3), *codes[graph.edges].T].sum() + factor

    expected = total(labels) - logsumexp([*map(total, itertools.product([0, 1], repeat=4))])
    padded = dalcrf.pad(graph, nodes=5)
    np.testing.assert_allclose(
        crf.score_samples([graph, padded], [labels, [*labels, 1]]), expected, atol=1e-5
    )
    assert crf.score_samples([padded]) == pytest.approx(crf.score_samples([graph], crf.predict([graph])))
    wide = dalcrf.Graph(np.ones((60, 2)), np.transpose(np.triu_indices(60, 1)), factors=[triple])
    with pytest.raises(ValueError, match="Example 1 is too wide"):
        crf.score_samples([graph, wide], [labels, [0] * 60])


def test_a_pipeline_scores_the_predicted_labels():
    crf, sentences, *_ = random_tagger(BIO)
    best = [ranked[0][1] for ranked in crf.predict_top_k(sentences, 1)]
    np.testing.assert_allclose(np.exp(make_pipeline(crf).score_samples(iter(sentences))), best, atol=1e-5)
