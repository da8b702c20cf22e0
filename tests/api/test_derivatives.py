"""Implicit derivatives against central differences, in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dalcrf
from tests import oracle
from tests.oracle import near

TIGHT = {"tolerance": 1e-13, "max_epochs": 20_000}
STEP = 1e-4  # The two solves of a difference may stop at different epochs. This divides their error.


def check_against_differences(function, arguments, directions):
    """Compare forward mode with differences along each argument, and reverse mode with forward mode."""
    rng = np.random.default_rng(0)

    @jax.jit
    def both_modes(arguments, tangents, cotangents):
        outputs, push = jax.linearize(function, *arguments)
        return outputs, push(*tangents), jax.linear_transpose(push, *arguments)(cotangents)

    cotangents = jax.tree.map(lambda x: rng.normal(size=x.shape), jax.eval_shape(function, *arguments))
    for index in directions:
        tangents = [
            rng.normal(size=np.shape(x)) * (position == index) for position, x in enumerate(arguments)
        ]
        _, forward, reverse = both_modes(arguments, tangents, cotangents)
        ahead, behind = (
            both_modes(
                [x + sign * STEP * t for x, t in zip(arguments, tangents, strict=True)], tangents, cotangents
            )[0]
            for sign in (1, -1)
        )
        for found, high, low in zip(forward, ahead, behind, strict=True):
            expected = (high - low) / (2 * STEP)
            np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max() + 1e-7)
        assert all(np.isfinite(x).all() for x in reverse)
        paired = sum(np.vdot(f, c) for f, c in zip(forward, cotangents, strict=True))
        assert np.vdot(reverse[index], tangents[index]) == near(paired, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("kind", [dalcrf.Gini, dalcrf.QuadraticTRW, dalcrf.Shannon])
def test_inference_with_masks_and_forbidden_entries(float64, kind):
    nodes, tables, edges = oracle.inference_problem(0, scale=1.5)
    nodes[1, 2] = tables[3, 0, 1] = -np.inf
    labels = np.array([0, 1, 2, 2, 1, 0, -1])

    def function(nodes, tables, strength, weight):
        loss, out = dalcrf.loss_with_info(
            nodes, tables, edges, labels, entropy=kind(strength), sample_weight=weight, **TIGHT
        )
        return loss, out.value, out.nodes, out.edges

    check_against_differences(function, [nodes, tables, np.array(0.6), np.linspace(1, 2, 7)], range(4))


@pytest.mark.parametrize("kind", [dalcrf.Gini, dalcrf.Shannon])
def test_fit_in_its_settings_features_offsets_and_weights(float64, kind):
    graph, labels, options = oracle.learning_problem(0)

    def function(regularization, strength, node_features, edge_features, offsets, weight, margin):
        changed = graph.replace(
            node_features=node_features, edge_features=edge_features, node_offsets=offsets
        )
        given = {"regularization": regularization, "sample_weight": weight, "margin": margin}
        result = dalcrf.fit(changed, labels, entropy=kind(strength), **(options | given), **TIGHT)
        return result.primal, result.dual, result.model.node_weights, result.model.edge_weights

    data = graph.node_features, graph.edge_features, graph.node_offsets
    arguments = [np.array(1.5), np.array(0.8), *data, options["sample_weight"], options["margin"]]
    check_against_differences(function, arguments, range(7))


def test_reverse_mode_in_the_regularization_alone():
    graph = dalcrf.Graph([[1.0], [1.0], [-1.0]], [[0, 1], [1, 2], [2, 0]])

    def weight(value):
        return dalcrf.fit(graph, [0, 1, 0], regularization=value, tolerance=1e-8).model.node_weights[0, 0, 0]

    assert jax.jit(jax.grad(weight))(1.0) == near((weight(1.05) - weight(0.95)) / 0.1, rel=0.02)


def test_the_loss_has_gradient_mu_less_y_and_a_hessian_but_nothing_higher():
    nodes, tables, edges = oracle.inference_problem(1)
    labels = np.arange(7) % 3
    gradient = jax.grad(lambda nodes: dalcrf.loss(nodes, tables[0], edges, labels, tolerance=1e-6))

    def along(nodes):
        return jax.jvp(gradient, (nodes,), (jnp.eye(7, 3),))

    def marginals(nodes):
        return dalcrf.infer(nodes, tables[0], edges, tolerance=1e-7).nodes

    first, second = jax.jit(along)(nodes)
    np.testing.assert_allclose(first, marginals(nodes) - np.eye(3)[labels], atol=2e-3)
    step = 0.02 * np.eye(7, 3)
    np.testing.assert_allclose(second, (marginals(nodes + step) - marginals(nodes - step)) / 0.04, atol=0.01)
    with pytest.raises(NotImplementedError, match="values and losses alone"):
        jax.eval_shape(jax.grad(lambda nodes: along(nodes)[1][0, 0]), nodes)


def test_diagnostics_are_never_a_silent_zero():
    nodes, tables, edges = oracle.inference_problem(1)
    graph = dalcrf.Graph(nodes, edges)
    for function in (
        lambda x: dalcrf.infer(x * nodes, tables, edges).gap,
        lambda x: dalcrf.decode(x * nodes, tables[:1], edges[:1]).bound,
        lambda x: dalcrf.fit(graph, np.arange(7) % 3, regularization=x).history["primal"][1],
    ):
        with pytest.raises(NotImplementedError, match="no derivative"):
            jax.eval_shape(jax.grad(function), 1.0)


def test_the_memory_of_a_gradient_does_not_grow_with_the_epochs():
    nodes, tables, edges = oracle.inference_problem(1)

    def saved(max_epochs):
        def marginals(nodes):
            return dalcrf.infer(nodes, tables, edges, max_epochs=max_epochs).nodes

        residuals = jax.eval_shape(lambda nodes: jax.vjp(marginals, nodes)[1], nodes)
        return sum(leaf.size for leaf in jax.tree.leaves(residuals))

    assert 0 < saved(10) == saved(100_000)


def test_float32_derivatives_of_marginals_never_fail_at_their_own_rounding():
    rng, edges = np.random.default_rng(0), dalcrf.grid_edges(3, 4)
    nodes, tables, weights = (
        10 ** rng.uniform(-1, 1.2, (200, *[1] * len(shape))) * rng.normal(size=(200, *shape))
        for shape in ((12, 3), (17, 3, 3), (12, 3))
    )

    def summary(nodes, tables, weights):
        return (dalcrf.infer(nodes, tables, edges, entropy=dalcrf.Shannon()).nodes * weights).sum()

    gradients = jax.lax.map(lambda own: jax.grad(summary)(*own), (nodes, tables, weights))
    assert np.isfinite(gradients).all()


@pytest.mark.parametrize("kind", [dalcrf.Shannon, dalcrf.TreeReweighted])
def test_a_constant_in_the_weights_costs_a_float32_gradient_nothing(kind):
    rng = np.random.default_rng(0)
    features, labels, wanted = (
        30 * rng.normal(size=(60, 4)),
        rng.integers(4, size=60),
        rng.normal(size=(4, 4)),
    )

    @jax.jit
    @jax.grad
    def gradient(features, wanted):
        options = {"num_labels": 4, "regularization": 0.02, "entropy": kind()}
        return (dalcrf.fit(dalcrf.chain(features), labels, **options).model.node_weights * wanted).sum()

    # Optimal weights sum to 0 over the labels, whatever the features.
    expected = gradient(features, wanted - wanted.mean(1, keepdims=True))
    assert np.abs(gradient(features, wanted + 1) - expected).max() < 1e-3 * np.abs(expected).max()


@pytest.mark.parametrize(("name", "count"), [("Exact", 2), ("TreeReweighted", 3), ("Shannon", 3)])
def test_a_value_has_a_hessian_when_tables_are_returned_beside_it(name, count):
    nodes = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)
    scores, entropy = (np.eye(2), [[0, 1], [1, 2], [2, 0]][:count]), getattr(dalcrf, name)()
    infer = functools.partial(dalcrf.infer, entropy=entropy, tolerance=1e-7)
    step = 0.02 * np.eye(3, 2)
    expected = (infer(nodes + step, *scores).nodes - infer(nodes - step, *scores).nodes) / 0.04
    value = jax.hessian(lambda x: infer(x, *scores).value)(nodes)
    loss = jax.hessian(lambda x: dalcrf.loss_with_info(x, *scores, [0, 1, 1], entropy=entropy), has_aux=True)
    for hessian in (value, jax.jit(loss)(nodes)[0]):
        np.testing.assert_allclose(np.tensordot(hessian, np.eye(3, 2)), expected, atol=0.01)
    with pytest.raises(NotImplementedError, match="values and losses alone"):
        jax.eval_shape(jax.hessian(lambda x: infer(x, *scores).nodes[0, 0]), nodes)
