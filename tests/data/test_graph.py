import dataclasses

import jax
import numpy as np
import pytest
import scipy.sparse

import dalcrf
from dalcrf._planning.blocks import Blocks

FEATURES = np.ones((3, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": [[0, 1], [0, 0]]}, r"Edge 1, \(0, 0\), joins a node to itself"),
        ({"edges": [[0, 3]]}, r"Edge 0, \(0, 3\), names a node outside 0 to 2"),
        ({"edges": [[-1, 2]]}, r"Edge 0, \(-1, 2\)"),
        ({"edges": [[0, 1, 2], [1, 2, 0]]}, "Transpose"),
        ({"edges": [[0, 2**32 + 1]]}, "32-bit"),
        ({"node_features": np.ones(3)}, r"\[rows, features\]"),
        ({"edge_features": np.ones((2, 1))}, r"\[2, 1\].*1 edges"),
        ({"node_types": [0, 2, 0], "num_node_types": 2}, "Node 1 has type 2"),
        ({"edge_types": [-1]}, "Edge 0 has type -1"),
        ({"node_mask": [0, 1, 2]}, "True or False"),
        ({"node_offsets": np.ones((2, 2))}, "3 nodes"),
    ],
)
def test_bad_graphs_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        dalcrf.Graph(**({"node_features": FEATURES, "edges": [[0, 1]]} | options))


def test_traced_types_need_their_count():
    with pytest.raises(ValueError, match="num_node_types is required"):
        jax.eval_shape(lambda types: dalcrf.Graph(FEATURES, [], node_types=types), np.zeros(3, int))


def test_a_graph_is_an_immutable_pytree_of_floats():
    graph = dalcrf.Graph(np.full((3, 1), 200, np.uint8), [[0, 1]])
    assert jax.jit(lambda graph: graph.node_features.sum())(graph) == 600
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.edges = None


def test_batch_shifts_edges_keeps_padding_and_mixes_dense_with_sparse():
    first = dalcrf.pad(dalcrf.Graph([[1, 0], [0, 2]], [[0, 1]], node_offsets=np.ones((2, 2))), edges=2)
    second = dalcrf.Graph(
        scipy.sparse.coo_array(([1, 2, 4], ([0, 0, 1], [1, 1, 0]))), [[1, 0]], edge_types=[2]
    )
    union = dalcrf.batch([first, dalcrf.chain(np.zeros((0, 2))), second])
    assert union.edges.tolist() == [[0, 1], [-1, -1], [3, 2]]
    assert union.node_features.tocsr().toarray().tolist() == [[1, 0], [0, 2], [0, 3], [4, 0]]
    assert union.node_offsets[:, 0].tolist() == [1, 1, 0, 0]
    assert (union.graph_ids.tolist(), union.num_edge_types) == ([0, 0, 2, 2], 3)
    with pytest.raises(ValueError, match="2 columns in graph 0, but 1 in graph 1"):
        dalcrf.batch([first, dalcrf.chain(FEATURES)])
    with pytest.raises(ValueError, match="Cannot pad"):
        dalcrf.pad(first, nodes=1)


def test_a_very_long_sparse_row_is_refused_before_a_solver_pads_the_others(monkeypatch):
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "1")
    row = scipy.sparse.coo_array((np.ones(10**5), (np.zeros(10**5, int), np.arange(10**5))), (10**5, 10**5))
    with pytest.raises(MemoryError, match="100,000 entries.*limit is 1.00 GB"):
        dalcrf.fit(dalcrf.Graph(row, []), np.arange(10**5) % 2, solver=dalcrf.ScalarIDAL())


@pytest.mark.parametrize("cliques", [0, 1, 7, 1000, 40_001])
@pytest.mark.parametrize("number", [1, 3, 8])
def test_dealing_into_blocks_loses_nothing(cliques, number):
    blocks, rows = Blocks.of(cliques, number), np.arange(2 * cliques).reshape(-1, 2)
    dealt = blocks.partition(rows, -1)
    assert (dealt >= 0).sum() == rows.size
    np.testing.assert_array_equal(blocks.collect(dealt), rows)
