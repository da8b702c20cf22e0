"""Mean field, the two bounds on log Z and Gibbs sampling, against enumeration and `Exact`."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import dalcrf
from dalcrf._api import engines
from dalcrf.factors import Table
from experiments.soak import factor_oracle
from tests.oracle import inference_problem

KEY = jax.random.key(0)


@pytest.fixture
def all_wide(monkeypatch):
    monkeypatch.setattr(engines, "wide_nodes", lambda groups, count, *_, **__: np.ones(count, bool))


def log_partition(*problem, **options):
    return float(dalcrf.infer(*problem, entropy=dalcrf.Exact(), **options).value)


def test_the_bounds_meet_where_exact_is_cheap():
    nodes, factors = factor_oracle.random_problem(0)
    lower, upper = dalcrf.log_partition_bounds(nodes, factors=factors)
    assert lower == upper == pytest.approx(logsumexp(factor_oracle.enumerate_scores(nodes, factors)[1]))


@pytest.mark.parametrize("constrained", [False, True])
def test_the_bounds_hold_with_factors(all_wide, constrained):
    for seed in range(4):
        nodes, factors = factor_oracle.random_problem(seed, constrained=constrained)
        scores = factor_oracle.enumerate_scores(nodes, factors)[1]
        lower, upper = dalcrf.log_partition_bounds(nodes, factors=factors)
        assert scores.max() - 3 <= lower <= logsumexp(scores) <= upper


def test_the_bounds_hold_for_traced_edges_at_any_scale():
    bounds = jax.jit(dalcrf.log_partition_bounds)
    for seed, scale in enumerate([1e-3, 0.3, 1, 3, 30, 1e4]):
        nodes, pairs, edges = inference_problem(seed, scale)
        pairs[np.random.default_rng(seed).random(pairs.shape) < 0.1 * (seed % 2)] = -np.inf
        lower, upper = bounds(nodes, pairs, edges)
        assert -np.inf < lower <= log_partition(nodes, pairs, edges) <= upper


def test_a_wide_component_leaves_a_narrow_one_exact():
    rng, wide = np.random.default_rng(0), np.transpose(np.triu_indices(40, 1))
    nodes, pairs, edges = inference_problem(0)
    others = rng.normal(size=(40, 3))
    tables = np.concatenate([pairs, np.zeros((len(wide), 3, 3))])
    found = dalcrf.log_partition_bounds(np.vstack([nodes, others]), tables, np.vstack([edges, wide + 7]))
    true = log_partition(nodes, pairs, edges) + logsumexp(others, 1).sum()
    assert true - 0.01 < found[0] <= true <= found[1] < true + 0.01


def test_each_bound_has_marginals_for_its_gradient(all_wide):
    nodes, pairs, edges = inference_problem(0, 0.5)
    slopes = jax.jit(jax.jacrev(lambda nodes: dalcrf.log_partition_bounds(nodes, pairs, edges)))(nodes)
    change = 0.02 * np.random.default_rng(0).normal(size=nodes.shape)
    after, before = (dalcrf.log_partition_bounds(nodes + own, pairs, edges) for own in (change, -change))
    differences = np.subtract(after, before) / 2
    np.testing.assert_allclose([np.vdot(own, change) for own in slopes], differences, atol=1e-3)


def test_no_labelling_gives_minus_infinity(all_wide):
    nodes = np.array([[0, -np.inf]] * 3)
    barred = np.where(np.eye(2), -np.inf, 0)
    assert dalcrf.log_partition_bounds(nodes, barred, [[0, 1], [1, 2], [2, 0]]) == (-np.inf, -np.inf)


@pytest.mark.parametrize("traced", [False, True])
def test_gibbs_draws_labellings_by_their_probabilities(traced):
    nodes, factors = factor_oracle.random_problem(1, nodes=4, constrained=False)
    edges, table = np.array([[0, 1], [3, 2]]), np.where(np.eye(3, k=1), -np.inf, np.eye(3))
    chances = softmax(factor_oracle.enumerate_scores(nodes, [*factors, Table(edges, table)])[1])

    def draw(nodes, edges):
        return dalcrf.sample(nodes, table, edges, factors=factors, key=KEY, num_samples=4000, sweeps=40)

    labels = np.asarray((jax.jit(draw) if traced else draw)(nodes, edges))
    counts = np.bincount(np.ravel_multi_index(labels.T, [3] * 4), minlength=81)
    assert (np.abs(counts - 4000 * chances) <= 4.5 * np.sqrt(4000 * chances) + (chances > 0)).all()


def test_gibbs_takes_a_graph_that_is_too_wide_for_exact():
    edges, mask = dalcrf.grid_edges(40, 40), np.arange(1600) > 0
    nodes, pairs = np.random.default_rng(0).normal(size=(1600, 4)), dalcrf.pairs.Potts(0.4)
    with pytest.raises(MemoryError, match=r"Bethe\(\).*sweeps="):
        dalcrf.sample(nodes, pairs, edges, key=KEY)
    labels = np.asarray(
        dalcrf.sample(nodes, pairs, edges, key=KEY, node_mask=mask, num_samples=20, sweeps=20)
    )
    near = dalcrf.infer(nodes, pairs, edges, node_mask=mask, entropy=dalcrf.Bethe())
    agreeing = (labels[:, edges[:, 0]] == labels[:, edges[:, 1]]).mean()
    assert (labels[:, 0] == -1).all() and labels[:, 1:].min() == 0
    assert agreeing == pytest.approx(np.einsum("ekk->e", near.edges).mean(), abs=0.01)


def test_gibbs_needs_a_sweep():
    with pytest.raises(ValueError, match="sweeps"):
        dalcrf.sample(np.zeros((2, 2)), key=KEY, sweeps=0)
