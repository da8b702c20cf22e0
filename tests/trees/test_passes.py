import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.special import softmax

from dalcrf._forests.host_chains import best_on_chains
from dalcrf._forests.passes import best_labels, sweep
from dalcrf._forests.schedule import schedule
from dalcrf._method.pair_scores import Tabled
from tests import forests


def pairs_of(tables):
    return Tabled(tables.reshape(-1, *tables.shape[-2:]).transpose(1, 2, 0))


def solve(nodes, tables, edges, live):
    plan = schedule(edges, live, len(nodes))
    pairs = plan.arrange(pairs_of(tables))
    up = sweep(plan, nodes, pairs, upward=True, soft=True)
    down = sweep(plan, nodes + up.received, pairs, upward=False, opposite=up.messages, soft=True)
    return best_labels(plan, nodes, pairs_of(tables)), nodes + up.received + down.received, plan.in_trees()


@pytest.mark.parametrize("shared", [False, True])
def test_one_pass_each_way_is_exact_on_forests(shared):
    run = jax.jit(solve)
    rng = np.random.default_rng(0)
    for size in [1.0] * 10 + [100.0] * 10:
        edges, mask = forests.random_forest(rng, 7, 6), np.ones(7, bool)
        nodes, tables = (size * rng.normal(size=s).astype("f4") for s in [(7, 3), (6, 3, 3)[shared:]])
        tables[..., 0, 1] = nodes[0, 0] = -np.inf
        labels, beliefs, in_trees = run(nodes, tables, edges, edges[:, 0] >= 0)
        every, scores = forests.labellings(nodes, tables, edges, mask)
        assert in_trees.all() and np.array_equal(labels, every[scores.argmax()])
        np.testing.assert_allclose(
            softmax(beliefs, 1), forests.exact(nodes, tables, edges, mask)[1], atol=2e-5
        )


def test_chains_with_a_traced_mask_run_in_lanes():
    rng, edges = np.random.default_rng(1), np.array([0, 1, 2, 4, 5, 6])[:, None] + np.arange(2)
    assert schedule(edges, np.ones(6, bool), 8).lanes
    run = jax.jit(lambda nodes, tables, live: solve(nodes, tables, edges, live))
    for _ in range(5):
        nodes, tables = rng.normal(size=(8, 3)).astype("f4"), rng.normal(size=(6, 3, 3)).astype("f4")
        live = rng.random(6) < 0.7
        problem = nodes, tables, np.where(live[:, None], edges, -1), np.ones(8, bool)
        labels, beliefs, _ = run(nodes, tables, live)
        every, scores = forests.labellings(*problem)
        assert np.array_equal(labels, every[scores.argmax()])
        np.testing.assert_allclose(softmax(beliefs, 1), forests.exact(*problem)[1], atol=1e-5)


def test_a_graph_has_one_order_on_the_host_and_under_a_trace():
    rng = np.random.default_rng(2)
    traced = jax.jit(lambda edges, live: schedule(edges, live, 30))
    for _ in range(20):
        edges, live = forests.random_graph(rng, 30, 60), rng.random(60) < rng.random()
        plans = schedule(edges, live, 30), jax.tree.map(np.asarray, traced(edges, live))
        for plan in plans:
            assert np.array_equal(plan.live[plan.slot], live)
            for chunk in range(plan.chunks):
                own = slice(*plan.starts[chunk : chunk + 2])
                assert own.stop - own.start <= plan.width and plan.live[own].all()
                assert not np.isin(plan.earlier[own], plan.later[own.start :][plan.live[own.start :]]).any()
        host, trace = ((p.root, p.level, p.later[p.slot][live], p.in_trees()) for p in plans)
        jax.tree.map(np.testing.assert_array_equal, host, trace)

        adjacency = scipy.sparse.coo_array((np.ones(live.sum()), tuple(edges[live].T)), (30, 30))
        count, component = scipy.sparse.csgraph.connected_components(adjacency, directed=False)
        is_tree = np.bincount(component[edges[live, 0]], minlength=count) < np.bincount(component)
        assert np.array_equal(host[3], is_tree[component])


def test_trees_beside_loops_get_their_best_labels():
    rng = np.random.default_rng(3)
    edges = np.array([[0, 1], [1, 2], [2, 0], [4, 3], [4, 5], [6, 4]])
    nodes, tables = rng.normal(size=(7, 3)), rng.normal(size=(6, 3, 3))
    labels, _, in_trees = solve(nodes, tables, edges, np.ones(6, bool))
    every, scores = forests.labellings(nodes, tables, edges, np.ones(7, bool))
    assert in_trees.tolist() == [False] * 3 + [True] * 4
    assert np.array_equal(labels[3:], every[scores.argmax(), 3:])


@pytest.mark.parametrize("lengths", [[7], [1], [], [2, 0, 4, 1], [0, 0]])
def test_the_taggers_viterbi_finds_the_best_labels(lengths):
    rng, count = np.random.default_rng(4), sum(lengths)
    nodes, table = rng.normal(size=(count, 3)), rng.normal(size=(3, 3))
    table[2, 2] = table[0, 1] = -np.inf
    chain = np.repeat(np.arange(len(lengths)), lengths) if lengths else np.zeros(0, int)
    edges = np.flatnonzero(chain[1:] == chain[:-1])[:, None] + np.arange(2)
    every, scores = forests.labellings(nodes, table, edges, np.ones(count, bool))
    assert np.array_equal(best_on_chains(nodes, table, np.array(lengths, int)), every[scores.argmax()])
