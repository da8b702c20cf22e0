import numpy as np
import pytest
from scipy.special import logsumexp

from dalcrf._forests.host_chains import forward_backward, sum_over_chains
from tests import forests


@pytest.mark.parametrize(("length", "scale"), [(1, 1), (2, 1), (5, 1), (5, 1e4)])
def test_it_sums_over_every_labelling(length, scale):
    rng = np.random.default_rng(length)
    scores, table = scale * rng.normal(size=(length, 3)), scale * rng.normal(size=(3, 3))
    scores[0, 1] = table[0, 2] = table[2, 2] = table[1, 2] = -np.inf
    edges = np.c_[: length - 1, 1:length]
    expected = forests.exact(scores / 0.5, table / 0.5, edges, np.ones(length, bool))
    sums = sum_over_chains(scores, table, np.array([length]), 0.5)
    assert sums.bounds.sum() == pytest.approx(expected[0])
    np.testing.assert_allclose(sums.nodes, expected[1], atol=1e-9)


@pytest.mark.filterwarnings("error")
def test_a_chain_with_no_labelling_has_no_mass():
    sums = sum_over_chains(np.zeros((2, 2)), np.full((2, 2), -np.inf), np.array([2]), 1.0)
    assert sums.bounds.sum() == -np.inf


@pytest.mark.parametrize(("stickiness", "scale"), [(0, 1), (8, 0.1), (140, 0.01), (140, 300), (3, 1e4)])
@pytest.mark.parametrize("lengths", [[1], [2, 1, 3], [700], [1, 350, 1, 1, 29, 31, 30, 60]], ids=str)
def test_pieces_give_what_one_walk_in_logarithms_does(lengths, stickiness, scale):
    rng, count = np.random.default_rng(0), sum(lengths)
    scores, table = scale * rng.normal(size=(count, 3)), rng.normal(size=(3, 3)) + stickiness * np.eye(3)
    scores[rng.random(count) < 0.01, 1] = -np.inf
    incoming = np.concatenate([np.r_[0, np.full(length - 1, rng.uniform(1, 2))] for length in lengths])
    forward, backward = scores.copy(), np.zeros_like(scores)
    for node in np.flatnonzero(incoming):
        forward[node] += logsumexp(forward[node - 1, :, None] + table, 0)
    for node in np.flatnonzero(incoming)[::-1]:
        backward[node - 1] = logsumexp(table + scores[node] + backward[node], 1)
    totals = logsumexp(forward + backward, 1)
    pairs = forward[:-1, :, None] + table + (scores + backward)[1:, None] - totals[1:, None, None]

    found, starts = forward_backward(scores, table, incoming), np.flatnonzero(incoming == 0)
    np.testing.assert_allclose(np.add.reduceat(found.bounds, starts), totals[starts], 1e-9)
    np.testing.assert_allclose(found.nodes, np.exp(forward + backward - totals[:, None]), atol=1e-7)
    np.testing.assert_allclose(
        found.pairs, np.tensordot(incoming[1:], np.exp(pairs.clip(max=0)), 1), atol=1e-5
    )
