from pathlib import Path

import numpy as np
import pytest

import dalcrf
from experiments.exactness import relaxation


def test_a_zero_on_the_truth_makes_the_log_loss_infinite_but_not_the_brier_score() -> None:
    labelling, truth = np.zeros(20, int), np.arange(20) // 15
    row = relaxation.Predictions(np.eye(26)[labelling], labelling, truth).row()
    assert row == {
        "accuracy": 0.75,
        "log loss": np.inf,
        "truth at 0": 0.25,
        "Brier": 0.5,
        "calibration error": 0.25,
    }


def test_a_family_never_chooses_its_own_strength() -> None:
    def errors(weak: float, unit: float) -> dict[tuple[str, float], np.ndarray]:
        pairs = (0.1, weak), (1.0, unit)
        return {(name, x): np.array([error, 0, 1]) for name in relaxation.ENTROPIES for x, error in pairs}

    tuned = relaxation.network_rows({"A_1": errors(0.1, 0.2), "B_1": errors(0.9, 0.3)})[1]
    assert (tuned["A"], tuned["B"]) == ("0.200 / +0.000 (γ = 1)", "0.900 / +0.000 (γ = 0.1)")


def test_the_command_prints_the_methods_and_draws(
    data: Path, tmp_path: Path, capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(relaxation, "ENTROPIES", {"Gini": dalcrf.Gini})  # Each entropy compiles afresh.
    relaxation.main([str(data), "--quick", "--out", str(tmp_path)])
    tables = capsys.readouterr().out
    for name in ("Exact likelihood", "Bethe", "Tree-reweighted", "Gibbs", *relaxation.ENTROPIES):
        assert f"| {name} |" in tables
    assert "nan" not in tables and (tmp_path / "relaxation.png").stat().st_size > 0
