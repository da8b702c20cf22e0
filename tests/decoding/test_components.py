"""An example's answer owes nothing to the rest of its batch."""

import jax
import numpy as np
import pytest
import scipy.sparse.csgraph

import dalcrf
from dalcrf._data.segments import components
from dalcrf._decoding.rounds import pass_in_order
from experiments.soak import oracle


def side_by_side(*problems):
    starts = np.cumsum([0] + [len(nodes) for nodes, _, _ in problems])
    tables = [np.broadcast_to(pairs, (len(edges), *np.shape(pairs)[-2:])) for _, pairs, edges in problems]
    edges = [
        np.reshape(edges, (-1, 2)) + start for (_, _, edges), start in zip(problems, starts, strict=False)
    ]
    return np.concatenate([nodes for nodes, _, _ in problems]), np.concatenate(tables), np.concatenate(edges)


def grid(seed, scale, side=3, labels=2):
    rng, edges = np.random.default_rng(seed), dalcrf.grid_edges(side, side)
    return (
        scale * rng.normal(size=(side**2, labels)),
        scale * rng.normal(size=(len(edges), labels, labels)),
        edges,
    )


CHAIN = np.array([[3.0, 0], [2, 3], [1, 3]]), np.array([[2.0, 3], [4, 0]]), dalcrf.chain_edges(3)


@pytest.mark.parametrize("decode", [dalcrf.decode, jax.jit(dalcrf.decode)], ids=["host", "jit"])
def test_each_component_is_decoded_in_its_own_scale_and_trees_exactly(decode):
    for seed in range(5):
        parts = CHAIN, grid(seed, 1e3), grid(seed + 9, 1e-3)
        best = decode(*side_by_side(*parts))
        assert best.converged and best.labels[:3].tolist() == [0, 1, 0]
        for part, labels in zip(parts, np.split(best.labels, [3, 12]), strict=True):
            assert oracle.scores_of(*part, labels) == pytest.approx(oracle.best_score(*part))


@pytest.mark.parametrize("kind", ["chains", "a few trees"])
def test_many_nodes_in_small_components_are_decoded_with_no_compiling(kind, caplog):
    rng = np.random.default_rng(0)
    nodes, table = rng.normal(size=(200, 4, 3)), np.where(np.eye(3), -np.inf, rng.normal(size=(3, 3)))
    edges, joined = (dalcrf.chain_edges(4), 200) if kind == "chains" else ([[0, 1], [2, 1], [1, 3]], 9)
    all_edges = (edges + 4 * np.arange(joined)[:, None, None]).reshape(-1, 2)
    mask = np.arange(800) != 1  # This cuts the first component apart.
    with jax.log_compiles(), caplog.at_level("WARNING"):
        best = dalcrf.decode(nodes.reshape(-1, 3), table, all_edges, node_mask=mask)
    assert best.optimal and not any("Compiling" in record.message for record in caplog.records)
    labels = np.reshape(best.labels, (200, 4))
    assert labels[0, :2].tolist() == [nodes[0, 0].argmax(), -1]
    for scores, chosen in zip(nodes[1:joined], labels[1:], strict=False):
        problem = scores, table, edges
        assert oracle.scores_of(*problem, chosen) == pytest.approx(oracle.best_score(*problem))
    np.testing.assert_array_equal(labels[joined:], nodes[joined:].argmax(-1))


def test_every_component_meets_the_tolerance():
    chain = np.array([[2.0, 0], [0, 0], [0, 1.5]]), 3 * np.eye(2), dalcrf.chain_edges(3)
    nodes = np.concatenate([chain[0], np.zeros((100_000, 2))])
    np.testing.assert_allclose(dalcrf.infer(nodes, *chain[1:]).nodes[:3, 0], 0.525, atol=3e-3)


def test_components_that_a_traced_mask_cuts_apart_meet_it_too():
    nodes = np.concatenate([[[2.0, 0], [0, 0], [0, 1.5]], np.zeros((5_000, 2))])
    edges, mask = dalcrf.chain_edges(len(nodes)), np.arange(len(nodes)) != 3

    def loss(nodes, mask):
        return dalcrf.loss(nodes, 3 * np.eye(2), edges, np.zeros(len(nodes), int), node_mask=mask)

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(nodes, mask)[:3, 0], 0.525 - 1, atol=3e-3)


def test_one_infeasible_example_shows_beside_large_scores():
    never = -np.inf
    stuck = np.array([[0, never], [never, 0]]), np.array([[0, never], [0, 1]]), [[0, 1]]
    for solve in (dalcrf.infer, dalcrf.decode):
        with pytest.warns(dalcrf.ConvergenceWarning, match="infeasible"):
            solve(*side_by_side(stuck, grid(0, 1e6)))


@pytest.mark.parametrize("penalty", [-1e3, -1e4, -1e6, -1e9])
@pytest.mark.parametrize("seed", range(3))
def test_a_large_penalty_decodes_as_well_as_minus_infinity(seed, penalty):
    nodes, edges = np.random.default_rng(seed).normal(size=(64, 4)), dalcrf.grid_edges(8, 8)
    far = np.abs(np.subtract.outer(range(4), range(4))) > 1
    hard, soft = (dalcrf.decode(nodes, np.where(far, cost, 0), edges) for cost in (-np.inf, penalty))
    assert soft.converged and soft.score >= hard.score - 1e-4
    assert float(soft.bound) == pytest.approx(float(hard.bound), abs=0.1)


def test_a_bound_that_falls_below_the_score_would_show(monkeypatch):
    def lowered(*arguments):
        rounds = pass_in_order(*arguments)
        return rounds._replace(bounds=rounds.bounds - 1)

    monkeypatch.setattr("dalcrf._decoding.decoder.pass_in_order", lowered)
    assert dalcrf.decode(*grid(0, 1.0), time_limit=0).gap < -1


def test_components_are_found_under_a_trace():
    find = jax.jit(components, static_argnums=2)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        edges, live = rng.integers(60, size=(80, 2)), rng.random(80) < rng.random()
        adjacency = scipy.sparse.coo_array((np.ones(live.sum()), tuple(edges[live].T)), (60, 60))
        found, expected = (
            np.asarray(find(edges, live, 60)),
            scipy.sparse.csgraph.connected_components(adjacency)[1],
        )
        np.testing.assert_array_equal(found[:, None] == found, expected[:, None] == expected)
