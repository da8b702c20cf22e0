"""Hard constraints where steps along the gradient are slow: large scores, tight sets and long rows."""

import jax
import numpy as np
import pytest

import dalcrf
from dalcrf.factors import AllDifferent, Count
from experiments.soak.factor_oracle import relaxation

SIZE = 8
MATCHING = [AllDifferent([np.arange(SIZE)])]
NOISE = np.random.default_rng(0).normal(size=(6, SIZE, SIZE)).astype(np.float32)
TRIANGLE = np.where(np.tri(SIZE), NOISE[0], -np.inf)  # Only its diagonal is a matching.


@pytest.mark.parametrize("workers", [SIZE, SIZE - 1])
@pytest.mark.parametrize("scale", [20, 100])
def test_a_matching_with_large_scores_converges_to_that_of_cvxpy(workers, scale):
    mask = np.arange(SIZE) < workers
    for scores in scale * NOISE[:3]:
        out = dalcrf.infer(scores, factors=MATCHING, node_mask=mask, entropy=dalcrf.Shannon(), max_epochs=50)
        value, marginals, _ = relaxation(scores[mask], [AllDifferent([np.arange(workers)])], shannon=True)
        assert out.converged and value - 1e-4 <= out.value <= value + 1e-5 * value
        np.testing.assert_allclose(out.nodes[:workers], marginals, atol=1e-3)


def test_forbidden_labels_may_leave_one_matching_or_none():
    out = dalcrf.infer(TRIANGLE, factors=MATCHING, entropy=dalcrf.Shannon())
    assert out.converged and 0 <= out.value - np.trace(TRIANGLE) < 1e-3
    np.testing.assert_allclose(out.nodes, np.eye(SIZE), atol=1e-4)

    blocked = TRIANGLE.copy()
    blocked[1, 1] = -np.inf
    with pytest.warns(dalcrf.ConvergenceWarning):
        assert dalcrf.infer(blocked, factors=MATCHING, entropy=dalcrf.Shannon()).status == "infeasible"


def test_a_matching_that_is_nearly_a_permutation_has_a_gradient():
    weights = NOISE[-1]

    def marginals(scores):
        return dalcrf.infer(scores, factors=MATCHING, entropy=dalcrf.Shannon()).nodes

    gradient = jax.jit(jax.grad(lambda scores: (weights * marginals(scores)).sum()))
    for scores in (TRIANGLE, *(20 * NOISE[:3]), *(300 * NOISE[:3])):
        # The Jacobian is symmetric, so the gradient is the slope along the weights.
        ahead, behind = (marginals(scores + step * weights) for step in (0.02, -0.02))
        np.testing.assert_allclose(gradient(scores), (ahead - behind) / 0.04, atol=3e-3)


def test_a_long_count_keeps_its_small_terms():
    size = 50_000
    scores = np.column_stack([np.zeros(size), np.where(np.arange(size) < 5000, 5, -7)])
    out = dalcrf.infer(scores, factors=[Count([np.arange(size)], 1, upper=4750)], entropy=dalcrf.Shannon())
    assert out.converged and np.asarray(out.nodes, float)[:, 1].sum() == pytest.approx(4750, rel=1e-5)
