"""Long counts under `Exact`, against enumeration and a plain dynamic program."""

import collections
import tracemalloc

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import chisquare

import dalcrf
from dalcrf.factors import Count, Table

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*infeasible")]

EXACT = dalcrf.Exact()
NODES = 9  # With three labels, a row of eight nodes is already too long for a table.
EVERY = np.indices([3] * NODES).reshape(NODES, -1).T
GRID = np.arange(400).reshape(20, 20)


def choose(chosen, nodes, weights=None):
    return [Count([np.arange(nodes)], 1, chosen, chosen, weights)]


def random_count(rng):
    """Draw two rows with weights of both signs, and bounds that may be open, fractions, or out of reach."""
    nodes = np.array([rng.permutation(NODES) for _ in range(2)])
    nodes[1, rng.choice(NODES, rng.choice([0, 1, 5]), replace=False)] = -1
    lower = rng.integers(-3, 4, 2) + rng.choice([0, 0, 0.4], 2)
    upper = lower + rng.choice([0, 1, 3, 50, np.inf], 2)
    lower[rng.random(2) < 0.3] = -np.inf
    weights = rng.integers(rng.choice([-2, 0]), 3, nodes.shape)
    return Count(nodes, rng.integers(3, size=nodes.shape), lower, upper, weights)


def enumerated(nodes, pairs, edges, counts, mask):
    """Return the score of each of `EVERY`, with masked nodes held to label 0, and each count's sums."""
    scores = np.where(mask, nodes[np.arange(NODES), EVERY], np.where(EVERY, -np.inf, 0)).sum(1)
    for first, second in edges[mask[edges].all(1)]:
        scores += pairs[EVERY[:, first], EVERY[:, second]]
    sums = []
    for count in counts:
        live = (count.nodes >= 0) & mask[count.nodes]
        sums.append(((EVERY[:, count.nodes] == count.label) * live * count.weights).sum(2))
        scores[(((sums[-1] < count.lower) | (sums[-1] > count.upper)) & live.any(1)).any(1)] = -np.inf
    return scores, sums


def log_partition(nodes, pairs, weights, lower, upper):
    """Run along a chain, with a score for each last label and each weighted count of ones."""
    states = {(label, label * weights[0]): nodes[0, label] for label in (0, 1)}
    for scores, weight in zip(nodes[1:], weights[1:], strict=True):
        reached = collections.defaultdict(lambda: -np.inf)
        for (last, total), score in states.items():
            for label in (0, 1):
                state = label, total + label * weight
                reached[state] = np.logaddexp(reached[state], score + pairs[last, label] + scores[label])
        states = reached
    return logsumexp([score for (_, total), score in states.items() if lower <= total <= upper])


def test_marginals_and_losses_match_enumeration():
    infeasible = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        nodes = rng.choice([1, 300]) * rng.normal(size=(NODES, 3))
        nodes[rng.random(NODES) < rng.choice([0, 0.5]), rng.integers(1, 3) :] = -np.inf
        pairs = rng.normal(size=(3, 3))
        edges = dalcrf.chain_edges(NODES)[: rng.choice([1, NODES])]
        mask = np.arange(NODES) != rng.choice([-1, 0, 4])
        counts = [random_count(rng) for _ in range(rng.integers(1, 3))]
        scores, sums = enumerated(nodes, pairs, edges, counts, mask)
        problem = {"factors": [*counts, Table([[5, 6, 7]], np.zeros((3, 3, 3)))], "node_mask": mask}
        out = dalcrf.infer(nodes, pairs, edges, entropy=EXACT, **problem)
        if scores.max() == -np.inf:
            infeasible += 1
            assert out.status == "infeasible" and out.value == -np.inf and np.isnan(out.nodes[mask]).all()
            assert (dalcrf.sample(nodes, pairs, edges, key=jax.random.key(0), **problem) == -1).all()
            continue
        chances = softmax(scores)
        assert out.converged and out.value == pytest.approx(logsumexp(scores), abs=1e-9)
        marginals = np.tensordot(chances, np.eye(3)[EVERY], 1) * mask[:, None]
        np.testing.assert_allclose(out.nodes, marginals, atol=1e-9)
        for tables, scope in [(out.edges, [0, 1]), (out.factors[-1], [5, 6, 7])]:
            joint = np.zeros(tables[0].shape)
            np.add.at(joint, tuple(EVERY[:, scope].T), chances * mask[scope].all())
            np.testing.assert_allclose(tables[0], joint, atol=1e-9)
        np.testing.assert_allclose(out.factors[:-1], chances @ np.array(sums), atol=1e-9)
        for row in (scores.argmax(), rng.integers(len(scores))):
            labels = EVERY[row] * mask
            score = scores[np.ravel_multi_index(labels, [3] * NODES)]
            loss = dalcrf.loss(nodes, pairs, edges, labels, entropy=EXACT, **problem)
            assert loss == pytest.approx(logsumexp(scores) - score, abs=1e-8)
    assert 5 < infeasible < 40


