import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.sparse

import dalcrf
from dalcrf import ops
from tests import oracle
from tests.oracle import near


def random_point(rng, nodes, edges, labels):
    tables = rng.dirichlet(np.ones(labels**2), edges).reshape(edges, labels, labels)
    return rng.dirichlet(np.ones(labels), nodes), tables, rng.normal(size=(edges, 2, labels))


def inner(first, second):
    return sum(np.vdot(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("size", [1, 5, 40])
def test_the_projection_and_its_jacobian_match_optax(float64, size):
    rng = np.random.default_rng(size)
    points = rng.normal(size=(60, size)) * np.logspace(-3, 6, 60)[:, None]
    reference = jax.jit(jax.vmap(optax.projections.projection_simplex))
    found, expected = (
        jax.jit(lambda x, f=f: jax.jvp(f, (x,), (jnp.cos(x),)))(points)
        for f in (ops.project_simplex, reference)
    )
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_the_projection_takes_ties_and_minus_infinity():
    found = jax.jit(ops.project_simplex)(jnp.array([[2.0, 2.0, -jnp.inf], [1e30, 0, -1e30]]))
    assert found.tolist() == [[0.5, 0.5, 0], [1, 0, 0]]


def test_consistency_and_its_adjoint(float64):
    rng = np.random.default_rng(0)
    edges = np.concatenate([oracle.loopy_edges(rng, 6, 9), [[-1, -1]]])
    *tables, multipliers = random_point(rng, 6, 10, 3)
    adjoint = jax.jit(ops.consistency_adjoint, static_argnums=2)(multipliers, edges, 6)
    assert np.vdot(jax.jit(ops.consistency)(*tables, edges), multipliers) == near(inner(tables, adjoint))


@pytest.mark.parametrize(
    ("types", "width", "sparse"),
    [(1, 1, False), (2, 2, False), (3, 4, False), (2, 12, False), (30, 4, False), (2, 4, True)],
)
def test_every_form_of_psi_follows_the_definition_and_has_its_adjoint(float64, types, width, sparse):
    rng = np.random.default_rng(0)
    on_nodes, on_edges = (
        rng.normal(size=(rows, width)) * (rng.random((rows, width)) < 0.7) for rows in (6, 9)
    )
    form = scipy.sparse.csr_array if sparse else np.asarray
    kinds = {"node_types": rng.integers(types, size=6), "edge_types": rng.integers(types, size=9)}
    graph = dalcrf.Graph(
        form(on_nodes),
        oracle.loopy_edges(rng, 6, 9),
        form(on_edges),
        num_node_types=types,
        num_edge_types=types,
        node_mask=np.arange(6) > 0,
        **kinds,
    )
    *tables, _ = random_point(rng, 6, 9, 3)
    weights = rng.normal(size=(types, width, 3)), rng.normal(size=(types, width, 3, 3))
    ties = (oracle.TIES * 3)[:width]

    moments = jax.jit(lambda graph: ops.moments(graph, *tables, pairwise=ties))(graph)
    scores = jax.jit(lambda graph: ops.moments_adjoint(graph, weights, pairwise=ties))(graph)
    expected = np.einsum("st,sj,sk->tjk", np.eye(types)[graph.node_types[1:]], on_nodes[1:], tables[0][1:])
    np.testing.assert_allclose(moments[0], expected, atol=1e-12)
    assert inner(moments, weights) == near(inner(tables, scores))


@pytest.mark.parametrize(
    "entropy",
    [dalcrf.Gini(0.7), dalcrf.QuadraticTRW(0.2, epsilon=0.9), dalcrf.Shannon(0.6)],
    ids=["gini", "trw", "shannon"],
)
def test_conjugates_are_maxima_and_entropies_vanish_at_vertices(float64, entropy):
    scores = np.random.default_rng(0).normal(size=(1, 3, 3))
    value = jax.jit(lambda table: entropy.value(table.reshape(1, 3, 3))[0] + jnp.vdot(scores, table))
    search = scipy.optimize.minimize(
        lambda table: -float(value(table)),
        np.full(9, 1 / 9),
        bounds=[(1e-12, 1)] * 9,
        tol=1e-12,
        constraints={"type": "eq", "fun": lambda table: table.sum() - 1},
    )
    (maximum, table), gradient = jax.jit(
        jax.value_and_grad(lambda z: jax.tree.map(lambda x: x[0], entropy.conjugate(z)), has_aux=True)
    )(scores)
    assert maximum == near(-search.fun, rel=1e-6)
    np.testing.assert_allclose(table.ravel(), search.x, atol=1e-4)
    np.testing.assert_allclose(gradient[0], table, atol=1e-8)
    assert value(np.eye(9)[4]) == near(scores[0, 1, 1])


def test_the_certificate_brackets_the_optimum_from_any_point(float64):
    graph, labels, options = oracle.learning_problem(0)
    optimum, _ = oracle.learn(graph, labels, **options)
    for seed in range(10):
        bounds = ops.certificate(
            graph, labels, *random_point(np.random.default_rng(seed), 9, 14, 3), **options
        )
        assert bounds.dual < optimum < bounds.primal
        assert bounds.gap == near(bounds.primal - bounds.dual)


def test_tables_outside_their_simplices_cannot_fake_a_dual(float64):
    graph, labels, options = oracle.learning_problem(0)
    nodes, edges, multipliers = random_point(np.random.default_rng(0), 9, 14, 3)
    nodes, edges = 3 * nodes - 0.5, 3 * edges - 0.2
    found = ops.certificate(graph, labels, nodes, edges, multipliers, **options)
    assert found.dual == near(
        ops.certificate(graph, labels, nodes.clip(0), edges.clip(0), multipliers, **options).dual
    )
    assert found.dual < oracle.learn(graph, labels, **options)[0] < found.primal


def test_the_augmented_dual_follows_its_definition(float64):
    rng = np.random.default_rng(0)
    graph, labels = dalcrf.Graph(rng.normal(size=(5, 2)), oracle.loopy_edges(rng, 5, 7)), np.arange(5) % 3
    nodes, edges, multipliers = random_point(rng, 5, 7, 3)
    truth = np.eye(3)[labels]
    pairs = truth[graph.edges[:, 0], :, None] * truth[graph.edges[:, 1], None]
    mismatch = np.stack([edges.sum(2), edges.sum(1)], 1) - nodes[graph.edges]
    squares = ((graph.node_features.T @ (nodes - truth)) ** 2).sum() + ((edges - pairs).sum(0) ** 2).sum()
    expected = (
        12 - (nodes**2).sum() - (edges**2).sum() - squares / 4 - np.vdot(multipliers + mismatch, mismatch)
    )
    found = jax.jit(lambda *point: ops.augmented_dual(graph, labels, *point, penalty=0.5, regularization=2))
    assert found(nodes, edges, multipliers) == near(expected)


def test_a_batch_of_nodes_is_not_read_as_tables():
    for method in (dalcrf.Gini().conjugate, dalcrf.Shannon().value):
        with pytest.raises(ValueError, match="use jax.vmap"):
            method(np.zeros((2, 5, 3)))


def test_the_gradient_of_scores_on_a_large_graph_with_constant_edge_features():
    """XLA crashed on a sum whose every operand was a constant or a broadcast."""
    graph = dalcrf.Graph(np.ones((57 * 83, 1)), dalcrf.grid_edges(57, 83))
    weights = np.random.default_rng(0).normal(size=(1, 1, 9, 9)).astype(np.float32)

    def squares(weights):
        return (ops.moments_adjoint(graph, (weights[0, :, :1], weights))[1] ** 2).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(squares))(weights), 2 * graph.num_edges * weights, rtol=1e-3)
