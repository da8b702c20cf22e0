"""Derivatives of marginals in float32, where the linear solve is badly conditioned."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dalcrf
from dalcrf._idal import response


def slope_of_first_marginal(nodes, pairs, edges, **options):
    def marginal(nodes):
        return dalcrf.infer(nodes, pairs, edges, **options).nodes[0, 0]

    return np.asarray(jax.jit(jax.grad(marginal))(nodes))


@pytest.mark.parametrize(
    "edges", [dalcrf.chain_edges(5000), dalcrf.grid_edges(100, 100)], ids=["chain", "grid"]
)
def test_strong_coupling_moves_all_cliques_as_one(edges, optimised):
    nodes = edges.max() + 1
    slope = slope_of_first_marginal(jnp.zeros((nodes, 2)), 5 * np.eye(2), edges)
    np.testing.assert_allclose(slope * 4 * (nodes + len(edges)), np.tile([1, -1], (nodes, 1)), rtol=0.01)


def test_shannon_keeps_its_small_entries():
    # With no node scores, node 0's slope solves a tridiagonal system in the nodes' marginals.
    size, same = 200, 1 / (1 + np.exp(-8.0))
    laplacian = np.diag([1] + [2] * (size - 2) + [1]) - np.eye(size, k=1) - np.eye(size, k=-1)
    hessian = 4 * np.eye(size) + laplacian / (1 - same) + np.abs(laplacian) / same
    slope = slope_of_first_marginal(
        jnp.zeros((size, 2)), 8 * np.eye(2), dalcrf.chain_edges(size), entropy=dalcrf.Shannon()
    )
    expected = np.linalg.inv(hessian)[0]
    np.testing.assert_allclose(slope[:, 0], expected, atol=0.01 * expected[0])


def test_a_small_tangent_is_solved_as_well_as_a_large_one_beside_it():
    edges = np.concatenate([dalcrf.chain_edges(3), 3 + dalcrf.chain_edges(100)])
    tangent = np.zeros((103, 2), np.float32)
    tangent[0, 0], tangent[3, 0] = 1, 1e-25

    def moved(nodes):
        return jax.jvp(lambda x: dalcrf.infer(x, 5 * np.eye(2), edges).nodes, (nodes,), (tangent,))[1]

    found = np.asarray(jax.jit(moved)(jnp.zeros((103, 2))))[:, 0]
    np.testing.assert_allclose(found, [1 / 20] * 3 + [1e-25 / 796] * 100, rtol=0.01)


def test_a_solve_that_fails_gives_nan_in_its_own_component(monkeypatch):
    monkeypatch.setattr(response, "_MOST_ITERATIONS", 20)
    edges = np.concatenate([dalcrf.chain_edges(3), 3 + dalcrf.chain_edges(57)])

    def total(nodes):
        return dalcrf.infer(nodes, 5 * np.eye(2), edges).nodes[np.array([0, 3]), 0].sum()

    slope = jax.jit(jax.grad(total))(jnp.zeros((60, 2)))
    assert np.isnan(slope[3:]).all()
    np.testing.assert_allclose(slope[:3, 0], 1 / 20, rtol=1e-3)


EDGES, LABELS = dalcrf.grid_edges(16, 16), np.arange(256) // 64
NODES, WEIGHTS = np.random.default_rng(1).normal(size=(2, 256, 4)).astype(np.float32)


def probed(name, nodes, **options):
    if name == "infer":
        return (WEIGHTS * dalcrf.infer(nodes, np.eye(4), EDGES, **options).nodes).sum()
    if name == "hessian":
        return (WEIGHTS * jax.grad(dalcrf.loss)(nodes, np.eye(4), EDGES, LABELS, **options)).sum()
    if name == "matching":
        matching = [dalcrf.factors.AllDifferent([np.arange(32)])]
        soft = dalcrf.infer(nodes.reshape(32, 32), factors=matching, **options).nodes
        return (WEIGHTS.reshape(32, 32) * soft).sum()
    graph = dalcrf.Graph(nodes + np.eye(4)[LABELS], EDGES)
    return (WEIGHTS[:4] * dalcrf.fit(graph, LABELS, **options).model.node_weights[0]).sum()


@functools.cache
def tight_gradient(name):
    with jax.enable_x64(True):
        tight = functools.partial(probed, name, tolerance=1e-13, max_epochs=20_000)
        return np.asarray(jax.jit(jax.grad(tight))(NODES.astype(float)))


@pytest.mark.parametrize("name", ["infer", "hessian", "fit", "matching"])
def test_derivatives_at_the_default_tolerance_wait_for_the_support_to_settle(name):
    found = np.asarray(jax.jit(jax.grad(functools.partial(probed, name)))(NODES))
    # The loss's gradient is the marginals less a constant.
    true = tight_gradient("infer" if name == "hessian" else name)
    assert np.linalg.norm(found - true) / np.linalg.norm(true) < 0.02
