"""The stages for wide graphs, on problems that enumeration can check."""

import numpy as np
import pytest

import dalcrf
from dalcrf._decoding import decoder, search
from dalcrf._decoding.integer_program import SearchResult
from experiments.soak.factor_oracle import enumerate_scores, random_problem


def problem(seed, penalty):
    """Tables with a few entries of -penalty, and in every third problem nothing else."""
    (nodes, factors), rng = random_problem(seed, nodes=7, constrained=False), np.random.default_rng(seed)
    tables = [
        np.where(rng.random(own.scores.shape) < 0.3, -penalty, own.scores * (seed % 3 > 0)) for own in factors
    ]
    return nodes, [own.replace(scores=table) for own, table in zip(factors, tables, strict=True)]


@pytest.fixture(autouse=True)
def all_graphs_are_wide(monkeypatch):
    monkeypatch.setattr(decoder, "eliminate", lambda best, *_, **__: best)


@pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")
@pytest.mark.parametrize("penalty", [3.0, 1e9, np.inf])
def test_branching_alone_proves_the_best_labelling_or_that_there_is_none(penalty, monkeypatch, float64):
    monkeypatch.setattr(search, "improve", lambda task, labels, *_: labels)
    for seed in range(30):
        nodes, factors = problem(seed, penalty)
        best, optimum = dalcrf.decode(nodes, factors=factors), enumerate_scores(nodes, factors)[1].max()
        assert float(best.score) == pytest.approx(optimum, rel=1e-8) and best.bound >= optimum
        if (
            -np.inf < optimum < -1e8
        ):  # Beside a penalty that is paid, HiGHS cannot tell the other costs apart.
            assert not best.optimal or float(best.score) == pytest.approx(optimum, abs=1e-5)
            continue
        assert best.optimal if optimum > -np.inf else best.status == "infeasible"


@pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")
def test_neighbourhoods_alone_find_it_and_claim_nothing(monkeypatch):
    monkeypatch.setattr(search, "branch_and_cut", lambda task, labels, _: SearchResult(labels, 0.0, False))
    for seed in range(6):
        nodes, factors = problem(seed, np.inf)
        best, optimum = dalcrf.decode(nodes, factors=factors), enumerate_scores(nodes, factors)[1].max()
        assert float(best.score) == pytest.approx(optimum, abs=1e-5) and not best.converged
