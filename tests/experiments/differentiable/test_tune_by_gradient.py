from pathlib import Path

import pytest

from experiments.differentiable import tune_by_gradient


def test_the_gradient_does_as_well_as_the_grid(data: Path, capsys: pytest.CaptureFixture[str]) -> None:
    tune_by_gradient.main([str(data), "--quick"])
    grid, gradient = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:])
    assert int(gradient[1]) < int(grid[1]) == 12
    assert float(gradient[4]) <= 1.01 * float(grid[4])
