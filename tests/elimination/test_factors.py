"""Elimination of factors of any size, against enumeration."""

import itertools

import numpy as np
import pytest
from scipy.special import logsumexp

import dalcrf
from dalcrf._elimination import waves
from dalcrf._elimination.plan import plan_elimination
from dalcrf._method.pair_scores import Tabled
from dalcrf._planning.task import inference_task
from dalcrf.factors import Table

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*infeasible")]


def random_factors(seed, nodes=7, labels=3):
    """Draw tables over one to three nodes, some shared or short, with -inf, held nodes and large scores."""
    rng = np.random.default_rng(seed)
    scale, scopes = rng.choice([1, 1, 1e4]), [np.arange(nodes)[:, None]]
    scores = [
        np.where(
            rng.random((nodes, labels)) < rng.choice([0, 0.3]), -np.inf, rng.normal(size=(nodes, labels))
        )
    ]
    for size in rng.integers(1, 4, 3):
        count = rng.integers(1, 6)
        scopes.append(np.array([rng.choice(nodes, size, replace=False) for _ in range(count)]))
        shape = rng.choice([1, count]), *rng.choice([labels, labels, labels - 1], size)
        scores.append(np.where(rng.random(shape) < 0.05, -np.inf, scale * rng.normal(size=shape)))
    return scopes, scores


def enumerated(scopes, scores):
    """Return every labelling, its score, and for each group and factor the entry that it reads."""
    nodes, labels = scores[0].shape
    labellings = np.array(list(itertools.product(range(labels), repeat=nodes)))
    totals, entries = np.zeros(len(labellings)), []
    for group, (rows, tables) in enumerate(zip(scopes, scores, strict=True)):
        for row, scope in enumerate(rows):
            inside = (labellings[:, scope] < tables.shape[1:]).all(1)
            entry = (row % len(tables), *(labellings[:, scope] * inside[:, None]).T)
            totals += np.where(inside, tables[entry], -np.inf)
            entries.append((group, entry))
    return labellings, totals, entries


def check(scopes, scores):
    labellings, totals, entries = enumerated(scopes, scores)
    factors = [
        Table(rows, tables[0] if len(tables) == 1 else tables)
        for rows, tables in zip(scopes[1:], scores[1:], strict=True)
    ]
    out = dalcrf.infer(scores[0], factors=factors, entropy=dalcrf.Exact())
    best = dalcrf.decode(scores[0], factors=factors)
    if totals.max() == -np.inf:
        assert out.status == best.status == "infeasible"
        return
    np.testing.assert_allclose([out.value, best.score], [logsumexp(totals), totals.max()], atol=1e-8)
    assert best.optimal and totals[(labellings == np.asarray(best.labels)).all(1)] == pytest.approx(
        totals.max()
    )
    expected = [np.zeros(tables.shape) for tables in scores]
    for group, entry in entries:
        np.add.at(expected[group], entry, np.exp(totals - logsumexp(totals)))
    for tables, truth in zip([out.nodes, *out.factors], expected, strict=True):
        tables = np.asarray(tables)
        np.testing.assert_allclose(
            tables.sum(0, keepdims=True) if len(truth) == 1 else tables, truth, atol=1e-9
        )


@pytest.mark.parametrize("reads", [0, np.inf], ids=["by steps", "in waves"])
def test_sums_and_maxima_match_enumeration(reads, monkeypatch):
    monkeypatch.setattr(waves, "_READS_PER_FACTOR", reads)
    for seed in range(150):
        check(*random_factors(seed))


@pytest.mark.parametrize(("scale", "forbidden"), [(1, 0), (1, 0.7), (300, 0), (1e4, 0.2)])
def test_matrix_products_and_pieces_lose_nothing_to_underflow(scale, forbidden):
    rng, edges = np.random.default_rng(0), np.array(list(itertools.combinations(range(4), 2)))
    tables = np.where(rng.random((6, 17, 17)) < forbidden, -np.inf, scale * rng.normal(size=(6, 17, 17)))
    check([np.arange(4)[:, None], edges], [rng.normal(size=(4, 17)), tables])


def test_pieces_with_one_graph_are_solved_together_whatever_labels_they_forbid():
    rng, ring = np.random.default_rng(1), np.array([[0, 1], [1, 2], [2, 0]])
    nodes = rng.normal(size=(9, 3))
    nodes[[0, 4, 5], [1, 0, 2]] = -np.inf
    problem = (
        [np.arange(9)[:, None], np.vstack([ring, ring + 3, ring + 6])],
        [nodes, rng.normal(size=(9, 3, 3))],
    )
    check(*problem)


def test_a_grid_gets_about_the_width_of_its_side_however_it_is_numbered(monkeypatch):
    edges = np.random.default_rng(0).permutation(400)[np.asarray(dalcrf.grid_edges(20, 20))]
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "0.01")
    with pytest.raises(MemoryError, match=r"width of 2[01],"):
        dalcrf.infer(np.zeros((400, 2)), np.eye(2), edges, entropy=dalcrf.Exact())


def test_a_budget_leaves_out_the_wide_pieces():
    edges = np.vstack([np.asarray(dalcrf.grid_edges(30, 30)), [[900, 901], [901, 902], [902, 900]]])
    groups = [(edges, Tabled(np.zeros((2, 2, 1))))]
    task = inference_task(np.zeros((903, 2)), groups, np.ones(903), dalcrf.Exact())
    for budget in (2.5e6, 2.5e8):
        assert np.flatnonzero(plan_elimination(task, budget=budget).solved).tolist() == [900, 901, 902]
    assert not plan_elimination(task, budget=2.5e8, whole=True).solved.any()
