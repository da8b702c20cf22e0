import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dalcrf
from tests import oracle
from tests.oracle import near

ENTROPIES = [dalcrf.Gini(0.7), dalcrf.QuadraticTRW(0.2, epsilon=0.8), dalcrf.Shannon(0.6)]
PAIR = [[0, 1]]


@pytest.mark.parametrize("entropy", ENTROPIES, ids=lambda entropy: type(entropy).__name__)
def test_infer_matches_cvxpy_and_bounds_it_at_any_epoch(entropy):
    for seed, scale in enumerate([0.5, 2, 8]):
        problem = oracle.inference_problem(seed, scale)
        value, nodes, edges = oracle.infer(*problem, entropy)
        out = dalcrf.infer(*problem, entropy=entropy)
        assert out.value == near(value, abs=out.gap + 1e-6 * value)
        np.testing.assert_allclose(out.nodes, nodes, atol=5e-3)
        np.testing.assert_allclose(out.edges, edges, atol=5e-3)
        np.testing.assert_allclose(dalcrf.ops.consistency(out.nodes, out.edges, problem[2]), 0, atol=1e-6)
        for epochs in (0, 1, 5):
            with pytest.warns(dalcrf.ConvergenceWarning, match="out of epochs"):
                early = dalcrf.infer(*problem, entropy=entropy, max_epochs=epochs, tolerance=0)
            assert early.value - early.gap - 1e-4 <= value <= early.value + 1e-4


@pytest.mark.parametrize("entropy", ENTROPIES, ids=lambda entropy: type(entropy).__name__)
@pytest.mark.parametrize("never", [-np.inf, -1e20, -1e9])
def test_forbidden_pairs_and_labels_get_no_mass(entropy, never):
    nodes, tables, edges = oracle.inference_problem(3)
    nodes[2, 1] = tables[:, 0, 1] = tables[4, 2, 2] = never
    out = dalcrf.infer(nodes, tables, edges, entropy=entropy)
    value, expected, _ = oracle.infer(
        np.where(nodes == never, -np.inf, nodes), np.where(tables == never, -np.inf, tables), edges, entropy
    )
    assert out.nodes[2, 1] == 0 and not out.edges[:, 0, 1].any()
    assert out.value == near(value, abs=1e-3)
    np.testing.assert_allclose(out.nodes, expected, atol=5e-3)


def test_scores_that_allow_nothing_are_infeasible():
    never = -np.inf
    for nodes, table in [
        ([[never, never], [0, 0]], [[0, 0], [0, 0]]),
        ([[0, 0], [0, 0]], [[never, never], [never, never]]),
        ([[0, never], [never, 0]], [[0, never], [0, 1]]),
    ]:
        with pytest.warns(dalcrf.ConvergenceWarning, match="infeasible"):
            out = dalcrf.infer(nodes, table, PAIR)
        assert (out.status, out.value) == (dalcrf.Status.INFEASIBLE, never)
        assert np.isnan(out.nodes).all()


def test_lone_nodes_are_projections_and_an_empty_graph_is_worth_nothing():
    scores = np.random.default_rng(0).normal(size=(3, 2))
    expected = jax.vmap(optax.projections.projection_simplex)(scores / 3)
    entropy, table = dalcrf.Gini(1.5), np.eye(2)
    np.testing.assert_allclose(dalcrf.infer(scores, table, [], entropy=entropy).nodes, expected, atol=1e-6)
    np.testing.assert_allclose(
        dalcrf.infer(scores, table, PAIR, entropy=entropy).nodes[2], expected[2], atol=1e-6
    )
    empty = dalcrf.infer(np.zeros((0, 2)), table, [])
    assert (empty.value, empty.converged, empty.nodes.shape, empty.edges.shape) == (
        0,
        True,
        (0, 2),
        (0, 2, 2),
    )


def test_rows_belong_to_the_first_node():
    table = [[0, 5], [0, 0]]
    assert dalcrf.infer(np.zeros((2, 2)), table, [[0, 1]]).nodes.argmax(1).tolist() == [0, 1]
    assert dalcrf.infer(np.zeros((2, 2)), table, [[1, 0]]).nodes.argmax(1).tolist() == [1, 0]


