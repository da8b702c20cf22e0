"""Tables of any size and hard constraints, against enumeration, cvxpy and finite differences."""

import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp, softmax

import dalcrf
from dalcrf.factors import AllDifferent, Count, Table
from experiments.soak.factor_oracle import enumerate_scores, random_problem, relaxation


@pytest.mark.parametrize("entropy", [dalcrf.Gini(), dalcrf.Shannon()], ids=["Gini", "Shannon"])
@pytest.mark.parametrize("constrained", [False, True])
def test_the_relaxation_is_that_of_cvxpy(entropy, constrained):
    for seed in range(3):
        nodes, factors = random_problem(seed, constrained=constrained)
        value, marginals, tables = relaxation(nodes, factors, isinstance(entropy, dalcrf.Shannon))
        out = dalcrf.infer(nodes, factors=factors, entropy=entropy)
        assert out.converged and value - 1e-5 <= out.value <= value + 2e-3
        np.testing.assert_allclose(out.nodes, marginals, atol=5e-3)
        for found, true in zip(out.factors, tables, strict=False):
            np.testing.assert_allclose(np.reshape(found, true.shape), true, atol=5e-3)
        assert not constrained or (out.factors[-1] <= 1 + 1e-4).all()
        again = dalcrf.infer(nodes, factors=factors, entropy=entropy, init=out)
        assert again.converged and again.epochs <= out.epochs + 10


@pytest.mark.parametrize("seed", range(8))
def test_exact_answers_are_those_of_enumeration(seed):
    nodes, factors = random_problem(seed, constrained=seed % 2)
    every, scores = enumerate_scores(nodes, factors)
    out, best = (
        dalcrf.infer(nodes, factors=factors, entropy=dalcrf.Exact()),
        dalcrf.decode(nodes, factors=factors),
    )
    marginals = np.tensordot(softmax(scores), np.eye(3)[every], 1)
    assert out.value == pytest.approx(logsumexp(scores), abs=1e-5)
    np.testing.assert_allclose(out.nodes, marginals, atol=1e-6)
    triple = np.zeros((3, 3, 3))
    np.add.at(triple, tuple(every[:, factors[0].nodes[1]].T), softmax(scores))
    np.testing.assert_allclose(out.factors[0][1], triple, atol=1e-6)
    assert best.optimal and best.labels.tolist() == every[scores.argmax()].tolist()
    assert best.score == pytest.approx(scores.max(), abs=1e-5) and 0 <= best.gap < 1e-4
    loss = dalcrf.loss(nodes, labels=best.labels, factors=factors, entropy=dalcrf.Exact())
    assert loss == pytest.approx(logsumexp(scores) - scores.max(), abs=1e-5)
    assert (
        dalcrf.loss(nodes, labels=every[scores.argmin()], factors=factors, entropy=dalcrf.Exact()) == np.inf
    )

    drawn = np.asarray(dalcrf.sample(nodes, factors=factors, key=jax.random.key(seed), num_samples=4000))
    assert np.isfinite(scores[np.ravel_multi_index(drawn.T, [3] * 6)]).all()
    np.testing.assert_allclose(np.eye(3)[drawn].mean(0), marginals, atol=0.035)


@pytest.mark.parametrize(
    "entropy", [dalcrf.Gini(), dalcrf.Shannon(), dalcrf.Exact()], ids=["Gini", "Shannon", "Exact"]
)
def test_derivatives_are_finite_differences(entropy, float64):
    (nodes, factors), chance = random_problem(1), np.random.default_rng(0)
    point = nodes, factors[0].scores
    direction, weights = [chance.normal(size=own.shape) for own in point], chance.normal(size=nodes.shape)

    def output(nodes, triples):
        groups = [Table(factors[0].nodes, triples), *factors[1:]]
        out = dalcrf.infer(nodes, factors=groups, entropy=entropy, tolerance=1e-11, max_epochs=5000)
        return (weights * out.nodes).sum() + out.value + out.factors[0][0, 1].sum() + out.factors[4].sum()

    run = jax.jit(jax.value_and_grad(output, (0, 1)))
    ends = [run(*(x + step * d for x, d in zip(point, direction, strict=True)))[0] for step in (1e-4, -1e-4)]
    gradient = run(*point)[1]
    assert sum(map(np.vdot, gradient, direction)) == pytest.approx(float(ends[0] - ends[1]) / 2e-4, rel=2e-3)


