"""CRFClassifier. Most cases have two classes, one feature and at most 32 nodes, so as to compile once."""

import copy
import enum
import itertools
import pickle
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

import dalcrf
from dalcrf import CRFClassifier, Graph, chain

FEATURES = [[-2.0, -1.0, 1.0, 2.0], [1.5, 0.5, -1.5], [-1.0, -2.0, 2.0], [2.0, 1.0, -1.0, -0.5]]
CHAINS = [chain(np.c_[row]) for row in FEATURES]
CODES = [(np.array(row) > 0).astype(int) for row in FEATURES]

TEXT = ["in new york", "york is in new york", "in york", "new york is"]
TAGS = [line.split() for line in ("O B-X I-X", "B-X O O B-X I-X", "O B-X", "B-X I-X O")]


class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


def named(first, second):
    return [[(first, second)[code] for code in codes] for codes in CODES]


def lists(arrays):
    return [array.tolist() for array in arrays]


def words(*lines):
    return [[{"word": word} for word in line.split()] for line in lines]


def assert_same_weights(model, other, atol=1e-5):
    np.testing.assert_allclose(model.node_weights, other.node_weights, atol=atol)
    np.testing.assert_allclose(model.edge_weights, other.edge_weights, atol=atol)


def start_of(estimator, *arguments, **options):
    """Return the model from which a fit would start, and leave the estimator as it is."""
    with warnings.catch_warnings(action="ignore", category=dalcrf.ConvergenceWarning):
        return copy.copy(estimator).set_params(max_epochs=0).fit(*arguments, **options).model_


@pytest.fixture(scope="module")
def crf():
    return CRFClassifier().fit(CHAINS, named("a", "b"))


@pytest.fixture(scope="module")
def tagger():
    return CRFClassifier(constraints="BIO").fit(words(*TEXT), TAGS)


def test_it_is_fit_on_the_union_with_a_constant_feature():
    options = {"regularization": 0.5, "entropy": dalcrf.Gini(2.0), "pairwise": "potts", "margin": 1.0}
    union = dalcrf.batch(chain(np.c_[row, np.ones(len(row))]) for row in FEATURES)
    result = dalcrf.fit(union, np.concatenate(CODES), tolerance=1e-2, **options)
    crf = CRFClassifier(tolerance=1e-2, **options).fit(CHAINS, CODES)
    assert_same_weights(crf.model_, result.model)
    kept = crf.certificate_
    assert kept.converged and kept.epochs == result.epochs
    np.testing.assert_allclose([kept.primal, kept.dual, kept.gap], [result.primal, result.dual, result.gap])
    np.testing.assert_allclose(kept.history["gap"], result.history["gap"])
    np.testing.assert_allclose(
        np.concatenate(crf.predict_proba(CHAINS)), dalcrf.marginals(result.model, union), atol=1e-2
    )


def test_the_intercept_moves_the_boundary():
    shifted = [chain(np.c_[row] + 10) for row in FEATURES]
    assert CRFClassifier(regularization=0.01, tolerance=0.1).fit(shifted, CODES).score(shifted, CODES) == 1
    plain = CRFClassifier(fit_intercept=False).fit(CHAINS, CODES)
    assert plain.model_.node_weights.shape == (1, 1, 2) and plain.score(CHAINS, CODES) == 1


@pytest.mark.parametrize(
    "classes",
    [(7, 500), ("a", "bb"), (False, True), (0.5, 1.5), (("a", 1), ("b", 2)), (1, "one"), tuple(Side)],
    ids=str,
)
def test_labels_come_back_in_kind(classes):
    crf = CRFClassifier().fit(CHAINS, named(*classes))
    predicted = lists(crf.predict(CHAINS))
    assert predicted == named(*classes) and set(crf.classes_.tolist()) == set(classes)
    assert [type(label) for label in predicted[0][1:3]] == [type(label) for label in classes]


def test_narrow_integers_keep_their_type_and_do_not_overflow():
    labels = np.arange(26, dtype=np.int8)
    graph = chain(np.eye(26))
    (predicted,) = CRFClassifier(tolerance=0.1).fit([graph], [labels]).predict([graph])
    assert predicted.dtype == np.int8 and predicted.tolist() == labels.tolist()


def test_one_class_asks_for_two():
    with pytest.raises(ValueError, match="at least two classes.*negative"):
        CRFClassifier().fit(CHAINS, named("a", "a"))


