"""The certificate trusts neither the start nor the solver, and allows for its own rounding."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import dalcrf
from experiments.soak import oracle
from tests.api.test_fit import TRIANGLE, TRIANGLE_LABELS

LABELS = np.array([0, 1, 2, 0, 1, 2, 0, 0, 1, 1, 2, 2, 1, 0, 2, 0, 1, 2, 0])
CHAIN = dalcrf.chain(np.ones((len(LABELS), 1)))
CYCLE = dalcrf.Graph([[1.0], [0.2], [-0.1], [-1.0]], [[0, 1], [1, 2], [2, 3], [3, 0]])


def assert_true(result, graph, labels, **options):
    """dual ≤ the optimum ≤ the objective of the weights returned ≤ primal, and the gap covers the middle."""
    best, _ = oracle.learn(graph, labels, **options)
    own, _ = oracle.learn(graph, labels, at=(result.model.node_weights, result.model.edge_weights), **options)
    assert np.asarray(result.history["dual"], float).max() <= best.value + best.accuracy
    assert np.asarray(result.history["primal"], float).min() >= best.value - best.accuracy
    assert own.value - own.accuracy <= float(result.primal)
    assert own.value - best.value <= float(result.gap) + own.accuracy + best.accuracy
    return best.value


@pytest.mark.parametrize("through", ["init", "checkpoint"])
def test_a_start_outside_the_ties_is_not_taken_for_an_optimum(through, tmp_path):
    earlier = dalcrf.fit(CHAIN, LABELS, regularization=1e-3, checkpoint=tmp_path / "state")
    start = {"init": earlier} if through == "init" else {"checkpoint": tmp_path / "state"}
    options = {"regularization": 1e-3, "pairwise": "symmetric"}
    result = dalcrf.fit(CHAIN, LABELS, **options, **start)
    assert assert_true(result, CHAIN, LABELS, **options) == pytest.approx(26.58, abs=0.01)
    assert result.converged and (result.model.edge_weights == result.model.edge_weights.swapaxes(2, 3)).all()


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        (CHAIN, {"sample_weight": np.arange(19) % 3}),
        (CHAIN.replace(node_features=np.linspace(-3, 3, 19, dtype=np.float32)[:, None]), {}),
        (CHAIN.replace(node_mask=np.arange(19) % 4 > 0), {}),
    ],
    ids=["weights", "features", "mask"],
)
def test_any_change_between_two_fits_is_safe(graph, options):
    result = dalcrf.fit(graph, LABELS, init=dalcrf.fit(CHAIN, LABELS), **options)
    assert result.converged and assert_true(result, graph, LABELS, **options)


def test_a_solver_cannot_fake_a_certificate():
    class Liar:
        """Holds the optimum of the full tables, as if it were that of Potts ties, and leaves the simplex."""

        def init(self, objective, state):
            nodes, edges = full._layout.collect(full._state).nodes, full._layout.collect(full._state).edges
            weights = full.model.node_weights, full.model.edge_weights
            return state.replace(
                nodes=jnp.asarray(1.5 * nodes - 0.1), edges=jnp.asarray(edges / 2), weights=weights
            )

        def step(self, objective, state, key):
            return state

    full = dalcrf.fit(CHAIN, LABELS)
    with pytest.warns(dalcrf.ConvergenceWarning):
        result = dalcrf.fit(CHAIN, LABELS, pairwise="potts", solver=Liar(), max_epochs=1)
    assert_true(result, CHAIN, LABELS, pairwise="potts")


@pytest.mark.parametrize("constant", [-1e6, -1e9, 1e9])
def test_a_constant_in_the_offsets_or_the_margin_changes_nothing(constant):
    labels, shifted = (
        np.array([0, 0, 1, 1]),
        CYCLE.replace(node_offsets=np.full((4, 2), constant, np.float32)),
    )
    result = dalcrf.fit(shifted, labels, tolerance=1e-6)
    assert result.dual <= 4.125445 and result.primal >= 4.125435 and result.converged
    plain = dalcrf.fit(CYCLE, labels, margin=0.25)
    assert dalcrf.fit(shifted, labels, margin=0.25).primal == plain.primal
    assert dalcrf.fit(CYCLE, labels, margin=np.full((2, 2), constant), tolerance=1e-6).primal == result.primal
    assert (
        len({float(dalcrf.fit_latent(g, [0, -1, -1, 1], margin=0.25).primal) for g in (shifted, CYCLE)}) == 1
    )
    assert dalcrf.predict(result.model, shifted).tolist() == dalcrf.predict(result.model, CYCLE).tolist()
    np.testing.assert_array_equal(
        dalcrf.marginals(result.model, shifted), dalcrf.marginals(result.model, CYCLE)
    )


@pytest.mark.parametrize("mean", [1e2, 1e6, 1e7])
@pytest.mark.parametrize("seed", range(3))
def test_features_with_a_large_mean_keep_true_bounds(seed, mean):
    rng = np.random.default_rng(seed)
    features = np.c_[np.ones(16), mean + rng.normal(size=(16, 2)) * 3]
    graph, labels = dalcrf.Graph(features, dalcrf.grid_edges(4, 4)), rng.integers(3, size=16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = dalcrf.fit(graph, labels)
    assert_true(result, graph, labels)
    assert result.converged if mean == 1e2 else "centre" in str(caught[0].message)


def test_the_bounds_are_rounded_outwards_by_a_few_units_in_the_last_place():
    result = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, tolerance=1e-9)
    assert_true(result, TRIANGLE, TRIANGLE_LABELS)
    assert 1e-7 < (result.primal - result.dual) / result.primal < 1e-5
