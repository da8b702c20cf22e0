"""Many small graphs that all differ, against enumeration of each."""

import numpy as np
import pytest

import dalcrf
from dalcrf._elimination import passes, unrolled
from experiments.soak import oracle

pytestmark = pytest.mark.usefixtures("float64")

LABELS = 3


def molecules(count, scale=1.0):
    """Draw rings with a chord, some pairs forbidden and some nodes held. Return them, and their union."""
    rng = np.random.default_rng(0)
    examples = []
    for size in rng.integers(3, 8, count):
        ring = rng.permutation(size)
        edges = np.array([*zip(ring, np.roll(ring, 1), strict=True), rng.choice(size, 2, replace=False)])
        nodes = scale * rng.normal(size=(size, LABELS))
        tables = scale * rng.normal(size=(len(edges), LABELS, LABELS))
        nodes[:, 1:][rng.random((size, LABELS - 1)) < 0.2] = tables[::2, 1, 2] = -np.inf
        examples.append((nodes, tables, edges))
    nodes, tables, edges = zip(*examples, strict=True)
    starts = np.cumsum([0, *map(len, nodes)])
    return examples, [*map(np.concatenate, (nodes, tables, [*map(np.add, edges, starts)]))]


@pytest.mark.parametrize("scale", [1.0, 1e4])
def test_they_are_summed_together(scale, monkeypatch):
    monkeypatch.setattr(unrolled, "upward", lambda *_, **__: pytest.fail("It takes them one by one."))
    examples, union = molecules(40, scale)
    true = [oracle.log_partition(*example, 1.0) for example in examples]
    out = dalcrf.infer(*union, entropy=dalcrf.Exact())
    assert float(out.value) == pytest.approx(sum(own.value for own in true), rel=1e-12)
    np.testing.assert_allclose(out.nodes, np.concatenate([own.nodes for own in true]), atol=1e-9)
    np.testing.assert_allclose(out.edges.sum(2), out.nodes[union[2][:, 0]], atol=1e-9)


def test_those_that_find_no_room_in_the_waves_are_summed_one_by_one(monkeypatch):
    examples, union = molecules(40)
    alone = []
    upward = unrolled.upward
    monkeypatch.setattr(unrolled, "upward", lambda *given, **more: alone.append(1) or upward(*given, **more))
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "5e-4")
    out = dalcrf.infer(*union, entropy=dalcrf.Exact())
    true = [oracle.log_partition(*example, 1.0).nodes for example in examples]
    assert 0 < len(alone) < 35
    np.testing.assert_allclose(out.nodes, np.concatenate(true), atol=1e-9)


def test_one_that_allows_nothing_leaves_the_others_their_answers():
    examples, (nodes, tables, edges) = molecules(5)
    size = len(examples[0][0])
    nodes[edges[0, 0], 1:] = tables[0, 0] = -np.inf
    with pytest.warns(dalcrf.ConvergenceWarning, match="infeasible"):
        out = dalcrf.infer(nodes, tables, edges, entropy=dalcrf.Exact())
    others = [oracle.log_partition(*example, 1.0).nodes for example in examples[1:]]
    assert np.isnan(out.nodes[:size]).all()
    np.testing.assert_allclose(out.nodes[size:], np.concatenate(others), atol=1e-9)


def test_the_best_are_listed_with_no_room_to_keep_all_tables(monkeypatch):
    examples, union = molecules(6)
    totals = np.zeros(1)
    for example in examples:
        scores = oracle.scores_of(*example, oracle.labellings(len(example[0]), LABELS))
        totals = np.sort(np.add.outer(totals, scores), None)[:-9:-1]
    np.testing.assert_allclose(dalcrf.top_k(*union, 8).scores, totals)
    monkeypatch.setattr(passes, "memory_limit", lambda **_: 0)
    np.testing.assert_allclose(dalcrf.top_k(*union, 8).scores, totals)