@pytest.mark.parametrize(("void", "ignore"), [(-1, None), (-100, None), (None, None), (np.nan, None), (9, 9)])
def test_a_void_label_masks_its_node(void, ignore):
    crf = CRFClassifier(
        ignore_label=ignore, latent=void == ignore == 9, classes=[0, 1] if void == -1 else None
    )
    crf.fit(CHAINS, [[0, 0, 1, void], *CODES[1:]])
    shorter = CRFClassifier().fit([chain(np.c_[FEATURES[0][:3]]), *CHAINS[1:]], [[0, 0, 1], *CODES[1:]])
    assert crf.classes_.tolist() == [0, 1]
    # Both fits stop within 1e-3 of the optimum.
    assert crf.certificate_.primal == pytest.approx(shorter.certificate_.primal, rel=2e-3)
    assert crf.score(CHAINS[:1], [[0, 1, void, void]]) == 0.5


def test_a_number_among_text_labels_is_still_void():
    for first in (["a", "a", "b", -100], np.array(["a", "a", "b", -100])):
        crf = CRFClassifier(ignore_label=-100).fit(CHAINS, [first, *named("a", "b")[1:]])
        assert crf.classes_.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("labels", "odd"),
    [
        (np.array([0, 0, 1, 255], np.uint8), 255),
        (np.array(["a", "a", "b", -100]), "-100"),
        (np.array(["a", "a", "b", np.nan]), "nan"),
    ],
)
def test_a_label_that_may_mark_void_is_refused_until_an_argument_says_which(labels, odd):
    classes = labels[1:].tolist()
    crf = CRFClassifier(ignore_label=odd).fit(CHAINS[:1], [labels])
    assert crf.classes_.tolist() == classes[:2] and crf.score(CHAINS[:1], [labels]) == 1
    for call in (crf.set_params(ignore_label=None).fit, crf.score):
        with pytest.raises(ValueError, match=f"ignore_label={odd!r}.*classes="):
            call(CHAINS[:1], [labels])
    crf.set_params(classes=classes).fit(CHAINS[:1], [labels])
    assert crf.classes_.tolist() == classes and crf.score(CHAINS[:1], [labels]) >= 0.5


def test_labels_that_differ_in_space_alone_are_refused_with_both_spellings(crf):
    labels = [["a", "a", "b", "b\r"]]
    for call in (CRFClassifier().fit, CRFClassifier(classes=["a", "b"]).fit, crf.score):
        with pytest.raises(ValueError, match=r"(?=.*'b')(?=.*'b\\r').*space"):
            call(CHAINS[:1], labels)
    assert len(CRFClassifier(classes=["a", "b", "b\r"]).fit(CHAINS[:1], labels).classes_) == 3


def test_a_node_has_no_list_of_labels():
    with pytest.raises(TypeError, match="A node has one label"):
        CRFClassifier().fit(CHAINS[1:2], [[["a"], ["a", "b"], []]])


def test_empty_and_lone_examples_work(crf):
    odd = [chain([]), chain([[2.0]]), Graph([[-2.0], [2.0]], [])]
    assert lists(crf.predict(odd)) == [[], ["b"], ["a", "b"]]
    assert [table.shape for table in crf.predict_proba(odd)] == [(0, 2), (1, 2), (2, 2)]
    assert lists(crf.predict(odd[:1])) == [[]] and len(crf.predict([])) == 0
    assert_same_weights(CRFClassifier().fit([odd[0], *CHAINS], [[], *CODES]).model_, crf.model_)


@pytest.mark.parametrize("method", ["map", "marginal"])
def test_padding_is_never_given_a_class(method):
    padded = dalcrf.pad(CHAINS[1], nodes=4, edges=5)
    for classes, void in ((("a", "b"), None), ((3, 4), -1)):
        labels = [*named(*classes), [*named(*classes)[1], "padding"]]
        crf = CRFClassifier(method=method).fit([*CHAINS, padded], labels)
        assert lists(crf.predict([padded])) == [[*named(*classes)[1], void]]


def test_class_weights_offset_a_rare_class():
    graph, labels = [Graph(np.ones((10, 1)), [])], [["common"] * 9 + ["rare"]]

    def rare(sample_weight=None, **options):
        crf = CRFClassifier(regularization=0.1, **options).fit(graph, labels, sample_weight=sample_weight)
        return crf.predict_proba(graph)[0][0, 1]

    assert rare() == pytest.approx(0.1, abs=0.03)
    assert rare(class_weight={"common": 1, "rare": 1}) == rare(sample_weight=[1.0]) == rare()
    assert rare(class_weight={"rare": 9}) == pytest.approx(0.5, abs=0.03)
    assert rare(class_weight="balanced") == pytest.approx(0.5, abs=0.03)
    assert rare(sample_weight=[[1] * 9 + [9]]) == pytest.approx(0.5, abs=0.03)


def test_an_example_of_weight_two_counts_twice(crf):
    weighted = CRFClassifier().fit(CHAINS, CODES, sample_weight=[2, 1, 1, 1])
    repeated = CRFClassifier().fit([CHAINS[0], *CHAINS], [CODES[0], *CODES])
    assert weighted.certificate_.primal == pytest.approx(repeated.certificate_.primal, rel=2e-3)
    wrong = [["b", "b", "a", "a"], ["b", "b", "a"]]
    assert crf.score(CHAINS[:2], wrong, sample_weight=[1, 4]) == 12 / 16


