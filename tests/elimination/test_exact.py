"""`Exact` on pairwise graphs with loops, against enumeration and published answers."""

import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

import dalcrf
from experiments.common import data as datasets
from experiments.soak import oracle

EXACT = dalcrf.Exact()
EDGES = np.array([[0, 1], [1, 2], [2, 0], [1, 0], [2, 3], [3, 0], [4, 5], [5, 4], [-1, -1]])


def problem(seed, scale=1.0):
    """Two components with loops, repeated edges and forbidden pairs, and a node alone."""
    rng = np.random.default_rng(seed)
    tables = np.where(rng.random((9, 3, 3)) < 0.1, -np.inf, scale * rng.normal(size=(9, 3, 3)))
    return (scale * rng.normal(size=(7, 3))).astype("f4"), tables.astype("f4")


@pytest.mark.parametrize("scale", [1.0, 1e4])
def test_log_z_and_marginals_on_the_host_and_in_a_traced_batch(scale):
    def solve(nodes, tables):
        return dalcrf.infer(nodes, tables, EDGES, entropy=dalcrf.Exact(0.5))

    problems = [problem(seed, scale) for seed in range(6)]
    batch = jax.jit(jax.vmap(solve))(*map(np.stack, zip(*problems, strict=True)))
    for member, (nodes, tables) in enumerate(problems):
        true, alone = oracle.log_partition(nodes, tables[:-1], EDGES[:-1], 0.5), solve(nodes, tables)
        np.testing.assert_allclose([alone.value, batch.value[member]], true.value, rtol=2e-6)
        np.testing.assert_allclose([alone.nodes, batch.nodes[member]], [true.nodes] * 2, atol=1e-5)


def test_second_derivatives_are_covariances():
    nodes, tables = problem(0)
    every = oracle.labellings(7, 3)
    scores = oracle.scores_of(nodes, tables[:-1], EDGES[:-1], every)
    covariance = np.cov(
        np.eye(3)[every].reshape(-1, 21).T, aweights=np.exp(scores - logsumexp(scores)), ddof=0
    )
    labels = every[scores.argmax()]
    hessian = jax.jit(jax.hessian(lambda own: dalcrf.loss(own, tables, EDGES, labels, entropy=EXACT)))(nodes)
    np.testing.assert_allclose(hessian.reshape(21, 21), covariance, atol=1e-5)


def test_a_fit_with_types_ties_masks_and_a_margin_has_a_true_certificate():
    rng = np.random.default_rng(0)
    features, labels, types = rng.normal(size=(7, 2)), np.array([0, 1, 2, 0, 1, 1, -1]), np.arange(9) % 2
    graph = dalcrf.Graph(features, EDGES, edge_types=types)
    result = dalcrf.fit(graph, labels, entropy=EXACT, pairwise="symmetric", margin=0.5, tolerance=1e-5)

    def objective(flat):
        on_nodes, tables = flat[:6].reshape(2, 3), flat[6:].reshape(2, 3, 3)
        tables = (tables + tables.mT) / 2
        scores = features[:6] @ on_nodes + 0.5 * (1 - np.eye(3)[labels[:6]]), tables[types[:-1]], EDGES[:-1]
        penalty = ((on_nodes**2).sum() + (tables**2).sum()) / 2
        return oracle.log_partition(*scores, 1).value - oracle.scores_of(*scores, labels[:6]) + penalty

    best = minimize(objective, np.zeros(24), tol=1e-9).fun
    own = objective(np.concatenate([result.model.node_weights, result.model.edge_weights], None, dtype=float))
    assert result.converged and result.dual <= best + 1e-6 and best - 1e-6 <= own <= result.primal + 1e-6


def test_a_wide_graph_is_refused_with_its_width_and_size():
    with pytest.raises(MemoryError, match=r"width of \d+.*tables need about.*TreeReweighted"):
        dalcrf.infer(np.zeros((200 * 200, 2)), np.eye(2), dalcrf.grid_edges(200, 200), entropy=EXACT)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda edges: dalcrf.infer(*problem(0), edges, entropy=EXACT))(EDGES)


@pytest.mark.parametrize(
    "name", ["Grids_12", "Segmentation_11", "ObjectDetection_11", "pathfinder", "Pedigree_12"]
)
def test_competition_networks_have_their_published_answers(data, name):
    nodes, factors = datasets.network(data, name)
    marginals, log_z = datasets.uai_solution(datasets.network_stem(data, name))
    out = dalcrf.infer(nodes, factors=factors, entropy=EXACT)
    np.testing.assert_allclose(out.nodes, marginals, atol=1e-4)
    assert float(out.value) == pytest.approx(log_z, abs=2e-3)
