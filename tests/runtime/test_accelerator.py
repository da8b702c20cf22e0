"""The code for accelerators: its answers on a CPU, and the shape of its programs for CUDA."""

import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import dalcrf
from dalcrf._kernels import platforms
from dalcrf._planning.orders import breadth_first, colouring
from experiments.soak import __main__ as soak


@pytest.fixture
def accelerator(monkeypatch):
    """Take the CPU for an accelerator. JAX must forget what it traced, before and after."""
    monkeypatch.setattr(platforms, "_CPU", "tpu")
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_the_projection_by_sorting(accelerator):
    points = np.random.default_rng(0).normal(size=(50, 9)).round(1) * np.geomspace(0.01, 100, 50)[:, None]
    wanted = jax.vmap(optax.projections.projection_simplex)(np.where(np.eye(50, 9), -1e4, points))
    found = dalcrf.ops.project_simplex(np.where(np.eye(50, 9), -np.inf, points))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert "stablehlo.sort" in jax.jit(dalcrf.ops.project_simplex).lower(points).as_text()


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("order", [breadth_first, colouring])
def test_traced_edges_get_the_order_of_concrete_ones(accelerator, monkeypatch, platform, order):
    monkeypatch.setattr(platforms, "_CPU", platform)
    rng, traced = np.random.default_rng(0), jax.jit(order, static_argnums=2)
    for _ in range(30):
        edges, live = rng.random((25, 16)).argsort(1)[:, :2].astype(np.int32), rng.random(25) < rng.random()
        np.testing.assert_equal(*map(jax.device_get, (traced(edges, live, 16), order(edges, live, 16))))


@pytest.mark.parametrize(
    "form",
    [
        soak.Form("fit", "float32", "Gini", "host", "dense", "mixed"),
        soak.Form("fit", "float32", "TreeReweighted", "host", "dense", "full"),
        soak.Form("infer", "float32", "TreeReweighted", "jit", "shared"),
    ],
    ids=lambda form: "-".join(filter(None, form)),
)
def test_no_claim_is_false(accelerator, form):
    (row,), faults = soak.soak((seed, form) for seed in range(10))
    assert faults == [] and row["of those, converged"] == row["well scaled"] > 0


def test_a_traced_solve_gives_the_hosts_answer(accelerator):
    (image,), (mask,) = dalcrf.datasets.make_potts_grids(1, shape=(14, 14))
    graph = dalcrf.grid(image)

    def solve(graph):
        result = dalcrf.fit(graph, mask.ravel(), num_labels=5, regularization=10.0, tolerance=1e-4)
        return result.primal, dalcrf.marginals(result.model, graph)

    (ours, found), (theirs, wanted) = jax.jit(solve)(graph), solve(graph)
    assert float(ours) == pytest.approx(float(theirs), rel=2e-4)
    np.testing.assert_allclose(found, wanted, atol=0.02)


def for_cuda(function, *arguments):
    return jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()


def test_a_large_fit_has_two_blocks_for_cuda(accelerator):
    def fit(features, labels, edges):
        return dalcrf.fit(dalcrf.Graph(features, edges), labels, num_labels=5).model

    text = for_cuda(fit, np.zeros((512**2, 3)), np.zeros(512**2, int), dalcrf.grid_edges(512, 512))
    assert "tensor<2x5x5x" in text and "tensor<131x5x5x" not in text


def test_the_chain_loss_has_no_conditional_on_its_scores_for_cuda():
    layer = dalcrf.nn.CRF(4, rngs=nnx.Rngs(0))
    slope = jax.grad(lambda logits, labels: layer.loss(logits, labels))
    arguments = np.zeros((3, 7, 4), np.float32), np.zeros((3, 7), int)
    # Only a CPU's quick product, which needs the conditional, multiplies matrices.
    product = re.compile(r"dot_general.*\(tensor<3x4xf32>, tensor<4x5xf32>\)")
    assert product.search(jax.jit(slope).lower(*arguments).as_text())
    assert not product.search(for_cuda(slope, *arguments))


@pytest.mark.parametrize("name", ["Shearer", "Bethe"])
def test_messages_give_the_same_answer_in_an_accelerators_wide_windows(name, monkeypatch):
    rng, edges = np.random.default_rng(0), dalcrf.grid_edges(9, 9)
    problem = rng.normal(size=(81, 3)), rng.normal(size=(len(edges), 3, 3)), edges
    wanted = dalcrf.infer(*problem, entropy=getattr(dalcrf, name)())
    monkeypatch.setattr(platforms, "_CPU", "tpu")
    found = jax.jit(lambda nodes: dalcrf.infer(nodes, *problem[1:], entropy=getattr(dalcrf, name)()))(
        problem[0]
    )
    jax.clear_caches()
    np.testing.assert_allclose(found.nodes, wanted.nodes, atol=1e-3)