def test_known_labels_are_held(crf):
    known = [["b", None, None, None]]
    assert crf.predict(CHAINS[:1], known=known)[0][[0, 3]].tolist() == ["b", "b"]
    np.testing.assert_allclose(crf.predict_proba(CHAINS[:1], known=known)[0][0], [0, 1], atol=1e-6)
    with pytest.raises(ValueError, match="known holds 'c'"):
        crf.predict(CHAINS[:1], known=[["c", None, None, None]])


def test_allowed_pairs_give_the_best_allowed_labelling(crf):
    allowed = [("a", "a"), ("a", "b"), ("b", "b")]
    ruled = pickle.loads(pickle.dumps(crf)).set_params(constraints=allowed)
    for row, predicted in zip(FEATURES, ruled.predict(CHAINS), strict=True):
        nodes, edges = map(np.asarray, dalcrf.scores(crf.model_, chain(np.c_[row, np.ones(len(row))])))
        totals = {
            y: nodes[range(len(y)), y].sum() + edges[range(len(y) - 1), y[:-1], y[1:]].sum()
            for y in itertools.combinations_with_replacement((0, 1), len(row))
        }
        assert predicted.tolist() == ["ab"[code] for code in max(totals, key=totals.get)]
    with pytest.warns(dalcrf.ConvergenceWarning), pytest.raises(ValueError, match="No labelling"):
        ruled.predict(CHAINS[1:2], known=[["b", None, "a"]])
    with pytest.raises(ValueError, match="break the constraints in 2 places"):
        ruled.fit(CHAINS, named("a", "b"))


def test_bio_forbids_inside_tags_at_the_start_and_after_outside(tagger):
    eager = pickle.loads(pickle.dumps(tagger))
    weights = np.array(eager.model_.node_weights)
    weights[0, -1, eager.classes_.tolist().index("I-X")] += 10
    eager.model_ = eager.model_.replace(node_weights=weights)
    sentences, known = words("york york", "in york"), [[None, None], ["O", None]]
    assert lists(eager.predict(sentences, known=known)) == [["B-X", "I-X"], ["O", "B-X"]]
    assert [table[0, 1] for table in eager.predict_proba(sentences, known=known)] == [0, 0]
    eager.set_params(constraints=None)
    assert lists(eager.predict(sentences, known=known)) == [["I-X", "I-X"], ["O", "I-X"]]


def test_unseen_features_are_ignored(tagger):
    assert lists(tagger.predict(words(*TEXT))) == TAGS
    noisy = [[token | {"new": 3.0, "other": "x"} for token in sentence] for sentence in words(*TEXT)]
    for first, second in zip(tagger.predict_proba(noisy), tagger.predict_proba(words(*TEXT)), strict=True):
        np.testing.assert_array_equal(first, second)
    assert [len(tags) for tags in tagger.predict([[], [{}], *words("unheard of")])] == [0, 1, 2]
    assert set(tagger.vocabulary_) == {"word=in", "word=is", "word=new", "word=york"}


@pytest.mark.parametrize(
    ("token", "name"),
    [
        (lambda word: {word: True}, "in"),
        (lambda word: {word: np.True_}, "in"),
        (lambda word: {"word": [word]}, "word=in"),
        (lambda word: {"this": {"word": {word: 1.0}}}, "this:word:in"),
        (lambda word: [word], "in"),
    ],
)
def test_tokens_take_the_forms_of_sklearn_crfsuite(tagger, token, name):
    crf = CRFClassifier().fit([[token(word) for word in line.split()] for line in TEXT], TAGS)
    assert crf.vocabulary_[name] == 0
    assert_same_weights(crf.model_, tagger.model_)


def test_sparse_features_give_the_dense_fit(tagger):
    dense = [np.eye(4)[[tagger.vocabulary_[f"word={word}"] for word in line.split()]] for line in TEXT]
    sparse = CRFClassifier().fit([chain(scipy.sparse.csr_array(rows)) for rows in dense], TAGS)
    assert_same_weights(sparse.model_, tagger.model_)
    primal = CRFClassifier().fit([*map(chain, dense)], TAGS).certificate_.primal
    assert primal == pytest.approx(sparse.certificate_.primal, rel=2e-3)


def test_a_million_sparse_columns_need_no_dense_copy(monkeypatch):
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "0.5")
    graph = chain(
        scipy.sparse.csr_array((np.ones(1000), (range(1000), range(0, 10**6, 1000))), (1000, 10**6))
    )
    labels = np.arange(1000) // 3 % 2
    crf = CRFClassifier(regularization=0.1, tolerance=0.1).fit([graph], [labels])
    assert crf.score([graph], [labels]) == 1


