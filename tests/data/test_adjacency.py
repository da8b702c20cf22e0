import itertools

import numpy as np
import pytest
import scipy.sparse

import dalcrf
from dalcrf import edges_from_adjacency

FORMS = [np.array, np.ndarray.tolist, scipy.sparse.csr_matrix, scipy.sparse.coo_array, scipy.sparse.lil_array]


@pytest.mark.parametrize("form", FORMS)
def test_each_pair_is_joined_once_with_the_mean_of_its_entries(form):
    rng = np.random.default_rng(0)
    matrix = rng.integers(-3, 4, (9, 9)) * (rng.random((9, 9)) < 0.5)
    pairs = {(i, j): {matrix[i, j], matrix[j, i]} - {0} for i, j in itertools.combinations(range(9), 2)}
    expected = {pair: np.mean([*entries]) for pair, entries in pairs.items() if entries}
    edges, weights = edges_from_adjacency(form(matrix))
    assert matrix.diagonal().any() and 0 in expected.values()
    assert [*zip(map(tuple, edges.tolist()), weights.tolist(), strict=True)] == [*expected.items()]


def test_one_triangle_and_the_whole_matrix_agree():
    upper = np.triu(np.random.default_rng(0).random((5, 5)), 1)
    for matrix in (upper.T, upper + upper.T):
        np.testing.assert_equal(edges_from_adjacency(matrix), edges_from_adjacency(upper))


def test_a_sparse_matrix_means_what_scipy_says_and_is_left_alone():
    matrix = scipy.sparse.coo_array(([1, 2, 0, 4], ([0, 0, 1, 99_999], [1, 1, 2, 99_998])), (10**5, 10**5))
    edges, weights = edges_from_adjacency(matrix)
    assert edges.tolist() == [[0, 1], [99_998, 99_999]] and weights.tolist() == [3, 4] and matrix.nnz == 4


@pytest.mark.parametrize(("matrix", "count"), [(np.eye(3), 0), (np.ones((3, 3), bool), 3)])
def test_the_result_builds_a_graph(matrix, count):
    edges, weights = edges_from_adjacency(matrix)
    assert dalcrf.Graph(np.ones((3, 1)), edges, weights[:, None]).num_edges == count


@pytest.mark.parametrize(
    ("matrix", "message"),
    [(np.ones((3, 2)), r"shape \[3, 2\].*list of edges"), ([[0, np.inf], [1, 0]], r"inf at \(0, 1\)")],
)
def test_errors_name_the_cause(matrix, message):
    with pytest.raises(ValueError, match=message):
        edges_from_adjacency(matrix)
