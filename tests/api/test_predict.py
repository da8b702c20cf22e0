import jax
import numpy as np
import pytest
import scipy.sparse

import dalcrf
from tests import oracle
from tests.oracle import near


@pytest.fixture
def model():
    rng = np.random.default_rng(0)
    return dalcrf.Model(rng.normal(size=(2, 3, 3)), rng.normal(size=(2, 4, 3, 3)), entropy=dalcrf.Gini(0.7))


@pytest.fixture
def graph():
    return oracle.learning_problem(0)[0]


def test_scores_follow_their_definition(model, graph):
    nodes, edges = dalcrf.scores(model, graph)
    expected = np.einsum("sj,sjk->sk", graph.node_features, model.node_weights[graph.node_types])
    np.testing.assert_allclose(nodes, expected + graph.node_offsets, atol=1e-5)
    np.testing.assert_allclose(
        edges, np.einsum("ej,ejkl->ekl", graph.edge_features, model.edge_weights[graph.edge_types]), atol=1e-5
    )
    traced = jax.jit(dalcrf.scores)(model, graph)
    np.testing.assert_allclose(traced[1], edges, atol=1e-5)


def test_predictions_are_inference_on_the_scores(model, graph):
    nodes, edges = (np.asarray(x, float) for x in dalcrf.scores(model, graph))
    expected = oracle.infer(nodes, edges, graph.edges, model.entropy)[1]
    np.testing.assert_allclose(dalcrf.marginals(model, graph), expected, atol=5e-3)
    np.testing.assert_array_equal(dalcrf.predict(model, graph, method="marginal"), expected.argmax(1))
    labels = np.asarray(dalcrf.predict(model, graph))
    assert oracle.score(nodes, edges, graph.edges, labels) == near(
        oracle.best_score(nodes, edges, graph.edges)
    )


@pytest.mark.parametrize("method", ["map", "marginal"])
def test_known_labels_are_kept_and_padding_changes_nothing(model, graph, method):
    free = np.asarray(dalcrf.predict(model, graph, method=method))
    padded = dalcrf.predict(model, dalcrf.pad(graph, nodes=12, edges=20), method=method)
    assert padded.tolist() == [*free, -1, -1, -1]
    known = np.where(np.arange(9) < 3, (free + 1) % 3, -1)
    assert dalcrf.predict(model, graph, method=method, known=known)[:3].tolist() == known[:3].tolist()


def test_edges_that_are_all_alike_and_sparse_features_give_the_same_labels():
    rng = np.random.default_rng(1)
    model, features = (
        dalcrf.Model(rng.normal(size=(1, 3, 3)), rng.normal(size=(1, 1, 3, 3))),
        rng.normal(size=(6, 3)),
    )
    graph = dalcrf.chain(features)
    expected = dalcrf.decode(*dalcrf.scores(model, graph), graph.edges).labels.tolist()
    assert dalcrf.predict(model, graph).tolist() == expected
    assert dalcrf.predict(model, dalcrf.chain(scipy.sparse.csr_array(features))).tolist() == expected


def test_64_lengths_compile_nothing(caplog):
    model = dalcrf.Model(np.ones((1, 5, 2)) * [1, -1], np.zeros((1, 1, 2, 2)))
    with jax.log_compiles(), caplog.at_level("WARNING"):
        for length in range(65):
            assert dalcrf.predict(model, dalcrf.chain(-np.ones((length, 5)))).tolist() == [1] * length
    assert not any("Compiling" in record.message for record in caplog.records)


def test_mismatches_give_both_numbers(model, graph):
    with pytest.raises(ValueError, match="2 node features.*has 3"):
        dalcrf.predict(model, graph.replace(node_features=graph.node_features[:, :2]))
    with pytest.raises(ValueError, match="type 2, but the model has 2 edge types"):
        dalcrf.marginals(model, graph.replace(edge_types=graph.edge_types + 1, num_edge_types=3))
    with pytest.raises(ValueError, match="node 4 has NaN"):
        dalcrf.predict(
            model,
            graph.replace(node_features=np.where(np.arange(9)[:, None] == 4, np.nan, graph.node_features)),
        )
    with pytest.raises(ValueError, match="Node 0 has 3 in known"):
        dalcrf.predict(model, graph, known=np.full(9, 3))
    with pytest.raises(ValueError, match="'map' or 'marginal'"):
        dalcrf.predict(model, graph, method="viterbi")
    with pytest.raises(ValueError, match=r"\[1, 3, 2\] and \[1, 1, 3, 3\]"):
        dalcrf.Model(np.ones((1, 3, 2)), np.ones((1, 1, 3, 3)))
