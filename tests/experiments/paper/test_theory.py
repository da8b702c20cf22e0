from pathlib import Path

import joblib
import numpy as np
import pytest

from experiments.paper import theory


def test_the_rate_of_a_geometric_sequence() -> None:
    passes = np.arange(200)
    assert theory.rate(passes, 10.0 ** (-passes / 7)) == pytest.approx((7, 1))


def test_idal_is_linear_and_the_soft_penalty_stops_short(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    arguments = [str(tmp_path), "--quick", "--out", str(tmp_path)]
    theory.main(arguments)
    panels, table = joblib.load(tmp_path / "theory-quick.joblib"), capsys.readouterr().out
    (run,) = panels["IDAL: penalty"]
    assert run.tables[-1] < theory.WINDOW[1]
    assert all(theory.rate(run.passes, distances)[1] > 0.95 for distances in (run.tables, run.multipliers))
    assert all(soft.tables[-1] > 1e-4 for soft in panels["Soft penalty"])

    theory.main([*arguments, "--reuse"])
    assert capsys.readouterr().out == table and (tmp_path / "theory.png").stat().st_size > 0
