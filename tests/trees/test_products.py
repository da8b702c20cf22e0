"""Chains in a trace that share one table, against float64 on the host."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import dalcrf

LENGTH, LABELS = 2000, 4
EDGES = dalcrf.chain_edges(LENGTH)


@jax.jit
def solve(nodes, table):
    def value(nodes, table):
        return dalcrf.infer(nodes, table, EDGES, entropy=dalcrf.Exact()).value

    return jax.value_and_grad(value, (0, 1))(nodes, table)


def forward_backward(nodes, table):
    before, after = np.zeros((2, *nodes.shape))
    for t in range(1, LENGTH):
        before[t] = np.logaddexp.reduce((before[t - 1] + nodes[t - 1])[:, None] + table, 0)
        after[-1 - t] = np.logaddexp.reduce(table + after[-t] + nodes[-t], 1)
    value = logsumexp(before[-1] + nodes[-1])
    pairs = (before + nodes)[:-1, :, None] + table + (after + nodes)[1:, None]
    return value, (np.exp(before + nodes + after - value), np.exp(pairs - value).sum(0))


@pytest.mark.parametrize("case", ["constant", "held", "all but forbidden", "lost and regained"])
def test_sums_are_right_near_underflow_and_do_not_drift(case):
    rng = np.random.default_rng(0)
    nodes, table = rng.normal(size=(LENGTH, LABELS)), rng.normal(size=(LABELS, LABELS))
    if case == "constant":
        nodes[:] = nodes[0]
    elif case == "held":  # Some sums have no allowed term.
        table[0, 1] = nodes[::3, 1:] = -np.inf
    elif case == "all but forbidden":
        table[:, 3] = table[2] = -1e4
    else:  # No label may change, and the one that wins in the end is far behind at first.
        table[~np.eye(LABELS, dtype=bool)] = -np.inf
        table[np.diag_indices(LABELS)] = nodes[:] = 0
        nodes[[10, 11, -12, -11], 3], nodes[100:110, 3] = -60, 25
    value, slopes = solve(nodes.astype("f4"), table.astype("f4"))
    true_value, true_slopes = forward_backward(nodes, table)
    assert value == pytest.approx(true_value, rel=1e-5, abs=1e-3)
    for ours, truth in zip(slopes, true_slopes, strict=True):
        np.testing.assert_allclose(ours, truth, rtol=2e-4, atol=1e-5)
