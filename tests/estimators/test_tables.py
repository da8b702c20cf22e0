"""Arrays and data frames as the chains of `CRFClassifier`."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import dalcrf
from dalcrf import CRFClassifier
from tests.estimators.test_classifier import assert_same_weights, lists, start_of

STATES = np.random.default_rng(0).integers(3, size=(2, 12))
ARRAYS = np.eye(3)[STATES]
FRAMES = [pd.DataFrame(rows, columns=["a", "b", "c"]).astype({"b": bool}) for rows in ARRAYS]


@pytest.mark.parametrize("tables", [ARRAYS, FRAMES, [*map(scipy.sparse.csr_array, ARRAYS)]], ids=type)
def test_a_table_is_its_chain(tables):
    crf = CRFClassifier().fit(tables, STATES)
    assert_same_weights(crf.model_, CRFClassifier().fit([*map(dalcrf.chain, tables)], STATES).model_, atol=0)
    assert lists(crf.predict([*tables, np.zeros((0, 3))])) == [*STATES.tolist(), []]


def test_columns_keep_their_names_and_are_matched_by_them(tmp_path):
    fitted = CRFClassifier().fit(FRAMES, STATES)
    dalcrf.save(fitted, tmp_path / "crf.npz")
    for crf in (fitted, dalcrf.load(tmp_path / "crf.npz"), pickle.loads(pickle.dumps(fitted))):
        assert [names[0][0] for names in crf.top_features(1).values()] == ["a", "b", "c"]
        assert crf.state_features_["c", 2] == crf.model_.node_weights[0, 2, 2]
        assert lists(crf.predict([FRAMES[0][["c", "a", "b"]], ARRAYS[1]])) == STATES.tolist()
        with pytest.raises(ValueError, match=r"columns \['a', 'b'\], but training has \['a', 'b', 'c'\]"):
            crf.predict([FRAMES[0][["a", "b"]]])
    start = start_of(fitted, [frame[["c", "a"]] for frame in FRAMES], STATES, init=fitted)
    np.testing.assert_allclose(start.node_weights, fitted.model_.node_weights[:, [2, 0, 3]], atol=1e-5)


@pytest.mark.parametrize(
    ("columns", "names"),
    [(["a", "a", "b"], [0, 1, 2]), (["a", "(intercept)", "b"], ["a", "\\(intercept)", "b"])],
)
def test_no_two_weights_share_a_name(columns, names):
    crf = CRFClassifier().fit([pd.DataFrame(ARRAYS[0], columns=columns)], STATES[:1])
    assert [name for name, label in crf.state_features_ if label == 0] == [*names, "(intercept)"]


def test_text_is_no_table():
    names = np.array([["a", "b"], ["a", "c"]])
    assert CRFClassifier().fit([names], [[0, 1]]).vocabulary_ == {"a": 0, "b": 1, "c": 2}
    with pytest.raises(TypeError, match=r"Example 0 .* real numbers.*to_dict\('records'\)"):
        CRFClassifier().fit([pd.DataFrame(names)], [[0, 1]])
    with pytest.raises(TypeError, match="not one DataFrame. Put it in a list"):
        CRFClassifier().fit(FRAMES[0], STATES[0])
