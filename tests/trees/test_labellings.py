import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

import dalcrf
from tests import forests

KEY, TRIANGLE = jax.random.key(0), np.array([[0, 1], [1, 2], [2, 0], [3, 4]])


def top_k(nodes, tables, edges, mask):
    return dalcrf.top_k(nodes, tables, edges, 40, node_mask=mask)


def sample(nodes, tables, edges, mask):
    return dalcrf.sample(nodes, tables, edges, key=KEY, num_samples=20_000, node_mask=mask)


traced_top_k, traced_sample = jax.jit(top_k), jax.jit(sample)


@pytest.mark.parametrize("run", [top_k, traced_top_k], ids=["host", "traced"])
def test_top_k_is_the_head_of_the_enumeration_with_ties(run):
    rng = np.random.default_rng(0)
    for scale in [1, 1e4] * 8:
        nodes, tables = (scale * rng.integers(3, size=shape).astype("f4") for shape in [(5, 3), (4, 3, 3)])
        tables[rng.random(tables.shape) < 0.3] = -np.inf
        edges = dalcrf.chain_edges(5) if rng.random() < 0.5 else forests.random_forest(rng, 5, 4)
        problem = nodes, tables, edges, rng.random(5) < 0.85
        scores = np.pad(np.sort(forests.labellings(*problem)[1])[::-1], (0, 40), constant_values=-np.inf)[:40]
        best, real = jax.tree.map(np.asarray, run(*problem)), scores > -np.inf
        np.testing.assert_array_equal(best.scores, scores)
        np.testing.assert_array_equal(forests.score(best.labels[real], *problem), scores[real])
        assert len(np.unique(best.labels[real], axis=0)) == real.sum()
        assert np.array_equal(best.labels >= 0, real[:, None] & problem[3])


def test_a_chain_that_is_padded_past_a_power_of_two_is_sampled():
    labels = np.arange(1000) % 3
    drawn = dalcrf.sample(50 * np.eye(3)[labels], np.zeros((3, 3)), dalcrf.chain_edges(1000), key=KEY)
    assert drawn.tolist() == [labels.tolist()]


def test_samples_have_the_frequencies_of_the_model():
    rng = np.random.default_rng(1)
    for _ in range(3):
        nodes, tables = (rng.normal(size=shape).astype("f4") / 2 for shape in [(5, 3), (4, 3, 3)])
        tables[:, 0, 1] = -np.inf
        problem = nodes + 1e4, tables, forests.random_forest(rng, 5, 4), np.arange(5) != 2
        drawn, (every, scores) = np.asarray(sample(*problem)), forests.labellings(*problem)
        counts = (drawn[:, None] == every).all(2).sum(0)
        assert counts[scores > -np.inf].sum() == len(drawn)
        assert (
            chisquare(counts[scores > -np.inf], len(drawn) * softmax(scores[scores > -np.inf])).pvalue > 1e-3
        )
        assert (traced_sample(*problem) == drawn).mean() > 0.999


def test_loops_are_refused_among_traced_edges():
    problem = np.zeros((5, 3), "f4"), np.zeros((4, 3, 3), "f4"), TRIANGLE, np.ones(5, bool)
    assert (top_k(*problem).scores == 0).all()
    best = traced_top_k(*problem)
    assert (traced_sample(*problem) == -1).all() and (best.labels == -1).all() and np.isnan(best.scores).all()
    assert (top_k(*problem[:3], np.arange(5) > 0).scores == 0).all()


def test_empty_and_one_node_examples():
    empty, one = (dalcrf.top_k(np.arange(2.0 * n).reshape(n, 2), np.eye(2), [], 3) for n in (0, 1))
    assert empty.labels.shape == (3, 0) and empty.scores.tolist() == [0, -np.inf, -np.inf]
    assert one.labels.tolist() == [[1], [0], [-1]] and one.scores.tolist() == [1, 0, -np.inf]
    assert dalcrf.sample(np.zeros((0, 2)), np.eye(2), [], key=KEY).shape == (1, 0)


def test_too_many_labellings_are_refused_before_memory_is_taken():
    with pytest.raises(MemoryError, match="Lower k"):
        dalcrf.top_k(np.zeros((1000, 2)), np.eye(2), [], 2_000_000_000)


def test_allowed_labels_are_the_only_ones():
    rng = np.random.default_rng(2)
    model = dalcrf.Model(rng.normal(size=(1, 2, 3)), rng.normal(size=(1, 1, 3, 3)), dalcrf.TreeReweighted())
    graph, allowed = (
        dalcrf.chain(rng.normal(size=(5, 2))),
        (rng.random((5, 3)) < 0.5) | np.eye(5, 3, dtype=bool),
    )
    allowed[3:, 0] = True
    nodes, tables = map(np.asarray, dalcrf.scores(model, graph))
    problem = np.where(allowed, nodes, -np.inf), tables, graph.edges, np.ones(5, bool)
    every, scores = forests.labellings(*problem)
    assert not np.array_equal(dalcrf.predict(model, graph), every[scores.argmax()])
    assert np.array_equal(dalcrf.predict(model, graph, allowed=allowed), every[scores.argmax()])
    assert np.array_equal(
        dalcrf.decode(nodes, tables, graph.edges, allowed=allowed).labels, every[scores.argmax()]
    )
    np.testing.assert_allclose(
        dalcrf.marginals(model, graph, allowed=allowed), forests.exact(*problem)[1], atol=1e-6
    )
    for bad, error in [
        (allowed[1:], "has shape"),
        (allowed & False, "node 0 no label"),
        (1 * allowed, "True or"),
    ]:
        with pytest.raises((ValueError, TypeError), match=error):
            dalcrf.predict(model, graph, allowed=bad)
