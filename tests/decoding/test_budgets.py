"""A labelling meets a `Count` exactly, and nothing that HiGHS says is taken on trust."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import dalcrf
from dalcrf._decoding.highs import HighsSolution, Program
from dalcrf._kernels import platforms
from dalcrf.factors import AllDifferent, Count

pytestmark = pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")
TRIANGLE = [[0, 1], [1, 2], [2, 0]]


def budget(weights, upper):
    return [Count([np.arange(len(weights))], 1, lower=-np.inf, upper=upper, weights=[weights])]


def eager_for_ones(count):
    return np.tile([0.0, 5.0], (count, 1))


def test_a_sum_within_the_tolerance_of_highs_hides_no_labelling():
    best = dalcrf.decode([[0, 2], [0, 8]], factors=budget([1e6, 1e6], 1_999_999))
    assert best.labels.tolist() == [0, 1] and best.optimal and best.bound >= 8


@pytest.mark.parametrize(
    ("weights", "upper", "most"),
    [
        ([2_500_000, 2_500_001], 5_000_000, 1),
        ([10**9, 10**9 + 1], 2 * 10**9, 1),
        ([10**15, 10**15 + 1], 2 * 10**15, 1),
        ([1, 1], 2 - 1e-6, 1),
        ([0.1, 0.2], 0.3, 2),
        (np.float32([0.1, 0.6]), 0.7, 2),
        ([1e7, -1e7, 1, 1, 1], 0, 4),
    ],
)
def test_every_function_counts_in_the_numbers_that_were_given(weights, upper, most):
    nodes, factors, exact = eager_for_ones(len(weights)), budget(weights, upper), dalcrf.Exact()
    for decode in (dalcrf.decode, jax.jit(dalcrf.decode)):
        best = decode(nodes, factors=factors)
        assert best.labels.sum() == most and best.optimal
    samples = dalcrf.sample(nodes, factors=factors, key=jax.random.key(0), num_samples=50)
    assert samples.sum(1).max() == most
    assert dalcrf.infer(nodes, factors=factors, entropy=exact).nodes[:, 1].sum() == pytest.approx(
        most, abs=0.03
    )
    loss = dalcrf.loss(nodes, labels=np.ones(len(weights), int), factors=factors, max_epochs=0)
    assert np.isfinite(loss) == (most == len(weights))


def test_traced_integers_are_exact():
    @jax.jit
    def marginals(weights, upper):
        factors = [Count([[0, 1]], 1, upper=upper, weights=weights)]
        return dalcrf.infer(eager_for_ones(2), factors=factors, entropy=dalcrf.Exact()).nodes[:, 1]

    weights = np.int32([[10**9, 10**9 + 1]])
    assert marginals(weights, 2 * 10**9).sum() < 1 < 1.9 < marginals(weights, 2 * 10**9 + 1).sum()


def test_a_replaced_bound_keeps_nothing_of_the_old_one():
    (old,) = budget([1, 1], 10**9 + 1)
    assert dalcrf.decode(eager_for_ones(2), factors=[old.replace(upper=np.ones(1))]).labels.sum() == 1


def test_a_knapsack_of_large_weights_matches_dynamic_programming():
    rng = np.random.default_rng(0)
    weights, values = rng.integers(1, 20_000, 60), rng.random(60)
    table = np.zeros(weights.sum() // 3 + 1)
    for weight, value in zip(weights, values, strict=True):
        table[weight:] = np.maximum(table[weight:], table[:-weight] + value)
    best = dalcrf.decode(np.outer(values, [0, 1]), factors=budget(weights, len(table) - 1))
    assert best.optimal and weights @ best.labels < len(table)
    assert values @ best.labels == pytest.approx(table[-1], abs=1e-5)


@pytest.mark.parametrize(
    ("weights", "upper"), [([1e6, 1, 1, 1], 1), ([1e7, -1e7, 1, 1, 1], 0), ([9, 1, 1], 1)]
)
def test_converged_marginals_are_within_the_tolerance_of_the_bound(weights, upper):
    out = dalcrf.infer(eager_for_ones(len(weights)), factors=budget(weights, upper))
    assert not out.converged or np.asarray(out.nodes[:, 1], float) @ weights <= upper + 1e-5
    assert out.converged or max(weights) > 1000


def test_optimal_beside_a_cost_that_every_labelling_pays(float64):
    for seed in range(12):
        gains = np.random.default_rng(seed).normal(size=8)
        best = dalcrf.decode(np.outer(gains - 1e11, [0, 1]), factors=[Count([np.arange(8)], 1, 2, 2)])
        most = np.sort(gains)[-2:].sum()
        assert best.bound >= most - 2e11 and (not best.optimal or gains @ best.labels > most - 1e-3)


@pytest.mark.parametrize("lie", ["infeasible", "a low bound", "a broken constraint", "out of memory"])
def test_a_false_answer_of_highs_proves_nothing(lie, monkeypatch):
    def solve(program, *_, **__):
        if lie == "out of memory":
            raise MemoryError("std::bad_alloc")
        return {
            "infeasible": HighsSolution(bound=-np.inf, finished=True),
            "a low bound": HighsSolution(bound=-90.0, finished=True),
            "a broken constraint": HighsSolution(1.0 * (np.hstack(program.columns)[0] == 0), finished=True),
        }[lie]

    monkeypatch.setattr(Program, "solve", solve)
    best = dalcrf.decode([[0, 2], [0, 3], [0, 4]], factors=budget([1, 1, 1], 1), init=[1, 0, 0])
    assert best.labels.sum() == 1 and best.bound >= 4 and not best.optimal


def test_a_long_row_is_solved_in_silence(capfd):
    gains = np.random.default_rng(0).normal(size=8000)
    best = dalcrf.decode(np.outer(gains, [0, 1]), factors=[Count([np.arange(8000)], 1, 50, 50)])
    assert best.optimal and gains @ best.labels == pytest.approx(np.sort(gains)[-50:].sum(), abs=1e-3)
    assert capfd.readouterr() == ("", "")


def test_a_search_that_would_not_fit_keeps_its_labelling(monkeypatch):
    rng = np.random.default_rng(0)
    edges = np.transpose(np.triu_indices(40, 1))
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "0.05")
    monkeypatch.setattr(Program, "solve", lambda *_, **__: pytest.fail("HiGHS would take 0.2 GB."))
    best = dalcrf.decode(rng.normal(size=(40, 9)), rng.normal(size=(len(edges), 9, 9)), edges, time_limit=2)
    assert 0 < best.score < best.bound


def test_all_different_is_refused_before_its_pairs_are_listed(monkeypatch):
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "8")
    with pytest.raises(MemoryError, match="as 199,990,000 edges"):
        dalcrf.infer(
            np.zeros((20_000, 2)), factors=[AllDifferent([np.arange(20_000)])], entropy=dalcrf.Exact()
        )


def test_finite_scores_are_never_called_infeasible():
    nodes, clash, key = np.zeros((3, 2)), np.eye(2), jax.random.key(0)
    for call in (
        lambda: dalcrf.decode(nodes, -1e25 * clash, TRIANGLE),
        lambda: dalcrf.infer(nodes, -clash, TRIANGLE, entropy=dalcrf.Exact(1e-30)),
        lambda: dalcrf.infer(nodes - 1e31, clash, TRIANGLE),
        lambda: dalcrf.sample(nodes, -1e31 * clash, TRIANGLE, key=key),
        lambda: dalcrf.top_k([[0, -1e31]] * 2, -1e31 * clash, [[0, 1]], 2),
    ):
        with pytest.raises(ValueError, match="between -1e.12 and 1e.12"):
            call()
    assert jax.jit(dalcrf.infer)(nodes - 1e31).status == "invalid"
    assert dalcrf.decode([[1, 0], [1, 0]], np.finfo("f").min * clash, [[0, 1]]).score == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="It needs a process with one core.")
def test_a_callback_with_large_arguments_needs_no_free_core():
    program = """if True:
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from concurrent.futures import ThreadPoolExecutor
        import jax, numpy as np, dalcrf
        factors = [dalcrf.factors.Count([np.arange(10)], 1, 2, 2)]
        decode = jax.jit(lambda nodes: dalcrf.decode(nodes, factors=factors).labels[:10].sum())
        problems = np.random.default_rng(0).normal(size=(4, 13_000, 2))
        print(decode(problems[0]), *ThreadPoolExecutor(4).map(decode, problems))
    """
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120).split() == ["2"] * 5
    )


@pytest.mark.parametrize("cpu", ["cpu", "tpu"], ids=["as a CPU", "as an accelerator"])
def test_a_callback_keeps_float64(cpu, float64, monkeypatch):
    monkeypatch.setattr(platforms, "_CPU", cpu)
    gains = 1e-9 + np.arange(3 + (cpu == "cpu"))
    best = jax.jit(dalcrf.decode)(np.outer(gains, [0, 1]), factors=budget(np.ones(len(gains)), 1))
    assert best.score == gains[-1]


def test_without_a_search_there_is_no_callback():
    decode = jax.jit(lambda nodes: dalcrf.decode(nodes, factors=budget([1, 1], 1), time_limit=0).labels)
    assert jax.export.export(decode, platforms=["cpu", "cuda"])(np.zeros((2, 2), "f")).platforms == (
        "cpu",
        "cuda",
    )


def test_a_picture_too_large_to_branch_on_still_meets_its_counts():
    height, width, labels = 40, 60, 9
    rng = np.random.default_rng(0)
    nodes = rng.normal(size=(height * width, labels)) + 2 * (np.arange(labels) == 0)
    scores = nodes, 0.8 * np.eye(labels), dalcrf.grid_edges(height, width)
    rows = np.arange(height * width).reshape(height, width)
    best = dalcrf.decode(*scores, factors=[Count(rows, 0, upper=2)], time_limit=4)
    without_the_label = dalcrf.decode(*scores, allowed=np.tile(np.arange(labels) > 0, (len(nodes), 1)))
    assert (np.asarray(best.labels)[rows] == 0).sum(1).max() <= 2
    assert 0.8 * without_the_label.score < best.score <= best.bound


def test_a_picture_too_large_to_search_meets_counts_that_overlap():
    side, labels = 60, 25
    rng = np.random.default_rng(0)
    nodes = rng.normal(size=(side**2, labels)) + (np.arange(labels) == 0)
    scores = nodes, dalcrf.pairs.Potts(0.8), dalcrf.grid_edges(side, side)
    rows = np.arange(side**2).reshape(side, side)
    costs = rng.random((1, side**2))
    factors = [
        Count(rows, 0, lower=5, upper=5),
        Count(rows.T, 0, upper=6),
        Count(rows.reshape(1, -1), 1, upper=20.5, weights=costs),
        Count(rows.reshape(1, -1), 2, lower=400, upper=400),
    ]
    best = dalcrf.decode(*scores, factors=factors)
    picture = np.asarray(best.labels)[rows]
    assert ((picture == 0).sum(1) == 5).all() and (picture == 0).sum(0).max() <= 6
    assert costs[0, picture.ravel() == 1].sum() <= 20.5 and (picture == 2).sum() == 400
    assert (
        0.9 * dalcrf.decode(*scores, allowed=np.tile(np.arange(labels) > 2, (side**2, 1))).score < best.score
    )
