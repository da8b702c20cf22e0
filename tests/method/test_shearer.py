"""`Shearer` against the softmax, enumeration and cvxpy. The soak checks its certificates and derivatives."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from sklearn.linear_model import LogisticRegression

import dalcrf
from dalcrf.factors import Learned, Table
from experiments.soak.factor_oracle import enumerate_scores, random_problem, relaxation

SHEARER = dalcrf.Shearer()
HUB = np.concatenate([np.c_[np.zeros(59, int), np.arange(1, 60)], dalcrf.chain_edges(30)[1:]])
GRAPHS = {"hub": HUB, "complete": np.transpose(np.triu_indices(60, 1)), "grid": dalcrf.grid_edges(6, 10)}


@pytest.mark.parametrize("name", GRAPHS)
def test_with_pair_scores_of_zero_it_is_the_softmax(name):
    nodes, mask = 2 * np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) != 7
    nodes[3, 0] = -np.inf
    factors = [Table([[0, 4, 9], [4, 5, 6]], np.zeros((3, 3, 3)))]
    out = dalcrf.infer(
        nodes, np.zeros((3, 3)), GRAPHS[name], factors=factors, node_mask=mask, entropy=dalcrf.Shearer(0.5)
    )
    np.testing.assert_allclose(out.nodes[mask], softmax(nodes[mask] / 0.5, 1), atol=2e-3)
    assert float(out.value) == pytest.approx(0.5 * logsumexp(nodes[mask] / 0.5, 1).sum(), abs=2e-3)


@pytest.mark.parametrize("seed", range(8))
def test_its_value_is_cvxpys_and_lies_between_log_z_and_shannons(seed):
    nodes, factors = random_problem(seed, constrained=False)
    out, looser = (dalcrf.infer(nodes, factors=factors, entropy=own) for own in (SHEARER, dalcrf.Shannon()))
    value, marginals, _ = relaxation(nodes, factors, shearer=True)
    assert logsumexp(enumerate_scores(nodes, factors)[1]) <= value <= out.value + 1e-6 <= looser.value
    assert out.value <= value + out.gap + 1e-6
    np.testing.assert_allclose(out.nodes, marginals, atol=5e-3)


def test_with_edges_that_score_nothing_it_is_logistic_regression_at_the_same_strength():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(60, 4)), rng.integers(3, size=60)
    graph = dalcrf.Graph(features, HUB, np.zeros((len(HUB), 1)))
    result = dalcrf.fit(graph, labels, entropy=SHEARER, regularization=2, tolerance=1e-5)
    theirs = LogisticRegression(C=1 / 2, fit_intercept=False, tol=1e-8).fit(features, labels)
    np.testing.assert_allclose(result.model.node_weights[0], theirs.coef_.T, atol=5e-3)


def test_learned_factors_checkpoints_a_mesh_and_saving(tmp_path):
    rng = np.random.default_rng(0)
    triples = [Learned(np.arange(10)[:, None] + np.arange(3))]
    graph = dalcrf.Graph(rng.normal(size=(12, 2)), dalcrf.grid_edges(3, 4), factors=triples)
    labels, options = rng.integers(2, size=12), {"entropy": SHEARER, "checkpoint": tmp_path / "state.npz"}
    result = dalcrf.fit(graph, labels, **options)
    assert dalcrf.fit(graph, labels, **options).epochs == 0
    on_a_mesh = dalcrf.fit(graph, labels, entropy=SHEARER, mesh=jax.make_mesh((1,), ("examples",)))
    assert on_a_mesh.dual <= result.primal and result.dual <= on_a_mesh.primal
    dalcrf.save(result.model, tmp_path / "model.npz")
    assert type(dalcrf.load(tmp_path / "model.npz").entropy) is dalcrf.Shearer
