"""Sparse rows of very different lengths cost their non-zeros, and give the results of dense ones."""

import pickle

import jax
import numpy as np
import pytest
import scipy.sparse

import dalcrf
from dalcrf._data import sparse
from tests import oracle


def uneven(rng, rows, width):
    """Most rows have two entries at most. The second is full, and the last half full."""
    matrix = rng.normal(size=(rows, width)).astype(np.float32)
    lengths = rng.integers(3, size=rows)
    lengths[[1, -1]] = width, width // 2
    return matrix * rng.permuted(np.arange(width) < lengths[:, None], axis=1)


@pytest.fixture
def graphs(monkeypatch):
    """A small chain with overflow on its nodes and its edges, the same with dense features, and labels."""
    monkeypatch.setattr(sparse, "_MANY", 0)
    rng = np.random.default_rng(0)
    nodes, edges, ends = uneven(rng, 40, 30), uneven(rng, 39, 30), dalcrf.chain(np.zeros((40, 1))).edges
    types = {"node_types": rng.integers(2, size=40), "node_mask": np.arange(40) != 7}
    labels = np.arange(40) // 3 % 3
    types["node_offsets"] = -30 * np.eye(3)[(labels + 1) % 3]  # So that two slots a node are enough.
    thin = dalcrf.Graph(scipy.sparse.csr_array(nodes), ends, scipy.sparse.csr_array(edges), **types)
    assert thin.node_features.overflow and thin.edge_features.overflow
    return thin, dalcrf.Graph(nodes, ends, edges, **types), labels


def test_one_long_row_pads_no_other():
    rows = scipy.sparse.vstack([scipy.sparse.eye_array(20_000), scipy.sparse.csr_array(np.ones((1, 20_000)))])
    short, long = (dalcrf.Graph(part, []) for part in (rows.tocsr()[:-1], rows.tocsr()[-1:]))
    for graph in (dalcrf.Graph(rows, []), dalcrf.batch([short, long])):
        assert sum(part.size for part in jax.tree.leaves(graph.node_features)) < 8 * rows.nnz
        assert (graph.node_features.tocsr() != rows).nnz == 0


@pytest.mark.parametrize("convert", [lambda f: f, jax.jit])
def test_joining_padding_and_pickling_keep_every_entry(graphs, convert):
    thin, dense, _ = graphs
    joined = convert(lambda graph: dalcrf.pad(dalcrf.batch([graph, graph]), nodes=83))(thin)
    joined = pickle.loads(pickle.dumps(joined))
    expected = np.vstack([dense.node_features, dense.node_features, np.zeros((3, 30))])
    np.testing.assert_array_equal(joined.node_features.tocsr().toarray(), expected)


@pytest.mark.parametrize(
    "options",
    [{"solver": dalcrf.IDAL(blocks=3)}, {"slots": 4}, {"solver": dalcrf.ScalarIDAL()}],
)
def test_a_fit_bounds_the_optimum_of_the_dense_features(graphs, options):
    thin, dense, labels = graphs
    result = dalcrf.fit(thin, labels, **options)
    weights = result.model.node_weights, result.model.edge_weights
    assert result.dual <= oracle.learn(dense, labels)[0] <= oracle.learn(dense, labels, at=weights)
    assert oracle.learn(dense, labels, at=weights) <= result.primal
    assert result.converged


def test_exact_learning_and_scores_are_those_of_the_dense_features(graphs):
    thin, dense, labels = graphs
    ours, whole = (dalcrf.fit(graph, labels, entropy=dalcrf.TreeReweighted()) for graph in (thin, dense))
    assert ours.converged and ours.primal == oracle.near(whole.primal, rel=1e-3)
    for got, expected in zip(*(dalcrf.scores(whole.model, graph) for graph in (thin, dense)), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_traced_rows_are_dealt_into_blocks_with_their_pieces(graphs):
    thin, dense, labels = graphs

    def bounds(graph):
        result = dalcrf.fit(graph, labels, num_labels=3, solver=dalcrf.IDAL(blocks=3))
        return result.dual, result.primal, result.converged

    dual, primal, converged = jax.jit(bounds)(thin)
    assert converged and dual <= oracle.learn(dense, labels)[0] <= primal


def test_a_bad_value_far_along_a_row_names_its_node(graphs):
    _, dense, labels = graphs
    features = dense.node_features.copy()
    features[1, -1] = np.nan
    with pytest.raises(ValueError, match="node 1 has NaN"):
        dalcrf.fit(dalcrf.Graph(scipy.sparse.csr_array(features), dense.edges), labels)
