"""What a user of CRFsuite brings along: L1, the two dicts of weights, and trained models."""

import numpy as np
import pytest

import dalcrf
from dalcrf import CRFClassifier, MultiLabelCRF
from tests.estimators.test_classifier import CHAINS, CODES, lists
from tests.estimators.test_multilabel import X, Y

SENTENCES, TAGS = dalcrf.datasets.make_sentences(80)
# CRFsuite writes a colon where we write "=", so these would be confused by a careless translation.
SENTENCES = [
    [
        token | {"sign": ("a=b", "a:b")[tag == "O"], "k=": "v", "size": len(tag) / 4, "more": {"x": ["y"]}}
        for token, tag in zip(sentence, tags, strict=True)
    ]
    for sentence, tags in zip(SENTENCES, TAGS, strict=True)
]
TRAIN, TEST = slice(60), slice(60, None)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Train at c1 = c2 = 0.1, and return the tagger, its objective and the size of its file."""
    crfsuite, path = pytest.importorskip("pycrfsuite"), tmp_path_factory.mktemp("crfsuite") / "model"
    every = {"feature.possible_states": True, "feature.possible_transitions": True}
    trainer, tagger = (
        crfsuite.Trainer("lbfgs", {"c1": 0.1, "c2": 0.1} | every, verbose=False),
        crfsuite.Tagger(),
    )
    for sentence, tags in zip(SENTENCES[TRAIN], TAGS, strict=False):
        trainer.append(sentence, tags)
    trainer.train(str(path))
    tagger.open(str(path))
    return tagger, trainer.logparser.last_iteration["loss"], path.stat().st_size


@pytest.fixture(scope="module")
def ours():
    crf = CRFClassifier(l1=0.1, regularization=0.2, fit_intercept=False, tolerance=1e-4)
    return crf.fit(SENTENCES[TRAIN], TAGS[TRAIN])


def test_l1_is_c1_and_leaves_a_small_model(ours, theirs, tmp_path):
    tagger, objective, size = theirs
    assert ours.certificate_.primal == pytest.approx(objective, rel=1e-3)
    assert len(ours.state_features_) == pytest.approx(len(tagger.info().state_features), rel=0.05)
    assert {name for name, _ in ours.state_features_} == set(ours.vocabulary_)
    assert ours.model_.node_weights.shape[1] == ours.n_features_in_ == len(ours.vocabulary_)
    dalcrf.save(ours, tmp_path / "ours")
    assert (tmp_path / "ours").stat().st_size <= size
    assert dalcrf.load(tmp_path / "ours").state_features_ == ours.state_features_


def test_l1_drops_a_useless_feature_and_keeps_the_intercept():
    sentences = [[{"word": word, "noise": 0.01} for word in "aaab"]] * 5
    crf = CRFClassifier(l1=0.5, warm_start=True)
    for _ in range(2):
        assert lists(crf.fit(sentences, [list("xxxy")] * 5).predict(sentences[:1])) == [list("xxxy")]
        assert crf.vocabulary_ == {"word=a": 0, "word=b": 1} and crf.model_.node_weights.shape == (1, 3, 2)
    table = MultiLabelCRF(l1=0.5).fit(np.c_[X, np.full(8, 0.01)], Y)
    assert not table.model_.node_weights[:, 2].any() and table.model_.node_weights.any()


def test_their_two_dicts_give_their_tags_and_marginals(theirs):
    tagger, info = theirs[0], theirs[0].info()
    crf = CRFClassifier.from_weights(info.state_features, info.transitions)
    assert crf.state_features_ == pytest.approx(info.state_features)
    assert crf.transition_features_ == pytest.approx(info.transitions)
    for sentence, tags, table in zip(
        SENTENCES[TEST], crf.predict(SENTENCES[TEST]), crf.predict_proba(SENTENCES[TEST]), strict=True
    ):
        assert tags.tolist() == tagger.tag(sentence)
        expected = [
            [tagger.marginal(tag, at) for tag in crf.classes_.tolist()] for at in range(len(sentence))
        ]
        np.testing.assert_allclose(table, expected, atol=1e-5)  # Their dicts have six decimals.


def test_our_two_dicts_rebuild_our_tagger(tmp_path):
    crf = CRFClassifier(tolerance=0.1).fit(SENTENCES[TRAIN], TAGS[TRAIN])
    dalcrf.save(CRFClassifier.from_weights(crf.state_features_, crf.transition_features_), tmp_path / "built")
    built = dalcrf.load(tmp_path / "built")
    assert built.fit_intercept and built.certificate_ is None
    assert lists(built.predict_proba(SENTENCES[TEST])) == lists(crf.predict_proba(SENTENCES[TEST]))


def test_the_weights_of_graphs_are_named_by_column():
    crf = CRFClassifier().fit(CHAINS, CODES)
    assert crf.state_features_[0, 1] == crf.model_.node_weights[0, 0, 1]
    assert crf.transition_features_[0, 1] == crf.model_.edge_weights[0, 0, 0, 1]
    assert not hasattr(CRFClassifier(), "state_features_") and not hasattr(CRFClassifier(), "entropy_")


@pytest.mark.parametrize(
    ("states", "options", "message"),
    [
        ({"w:a": 1.0}, {}, "dict from pairs"),
        ({(0, "A"): 1.0}, {}, "named by text"),
        ({("w:a", "A"): np.nan}, {}, r"finite, but \('w:a', 'A'\)"),
        ({("w:a", "C"): 1.0}, {"classes": ["A", "B"]}, "holds 'C'"),
    ],
)
def test_bad_weights_name_their_cause(states, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CRFClassifier.from_weights(states, {("A", "B"): 1.0}, **options)