def test_a_batch_of_traced_problems_equals_each_alone():
    (nodes, factors), mask = random_problem(2), np.array([[True] * 6, [True] * 5 + [False]])
    scores = np.stack([nodes, -nodes])

    def solve(nodes, mask, factors):
        best = dalcrf.decode(nodes, factors=factors, node_mask=mask)
        return dalcrf.infer(nodes, factors=factors, node_mask=mask).nodes, best.labels, best.optimal

    together = jax.jit(jax.vmap(solve, (0, 0, None)))(scores, mask, factors)
    for member in range(2):
        for batched, alone in zip(together, solve(scores[member], mask[member], factors), strict=True):
            np.testing.assert_allclose(batched[member], alone, atol=5e-3)


def test_a_masked_node_takes_its_tables_and_leaves_its_counts():
    factors = [Table([[0, 1, 2]], -9 * np.ones((2, 2, 2))), Count([[0, 1, 2], [2, -1, -1]], 1, lower=1)]
    best = dalcrf.decode([[0, -1.0], [0, -2.0], [0, 5.0]], factors=factors, node_mask=[True, True, False])
    assert best.labels.tolist() == [1, 0, -1] and best.score == -1 and best.optimal


def test_a_table_over_two_nodes_is_an_edge():
    chance = np.random.default_rng(0)
    nodes, tables, edges = chance.normal(size=(4, 3)), chance.normal(size=(3, 3, 3)), dalcrf.chain_edges(4)
    for entropy in (dalcrf.Gini(), dalcrf.TreeReweighted()):
        plain = dalcrf.infer(nodes, tables, edges, entropy=entropy)
        split = dalcrf.infer(
            nodes, tables[:1], edges[:1], factors=[Table(edges[1:], tables[1:])], entropy=entropy
        )
        np.testing.assert_array_equal(np.concatenate([split.edges, *split.factors]), plain.edges)


def matching(size):
    """Each row of a matrix takes one column."""
    return [AllDifferent([np.arange(size)])]


@pytest.mark.parametrize("size", [5, 30])
def test_a_matching_is_the_best_assignment(size):
    scores = np.random.default_rng(size).normal(size=(size, size))
    best = dalcrf.decode(scores, factors=matching(size))
    assert best.optimal and best.labels.tolist() == linear_sum_assignment(scores, maximize=True)[1].tolist()


def test_shannon_on_a_matching_is_sinkhorn():
    scores = np.random.default_rng(0).normal(size=(8, 8))
    scaled = np.exp(scores)
    for _ in range(500):
        scaled /= scaled.sum(0)
        scaled /= scaled.sum(1, keepdims=True)
    out = dalcrf.infer(scores, factors=matching(8), entropy=dalcrf.Shannon())
    np.testing.assert_allclose(out.nodes, scaled, atol=1e-3)


@pytest.mark.parametrize("factors", [[AllDifferent([[0, 1, 2]])], [Count([[0, 1, 2]], 0, lower=4, upper=5)]])
def test_constraints_that_nothing_meets_are_infeasible_in_their_component_alone(factors):
    nodes = np.array([[0, 1.0]] * 4)
    for solve in (dalcrf.decode, dalcrf.infer, lambda *a, **k: dalcrf.infer(*a, **k, entropy=dalcrf.Exact())):
        with pytest.warns(dalcrf.ConvergenceWarning):
            out = solve(nodes, factors=factors)
        assert out.status == "infeasible"
        if solve is dalcrf.decode:
            assert out.labels.tolist() == [-1, -1, -1, 1] and out.score == -np.inf and not out.optimal
        else:
            assert np.isnan(out.nodes[:3]).all() and out.nodes[3].argmax() == 1 and out.value == -np.inf


def test_a_broken_constraint_never_passes_for_an_answer():
    with pytest.warns(dalcrf.ConvergenceWarning):
        best = dalcrf.decode([[0, 1.0], [0, 1.0]], factors=[Count([[0, 1]], 1)], time_limit=0)
    assert best.score == -np.inf and not best.converged and not best.optimal and best.bound >= 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"entropy": dalcrf.TreeReweighted()}, ValueError, "TreeReweighted is for nodes and edges"),
        ({"entropy": dalcrf.QuadraticTRW()}, ValueError, "cannot take other factors"),
        ({"slots": 4}, ValueError, "slots is for nodes and edges"),
        ({"entropy": dalcrf.Bethe()}, MemoryError, r"row 0 of factors\[0\] as a table over 60 nodes"),
    ],
)
def test_what_cannot_take_a_constraint_says_so(options, error, message):
    with pytest.raises(error, match=message):
        dalcrf.infer(np.zeros((60, 2)), factors=[Count([np.arange(60)], 1)], **options)
