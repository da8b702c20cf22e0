"""The passes on factors of any size, against enumeration."""

import itertools

import numpy as np
import pytest
from scipy.special import logsumexp

import dalcrf
from dalcrf._elimination import passes
from dalcrf._elimination.plan import Factors, make_plan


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


def plan_of(scopes, scores, **options):
    groups = [Factors(rows, tables.shape) for rows, tables in zip(scopes[1:], scores[1:], strict=True)]
    return make_plan(scores[0] > -np.inf, groups, **options)


def check(scopes, scores):
    plan, (labellings, totals, entries) = plan_of(scopes, scores), enumerated(scopes, scores)
    (values, found), (best, labels) = passes.marginals(plan, scores), passes.best_labelling(plan, scores)
    if totals.max() == -np.inf:
        assert max(values.sum(), best.sum()) < -1e29
        return
    np.testing.assert_allclose([values.sum(), best.sum()], [logsumexp(totals), totals.max()], atol=1e-8)
    assert totals[(labellings == labels).all(1)] == pytest.approx(totals.max())
    expected = [np.zeros(tables.shape) for tables in scores]
    for group, entry in entries:
        np.add.at(expected[group], entry, np.exp(totals - logsumexp(totals)))
    for tables, truth in zip(found, expected, strict=True):
        np.testing.assert_allclose(tables, truth, atol=1e-9)


def test_sums_and_maxima_match_enumeration():
    for seed in range(150):
        check(*random_factors(seed))


@pytest.mark.parametrize(("scale", "forbidden"), [(1, 0), (1, 0.7), (300, 0), (1e4, 0.2)])
def test_matrix_products_and_pieces_lose_nothing_to_underflow(scale, forbidden):
    rng, edges = np.random.default_rng(0), np.array(list(itertools.combinations(range(4), 2)))
    tables = np.where(rng.random((6, 17, 17)) < forbidden, -np.inf, scale * rng.normal(size=(6, 17, 17)))
    check([np.arange(4)[:, None], edges], [rng.normal(size=(4, 17)), tables])


def test_pieces_with_one_graph_are_one_batch_whatever_labels_they_forbid():
    rng, ring = np.random.default_rng(1), np.array([[0, 1], [1, 2], [2, 0]])
    nodes = rng.normal(size=(9, 3))
    nodes[[0, 4, 5], [1, 0, 2]] = -np.inf
    problem = (
        [np.arange(9)[:, None], np.vstack([ring, ring + 3, ring + 6])],
        [nodes, rng.normal(size=(9, 3, 3))],
    )
    assert [batch.nodes.shape for batch in plan_of(*problem).batches] == [(3, 3)]
    check(*problem)


def test_a_grid_gets_about_the_width_of_its_side_however_it_is_numbered():
    edges = np.random.default_rng(0).permutation(400)[np.asarray(dalcrf.grid_edges(20, 20))]
    [batch] = make_plan(np.ones((400, 2), bool), [Factors(edges, (1, 2, 2))]).batches
    assert max(step.entries for step in batch.tree.steps) <= 2**22


def test_a_budget_leaves_out_the_wide_pieces():
    edges = np.vstack([np.asarray(dalcrf.grid_edges(30, 30)), [[900, 901], [901, 902], [902, 900]]])
    for seconds in (0.01, 1):
        plan = make_plan(np.ones((903, 2), bool), [Factors(edges, (1, 2, 2))], seconds=seconds)
        assert np.flatnonzero(plan.solved).tolist() == [900, 901, 902]
