"""Approximate and exact inference, against enumeration."""

import itertools

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from experiments.exactness import exact, references

FOREST = np.array([[0, 1], [2, 1], [1, 3], [4, 5]])
LOOPY = np.array([[0, 1], [1, 2], [2, 0], [2, 3], [3, 4], [4, 0], [1, 4]])
Network = tuple[np.ndarray, np.ndarray, np.ndarray]


def network(edges: np.ndarray, seed: int, strength: float = 1.0) -> Network:
    """Six nodes of three labels, with a label, a pair and a whole row of pairs forbidden."""
    rng = np.random.default_rng(seed)
    node_scores, edge_scores = rng.normal(size=(6, 3)), strength * rng.normal(size=(len(edges), 3, 3))
    node_scores[0, 2] = edge_scores[0, 0, 1] = edge_scores[1, 2] = -np.inf
    return node_scores, edge_scores, edges


def enumerate_all(node_scores: np.ndarray, edge_scores: np.ndarray, edges: np.ndarray) -> tuple:
    """Return every labelling, its score, and the marginals."""
    labels = np.array(list(itertools.product(range(3), repeat=6)))
    pairs = edge_scores[np.arange(len(edges)), labels[:, edges[:, 0]], labels[:, edges[:, 1]]]
    scores = node_scores[np.arange(6), labels].sum(axis=1) + pairs.sum(axis=1)
    return labels, scores, np.tensordot(softmax(scores), np.eye(3)[labels], 1)


@pytest.mark.parametrize("propagate", [references.belief_propagation, references.tree_reweighted])
def test_propagation_is_exact_on_a_forest(propagate) -> None:
    _, scores, marginals = enumerate_all(*network(FOREST, 0))
    beliefs = propagate(*network(FOREST, 0))
    assert beliefs.converged
    assert beliefs.log_partition == pytest.approx(logsumexp(scores), abs=1e-6)
    np.testing.assert_allclose(beliefs.nodes, marginals, atol=1e-6)


@pytest.mark.parametrize("propagate", [references.belief_propagation, references.tree_reweighted])
def test_loopy_beliefs_are_the_gradient_of_their_log_partition(propagate) -> None:
    node_scores, *rest = network(LOOPY, 1)
    nudge = 1e-2 * np.outer(np.arange(6) == 3, np.arange(3) == 1)
    above, below = (propagate(node_scores + sign * nudge, *rest).log_partition for sign in (1, -1))
    # Central differences with a step of 1e-2 are good to about its square.
    assert propagate(node_scores, *rest).nodes[3, 1] == pytest.approx((above - below) / 2e-2, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_the_tree_reweighted_bound_holds_before_convergence_and_is_least_at_it(seed: int) -> None:
    problem = network(LOOPY, seed, strength=2.0)
    *early, last = (references.tree_reweighted(*problem, max_sweeps=n) for n in (1, 3, 10, 20_000))
    assert last.converged and not any(beliefs.converged for beliefs in early)
    assert logsumexp(enumerate_all(*problem)[1]) <= last.log_partition <= min(b.log_partition for b in early)


def test_edge_appearances_count_spanning_trees() -> None:
    triangle_with_tail = np.array([[0, 1], [1, 2], [2, 0], [2, 3]])
    np.testing.assert_allclose(references.edge_appearances(triangle_with_tail, 5), [2 / 3, 2 / 3, 2 / 3, 1])


def test_gibbs_sampling_finds_the_marginals() -> None:
    marginals = enumerate_all(*network(LOOPY, 2))[2]
    estimate = references.gibbs(*network(LOOPY, 2), sweeps=1000, chains=64)
    np.testing.assert_allclose(estimate, marginals, atol=0.02)  # The noise of 32,000 correlated samples.
    np.testing.assert_array_equal(estimate == 0, marginals == 0)


@pytest.mark.parametrize("seed", range(5))
def test_the_integer_program_finds_the_best_labelling(seed: int) -> None:
    labels, scores, _ = enumerate_all(*network(LOOPY, seed, strength=3.0))
    best, score = exact.best_labelling(*network(LOOPY, seed, strength=3.0))
    assert best.tolist() == labels[scores.argmax()].tolist()
    assert score == pytest.approx(scores.max())


def test_the_relaxation_is_tight_on_a_forest_and_loose_on_a_frustrated_triangle() -> None:
    forest = network(FOREST, 0)
    assert exact.relaxation_value(*forest) == pytest.approx(enumerate_all(*forest)[1].max())
    triangle = np.zeros((3, 2)), 1 - np.eye(2), LOOPY[:3]
    assert (exact.best_labelling(*triangle)[1], exact.relaxation_value(*triangle)) == pytest.approx((2, 3))


def test_a_network_with_no_allowed_labelling_is_refused() -> None:
    impossible = np.zeros((2, 2)), np.full((2, 2), -np.inf), FOREST[:1]
    with pytest.raises(ValueError, match="forbidden"):
        references.belief_propagation(*impossible)
    with pytest.raises(RuntimeError, match="infeasible"):
        exact.best_labelling(*impossible)
