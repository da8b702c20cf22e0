"""The formulas that steer a solver. A wrong one may still converge, so each is held to its definition."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dalcrf
from dalcrf import ops
from dalcrf._idal.adaptation import recentre
from dalcrf._kernels.sweeps import take
from dalcrf._kernels.tables import edge_marginals
from dalcrf._method.lagrangian import augmented_dual_gradient, multiplier_step, sdca_step
from dalcrf._method.linear_maps import consistency, moment_errors, send_to_nodes
from dalcrf._method.regulariser import Regulariser
from dalcrf._method.repair import repair
from dalcrf._method.roundoff import accurate_sum
from experiments.soak.oracle import learn
from tests import oracle
from tests.method.test_ops import random_point

pytestmark = pytest.mark.usefixtures("float64")


def test_the_gradient_of_the_augmented_dual_is_its_derivative():
    graph, labels, options = oracle.learning_problem(0)
    point = random_point(np.random.default_rng(0), 9, 14, 3)
    problem, state, _ = ops._as_block(graph, labels, *point, **options)

    @jax.jit
    def both_ways(problem, tables, multipliers):
        nodes, edges = block = take((problem.nodes, problem.edges), 0)
        weights = problem.regulariser.maximiser(tuple(map(moment_errors, block, tables)))
        prices = multipliers, consistency(edges, tables[0].T, tables[1])
        received = (send_to_nodes(edges, part, jnp.zeros((9, 3))).T for part in prices)
        named = tuple(
            c.weight * (augmented_dual_gradient(c, w, *own, 0.7) + problem.entropy.gradient(t, c.degrees))
            for c, w, own, t in zip(block, weights, (received, prices), tables, strict=True)
        )
        node_rows, edge_rows, multiplier_rows = (jnp.moveaxis(x, -1, 0) for x in (*tables, multipliers))
        derived = jax.grad(ops.Objective(problem).augmented_dual, (0, 1))(
            node_rows, edge_rows, multiplier_rows, 1 / 0.7
        )
        return named, [jnp.moveaxis(x, 0, -1) for x in derived]

    named, derived = both_ways(problem, (state.nodes[0], state.edges[0]), state.multipliers[0])
    live = np.asarray(labels) >= 0
    chex.assert_trees_all_close((named[0][:, live], named[1]), (derived[0][:, live], derived[1]), atol=1e-10)


class TestSteps(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_the_sdca_step_is_the_proximal_gradient_step_of_the_paper(self):
        rng = np.random.default_rng(0)
        tables, gradient, curvature = rng.dirichlet(np.ones(4), 6), 3 * rng.normal(size=(6, 4)), rng.random(6)
        move = self.variant(sdca_step)(dalcrf.Gini(0.7), tables.T, gradient.T, curvature, np.zeros(6))
        # The maximiser of ⟨g, m⟩ - γ‖m‖² - L/2 ‖m - μ‖² over the simplex.
        points = (gradient + curvature[:, None] * tables) / (curvature[:, None] + 2 * 0.7)
        expected = jax.jit(jax.vmap(optax.projections.projection_simplex))(points)
        np.testing.assert_allclose(tables + move.change.T, expected, atol=1e-12)

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_multiplier_step_adds_the_violation_over_rho(self):
        moved = self.variant(multiplier_step)(np.array([1.0, 2.0]), np.array([0.5, -1.0]), 1 / 0.25)
        assert moved.tolist() == [3, -2]

    @chex.variants(with_jit=True, without_jit=True)
    def test_recentring_minimises_the_proximal_objective(self):
        centre, errors, gram = np.random.default_rng(0).random((3, 5))
        weights = self.variant(recentre)(Regulariser(2.0), centre, errors, 0.0, 0.3, gram).weights
        # The slope of λ/2 ‖w‖² + ⟨w, Ψ(μ - y)⟩ + σ/2 ‖w - w̄‖² in the metric M.
        np.testing.assert_allclose(2 * weights + errors + 0.3 * gram * (weights - centre), 0, atol=1e-12)


def test_the_repair_meets_the_nodes_and_moves_at_most_twice_the_violation():
    rng = np.random.default_rng(0)
    tables = rng.dirichlet(np.full(16, 0.3), 50).T.reshape(4, 4, 50)
    own = np.stack([tables.sum(1), tables.sum(0)])
    nodes = own + np.logspace(-6, 0, 50) * (rng.dirichlet(np.ones(4), (2, 50)).swapaxes(1, 2) - own)
    repaired = np.asarray(jax.jit(lambda tables: repair(tables, edge_marginals(tables), nodes))(tables))
    np.testing.assert_allclose([repaired.sum(1), repaired.sum(0)], nodes, atol=1e-12)
    assert repaired.min() >= 0
    assert (np.abs(repaired - tables).sum((0, 1)) <= 2 * np.abs(nodes - own).sum((0, 1))).all()


def test_the_dual_at_the_tables_of_cvxpy_is_its_optimum():
    graph, labels, options = oracle.learning_problem(0)
    best, _ = learn(graph, labels, **options)
    nodes, edges, multipliers = random_point(np.random.default_rng(0), 9, 14, 3)
    nodes[labels >= 0], edges[(labels[graph.edges] >= 0).all(1)] = best.nodes, best.edges
    found = ops.certificate(graph, labels, nodes, edges, multipliers, **options)
    assert found.dual == oracle.near(best.value, rel=1e-7)


def test_the_terms_of_the_gap_add_up_to_the_fenchel_gap_of_gini():
    rng = np.random.default_rng(0)
    tables, scores = rng.dirichlet(np.ones(4), 6), 3 * rng.normal(size=(6, 4))
    best = jax.jit(jax.vmap(optax.projections.projection_simplex))(scores / (2 * 0.7))
    expected = (scores * (best - tables) - 0.7 * (best**2 - tables**2)).sum(1)
    terms = jax.jit(dalcrf.Gini(0.7)._fenchel_gap)(tables.T, scores.T, np.zeros(6))
    np.testing.assert_allclose(terms.sum(0), expected, atol=1e-12)


def test_the_quadratic_entropy_weighs_each_end_by_the_degree_of_the_other():
    table = np.random.default_rng(0).dirichlet(np.ones(9)).reshape(3, 3)
    (first, second), rows, columns = (1 / 2, 1 / 5), (table.sum(1) ** 2).sum(), (table.sum(0) ** 2).sum()
    expected = 1.5 * (second * rows + first * columns) + (first + second) * (7.5 - 9 * (table**2).sum())
    found = dalcrf.QuadraticTRW(1.0, epsilon=0.5).value(table[None], degrees=np.array([[1, 4]]))
    assert found[0] == oracle.near(expected)


@pytest.mark.parametrize("add", [accurate_sum, jax.jit(accurate_sum)], ids=["host", "jit"])
def test_an_accurate_sum_is_rounded_once(add):
    for seed in range(200):
        rng = np.random.default_rng(seed)
        values = (rng.exponential(size=30) ** 4 * 10.0 ** rng.integers(-9, 9)).astype(np.float32)
        total, error = add(values)
        assert abs(float(total) - values.sum(dtype=float)) <= 0.501 * np.spacing(np.float32(total)) <= error
    assert add(np.zeros(30, np.float32)) == (0, 0)
