"""The head start of `refine` lands where `infer` would."""

import jax
import numpy as np
import pytest

import dalcrf
from experiments.soak import oracle

RNG = np.random.default_rng(0)
CHANCES = RNG.dirichlet(np.ones(3), (5, 6)).astype(np.float32) * (RNG.random((5, 6, 3)) > [0, 0, 0.2])
IMAGE = RNG.random((5, 6))


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setattr("dalcrf.image._WORTH_A_START", 0)


def optimum(strength, entropy):
    graph = dalcrf.grid(IMAGE, contrast=True)
    logs = np.log(CHANCES, where=CHANCES > 0, out=np.full_like(CHANCES, -np.inf)).reshape(-1, 3)
    tables = strength * graph.edge_features[:, 1, None, None].astype(float) * np.eye(3)
    return oracle.infer(logs, tables, graph.edges, entropy).nodes.reshape(CHANCES.shape)


@pytest.mark.parametrize(("strength", "gamma"), [(0, 0.5), (2, 0.5), (0.3, 4.0), (20, 1.0)])
def test_the_start_is_certified_with_no_epoch(monkeypatch, strength, gamma):
    def without_epochs(*scores, **options):
        return dalcrf.infer(*scores, **options | {"max_epochs": 0, "tolerance": 1e-4})

    monkeypatch.setattr("dalcrf.image.infer", without_epochs)
    found = dalcrf.image.refine(CHANCES, IMAGE, strength=strength, entropy=dalcrf.Gini(gamma), tolerance=1e-5)
    # It is within √(tolerance · cliques) of the optimum, or `infer` would have warned.
    assert np.linalg.norm(found - optimum(strength, dalcrf.Gini(gamma))) <= (1e-4 * 79) ** 0.5


def test_the_gradient_through_it_is_the_optimums():
    direction, entropy = RNG.normal(size=CHANCES.shape), dalcrf.Gini(0.5)

    def value(strength):
        return (dalcrf.image.refine(CHANCES, IMAGE, strength=strength, tolerance=1e-7) * direction).sum()

    wanted = ((optimum(0.497, entropy) - optimum(0.493, entropy)) * direction).sum() / 0.004
    assert abs(wanted) > 0.1 and jax.jit(jax.grad(value))(0.495) == pytest.approx(wanted, rel=1e-3)
