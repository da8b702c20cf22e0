from pathlib import Path

import numpy as np
import pytest

import dalcrf
from experiments.paper import comparison, comparison_tasks
from experiments.paper.baselines import GDMM, SoftBCFW, SoftSDCA

pytestmark = pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")


@pytest.fixture(scope="module")
def task() -> comparison_tasks.Task:
    """The problem of the command's quick run, so that both share their compiled programs."""
    return comparison_tasks.potts(Path(), Path(), True, strength=1.0)


def test_gdmm_reaches_the_optimum_of_idal(task: comparison_tasks.Task) -> None:
    ours, theirs = (comparison.fit(task, solver, 2000)[0] for solver in (dalcrf.IDAL(), GDMM(1.0)))
    assert theirs.converged
    np.testing.assert_allclose(theirs.primal, ours.primal, rtol=2 * comparison.TOLERANCE)


def test_the_soft_solvers_agree_on_a_point_that_is_inconsistent(task: comparison_tasks.Task) -> None:
    first, second = (comparison.fit(task, family(1.0), 300)[0] for family in (SoftSDCA, SoftBCFW))
    assert first.residual > 0.01
    np.testing.assert_allclose(first.model.node_weights, second.model.node_weights, atol=1e-3)


def test_tuning_leaves_a_bad_penalty(task: comparison_tasks.Task) -> None:
    assert comparison.tune(task, dalcrf.ScalarIDAL, start=64.0, passes=50, reach=5) <= 4


@pytest.mark.parametrize(("name", "labels"), [("msrc21", 21), ("yeast", 2)])
def test_the_real_tasks_have_a_label_per_node(name: str, labels: int, data: Path, tmp_path: Path) -> None:
    task = comparison_tasks.TASKS[name](data, tmp_path, True)
    for graph, truth in (task.train, task.test):
        assert graph.num_edges > graph.num_nodes == len(truth) and 0 < truth.max() < labels


def test_the_command_prints_a_row_per_solver_and_draws(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    comparison.main([str(tmp_path), "--quick", "--tasks", "potts-1", "--out", str(tmp_path)])
    table = capsys.readouterr().out
    assert all(f"| {family.__name__} |" in table for family in comparison.SOLVERS)
    assert (tmp_path / "comparison.png").stat().st_size > 0