def test_labels_of_a_grid_go_in_and_come_back_as_an_image():
    image = np.array([[0, 1, 5, 6], [1, 0, 6, 5], [0, 5, 5, 6]], np.uint8)
    truth = np.where(image > 3, 20, 10).astype(np.uint8)
    mask = truth.copy()
    mask[0, 0] = 255
    grids = [dalcrf.grid(image)]
    crf = CRFClassifier(ignore_label=255, regularization=0.1).fit(grids, [Image.fromarray(mask)])
    (predicted,) = crf.predict([dalcrf.grid(image.astype(float))])
    assert predicted.dtype == np.uint8 and predicted.tolist() == truth.tolist()
    assert crf.predict_proba(grids)[0].shape == (3, 4, 2)
    assert crf.score(grids, [mask]) == crf.score(grids, [mask.ravel()]) == 1
    assert dalcrf.metrics.mean_iou_scorer(crf, grids, [mask]) == 1
    assert_same_weights(clone(crf).fit(grids, [mask.ravel()]).model_, crf.model_)
    with pytest.raises(ValueError, match=r"shape \[4, 3\].*\[12\] or \[3, 4\]"):
        crf.fit(grids, [mask.T])


def test_regions_learn_their_commonest_label_and_are_scored_by_pixel():
    segments = np.array([[0, 0, 0, 1], [2, 2, 3, 3]])
    regions = [dalcrf.image.region_graph(segments / 3, segments, features=[[-2.0], [-1.0], [1.0], [2.0]])]
    mask = [["sky", "sky", "sea", "sky"], ["sea", "?", "sea", "sea"]]
    crf = CRFClassifier(ignore_label="?").fit(regions, [mask], sample_weight=[np.ones((2, 4))])
    assert lists(crf.predict(regions)) == [[["sky"] * 4, ["sea"] * 4]]
    assert crf.score(regions, [mask]) == 6 / 7
    assert_same_weights(clone(crf).fit(regions, [["sky", "sky", "sea", "sea"]]).model_, crf.model_)


def test_large_sets_are_predicted_in_chunks(crf, monkeypatch):
    whole = lists(crf.predict(CHAINS))
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "2e-5")
    with pytest.raises(MemoryError):
        dalcrf.predict(crf.model_, dalcrf.batch([chain(np.ones((4, 2)))] * 200))
    assert lists(crf.predict(CHAINS * 50)) == whole * 50
    known = [[None] * len(row) for row in FEATURES * 50]
    known[-1][0] = "a"
    assert lists(crf.predict(CHAINS * 50, known=known))[-1][0] == "a" != whole[-1][0]


def test_what_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "16")
    whole_tables = CRFClassifier(entropy=dalcrf.Shannon(), max_epochs=0)
    with pytest.raises(MemoryError, match=r"needs about 4\d\d.*GB.*16.00 GB.*DALCRF_MEMORY_LIMIT_GB"):
        whole_tables.fit([chain(np.ones((100_000, 1)))], [np.arange(100_000) % 1000])
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "2")
    with pytest.raises(MemoryError, match=r"needs about \d\.\d\d GB.*2.00 GB"):
        CRFClassifier(max_epochs=0).fit([chain(np.ones((100_000, 1)))], [np.arange(100_000) % 1000])


def test_running_out_of_epochs_warns_and_shows():
    with pytest.warns(dalcrf.ConvergenceWarning, match="max_epochs"):
        crf = CRFClassifier(max_epochs=1, tolerance=1e-6).fit(CHAINS, CODES)
    assert crf.certificate_.status == "out of epochs" and not crf.certificate_.converged


def test_it_clones_pickles_and_searches(crf):
    assert lists(pickle.loads(pickle.dumps(crf)).predict(CHAINS)) == named("a", "b")
    with pytest.raises(NotFittedError):
        clone(crf).predict(CHAINS)
    shifted, grid = [chain(np.c_[row] + 3) for row in FEATURES], {"regularization": [1e3, 0.1]}
    for scoring in (None, dalcrf.metrics.token_accuracy_scorer):
        search = GridSearchCV(crf, grid, cv=2, scoring=scoring, error_score="raise")
        assert search.fit(shifted, named("a", "b")).best_params_ == {"regularization": 0.1}


def test_reprs_are_short(crf):
    assert repr(crf) == "CRFClassifier()"
    assert repr(CRFClassifier(entropy=dalcrf.Shannon(2.0))) == "CRFClassifier(entropy=Shannon(strength=2.0))"
    assert (
        repr(crf.certificate_).startswith("Certificate(converged after") and len(repr(crf.certificate_)) < 99
    )


