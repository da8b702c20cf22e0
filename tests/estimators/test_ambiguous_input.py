"""Input that an estimator could misread gets the right answer, or an error that names the cause."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, cross_val_predict

import dalcrf
from dalcrf import CRFClassifier, MultiLabelCRF, metrics
from dalcrf._decoding import decoder

RNG = np.random.default_rng(0)
STATES = RNG.integers(-1, 2, (4, 20))
CHAINS = [dalcrf.chain(np.eye(3)[states + 1]) for states in STATES]


def sentence(text):
    return [{"word": word} for word in text.split()]


@pytest.mark.parametrize("labels", [STATES, STATES - 1, 2 * STATES - 1], ids=["-1 to 1", "-2 to 0", "odd"])
def test_negative_labels_are_classes_once_they_are_listed(labels):
    classes = np.unique(labels).tolist()
    for call in (CRFClassifier().fit, lambda _, y: metrics.token_accuracy(y, y)):
        with pytest.raises(ValueError, match=re.escape(f"classes={classes}")):
            call(CHAINS, labels)
    crf = CRFClassifier(classes=classes).fit(CHAINS, labels)
    assert np.array_equal(np.stack(crf.predict(CHAINS)), labels)
    wrong = np.where(labels == classes[0], classes[2], labels)
    assert (
        crf.score(CHAINS, wrong) == metrics.token_accuracy_scorer(crf, CHAINS, wrong) == np.mean(STATES >= 0)
    )
    assert crf.predict([dalcrf.pad(CHAINS[0], nodes=21)])[0][-1] == -100


def test_minus_one_is_no_label_if_the_classes_leave_it_out():
    listed = CRFClassifier(classes=[0, 1]).fit(CHAINS, STATES)
    marked = CRFClassifier().fit(CHAINS, np.where(STATES < 0, -100, STATES))
    np.testing.assert_array_equal(listed.model_.node_weights, marked.model_.node_weights)
    assert listed.score(CHAINS, STATES) == 1


def test_entities_without_an_outside_are_refused():
    X, y = [sentence("in new york")], [[None, "B-LOC", "I-LOC"]]
    with pytest.raises(ValueError, match='classes=, and list "O"'):
        CRFClassifier().fit(X, y)
    assert "O" in CRFClassifier(classes=["O", "B-LOC", "I-LOC"]).fit(X, y).classes_
    assert CRFClassifier(constraints="BMES").fit(X, [[None, "B", "E"]]).certificate_.converged


def test_iob1_is_named_and_kept():
    X, y = [sentence("in new york paris")], [["O", "I-LOC", "I-LOC", "B-LOC"]]
    with pytest.raises(ValueError, match="They follow constraints='IOB1'"):
        CRFClassifier(constraints="BIO").fit(X, y)
    crf = CRFClassifier(constraints="IOB1", regularization=0.1).fit(X, y)
    assert crf.predict(X)[0].tolist() == y[0]
    assert crf.predict_proba([sentence("paris")])[0][0, crf.classes_.tolist().index("B-LOC")] == 0


def test_balanced_classes_and_min_count_take_weights_as_repeats():
    X, y = [sentence("a"), sentence("a b"), sentence("c c")], [["x"], ["y", "y"], ["x", "x"]]
    options = {"class_weight": "balanced", "min_count": 2, "tolerance": 1e-6}
    weighted = CRFClassifier(**options).fit(X, y, sample_weight=[1, 3, 0])
    repeated = CRFClassifier(**options).fit([X[0], *[X[1]] * 3], [y[0], *[y[1]] * 3])
    assert weighted.vocabulary_ == repeated.vocabulary_
    np.testing.assert_allclose(weighted.predict_proba(X)[1], repeated.predict_proba(X)[1], atol=5e-3)


def test_the_tree_of_labels_takes_weights_as_repeats():
    rng = np.random.default_rng(0)
    X, y, weight = rng.normal(size=(30, 2)), rng.integers(2, size=(30, 6)), rng.integers(3, size=30)
    weighted = MultiLabelCRF(structure="tree").fit(X, y, sample_weight=weight)
    repeated = MultiLabelCRF(structure="tree").fit(X.repeat(weight, 0), y.repeat(weight, 0))
    assert weighted.edges_.tolist() == repeated.edges_.tolist()


def test_scorers_get_their_weights_under_metadata_routing():
    X, y = [sentence("a")] * 4 + [sentence("b")] * 2, [["x"], ["x"], ["y"], ["x"], ["y"], ["y"]]
    folds, weight = [([0, 1, 4, 5], [2, 3])], np.array([1, 1, 3, 1, 1, 1])
    with sklearn.config_context(enable_metadata_routing=True):
        crf = CRFClassifier().set_fit_request(sample_weight=True)
        scorer = pickle.loads(pickle.dumps(metrics.token_accuracy_scorer))
        search = GridSearchCV(crf, {}, scoring=scorer, cv=folds).fit(X, y, sample_weight=weight)
    assert search.best_score_ == 0.25


def test_a_column_of_signs_is_refused_and_cross_val_predict_gives_marginals():
    X, y = dalcrf.datasets.make_multilabel(40)
    with pytest.raises(ValueError, match="Column 1 of y holds labels of ±1"):
        MultiLabelCRF().fit(X, np.c_[y[:, 0], 2 * y[:, 1].astype(int) - 1])
    crf = MultiLabelCRF(structure="tree")
    found = cross_val_predict(crf, X, y, method="predict_proba", cv=2)
    np.testing.assert_allclose(found[20:], crf.fit(X[:20], y[:20]).predict_proba(X[20:]), atol=1e-6)


@pytest.mark.parametrize("l1", [0, 0.6])
def test_our_own_weights_give_the_same_tagger(l1):
    tokens = [{"w": "a"}, {"w=a": True}, {"(intercept)": 2.0}, {"w": {"a": 1}}, ["a", "a", "b"], {}]
    X, y = [tokens] * 3, [["x", "y", "z", "y", "z", "x"]] * 3
    crf = CRFClassifier(l1=l1, classes=["z", "never", "x", "y"]).fit(X, y)
    copy = CRFClassifier.from_weights(crf.state_features_, crf.transition_features_, classes=crf.classes_)
    np.testing.assert_allclose(copy.predict_proba(X)[0], crf.predict_proba(X)[0], atol=1e-6)
    assert copy.state_features_ == crf.state_features_


def test_a_label_with_no_weight_comes_along_and_a_spelling_can_be_given():
    crf = CRFClassifier.from_weights({("w=a", "x"): 1.0}, {}, classes=["x", "y"], spelling="escaped")
    copy = CRFClassifier.from_weights(crf.state_features_, crf.transition_features_, spelling=crf.spelling_)
    assert copy.classes_.tolist() == ["x", "y"]
    assert copy.predict_proba([[{"w=a": True}]])[0].tolist() == [[0.5, 0.5]]


def test_frames_with_other_columns_are_refused(tmp_path):
    frame = pd.DataFrame(np.eye(3)[STATES[0] + 1], columns=["a", "b", "c"])
    dalcrf.save(CRFClassifier().fit([dalcrf.chain(frame)], [STATES[0] + 1]), tmp_path / "crf.npz")
    crf = dalcrf.load(tmp_path / "crf.npz")
    mixed = crf.predict([dalcrf.chain(frame[["c", "a", "b"]]), dalcrf.chain(frame.to_numpy())])
    assert mixed[0].tolist() == mixed[1].tolist() == (STATES[0] + 1).tolist()
    with pytest.raises(ValueError, match=r"has the columns \['a', 'b', 'd'\], but training has"):
        crf.predict([dalcrf.chain(frame.rename(columns={"c": "d"}))])
    with pytest.raises(ValueError, match="Graph 1 has an array"):
        dalcrf.batch([dalcrf.chain(frame), CHAINS[0]])


def test_advice_is_in_the_estimators_own_terms(monkeypatch):
    edges = np.transpose(np.triu_indices(60, 1))
    graph = dalcrf.Graph(RNG.normal(size=(60, 2)), edges, RNG.normal(size=(len(edges), 1)))
    labels, crf = [RNG.integers(3, size=60)], CRFClassifier(entropy=dalcrf.Gini(), max_epochs=1)
    with pytest.warns(dalcrf.ConvergenceWarning, match="warm_start=True") as caught:
        crf.fit([graph], labels)
    assert caught[0].filename == __file__
    crf.model_ = crf.model_.replace(edge_weights=5 * np.eye(3)[None, None])
    monkeypatch.setattr(decoder, "search", lambda found, *_: found)
    with pytest.warns(dalcrf.ConvergenceWarning, match="another random_state"):
        crf.predict([graph])
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "1e-4")
    with pytest.raises(MemoryError) as error:
        crf.fit([graph], labels)
    assert "mesh" not in str(error.value)


def test_the_largest_seed_of_numpy():
    assert CRFClassifier(random_state=2**32 - 1).fit(CHAINS, STATES + 1).score(CHAINS, STATES + 1) == 1
