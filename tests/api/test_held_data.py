"""The functions take data in the forms that the estimators do. The entropy is one that compiles nothing."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import dalcrf

EXACT = {"entropy": dalcrf.TreeReweighted()}
EDGES = [[0, 1], [1, 2], [2, 3]]
GRAPH = dalcrf.Graph([[1.0], [0.5], [-0.5], [-1.0]], EDGES)
SCORES = np.arange(8.0).reshape(4, 2) % 3, np.eye(2), EDGES


@pytest.mark.parametrize(
    "labels",
    [
        [1, None, 1, 0],
        [1, np.nan, 1, 0],
        [1, pd.NA, 1, 0],
        pd.Series([1, None, 1, 0], dtype="Int64"),
        pd.Series([True, None, True, False], dtype="boolean"),
        np.ma.masked_equal([1, 9, 1, 0], 9),
    ],
    ids=["None", "NaN", "NA", "Int64", "boolean", "masked"],
)
def test_a_missing_label_is_a_negative_one(labels):
    plain = [1, -1, 1, 0]
    result, expected = (dalcrf.fit(GRAPH, own, **EXACT) for own in (labels, plain))
    assert result.model.num_labels == 2 and result.primal == expected.primal
    assert dalcrf.loss(*SCORES, labels, **EXACT) == dalcrf.loss(*SCORES, plain, **EXACT)
    model = dalcrf.Model([[[1.0, -1.0]]], np.zeros((1, 1, 2, 2)))
    assert dalcrf.predict(model, GRAPH, known=labels).tolist() == [1, 0, 1, 0]


def test_padding_beside_labels_of_one_is_no_second_class():
    assert dalcrf.fit(GRAPH.replace(node_mask=np.arange(4) < 2), [1, 1, -1, -1], **EXACT).converged


def test_a_frame_of_mixed_columns_is_its_numbers():
    frame = pd.DataFrame({"count": [1, 2], "size": [0.5, 1.5], "flag": [True, False]})
    for features in (frame, frame.convert_dtypes()):
        graph = dalcrf.Graph(features, pd.DataFrame([[0, 1]]).convert_dtypes())
        assert graph.node_features.tolist() == [[1, 0.5, 1], [2, 1.5, 0]] and graph.edges.tolist() == [[0, 1]]
    with pytest.raises(TypeError, match="node_features must hold real numbers"):
        dalcrf.Graph(frame.assign(name=["1", "2"]), [])


def test_a_masked_feature_is_not_read():
    with pytest.raises(ValueError, match="finite"):
        dalcrf.fit(dalcrf.Graph(np.ma.masked_equal([[9.0], [1.0]], 9), []), [0, 1], **EXACT)


def test_edges_may_be_a_set_or_an_iterator_but_not_a_matrix():
    for edges in (set(map(tuple, EDGES)), iter(EDGES)):
        assert sorted(dalcrf.Graph(np.ones((4, 1)), edges).edges.tolist()) == EDGES
    for matrix in (np.eye(4, k=1), scipy.sparse.eye_array(4, k=1)):
        with pytest.raises(ValueError, match="edges_from_adjacency"):
            dalcrf.Graph(np.ones((4, 1)), matrix)


def test_big_endian_arrays_are_their_numbers():
    graph = dalcrf.Graph(GRAPH.node_features.astype(">f4"), np.array(EDGES, ">i2"))
    labels = np.array([1, 1, 0, 0], ">u2")
    assert dalcrf.fit(graph, labels, **EXACT).primal == dalcrf.fit(GRAPH, labels.tolist(), **EXACT).primal
    assert dalcrf.decode(SCORES[0].astype(">f8"), *SCORES[1:]).score == dalcrf.decode(*SCORES).score
    picture = np.array([[0, 65535]], ">u2")
    assert dalcrf.image.region_graph(picture, [[0, 1]]).node_features[:, 0].tolist() == [0, 1]