def test_shifting_tables_moves_only_the_value():
    nodes, tables, edges = oracle.inference_problem(0)
    nodes, tables = np.round(8 * nodes) / 8, np.round(8 * tables) / 8
    plain, shifted = dalcrf.infer(nodes, tables, edges), dalcrf.infer(nodes + 2**16, tables - 2**12, edges)
    # On a GPU, scatter-adds have no fixed order, so equal scores need not give equal bits.
    np.testing.assert_allclose(shifted.nodes, plain.nodes, rtol=0, atol=1e-6)
    assert shifted.value == near(plain.value + 7 * 2**16 - 11 * 2**12)


def test_a_warm_start_saves_epochs():
    nodes, tables, edges = oracle.inference_problem(1, scale=3)
    cold = dalcrf.infer(nodes, tables, edges)
    warm = dalcrf.infer(nodes + 1e-3 * np.eye(7, 3), tables, edges, init=cold)
    assert warm.epochs < cold.epochs
    np.testing.assert_allclose(warm.nodes, cold.nodes, atol=5e-3)


def test_the_loss_is_the_value_less_the_true_score():
    problem = oracle.inference_problem(2)
    labels = np.arange(7) % 3
    value, out = dalcrf.loss_with_info(*problem, labels)
    assert value == near(out.value - oracle.score(*problem, labels), rel=1e-5)
    assert dalcrf.loss(*problem, labels, sample_weight=np.full(7, 3)) == near(3 * value, rel=1e-4)
    assert 0 <= dalcrf.loss(50 * np.eye(3)[labels], *problem[1:], labels) <= 18e-5
    assert dalcrf.loss(np.where(np.eye(7, 3), -np.inf, 0), *problem[1:], labels) == np.inf


def test_vmap_over_padded_examples_matches_each_alone():
    nodes, tables, edges = oracle.inference_problem(0)
    inside = (edges < 5).all(1)
    small = dalcrf.infer(nodes[:5], tables[inside], edges[inside])
    garbage = np.where(np.arange(7)[:, None] < 5, nodes, np.nan)
    batch = (
        jnp.stack([nodes, garbage, garbage, garbage, nodes]),
        jnp.stack([edges, edges, np.where(inside[:, None], edges, -1), edges, edges + 1]),
        jnp.arange(7) < jnp.array([7, 5, 5, 7, 7])[:, None],
    )
    out = jax.jit(jax.vmap(lambda n, e, mask: dalcrf.infer(n, tables, e, node_mask=mask)))(*batch)
    assert out.status.tolist() == [0, 0, 0, dalcrf.Status.INVALID, dalcrf.Status.INVALID]
    np.testing.assert_allclose(
        out.value[:3], [dalcrf.infer(nodes, tables, edges).value, small.value, small.value], rtol=1e-4
    )
    np.testing.assert_allclose(out.nodes[1], np.pad(small.nodes, [(0, 2), (0, 0)]), atol=2e-3)
    assert not out.edges[1][~inside].any() and np.isnan(out.value[3:]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.0, 1.0], np.eye(2), PAIR), r"\[nodes, labels\]"),
        ((np.eye(2), np.eye(3), PAIR), r"\[3, 3\].*\[1, 2, 2\]"),
        (([[0, 0], [np.nan, 0]], np.eye(2), PAIR), "node_scores.*node 1"),
        ((np.eye(2), [[[0, np.inf], [0, 0]]], PAIR), "edge_scores.*edge 0"),
        ((np.eye(2), np.eye(2), [[0, 2]]), r"Edge 0, \(0, 2\)"),
    ],
)
@pytest.mark.parametrize("function", [dalcrf.infer, dalcrf.decode])
def test_bad_scores_name_their_cause(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


@pytest.mark.parametrize("seed", range(3))
def test_shannon_converges_on_scores_a_hundred_times_its_strength(seed):
    rng, edges = np.random.default_rng(seed), dalcrf.chain_edges(200)
    nodes, pairs = 30 * rng.normal(size=(200, 6)), 30 * rng.normal(size=(199, 6, 6))
    out = dalcrf.infer(nodes, pairs, edges, entropy=dalcrf.Shannon(0.3))
    # The entropy adds at most γ log(entries) a clique to the best labelling's score.
    best = dalcrf.decode(nodes, pairs, edges).score
    assert out.converged and best <= out.value <= best + 0.3 * (200 + 2 * 199) * np.log(6)
