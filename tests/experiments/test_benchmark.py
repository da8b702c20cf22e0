"""The benchmark's rivals solve the same problem as `fit`. Nothing here depends on a time."""

import functools
import json
import pkgutil
import re
from pathlib import Path

import pytest

import dalcrf
from experiments.benchmark import clarabel, clock, lbfgs
from experiments.benchmark.__main__ import checked_out, parts
from experiments.benchmark.matrix import __main__ as matrix
from experiments.benchmark.matrix import catalogue
from experiments.common import workloads


def test_lbfgs_and_clarabel_find_the_optimum_of_fit():
    work = workloads.potts(2, shape=(4, 4))
    result, (bounds, _), (optimum, _) = work.fit(), lbfgs.solve(work), clarabel.solve(work, 1e-8)
    assert result.dual <= optimum <= result.primal
    assert bounds.dual <= optimum <= bounds.primal
    assert bounds.primal == pytest.approx(optimum, rel=1e-3)


def test_a_row_gives_medians_with_their_range_and_both_ratios():
    def timing(*seconds):
        return clock.Timing([clock.Time(own, own) for own in seconds])

    ours = clock.Measured(timing(4, 2, 9), timing(1, 1, 1), None, 0)
    row = clock.row("a peer", "a job", ours, timing(8, 7, 100))
    assert (row["dalcrf, first call"], row["other"]) == ("4 (2–9)", "8 (7–100)")
    assert (row["ratio, first call"], row["ratio, compiled"]) == ("2×", "8×")


def test_a_baseline_runs_its_own_package(tmp_path):
    (tmp_path / "dalcrf").mkdir()
    (tmp_path / "dalcrf" / "__init__.py").write_text("__version__ = 'another'")
    with checked_out(str(tmp_path)) as folder:
        found = clock.in_new_process(pkgutil.resolve_name, "dalcrf:__version__", checkout=folder)
    assert found == "another"


def test_the_command_finds_the_parts_of_every_module():
    assert {"lbfgs", "clarabel", "scale"} <= set(parts())


def test_every_public_callable_has_a_cell_or_a_reason_for_none():
    lines = (Path(__file__).parents[1] / "public_api.txt").read_text(encoding="utf-8").splitlines()
    names = [line.removeprefix("dalcrf.") for line in lines if "." in line and "(" not in line]

    def resolved(name):
        return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), dalcrf)

    untimed = {name for name in names if callable(resolved(name))}
    untimed -= {name.split()[0] for name in catalogue.WORKS}
    excused = [{name for name in untimed if re.fullmatch(pattern, name)} for pattern in catalogue.UNTIMED]
    assert all(excused) and untimed == set().union(*excused)


def test_every_cell_has_a_yardstick_that_is_not_itself():
    cells = catalogue.cells()
    for cell in cells.values():
        beside = {other.work.name for other in catalogue.beside(cell, cells)} - {cell.work.name}
        assert beside or cell.work.name in catalogue.YARDSTICKS, cell.name
        assert set(cell.work.against) <= catalogue.WORKS.keys() | catalogue.YARDSTICKS.keys()


def test_the_matrix_saves_its_results_and_ranks_them_without_timing_again(tmp_path, capsys):
    path = tmp_path / "results.jsonl"
    seconds = {
        "loss chain Exact, eager, large": 0.2,
        "loss chain Exact, grad, large": 0.9,
        "plain log Z, eager, large": 0.1,
        "plain log Z, grad, large": 0.2,
    }
    path.write_text(
        "".join(json.dumps({"name": n, "first": 1, "later": s}) + "\n" for n, s in seconds.items())
    )
    matrix.main(
        ["^(loss chain Exact, (eager|grad), large|grid_edges.*small)", f"--results={path}", "--resume"]
    )
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:4]]
    assert [(row[0], row[1]) for row in rows] == [
        ("| loss chain Exact, grad, large", "4.5"),
        ("| loss chain Exact, eager, large", "2"),
    ]
    added = [json.loads(line) for line in path.read_text().splitlines()[len(seconds) :]]
    assert [result["name"] for result in added] == ["grid_edges, eager, small", "plain edges, eager, small"]
    assert all(result["later"] > 0 for result in added)
