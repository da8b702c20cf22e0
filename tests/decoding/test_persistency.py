"""Small graphs with loops, which become narrow once some labels are ruled out."""

import itertools

import numpy as np
import pytest

import dalcrf
from dalcrf._runtime.engine import Host

COMPLETE = np.transpose(np.triu_indices(6, 1))
EVERY = np.array(list(itertools.product(range(3), repeat=6)))


@pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")
@pytest.mark.parametrize("penalty", [0.0, 1e9, np.inf])
def test_no_best_labelling_is_ruled_out(penalty, float64):
    rng = np.random.default_rng(0)
    for turn in range(20):
        nodes = rng.normal(size=(6, 3))
        tables = rng.normal(0, rng.choice([0.2, 0.5, 1]), (len(COMPLETE), 3, 3))
        if turn % 2:  # Ties.
            nodes, tables = nodes.round(), tables.round()
        tables[rng.random(tables.shape) < 0.2] -= penalty
        totals = nodes[np.arange(6), EVERY].sum(1)
        totals += tables[np.arange(len(COMPLETE)), *EVERY[:, COMPLETE].transpose(2, 0, 1)].sum(1)
        best = dalcrf.decode(nodes, tables, COMPLETE)
        assert float(best.score) == pytest.approx(totals.max(), rel=1e-14, abs=1e-12)
        assert best.optimal == (totals.max() > -np.inf) and best.bound >= totals.max()


def test_a_wide_grid_is_proved_with_no_compiling(monkeypatch):
    problem = np.random.default_rng(0).normal(size=(400, 4)), 0.7 * np.eye(4), dalcrf.grid_edges(20, 20)
    monkeypatch.setattr(Host, "call", lambda *_: pytest.fail("It compiles."))
    best = dalcrf.decode(*problem)
    assert best.optimal and best.epochs == 0
