from pathlib import Path

import pytest

from experiments.accuracy import tasks


@pytest.mark.parametrize(
    ("task", "measure", "least"),
    [
        ("conll", "span F1", 0.5),
        ("ocr", "accuracy", 0.2),  # The commonest letter has about a tenth.
        ("snakes", "accuracy", 0.8),  # The background has 0.73.
        ("yeast_rbf", "accuracy", 0.6),
    ],
)
def test_a_quick_run_learns_something(
    task: str, measure: str, least: float, data: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    tasks.main([str(data), task, "--quick"])
    header, _, line = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    assert float(dict(zip(header, line, strict=True))[measure]) >= least


def test_an_unknown_task_lists_the_known_ones(capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit):
        tasks.main(["folder", "chunks"])
    assert "no task 'chunks'; choose from conll, ocr" in capsys.readouterr().err
