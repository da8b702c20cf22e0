"""The benchmark's rivals solve the same problem as `fit`. Nothing here depends on a time."""

import pytest

from experiments.benchmark import clarabel, lbfgs
from experiments.common import workloads


def test_lbfgs_and_clarabel_find_the_optimum_of_fit():
    work = workloads.potts(2, shape=(4, 4))
    result, (bounds, _), (optimum, _) = work.fit(), lbfgs.solve(work), clarabel.solve(work, 1e-8)
    assert result.dual <= optimum <= result.primal
    assert bounds.dual <= optimum <= bounds.primal
    assert bounds.primal == pytest.approx(optimum, rel=1e-3)
