from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import pytest

from experiments.paper import no_edges
from experiments.paper.logistic_solvers import METHODS, Problem


@pytest.fixture
def problem() -> Iterator[Problem]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 4))
    labels = (x @ rng.normal(size=(4, 3)) + rng.gumbel(size=(60, 3))).argmax(axis=1)
    with jax.enable_x64():
        yield Problem(x, np.eye(3)[labels], 0.02)


@pytest.mark.parametrize("name", METHODS)
def test_each_method_reaches_scikit_learns_optimum(name: str, problem: Problem) -> None:
    run = no_edges.tune(METHODS[name], problem, no_edges.optimum(problem), step=0.1, max_passes=100)
    assert 0 <= run.errors[-1] <= (1e-2 if name == "SGD" else no_edges.TARGET)  # SGD's rate is sublinear.


@pytest.mark.parametrize("step", [0.01, 1000.0])
def test_tuning_recovers_from_a_bad_first_step(step: float, problem: Problem) -> None:
    run = no_edges.tune(METHODS["Gradient descent"], problem, no_edges.optimum(problem), step, max_passes=100)
    assert run.errors[-1] <= no_edges.TARGET and 1 < run.step < 20


def test_the_command_prints_a_row_per_method_and_draws(
    data: Path, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    no_edges.main([str(data), "--quick", "--out", str(tmp_path)])
    table = capsys.readouterr().out
    assert all(f"| {name} |" in table for name in METHODS)
    assert (tmp_path / "no_edges.png").stat().st_size > 0
