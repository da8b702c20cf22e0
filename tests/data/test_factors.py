"""Groups of factors refuse what is wrong with them, by name."""

import jax
import numpy as np
import pytest

from dalcrf._api.checked_factors import checked_factors, with_counts
from dalcrf._api.checks import Checks
from dalcrf.factors import AllDifferent, Count, Learned, Table

MASK = np.array([True, True, True, False])


def checked(*groups, checks=None):
    return checked_factors(checks or Checks(), groups, MASK, 3, np.float32)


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
        checked(AllDifferent([[0, 1]]), build())


def test_a_masked_node_takes_its_tables_and_leaves_its_counts():
    nodes = [[0, 1, 2], [1, 2, 3]]
    table, count, different = checked(
        Table(nodes, np.ones((2, 2, 2, 2))), Count(nodes, 2), AllDifferent(nodes)
    )
    assert table.nodes.tolist() == [[0, 1, 2], [-1, -1, -1]] and table.scores.sum() == 8
    assert count.nodes.tolist() == [[0, 1, 2], [1, 2, -1]] and count.weights.tolist() == [
        [1, 1, 1],
        [1, 1, 0],
    ]
    assert with_counts(different, 3, np.float32).label[:, 0].tolist() == [0, 1, 2, 0, 1, 2]


def test_a_bad_traced_group_is_invalid():
    @jax.jit
    def valid(nodes, lower):
        checked(Count(nodes, 0, lower), checks=(checks := Checks()))
        return checks.valid

    cases = [([[0, 1]], 0.0), ([[1, 1]], 0.0), ([[0, 9]], 0.0), ([[0, 1]], 2.0)]
    assert [bool(valid(np.array(nodes), lower)) for nodes, lower in cases] == [True, False, False, False]
