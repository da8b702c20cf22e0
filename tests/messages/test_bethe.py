"""Belief propagation, against enumeration and a plain implementation."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import dalcrf
from dalcrf.factors import Count, Table
from experiments.exactness.propagation import plain_propagation
from experiments.soak import factor_oracle
from tests.oracle import inference_problem

BETHE = dalcrf.Bethe()


def test_it_finds_the_fixed_point_of_plain_belief_propagation():
    for seed in range(4):
        nodes, pairs, edges = inference_problem(seed)
        out = dalcrf.infer(nodes, pairs, edges, entropy=BETHE)
        wanted = plain_propagation(nodes, [Table(edges, pairs)])
        assert wanted.settled and out.converged and np.isnan(out.gap) and out.residual <= 1e-5
        np.testing.assert_allclose(out.nodes, wanted.marginals, atol=1e-4)
        assert float(out.value) == pytest.approx(wanted.value, abs=1e-3)


def test_it_is_exact_on_a_tree_of_factors():
    rng = np.random.default_rng(0)
    nodes, scores = rng.normal(size=(7, 3)), rng.normal(size=(2, 3, 3, 3))
    scores[0, 1, :, 2] = -np.inf
    factors = [Table([[0, 1, 2], [3, 2, 4]], scores), Count([[4, 5, 6]], 1, upper=1)]
    every, totals = factor_oracle.enumerate_scores(nodes, factors)
    out = dalcrf.infer(nodes, factors=factors, entropy=BETHE)
    assert float(out.value) == pytest.approx(logsumexp(totals), abs=1e-4)
    np.testing.assert_allclose(out.nodes, np.tensordot(softmax(totals), np.eye(3)[every], 1), atol=1e-4)


def test_on_a_chain_it_has_no_gap():
    out = dalcrf.infer(np.zeros((3, 2)), np.zeros((2, 2)), dalcrf.chain_edges(3), entropy=BETHE)
    assert out.gap == 0 and float(out.value) == pytest.approx(np.log(8))


def test_messages_that_swing_are_reported():
    rng, edges = np.random.default_rng(0), dalcrf.grid_edges(12, 12)
    pairs = dalcrf.pairs.Potts(8 * rng.normal(size=len(edges)))
    with pytest.warns(dalcrf.ConvergenceWarning, match="with a residual of.*have not settled"):
        out = dalcrf.infer(rng.normal(size=(144, 2)), pairs, edges, entropy=BETHE, max_epochs=50)
    assert not out.converged and np.isnan(out.gap) and out.residual > 1e-5


def test_nothing_is_fitted_under_it():
    graph, labels = dalcrf.Graph(np.eye(3), [[0, 1], [1, 2], [2, 0]]), [0, 1, 1]
    for fit in (
        lambda: dalcrf.fit(graph, labels, entropy=BETHE),
        lambda: dalcrf.fit_latent(graph, [0, -1, 1], entropy=BETHE),
        lambda: dalcrf.CRFClassifier(entropy=BETHE).fit([graph], [labels]),
    ):
        with pytest.raises(ValueError, match="Bethe is not concave"):
            fit()


def test_a_model_predicts_with_it_and_keeps_it(tmp_path):
    nodes, pairs, edges = inference_problem(0)
    dalcrf.save(dalcrf.Model(np.eye(3)[None], pairs[None, :1], BETHE), tmp_path / "model.npz")
    found = dalcrf.marginals(dalcrf.load(tmp_path / "model.npz"), dalcrf.Graph(nodes, edges))
    np.testing.assert_allclose(found, plain_propagation(nodes, [Table(edges, pairs[0])]).marginals, atol=1e-4)


@pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")
def test_a_graph_that_can_be_coloured_is_never_called_infeasible():
    for seed in range(6):
        rng, pairs = np.random.default_rng(seed), np.transpose(np.triu_indices(40, 1))
        colours = rng.integers(3, size=40)
        edges = np.array([pair for pair in pairs if np.ptp(colours[pair]) and rng.random() < 0.2])
        out = dalcrf.infer(rng.normal(size=(40, 3)), np.where(np.eye(3), -np.inf, 0), edges, entropy=BETHE)
        assert out.status != dalcrf.Status.INFEASIBLE and np.isfinite(out.nodes).all()
