"""`Exact` in a trace, on graphs so long that it scans over them. The host, in float64, is the oracle."""

import jax
import numpy as np
import pytest

import dalcrf

LABELS = 3


def branching_loops(seed, nodes=70):
    """Hang triangles on random edges, and give a second copy other scores. A factor joins one triangle."""
    rng = np.random.default_rng(seed)
    edges = [(0, 1)]
    for node in range(2, nodes):
        first, second = edges[rng.integers(len(edges))]
        edges += [(first, node), (node, second)]
    edges = np.concatenate([edges, np.add(edges, nodes)])
    scores = rng.normal(size=(2 * nodes, LABELS)).astype(np.float32)
    tables = rng.normal(size=(len(edges), LABELS, LABELS)).astype(np.float32)
    scores[::7, 1] = tables[::5, 2, 0] = -np.inf
    triples = rng.normal(size=(2, *[LABELS] * 3))
    factors = [dalcrf.factors.Table([[2, 0, 1], [nodes + 2, nodes, nodes + 1]], triples)]
    return scores, tables, lambda *arrays: dalcrf.Distribution(*arrays, edges, factors=factors)


@pytest.mark.parametrize(("seed", "scale"), [(0, 1), (1, 300)])
def test_traced_answers_are_the_hosts(seed, scale):
    scores, tables, distribution = branching_loops(seed)

    def answers(scores, tables):
        crf = distribution(scale * scores, scale * tables)
        return crf.log_partition(), crf.marginals(), crf.edge_marginals(), crf.log_marginals(), crf.top_k(3)

    traced = jax.jit(answers)(scores, tables)
    for ours, exact in zip(*map(jax.tree.leaves, (traced, answers(scores, tables))), strict=True):
        np.testing.assert_allclose(ours, exact, rtol=1e-5, atol=2e-5 * scale**0.5)


def test_first_and_second_derivatives_match_finite_differences():
    scores, tables, distribution = branching_loops(2)
    direction = np.random.default_rng(0).normal(size=scores.shape).astype(np.float32)

    def moment(scores):
        return (distribution(scores, tables).marginals() * direction).sum()

    gradient = jax.jit(jax.grad(lambda scores: distribution(scores, tables).log_partition()))(scores)
    np.testing.assert_allclose(gradient, distribution(scores, tables).marginals(), atol=1e-5)
    ahead, behind = (distribution(scores + step * direction, tables).marginals() for step in (0.01, -0.01))
    np.testing.assert_allclose(jax.jit(jax.grad(moment))(scores), (ahead - behind) / 0.02, atol=1e-3)


def test_traced_samples_have_the_marginals_of_the_edges():
    rng = np.random.default_rng(3)
    edges = dalcrf.grid_edges(3, 28)
    scores, table = rng.normal(size=(84, LABELS)), rng.normal(size=(LABELS, LABELS))
    table[0, 1] = -np.inf
    draw = jax.jit(
        lambda scores: dalcrf.sample(scores, table, edges, key=jax.random.key(0), num_samples=4000)
    )
    ends = np.eye(LABELS)[np.asarray(draw(scores))[:, edges]]
    frequencies = np.einsum("sek,sel->ekl", ends[:, :, 0], ends[:, :, 1]) / len(ends)
    exact = dalcrf.infer(scores, table, edges, entropy=dalcrf.Exact())
    np.testing.assert_allclose(frequencies, exact.edges, atol=0.035)
    assert not frequencies[:, 0, 1].any()


def test_the_program_does_not_grow_with_the_strip():
    def operations(length):
        edges = dalcrf.grid_edges(3, length)
        solve = jax.jit(lambda scores: dalcrf.infer(scores, np.eye(2), edges, entropy=dalcrf.Exact()).nodes)
        return solve.lower(np.zeros((3 * length, 2), np.float32)).as_text().count("stablehlo.")

    assert operations(100) < 1.2 * operations(30)
