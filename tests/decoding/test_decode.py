import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dalcrf
from experiments.common.data import network
from tests import oracle
from tests.oracle import near

traced_decode = jax.jit(dalcrf.decode)


def random_forest(rng, nodes):
    order = rng.permutation(nodes)
    pairs = [
        rng.permutation([order[i], order[rng.integers(i)]]) for i in range(1, nodes) if rng.random() < 0.85
    ]
    return np.array(pairs).reshape(-1, 2)


@pytest.mark.parametrize("seed", range(12))
def test_forests_are_decoded_exactly_ties_and_forbidden_pairs_included(seed):
    rng = np.random.default_rng(seed)
    edges = random_forest(rng, 6)
    nodes, tables = rng.integers(2, size=(6, 3)), rng.choice([0, 1, 2, -np.inf], size=(len(edges), 3, 3))
    best = dalcrf.decode(nodes, tables, edges)
    assert best.score == best.bound == oracle.best_score(nodes, tables, edges)
    assert best.score == oracle.score(nodes, tables, edges, np.asarray(best.labels))


@pytest.mark.parametrize("seed", range(6))
def test_with_loops_the_best_labelling_is_proved_and_messages_alone_bound_it(seed):
    problem = oracle.inference_problem(seed, scale=10.0 ** (seed - 2))
    best, optimum = dalcrf.decode(*problem), oracle.best_score(*problem)
    assert best.score == near(oracle.score(*problem, np.asarray(best.labels)), rel=1e-5)
    assert best.optimal and best.score == near(optimum, rel=1e-5) and best.bound == near(optimum, rel=1e-5)
    traced = traced_decode(*problem)
    assert traced.score == near(optimum, rel=1e-5) and traced.bound == near(
        oracle.infer(*problem)[0], rel=0.02
    )
    with pytest.warns(dalcrf.ConvergenceWarning):
        assert dalcrf.decode(*problem, max_epochs=0, time_limit=0).bound >= optimum


def test_a_gap_that_messages_leave_does_not_read_like_a_success():
    triangle = np.zeros((3, 2)), -np.eye(2), [[0, 1], [1, 2], [2, 0]]
    with pytest.warns(dalcrf.ConvergenceWarning, match="stalled"):
        best = dalcrf.decode(*triangle, time_limit=0)
    assert best.score == -1 and best.bound == near(0, abs=0.01) and not best.optimal
    assert dalcrf.decode(*triangle).optimal


@pytest.mark.parametrize("seed", range(3))
def test_hard_constraints_on_loops_are_met(seed):
    rng, pairs = np.random.default_rng(seed), np.transpose(np.triu_indices(30, 1))
    colours = rng.integers(3, size=30)
    edges = rng.permutation(pairs[np.not_equal(*colours[pairs].T)])[:70]
    for decode in (dalcrf.decode, traced_decode):
        best = decode(np.zeros((30, 3)), dalcrf.pairs.Potts(-np.inf), edges)
        assert best.optimal and best.score == 0 and np.not_equal(*best.labels[edges].T).all()


def test_direction_and_the_best_labelling_whatever_the_marginals():
    flat = np.zeros((2, 2))
    assert dalcrf.decode(flat, [[0, 5], [0, 0]], [[0, 1]]).labels.tolist() == [0, 1]
    assert dalcrf.decode(flat, [[0, 5], [0, 0]], [[1, 0]]).labels.tolist() == [1, 0]
    assert dalcrf.decode(flat, np.log([[0.40, 0.01], [0.30, 0.29]]), [[0, 1]]).labels.tolist() == [0, 0]


@pytest.mark.parametrize("never", [-np.inf, -1e20])
def test_a_forbidden_pair_is_never_decoded(never):
    assert dalcrf.decode([[3, 0], [0, 1]], [[0, never], [0, 1]], [[0, 1]]).labels.tolist() == [0, 0]
    nodes, tables, edges = oracle.inference_problem(0)
    tables[:, range(3), range(3)] = never
    assert dalcrf.decode(nodes, tables, edges).score == near(
        oracle.best_score(nodes, tables, edges), rel=1e-5
    )


def test_no_allowed_labelling_is_reported():
    with pytest.warns(dalcrf.ConvergenceWarning, match="infeasible"):
        best = dalcrf.decode([[0, -np.inf], [-np.inf, 0]], [[0, -np.inf], [0, 0]], [[0, 1]])
    assert best.score == best.bound == -np.inf


def test_empty_and_masked_nodes():
    assert dalcrf.decode(np.zeros((0, 2)), np.eye(2), []).labels.shape == (0,)
    best = dalcrf.decode([[0, 1], [np.nan, 9], [2, 0]], np.eye(2), [[0, 1], [1, 2]], node_mask=[1, 0, 1])
    assert (best.labels.tolist(), best.score) == ([1, -1, 0], 3)