@pytest.mark.parametrize(
    ("examples", "error", "message"),
    [
        ([CHAINS[0], chain([[1.0], [np.nan]])], ValueError, "node 1 of example 1"),
        ([chain(np.ones((2, 3)))], ValueError, "3 node features, but training had 1"),
        ([chain(np.ones((2, 1)), edge_types=[2])], ValueError, "type 2, but the model has 1"),
        (CHAINS[0], TypeError, "Put it in a list"),
        (np.ones((2, 1)), TypeError, "Put one array in a list"),
        ([np.ones((2, 1, 1))], TypeError, "dalcrf.grid"),
        (words("a b")[0], TypeError, "Example 0 is a dict.* Put one sentence in a list"),
        ([["in", "york"]], TypeError, "Example 0 is a list that holds 'in'.* Write a word as"),
        (words("a b"), TypeError, "fitted on graphs"),
        ([CHAINS[0], *words("a b")], TypeError, "mix"),
    ],
)
def test_predict_names_what_is_wrong(crf, examples, error, message):
    with pytest.raises(error, match=message):
        crf.predict(examples)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"y": CODES[:3]}, "3 entries, but there are 4 examples"),
        ({}, {"y": [CODES[1]] * 4}, r"y\[0\] has shape \[3\].*\[4\]"),
        ({}, {"X": [chain([[np.nan], [1]])], "y": [[0, 1]]}, "node 0 of example 0"),
        ({}, {"X": [[{"x": 1}, {"x": None}]], "y": [[0, 1]]}, "node 1 of example 0"),
        ({}, {"sample_weight": [1, -1, 1, 1]}, "example 1 has -1"),
        ({}, {"sample_weight": [0, 0, 0, 0]}, "weight above 0"),
        ({"class_weight": {"1": 2}}, {}, r"holds '1', but the classes are \[0, 1\]"),
        ({"class_weight": {0: 1, 1: 2, 2: 3}}, {}, "class_weight holds 2"),
        ({}, {"y": [[0, 1, {0, 2}, 1], *CODES[1:]]}, "y holds 2, but the classes"),
        ({}, {"y": [*CODES[:3], [0, 1, set(), 1]]}, "Example 3 has an empty set"),
        ({"class_weight": {1: -2}}, {}, "0 or more"),
        ({"class_weight": "even"}, {}, "'balanced'"),
        ({"constraints": "BIO"}, {}, "needs tags"),
        ({"constraints": "IOB"}, {}, "allowed pairs"),
        ({"constraints": [(0, 0), (0, "1")]}, {}, "constraints holds '1'"),
        ({"constraints": []}, {}, "allows no pair"),
        ({"constraints": "BIO"}, {"y": named("B-X", "I-X ")}, "no space.*'I-X '"),
        ({"constraints": "BILOU"}, {"y": named("O", "E-X")}, "'L-NP', 'U-NP', .* but got 'E-X'"),
        ({"classes": [0, 2]}, {}, r"holds 1, but the classes are \[0, 2\]"),
        ({"classes": [0, 1, 0]}, {}, "each once"),
        ({"classes": [None, 0, 1]}, {}, "holds None, which means"),
        ({"min_count": 2}, {}, "no names"),
        ({"min_count": 0}, {}, "min_count must be"),
        ({"method": "best"}, {}, "'map' or 'marginal'"),
        ({"regularization": 0}, {}, "regularization"),
        ({"l1": -1}, {}, "l1"),
    ],
)
def test_fit_names_what_is_wrong(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        CRFClassifier(**options).fit(**{"X": CHAINS, "y": CODES} | arguments)


def test_labels_of_another_type_are_not_scored_as_wrong(crf):
    assert crf.score(CHAINS[:1], [["a", "a", "b", "unseen"]]) == 0.75
    with pytest.raises(ValueError, match="nothing to score"):
        crf.score(CHAINS, CODES)


@pytest.mark.parametrize("regularization", [1e-3, 1e3])
def test_separable_data_converges(regularization):
    certificate = CRFClassifier(regularization=regularization).fit(CHAINS, CODES).certificate_
    assert certificate.converged and certificate.gap <= 1e-3 * certificate.primal


def test_containers_of_any_kind_give_the_fit_of_lists(tagger):
    pd = pytest.importorskip("pandas")
    forms = [
        ((iter(sentence) for sentence in words(*TEXT)), map(iter, TAGS)),
        (pd.Series(words(*TEXT), index=[3, 2, 1, 0]), pd.Series(TAGS, index=[3, 2, 1, 0])),
        (map(pd.Series, words(*TEXT)), [pd.Series(tags, dtype="category") for tags in TAGS]),
        ([[{b"word": word.encode()} for word in line.split()] for line in TEXT], TAGS),
    ]
    for sentences, tags in forms:
        crf = CRFClassifier().fit(sentences, tags)
        assert crf.vocabulary_ == tagger.vocabulary_
        assert_same_weights(crf.model_, tagger.model_)


def test_item_sequences_and_dicts_can_take_each_others_place(tagger):
    sequences = [*map(pytest.importorskip("pycrfsuite").ItemSequence, words(*TEXT))]
    crf = CRFClassifier(constraints="BIO").fit(sequences, TAGS)
    assert_same_weights(crf.model_, tagger.model_)
    assert lists(crf.predict(words(*TEXT))) == lists(tagger.predict(sequences)) == TAGS


def test_missing_labels_of_pandas_and_masked_arrays_are_void():
    pd = pytest.importorskip("pandas")
    expected = CRFClassifier().fit(CHAINS, [[0, 0, 1, None], *CODES[1:]])
    for first in (pd.Series([0, 0, 1, None], dtype="Int64"), np.ma.masked_equal([0, 0, 1, 9], 9)):
        crf = CRFClassifier().fit(CHAINS, [first, *CODES[1:]])
        assert repr(crf.classes_.tolist()) == "[0, 1]" and crf.score(CHAINS[:1], [first]) == 1
        assert_same_weights(crf.model_, expected.model_)
    text = pd.Series(["a", "a", "b", None], dtype="string")
    assert CRFClassifier().fit(CHAINS[:1], [text], sample_weight=[1]).classes_.tolist() == ["a", "b"]


def test_signed_labels_are_refused_until_they_are_recoded_or_ignored():
    fitted = CRFClassifier().fit(CHAINS, CODES)
    for call in (CRFClassifier().fit, fitted.score):
        with pytest.raises(ValueError, match=r"classes=\[-1, 1\].*ignore_label=-1"):
            call(CHAINS, named(-1, 1))
    assert fitted.set_params(ignore_label=-1).score(CHAINS, named(-1, 1)) == 1
    assert CRFClassifier(classes=[0, 1]).fit(CHAINS, named(None, 1)).certificate_.converged


def test_tokens_on_a_graph_are_the_graph_of_their_features(tagger):
    edges = [[[1, 0], [1, 2]], [[1, 0], [1, 2], [2, 4], [4, 3]], np.array([[0, 1]]), [(0, 1), (1, 2), (2, 0)]]
    rows = [np.eye(4)[[tagger.vocabulary_[f"word={word}"] for word in line.split()]] for line in TEXT]
    graphs = [Graph(scipy.sparse.csr_array(x), own) for x, own in zip(rows, edges, strict=True)]
    pairs = list(zip(words(*TEXT), edges, strict=True))
    crf, expected = CRFClassifier().fit(pairs, TAGS), CRFClassifier().fit(graphs, TAGS)
    assert_same_weights(crf.model_, expected.model_)
    assert not np.allclose(crf.model_.edge_weights, tagger.model_.edge_weights, atol=0.05)
    assert lists(crf.predict(pairs[:3])) == lists(expected.predict(graphs[:3]))
    odd = [([], []), (words("in")[0], []), words("in york")[0], (["word=in"], ["word=york"])]
    assert lists(tagger.predict(odd)) == [[], ["O"], ["O", "B-X"], ["O", "B-X"]]
    with pytest.raises(ValueError, match=r"Example 1 .* Edge 0, \(0, 2\), names a node outside"):
        crf.predict([pairs[0], (words("in york")[0], [[0, 2]])])


def test_classes_fix_the_order_and_may_be_unseen(crf):
    turned = CRFClassifier(classes=["b", "a"]).fit(CHAINS, named("a", "b"))
    assert turned.classes_.tolist() == ["b", "a"] and lists(turned.predict(CHAINS)) == named("a", "b")
    np.testing.assert_allclose(turned.model_.node_weights[..., ::-1], crf.model_.node_weights, atol=1e-4)
    more = CRFClassifier(classes=["O", "unseen", "B-X"]).fit(words(*TEXT), [["O"] * len(y) for y in TAGS])
    assert more.model_.num_labels == 3 and lists(more.predict(words("in york"))) == [["O", "O"]]
    wide = CRFClassifier(classes=[0, 300]).fit(CHAINS, [np.zeros(len(y), np.uint8) for y in CODES])
    assert wide.classes_.tolist() == [0, 300]


def test_top_features_are_the_largest_weights_by_name(tagger, crf):
    weights = tagger.model_.node_weights[0]
    for place, (label, top) in enumerate(tagger.top_features(2).items()):
        ranked = sorted((-weights[row, place], name) for name, row in tagger.vocabulary_.items())
        assert label == tagger.classes_[place] and top == [(name, -weight) for weight, name in ranked[:2]]
    assert crf.top_features(5)["b"] == [(0, crf.model_.node_weights[0, 0, 1])]


def test_allowed_labels_come_as_sets_or_as_booleans(crf):
    allowed = [[{"b"}, None, ["a", "b"], ("a",)], None]
    mask = [[[False, True], [True, True], [True, True], [True, False]], np.ones((3, 2), bool)]
    known = [["b", None, None, "a"], [None] * 3]
    for method in (crf.predict, crf.predict_proba):
        expected = lists(method(CHAINS[:2], known=known))
        assert (
            lists(method(CHAINS[:2], allowed=allowed)) == lists(method(CHAINS[:2], allowed=mask)) == expected
        )
        assert lists(method(CHAINS[:2], known=[[{"b"}, None, {"a", "b"}, "a"], known[1]])) == expected
    for bad, message in [
        ([{"c"}, None, None], r"allowed\[0\]\[0\] holds 'c'"),
        ([None, set(), None], "allows node 1 no label"),
        ([None], "1 entries, but that example has 3"),
        (["a", "b", "a"], r"booleans of shape \[3, 2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            crf.predict(CHAINS[1:2], allowed=[bad])


def random_tagger(tagger, classes, seed, **options):
    rng, count = np.random.default_rng(seed), len(classes)
    crf = pickle.loads(pickle.dumps(tagger)).set_params(**options)
    crf.classes_ = np.array(classes)
    crf.model_ = dalcrf.Model(rng.normal(size=(1, 5, count)), rng.normal(size=(1, 1, count, count)))
    return crf


def ranked_labellings(crf, sentence, valid):
    """List the valid labellings of a sentence with their scores, best first."""
    weights, pairs = crf.model_.node_weights[0], crf.model_.edge_weights[0, 0]
    nodes = weights[[crf.vocabulary_[f"word={token['word']}"] for token in sentence]] + weights[-1]
    totals = [
        (crf.classes_[y].tolist(), nodes[range(len(y)), y].sum() + pairs[y[:-1], y[1:]].sum())
        for y in map(list, itertools.product(range(len(pairs)), repeat=len(sentence)))
    ]
    return sorted((item for item in totals if re.fullmatch(valid, "".join(item[0]))), key=lambda t: -t[1])


@pytest.mark.parametrize(
    ("scheme", "prefixes", "span"),
    [
        ("BIO", "BI", "B-X(I-X)*"),
        ("BILOU", "BILU", "U-X|B-X(I-X)*L-X"),
        ("IOBES", "BIES", "S-X|B-X(I-X)*E-X"),
        ("BMES", "BMES", "S-X|B-X(M-X)*E-X"),
    ],
)
def test_a_scheme_gives_the_best_of_its_valid_taggings(tagger, scheme, prefixes, span):
    classes = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in "XY")]
    sentences, valid = words("york", "in new york", "is in"), f"(O|{span}|{span.replace('X', 'Y')})*"
    for seed in range(8):
        crf = random_tagger(tagger, classes, seed, constraints=scheme)
        best = [ranked_labellings(crf, sentence, valid)[0][0] for sentence in sentences]
        assert lists(crf.predict(sentences)) == best == [crf.predict([s])[0].tolist() for s in sentences]
    with pytest.raises(ValueError, match="No labelling"):
        crf.predict(words("in york"), known=[["O", f"{prefixes[1]}-X"]])


def test_the_marginal_method_gives_the_valid_tagging_with_the_greatest_sum_of_marginals(tagger):
    sentences, classes, differs = words("in new york is", "york in"), ["O", "B-X", "I-X", "L-X", "U-X"], 0
    for seed in range(80):
        crf = random_tagger(tagger, classes, seed, constraints="BILOU", method="marginal")
        crf.model_ = crf.model_.replace(entropy=dalcrf.Exact())
        for sentence, tags, table in zip(
            sentences, crf.predict(sentences), crf.predict_proba(sentences), strict=True
        ):
            valid = [own for own, _ in ranked_labellings(crf, sentence, "(O|U-X|B-X(I-X)*L-X)*")]
            sums = [table[range(len(own)), [*map(classes.index, own)]].sum() for own in valid]
            assert tags.tolist() == valid[np.argmax(sums)]
            differs += crf.classes_[table.argmax(1)].tolist() not in valid
    assert differs


def test_an_unfinished_span_breaks_bilou():
    with pytest.raises(ValueError, match="break the constraints in 5 places"):
        CRFClassifier(constraints="BILOU").fit(words(*TEXT), TAGS)


def test_host_work_starts_no_backend_and_a_tagger_compiles_nothing(tmp_path):
    (tmp_path / "a.uai").write_text("MARKOV 2 2 2 1 2 0 1 4 1 2 3 4")
    program = f"""
import dalcrf, jax, jax._src.xla_bridge as bridge
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: print(event))
old, exact = (dalcrf.load(f"tests/saved/format{{n}}_classifier.npz") for n in (1, 2))
sentences = {words("in new york", "york")}
exact.predict_proba(sentences), exact.set_params(method="marginal").predict(sentences)
dalcrf.grid_edges(3, 4), dalcrf.volume_edges(2, 3, 4), dalcrf.io.read_uai({str(tmp_path / "a.uai")!r})
print(old.predict(sentences)[0].tolist(), bridge.backends_are_initialized())

sentences, tags = dalcrf.datasets.make_sentences(40)
for own in (tags, [[None, *row[1:]] for row in tags]):
    crf = dalcrf.CRFClassifier(constraints="BIO", tolerance=0.03).fit(sentences, own)
crf.predict(sentences), crf.predict_proba(sentences)
old.predict_top_k(sentences[:1], 3), crf.predict_top_k([sentences[0][:1] * 60], 100)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True
    )
    assert printed.strip() == "['O', 'B-X', 'I-X'] False"


@pytest.mark.parametrize("entropy", [dalcrf.Gini(), dalcrf.Exact(0.5)], ids=repr)
def test_the_top_k_are_the_best_valid_taggings_with_their_probabilities(tagger, entropy):
    crf, sentences = random_tagger(tagger, ["O", "B-X", "I-X"], 0), words("york", "in new york is")
    crf.model_ = crf.model_.replace(entropy=entropy)
    *tops, empty = crf.predict_top_k([*sentences, []], 5)
    for sentence, top in zip(sentences, tops, strict=True):
        labels, values = zip(*ranked_labellings(crf, sentence, "(O|B-X(I-X)*)*"), strict=True)
        values = scipy.special.softmax(np.array(values) / entropy.strength)
        assert [own.tolist() for own, _ in top] == list(labels[:5])
        np.testing.assert_allclose([value for _, value in top], values[:5], rtol=1e-4)
    assert [own.tolist() for own, _ in empty] == [[]]
    assert len(crf.predict_top_k(sentences[1:], 5, known=[["O", "B-X", None, "O"]])[0]) == 3
    (with_a_loop,) = crf.predict_top_k([(sentences[1], [[0, 1], [1, 2], [2, 0]])], 81)
    assert sum(value for _, value in with_a_loop) == pytest.approx(1, abs=1e-4)
    with pytest.raises(MemoryError, match="Example 1 cannot be ranked.*too wide"):
        crf.predict_top_k([sentences[0], (sentences[1] * 400, dalcrf.grid_edges(40, 40))], 2)


def test_a_warm_start_matches_features_and_classes_by_name(tagger):
    sentences, tags = words("at new york", "york is at", "is york"), ["O A B-X", "B-X O O", "O B-X"]
    tags = [line.split() for line in tags]
    cold = CRFClassifier().fit(sentences, tags)
    assert [*cold.vocabulary_] == ["word=at", "word=is", "word=new", "word=york"]
    # "at" took the row of "in", and the classes went from B-X, I-X, O to A, B-X, O.
    nodes, pairs = np.zeros((1, 5, 3)), np.zeros((1, 1, 3, 3))
    nodes[:, 1:, 1:] = tagger.model_.node_weights[:, 1:, ::2]
    pairs[..., 1:, 1:] = tagger.model_.edge_weights[..., ::2, ::2]
    for init, expected in (
        (None, dalcrf.Model(nodes, pairs)),
        (tagger, dalcrf.Model(nodes, pairs)),
        (cold.model_, cold.model_),
    ):
        crf = pickle.loads(pickle.dumps(tagger)).set_params(warm_start=init is None, constraints=None)
        assert_same_weights(start_of(crf, sentences, tags, init=init), expected)
        crf.fit(sentences, tags, init=init)
        assert crf.certificate_.dual <= cold.certificate_.primal <= 1.002 * crf.certificate_.primal
    with pytest.raises(TypeError, match="fitted CRFClassifier"):
        cold.fit(sentences, tags, init=CRFClassifier())


def test_slots_reach_the_solver():
    with pytest.raises(ValueError, match="slots needs the entropy Gini"):
        CRFClassifier(entropy=dalcrf.Shannon(), slots=4).fit(words(*TEXT), TAGS)
    with pytest.raises(ValueError, match="slots"):
        dalcrf.MultiLabelCRF(slots=1).fit([[0.0], [1.0]], [[0, 1], [1, 0]])


def test_a_sentence_has_the_same_marginals_alone_and_among_others():
    sentences = words(*TEXT)
    crf = CRFClassifier(entropy=dalcrf.TreeReweighted(0.5), constraints="BIO").fit(sentences, TAGS)
    for sentence, expected in zip([*sentences, []], crf.predict_proba([*sentences, []]), strict=True):
        np.testing.assert_allclose(crf.predict_proba([sentence])[0], expected, atol=1e-6, strict=True)
    with pytest.raises(ValueError, match="No labelling"):
        crf.predict_proba(sentences[:1], known=[["O", "I-X", None]])
