"""The benchmark's rivals solve the same problem as `fit`. Nothing here depends on a time."""

import pkgutil

import pytest

from experiments.benchmark import clarabel, clock, lbfgs
from experiments.benchmark.__main__ import checked_out, parts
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
