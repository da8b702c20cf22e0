"""Learning tables over three nodes."""

import pickle

import cvxpy as cp
import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import dalcrf
from dalcrf.factors import Count, Learned, Table
from experiments.soak.factor_oracle import enumerate_scores

TRIPLES = np.arange(3)[:, None] + np.arange(3)


def example(chance):
    """Five bits, of which each from the third is the XOR of the two before. The first two show clearly."""
    bits = list(chance.integers(2, size=2))
    for _ in range(3):
        bits.append(bits[-1] ^ bits[-2])
    features = (2 * np.array(bits) - 1) * [2, 2, 0, 0, 0] + 0.3 * chance.normal(size=5)
    return dalcrf.Graph(features[:, None], dalcrf.chain_edges(5), factors=[Learned(TRIPLES)]), bits


@pytest.fixture(scope="module")
def parity():
    chance = np.random.default_rng(0)
    graphs, labels = zip(*(example(chance) for _ in range(12)), strict=True)
    return graphs, np.array(labels)


def dual_optimum(graph, labels):
    """Solve the dual of learning with Gini and λ = 1."""
    nodes, features = cp.Variable((len(labels), 2), nonneg=True), np.asarray(graph.node_features)
    value = len(labels) - cp.sum_squares(nodes) - cp.sum_squares(features.T @ (nodes - np.eye(2)[labels])) / 2
    rules = [cp.sum(nodes, 1) == 1]
    for scopes in (graph.edges, graph.factors[0].nodes):
        shape = [2] * scopes.shape[1]
        tables = cp.Variable((len(scopes), np.prod(shape)), nonneg=True)
        truth = np.eye(np.prod(shape))[np.ravel_multi_index(labels[scopes].T, shape)]
        value += len(scopes) - cp.sum_squares(tables) - cp.sum_squares(cp.sum(tables - truth, 0)) / 2
        for end, index in zip(scopes.T, np.indices(shape), strict=True):
            rules.append(tables @ np.eye(2)[index.ravel()] == nodes[end])
    return cp.Problem(cp.Maximize(value), rules).solve(cp.CLARABEL)


def test_the_certificate_holds_the_optimum(parity, tmp_path):
    graph, labels = dalcrf.batch(parity[0]), parity[1].ravel()
    optimum, result = dual_optimum(graph, labels), dalcrf.fit(graph, labels, checkpoint=tmp_path / "fit.npz")
    assert result.converged and result.dual <= optimum <= result.primal
    assert result.model.factor_weights[0].shape == (1, 2, 2, 2)
    assert np.mean(dalcrf.predict(result.model, graph) == labels) > 0.95

    padded = dalcrf.pad(graph, nodes=64, edges=64, factors=[40]), np.pad(labels, (0, 4))
    for again in (
        dalcrf.fit(graph, labels, checkpoint=tmp_path / "fit.npz"),
        dalcrf.fit(graph, labels, init=pickle.loads(pickle.dumps(result))),
        dalcrf.fit(graph, labels, init=result.model),
        dalcrf.fit(*padded),
        dalcrf.fit(graph, labels, mesh=jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])),
    ):
        assert again.converged and again.dual <= optimum <= again.primal

    dalcrf.save(result.model, tmp_path / "model.npz")
    np.testing.assert_array_equal(
        dalcrf.load(tmp_path / "model.npz").factor_weights, result.model.factor_weights
    )


def test_exact_learning_is_maximum_likelihood(parity):
    result = dalcrf.fit(dalcrf.batch(parity[0]), parity[1].ravel(), entropy=dalcrf.Exact(), tolerance=1e-6)
    model = result.model
    objective = (
        sum((own**2).sum() for own in (model.node_weights, model.edge_weights, *model.factor_weights)) / 2
    )
    for graph, labels in zip(*parity, strict=True):
        tables = [Table(graph.edges, model.edge_weights[0, 0]), Table(TRIPLES, model.factor_weights[0][0])]
        scores = enumerate_scores(np.array(graph.node_features @ model.node_weights[0], float), tables)[1]
        objective += logsumexp(scores) - scores[np.ravel_multi_index(labels, [2] * 5)]
    assert result.converged and result.dual - 1e-5 <= objective <= result.primal + 1e-5


def test_the_classifier_learns_parity_and_takes_constraints(parity):
    (graphs, labels), gaps = parity, parity[1].copy()
    gaps[::3, 3] = -100
    crf = dalcrf.CRFClassifier(fit_intercept=False).fit(graphs, list(gaps))
    assert crf.score(graphs, list(labels)) == 1 and isinstance(crf.entropy_, dalcrf.Exact)
    assert crf.predict_proba(graphs[:1])[0].argmax(1).tolist() == labels[0].tolist()
    assert dalcrf.CRFClassifier().fit(graphs, list(labels), init=crf).score(graphs, list(labels)) == 1
    none = [Count([np.arange(5)], 1, upper=0)]
    assert not dalcrf.predict(crf.model_, graphs[1], factors=none).any()
    np.testing.assert_allclose(dalcrf.marginals(crf.model_, graphs[1], factors=none)[:, 0], 1)
    with pytest.raises(ValueError, match="groups of factors"):
        dalcrf.predict(crf.model_, graphs[0].replace(factors=()))
