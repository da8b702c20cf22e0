"""Groups of factors refuse what is wrong with them, by name."""

import jax
import numpy as np
import pytest

import dalcrf
from dalcrf.factors import AllDifferent, Count, Learned, Table


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Table([0, 1], np.zeros((2, 2))), "For one factor"),
        (lambda: Table([[0, 1]], np.zeros((2, 2, 2))), "optional first one of 1"),
        (lambda: Table([[0, 1]], np.zeros((2, 4))), r"factors\[1\] has tables of shape \[2, 4\]"),
        (lambda: Table([[0, 1]], np.full((2, 2), np.nan)), r"factors\[1\] holds NaN"),
        (lambda: Table([[0, -1]], np.zeros((2, 2))), "whole row of -1"),
        (
            lambda: AllDifferent([[0, 1, -1], [2, 0, 2]]),
            r"Row 1 of factors\[1\], \[2, 0, 2\], names a node twice",
        ),
        (lambda: AllDifferent([[0, 4]]), "outside 0 to 3"),
        (lambda: Count([[0, 1]], 0, lower=2), r"bounds of row 0 of factors\[1\]"),
        (lambda: Count([[0, 1]], 3), "run from 0 to 2"),
        (lambda: Count([[0, 1]], [0, 1]), r"a number or of shape \[1\] or \[1, 2\]"),
        (lambda: Count([[0, 1]], 0, weights=[[1, np.inf]]), "not finite"),
        (lambda: Learned([[0, 1]]), "belong to a Graph"),
    ],
)
def test_a_bad_group_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dalcrf.infer(np.zeros((4, 3)), factors=[AllDifferent([[0, 1]]), build()])


def test_a_bad_traced_group_is_invalid():
    @jax.jit
    def status(nodes, lower):
        return dalcrf.decode(np.zeros((4, 3)), factors=[Count(nodes, 0, lower)]).status

    assert status(np.array([[0, 1]]), 1.0) == dalcrf.Status.CONVERGED
    for nodes, lower in (([[0, 0]], 1.0), ([[0, 9]], 1.0), ([[0, 1]], 2.0)):
        assert status(np.array(nodes), lower) == dalcrf.Status.INVALID
