"""A user's entropy is refused when the curvature that it declares is false."""

import jax
import numpy as np
import pytest

import dalcrf


class Declared(dalcrf.Entropy):
    """Gini, whose curvature is 2."""

    low: float = 2.0
    high: float = 2.0

    def height(self, tables, degrees):
        return 1 - (tables**2).reshape(-1, tables.shape[-1]).sum(0)

    def curvature(self, tables, degrees):
        return self.low, self.high


SCORES = np.array([1.0, 0.0, -3.0], np.float32)


@pytest.mark.parametrize(
    ("low", "high", "message"),
    [
        (200.0, 200.0, "bounds 200 and 200, but .* show one of"),
        (2.05, 3.0, "show one of 2"),
        (1.0, 1.9, "show one of 2"),
        (-1.0, 2.0, "bounds -1 and 2, but they must be finite"),
        (2.0, np.inf, "bounds 2 and inf, but they must be finite"),
    ],
)
def test_false_bounds_are_named(low, high, message):
    with pytest.raises(ValueError, match=message):
        Declared(1.0, low, high).conjugate(SCORES)


def test_traced_bounds_give_nan_unless_they_are_true():
    value = jax.jit(lambda low, high: Declared(1.0, low, high).conjugate(SCORES)[0])
    assert np.isnan(value(200.0, 200.0))
    np.testing.assert_allclose([value(2.0, 2.0), value(1.0, 3.0)], 1.125, rtol=1e-6)


class ForThreeLabels(Declared):
    """Its curvature is 6/K."""

    def height(self, tables, degrees):
        return 3 / len(tables) * super().height(tables, degrees)


def test_inference_tries_the_tables_of_its_labels_however_many_nodes_it_has():
    assert dalcrf.infer(np.zeros((5, 3)), entropy=ForThreeLabels()).converged
    with pytest.raises(ValueError, match="bounds 2 and 2"):
        dalcrf.infer(np.zeros((3, 5)), entropy=ForThreeLabels())