def test_vmap_over_a_loopy_graph_a_forest_and_bad_edges():
    nodes, tables, edges = oracle.inference_problem(0)
    chain = np.where(np.arange(11)[:, None] < 6, edges, -1)
    best = jax.jit(jax.vmap(lambda edges: dalcrf.decode(nodes, tables, edges)))(
        jnp.stack([edges, chain, edges + 1])
    )
    expected = [oracle.best_score(nodes, tables, edges), oracle.best_score(nodes, tables[:6], edges[:6])]
    np.testing.assert_allclose(best.score[:2], expected, rtol=1e-5)
    assert best.gap[1] == near(0, abs=1e-5)
    assert best.status.tolist() == [0, 0, dalcrf.Status.INVALID] and (best.labels[2] == -1).all()


# Proved by toulbar2.
NETWORKS = {
    "DBN_11": 133.4642,
    "Grids_11": 387.8948,
    "ObjectDetection_12": -237.8937,
    "Segmentation_11": -56.0368,
    "Promedas_70": -9.4903,
    "wcsp_13": -0.4890,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_best_labellings_of_competition_networks_are_proved(data, name, request):
    if name == "wcsp_13":  # Its messages run for longer than they compile.
        request.getfixturevalue("optimised")
    nodes, factors = network(data, name)
    best = dalcrf.decode(nodes, factors=factors, time_limit=30)
    labels = np.asarray(best.labels)
    score = nodes[np.arange(len(nodes)), labels].sum()
    score += sum(own.scores[np.arange(len(own.nodes)), *labels[own.nodes].T].sum() for own in factors)
    assert best.optimal
    np.testing.assert_allclose([score, best.score, best.bound], NETWORKS[name], atol=2e-3)


def test_the_result_is_never_worse_than_init_and_keeps_what_is_known(monkeypatch):
    # Annealing would find the best labelling of so small a graph from any start.
    monkeypatch.setattr("dalcrf._decoding.decoder.anneal", lambda *arguments: arguments[-2])
    problem = oracle.inference_problem(1)
    best = dalcrf.decode(*problem)
    with pytest.warns(dalcrf.ConvergenceWarning, match="out of epochs"):
        unaided, aided = (
            dalcrf.decode(*problem, init=init, max_epochs=0, time_limit=0) for init in (None, best.labels)
        )
    assert unaided.score < aided.score == best.score

    known = np.where(np.arange(len(best.labels)) < 2, (best.labels + 1) % 3, -1)
    held = np.where((known[:, None] < 0) | (known[:, None] == np.arange(3)), problem[0], -np.inf)
    clamped = dalcrf.decode(*problem, known=known, init=best.labels)
    assert clamped.labels[:2].tolist() == known[:2].tolist()
    assert clamped.score == near(oracle.best_score(held, *problem[1:]), rel=1e-5)
    with pytest.raises(ValueError, match="Node 0 has 3 in init"):
        dalcrf.decode(*problem, init=np.full(len(known), 3))


def test_without_room_for_a_search_a_gap_is_stalled_and_without_room_for_messages_it_refuses(monkeypatch):
    triangle = np.zeros((3, 40)), dalcrf.pairs.Potts(-1.0), [[0, 1], [1, 2], [2, 0]]
    triangle[0][:, 2:] = -np.inf
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "2e-5")
    with pytest.warns(dalcrf.ConvergenceWarning, match="stalled"):
        best = dalcrf.decode(*triangle)
    assert best.score == -1 and best.bound >= 0
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "2e-6")
    with pytest.raises(MemoryError, match="Decoding 3 nodes and 3 edges with 40 labels"):
        dalcrf.decode(*triangle)


def test_progress_shows_the_epochs_and_the_gap(capsys):
    best = dalcrf.decode(*oracle.inference_problem(1), progress=True, time_limit=0)
    assert f"decode: epoch {best.epochs} [" in (shown := capsys.readouterr().err) and "gap" in shown
    dalcrf.decode(*oracle.inference_problem(1))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("lead", [1e-5, 3e-7])
def test_tables_whose_best_scores_nearly_tie_do_not_ask_for_more_than_the_precision(lead):
    nodes, table = np.random.default_rng(0).normal(size=(9, 2)), np.diag([1, 1 + lead])
    best = dalcrf.decode(nodes, table, edges := dalcrf.grid_edges(3, 3))
    optimum = oracle.best_score(nodes, np.broadcast_to(table, (len(edges), 2, 2)), edges)
    assert best.converged
    np.testing.assert_allclose([best.score, best.bound], optimum, rtol=1e-5)


@pytest.mark.parametrize("length", [250, 2000])
def test_a_long_chain_is_solved_with_no_epoch(length):
    nodes = np.zeros((length, 2), np.float32)
    nodes[-1, 1] = 1  # This must reach the far end.
    best = dalcrf.decode(nodes, 1 - np.eye(2), dalcrf.chain_edges(length))
    assert best.labels.tolist() == [0, 1] * (length // 2)
    assert best.optimal and best.epochs == 0
