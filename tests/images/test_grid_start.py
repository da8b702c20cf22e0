"""The head start of `refine` lands where `infer` would."""

import jax
import numpy as np
import pytest

import dalcrf
from dalcrf._api.infer import Multipliers
from dalcrf._images.grid_start import grid_multipliers

RNG = np.random.default_rng(0)
CHANCES = RNG.dirichlet(np.ones(3), (5, 6)).astype(np.float32) * (RNG.random((5, 6, 3)) > [0, 0, 0.2])


@pytest.mark.parametrize(("scale", "strength"), [(0, 0.5), (2, 0.5), (0.3, 4.0), (20, 1.0)])
def test_the_prices_are_certified_with_no_epoch(scale, strength):
    edges = dalcrf.grid_edges(5, 6)
    weight = scale * np.random.default_rng(1).random(len(edges), np.float32)
    logs = np.log(CHANCES, where=CHANCES > 0, out=np.full_like(CHANCES, -np.inf))
    start = Multipliers(jax.jit(grid_multipliers)(logs, weight, np.float32(strength), 1e-5, 400))
    problem = logs.reshape(-1, 3), dalcrf.pairs.Potts(weight), edges
    settings = {"entropy": dalcrf.Gini(strength), "tolerance": 1e-4}
    ours = dalcrf.infer(*problem, init=start, max_epochs=0, **settings)
    plain = dalcrf.infer(*problem, **settings)
    assert ours.converged
    # Each is within √(gap/γ) of the optimum.
    assert np.linalg.norm(ours.nodes - plain.nodes) <= (ours.gap**0.5 + plain.gap**0.5) / strength**0.5


def test_refine_gives_the_same_marginals_with_it_and_traces_with_a_gradient(monkeypatch):
    image = np.random.default_rng(2).random((5, 6))
    wanted = dalcrf.image.refine(CHANCES, image, tolerance=1e-6)
    monkeypatch.setattr("dalcrf.image._WORTH_A_START", 0)
    np.testing.assert_allclose(dalcrf.image.refine(CHANCES, image, tolerance=1e-6), wanted, atol=5e-3)
    slope = jax.grad(lambda strength: dalcrf.image.refine(CHANCES, image, strength=strength)[0, 0, 0])
    assert jax.eval_shape(slope, 2.0).shape == ()
