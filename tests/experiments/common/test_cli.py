import numpy as np
import pytest

from experiments.common import cli


def test_tables_round_floats_and_leave_missing_cells_empty(capsys: pytest.CaptureFixture[str]) -> None:
    cli.print_table([{"name": "a", "value": np.float32(0.123456)}, {"name": 3}, {"value": 12345.6}])
    lines = ["| name | value |", "| --- | --- |", "| a | 0.1235 |", "| 3 |  |", "|  | 12,346 |"]
    assert capsys.readouterr().out.splitlines() == lines
