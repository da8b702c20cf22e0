"""Chains in a trace that share one table, against float64 on the host."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import dalcrf
from tests.distributions import enumeration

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


@pytest.mark.parametrize("shape", [(LABELS, LABELS), (699, LABELS, LABELS)])
def test_a_long_chain_on_the_host_is_padded_into_one_lane(shape):
    """The same chain with its edges in another order is solved by levels."""
    rng = np.random.default_rng(0)
    nodes, tables = rng.normal(size=(700, LABELS)), rng.normal(size=shape)
    chains = (tables, EDGES[:699]), (tables if len(shape) == 2 else tables[::-1], EDGES[698::-1])
    ours, other = (dalcrf.Distribution(nodes, *chain) for chain in chains)
    np.testing.assert_allclose(ours.marginals(), other.marginals(), atol=1e-5)
    assert ours.log_partition() == pytest.approx(float(other.log_partition()), rel=1e-6)
    assert (ours.argmax() == other.argmax()).all()


def test_random_masked_chains_of_any_scale_match_enumeration():
    edges = np.vstack([dalcrf.chain_edges(4), 4 + dalcrf.chain_edges(4)])

    @jax.jit
    def answers(nodes, table, mask):
        out = dalcrf.infer(nodes, table, edges, node_mask=mask, entropy=dalcrf.Exact())
        p = dalcrf.Distribution(nodes, table, edges, node_mask=mask)
        return out.status, p.log_partition(), p.marginals(), p.argmax()

    for seed in range(150):
        rng = np.random.default_rng(seed)
        nodes, table = (
            np.where(
                rng.random(shape) < rng.choice([0, 0.3]),
                rng.choice([-np.inf, -1e4]),
                rng.choice([1, 15, 40, 300]) * rng.normal(size=shape),
            ).astype("f4")
            for shape in [(8, 3), (3, 3)]
        )
        mask = (rng.random(8) < 0.85) | (np.arange(8) == 0)
        status, value, marginals, best = answers(nodes, table, mask)
        every, scores = enumeration.graph_scores(nodes.astype(float), table.astype(float), edges, mask)
        if scores.max() == -np.inf:
            assert value == -np.inf and status == int(dalcrf.Status.INFEASIBLE)
            continue
        rounding = 1e-5 + 1e-6 * max(
            np.abs(array[array > -np.inf]).max() for array in (nodes, np.append(table, 0))
        )
        assert value == pytest.approx(logsumexp(scores), abs=8 * float(rounding))
        np.testing.assert_allclose(
            marginals, np.exp(enumeration.log_marginals(every, scores, 3)), atol=rounding
        )
        assert scores[(every == np.asarray(best)).all(1)] >= scores.max() - 8 * rounding