@pytest.mark.parametrize(
    ("size", "signs", "lower", "upper"),
    [(50, [1], 5, 5), (200, [1], 20, 20), (200, [1], 3, np.inf), (60, [-3, 1, 2], -np.inf, -20)],
)
def test_a_long_chain_with_a_count_matches_dynamic_programming(size, signs, lower, upper):
    rng = np.random.default_rng(0)
    nodes = rng.normal(size=(size, 2))
    pairs = rng.normal(size=(2, 2))
    weights = rng.choice(signs, size)
    order = rng.permutation(size)
    factors = [Count([order], 1, lower, upper, [weights[order]])]
    expected = log_partition(nodes, pairs, weights, lower, upper)
    bounds = dalcrf.log_partition_bounds(nodes, pairs, dalcrf.chain_edges(size), factors=factors)
    np.testing.assert_allclose(bounds, [expected, expected], rtol=1e-12)


def test_many_budgets_over_few_nodes_stay_within_reach():
    weights = np.random.default_rng(0).integers(1, 5, (8, 15))
    factors = [Count([np.arange(15)], 1, upper=20, weights=[row]) for row in weights]
    met = (weights @ np.indices([2] * 15).reshape(15, -1) <= 20).all(0)
    out = dalcrf.infer(np.zeros((15, 2)), factors=factors, entropy=EXACT)
    assert out.value == pytest.approx(np.log(met.sum()))


def test_samples_have_the_right_frequencies():
    gains = np.random.default_rng(0).normal(0, 0.3, 14)
    nodes = np.outer(gains, [0, 1])
    drawn = np.asarray(dalcrf.sample(nodes, factors=choose(2, 14), key=jax.random.key(0), num_samples=8000))
    assert (drawn.sum(1) == 2).all()
    pairs = np.triu_indices(14, 1)
    chances = softmax(np.add.outer(gains, gains)[pairs])
    assert chisquare((drawn.T @ drawn)[pairs], 8000 * chances).pvalue > 0.01


def test_a_trace_takes_any_mask_and_has_second_derivatives():
    rng = np.random.default_rng(0)
    nodes, direction = rng.normal(size=(2, 4, 2))
    factors = [Count([[0, 1, 2, 3]], [[0, 1, 0, 1]], 1, 2, [[1, 2, -1, 1]])]
    masks = np.array([[1, 1, 1, 1], [0, 1, 1, 1], [0, 0, 0, 0], [0, 0, 1, 0]], bool)

    def infer(nodes, mask):
        return dalcrf.infer(nodes, factors=factors, node_mask=mask, entropy=EXACT)

    def traced(mask):
        gradient = jax.value_and_grad(lambda nodes: infer(nodes, mask).value)
        drawn = dalcrf.sample(nodes, factors=factors, node_mask=mask, key=jax.random.key(0), num_samples=20)
        return jax.jvp(gradient, (nodes,), (direction,)), drawn

    ((values, gradients), (_, curvatures)), drawn = jax.jit(jax.vmap(traced))(masks)
    np.testing.assert_allclose(values, [infer(nodes, mask).value for mask in masks])
    assert values[3] == -np.inf and (drawn[2:] == -1).all()
    for member, mask in enumerate(masks[:2]):
        above, below = (infer(nodes + step * direction, mask).nodes for step in (1e-5, -1e-5))
        np.testing.assert_allclose(gradients[member], infer(nodes, mask).nodes, atol=1e-12)
        np.testing.assert_allclose(curvatures[member], (above - below) / 2e-5, atol=1e-7)
        assert np.isin((drawn[member] == factors[0].label) @ factors[0].weights[0], [1, 2]).all()


def test_weights_and_allowed_labels_reach_the_count():
    nodes = np.zeros((30, 2))
    allowed = np.arange(60).reshape(30, 2) != 0  # The first node was chosen, which has a chance of 1 in 6.
    options = {"factors": choose(5, 30), "entropy": EXACT, "allowed": allowed}
    assert dalcrf.loss(nodes, sample_weight=np.full(30, 2), **options) == pytest.approx(2 * np.log(6))
    with pytest.raises(ValueError, match="one weight for each component"):
        dalcrf.loss(nodes, sample_weight=np.arange(1, 31), **options)


def test_a_model_stays_exact_where_it_can_and_relaxes_where_it_cannot():
    model = dalcrf.Model([[[0.0, 1.0]]], np.zeros((1, 1, 2, 2)), EXACT)
    graph = dalcrf.chain(np.ones((40, 1)))
    np.testing.assert_allclose(dalcrf.marginals(model, graph, factors=choose(4, 40))[:, 1], 0.1, rtol=1e-10)
    for weight in (0.5, 10**5):
        with pytest.warns(UserWarning, match="too wide"):
            relaxed = dalcrf.marginals(model, graph, factors=choose(4 * weight, 40, np.full((1, 40), weight)))
        assert relaxed[:, 1].sum() == pytest.approx(4, abs=1e-3)


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        (choose(10**5, 400, [np.arange(1000, 1400)]), "partial sums of a Count take up to 100,001 values"),
        (choose(2.5, 400, np.full((1, 400), 0.5)), "as a table over 400 nodes"),
        ([Count(np.vstack([GRID, GRID.T]), 1, 5, 5)], "too wide"),
    ],
)
def test_what_is_too_large_is_refused_before_memory_is_taken(factors, message):
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match=message):
            dalcrf.infer(np.zeros((400, 2)), factors=factors, entropy=EXACT)
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()
