"""The loss of labels that are only known to lie in a set."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import dalcrf

EXACT, EDGES = dalcrf.TreeReweighted(), np.array([[0, 1], [2, 1], [1, 3]])
RNG = np.random.default_rng(0)
NODES, TABLE = RNG.normal(size=(4, 3)), RNG.normal(size=(3, 3))
ALLOWED = np.array([[1, 0, 0], [1, 1, 1], [0, 1, 1], [1, 1, 1]], bool)


def enumerated(nodes, table):
    """Return -log P(each label is allowed)."""
    labels = np.array(list(itertools.product(range(3), repeat=4)))
    scores = nodes[range(4), labels].sum(1) + table[labels[:, EDGES[:, 0]], labels[:, EDGES[:, 1]]].sum(1)
    return logsumexp(scores) - logsumexp(scores[ALLOWED[range(4), labels].all(1)])


def loss(nodes, table, allowed=ALLOWED, labels=None, entropy=EXACT):
    return dalcrf.loss(nodes, table, EDGES, labels, allowed=allowed, entropy=entropy)


def test_it_is_the_marginal_likelihood_with_its_gradient(float64):
    value, slopes = jax.jit(jax.value_and_grad(loss, (0, 1)))(NODES, TABLE, ALLOWED)
    assert [value, loss(NODES, TABLE)] == pytest.approx([enumerated(NODES, TABLE)] * 2, abs=1e-10)
    moves = 1e-6 * RNG.normal(size=(4, 3)), 1e-6 * RNG.normal(size=(3, 3))
    change = enumerated(NODES + moves[0], TABLE + moves[1]) - enumerated(NODES - moves[0], TABLE - moves[1])
    assert sum(map(np.vdot, slopes, moves)) == pytest.approx(change / 2, rel=1e-6)


@pytest.mark.parametrize("entropy", [EXACT, dalcrf.Gini()], ids=["exact", "Gini"])
def test_one_label_each_is_the_ordinary_loss_and_all_labels_cost_nothing(entropy):
    labels = [0, 2, 1, 1]
    ordinary = float(loss(NODES, TABLE, None, labels, entropy))
    assert loss(NODES, TABLE, np.eye(3, dtype=bool)[labels], None, entropy) == pytest.approx(
        ordinary, abs=1e-3
    )
    assert loss(NODES, TABLE, ALLOWED, labels, entropy) == pytest.approx(ordinary)
    assert loss(NODES, TABLE, np.ones((4, 3), bool), None, entropy) == 0


def test_sets_that_leave_no_labelling_cost_infinity():
    table = np.where(np.eye(3), 0, -np.inf)
    assert loss(NODES, table) == np.inf == loss(NODES, TABLE, labels=[1, 1, 1, 1])


def test_a_node_with_no_allowed_label_and_a_call_with_neither_are_refused():
    with pytest.raises(ValueError, match="leaves node 1 no label"):
        loss(NODES, TABLE, ALLOWED & (np.arange(4) != 1)[:, None])
    with pytest.raises(TypeError, match="needs labels, or else allowed"):
        loss(NODES, TABLE, None)
