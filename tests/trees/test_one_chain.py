import itertools

import numpy as np
import pytest
from scipy.special import logsumexp

from dalcrf._trees.one_chain import sum_over_chain


@pytest.mark.parametrize(("length", "scale"), [(1, 1), (2, 1), (5, 1), (5, 1e4)])
def test_it_sums_over_every_labelling(length, scale):
    rng = np.random.default_rng(length)
    scores, table = scale * rng.normal(size=(length, 3)), scale * rng.normal(size=(3, 3))
    scores[0, 1] = table[0, 2] = table[2, 2] = table[1, 2] = -np.inf
    every = np.array([*itertools.product(range(3), repeat=length)])
    totals = (scores[range(length), every].sum(1) + table[every[:, :-1], every[:, 1:]].sum(1)) / 0.5
    marginals, value = sum_over_chain(scores, table, 0.5)
    assert value == pytest.approx(0.5 * logsumexp(totals))
    expected = np.einsum("s,snk->nk", np.exp(totals - logsumexp(totals)), np.eye(3)[every])
    np.testing.assert_allclose(marginals, expected, atol=1e-9)


@pytest.mark.filterwarnings("error")
def test_a_chain_with_no_labelling_has_no_mass():
    assert sum_over_chain(np.zeros((2, 2)), np.full((2, 2), -np.inf), 1.0)[1] == -np.inf
