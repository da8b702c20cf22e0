"""JAX's own ways to shard. The number of devices is fixed at start-up, so the test runs this file anew."""

import gc
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import dalcrf

BATCH, ALL = PartitionSpec("batch"), PartitionSpec()


def check_the_layer(mesh):
    rng = np.random.default_rng(0)
    batch = (
        rng.normal(size=(2, 2, 2, 3)).astype(np.float32),
        rng.integers(3, size=(2, 2, 2)),
        rng.random((2, 2, 2)) < 0.9,
    )
    form, state = nnx.split(
        dalcrf.nn.CRF(3, tolerance=1e-7, kernel_init=nnx.initializers.normal(1.0), rngs=nnx.Rngs(0))
    )

    def loss(state, logits, labels, mask):
        return nnx.merge(form, state).loss(logits, labels, mask=mask)

    def summed(*arguments):
        return jax.lax.psum(loss(*arguments), "batch")

    def slopes(function, *arguments):
        return jax.tree.leaves(jax.jit(jax.value_and_grad(function, (0, 1)))(state, *arguments))

    expected, sharded = slopes(loss, *batch), jax.device_put(batch, NamedSharding(mesh, BATCH))
    by_hand = jax.shard_map(summed, mesh=mesh, in_specs=(ALL, BATCH, BATCH, BATCH), out_specs=ALL)
    found = [slopes(loss, *sharded), slopes(by_hand, *sharded)]
    with jax.set_mesh(mesh):
        found.append(slopes(loss, *sharded))
    for leaves in found:
        for leaf, wanted in zip(leaves, expected, strict=True):
            np.testing.assert_allclose(leaf, wanted, atol=2e-3)

    def answers(logits, mask):
        layer = nnx.merge(form, state)
        return layer.decode(logits, mask=mask), jax.grad(lambda x: (layer(x, mask=mask) ** 2).sum())(logits)

    # Tracing is where a type or a sharding would be refused.
    for function in (answers, jax.shard_map(answers, mesh=mesh, in_specs=BATCH, out_specs=BATCH)):
        assert jax.jit(function).trace(sharded[0], sharded[2]).out_info[1].shape == batch[0].shape


def check_fit(mesh):
    pair = dalcrf.chain([[1.0], [-1.0]])
    graph, labels = dalcrf.batch([pair, pair]), np.array([0, 1, 0, 0])
    expected = float(dalcrf.fit(graph, labels).primal)
    with jax.set_mesh(mesh):
        assert float(dalcrf.fit(graph, labels, mesh=mesh).primal) == pytest.approx(expected, rel=1e-3)
        result = dalcrf.fit(graph, labels)
        assert float(result.primal) == expected
        assert dalcrf.predict(result.model, graph).shape == dalcrf.marginals(result.model, graph).shape[:1]

    def primal(features, labels):
        return dalcrf.fit(graph.replace(node_features=features), labels, num_labels=2).primal[None]

    rows = jax.device_put((graph.node_features, labels), NamedSharding(mesh, BATCH))
    assert jax.jit(jax.grad(lambda *rows: primal(*rows)[0])).trace(*rows).out_info.shape == (4, 1)
    each = jax.shard_map(
        lambda x, y: primal(x.repeat(2, 0), y.repeat(2)), mesh=mesh, in_specs=BATCH, out_specs=BATCH
    )
    assert jax.jit(each).trace(*rows).out_info.shape == (2,)
    with pytest.raises(ValueError, match="only IDAL"):
        dalcrf.fit(graph, labels, mesh=mesh, solver=dalcrf.ScalarIDAL())


def check_vmap(mesh):
    scores = np.random.default_rng(0).normal(size=(4, 3, 2)).astype(np.float32)
    pairs, loop, labels = np.eye(2), [[0, 1], [1, 2], [2, 0]], [0, 1, 1]
    for function in (
        jax.grad(lambda nodes: dalcrf.loss(nodes, pairs, loop, labels)),
        lambda nodes: dalcrf.infer(nodes, pairs, loop[:2], entropy=dalcrf.Exact()).nodes,
        lambda nodes: dalcrf.decode(nodes, pairs, loop).labels,
    ):
        found = jax.jit(jax.vmap(function))(jax.device_put(scores, NamedSharding(mesh, BATCH)))
        assert found.sharding.spec[0] == "batch"
        np.testing.assert_allclose(np.asarray(found)[3], function(scores[3]), atol=5e-3)


def check_a_partitioned_kernel(mesh):
    with jax.set_mesh(mesh):
        start = nnx.with_partitioning(nnx.initializers.ones, (None, None, None, "batch"))
        layer = dalcrf.nn.CRF(2, kernel_init=start, rngs=nnx.Rngs(0))
        assert layer.kernel[...].sharding.spec[3] == "batch"
        loss = nnx.jit(lambda layer: layer.loss(np.zeros((1, 3, 2)), [[0, 1, 0]]))(layer)
    assert float(loss) == pytest.approx(np.log(8))


CHECKS = check_the_layer, check_fit, check_vmap, check_a_partitioned_kernel


def test_explicit_axes_set_mesh_and_shard_map_give_the_values_of_one_device():
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, __file__]
    passed = subprocess.check_output(command, env=os.environ | settings, text=True, timeout=600)
    assert passed.split() == [check.__name__ for check in CHECKS]


if __name__ == "__main__":
    gc.set_threshold(200_000, 50, 1000)  # As in conftest.py.
    for check in CHECKS:
        check(jax.make_mesh((2,), ("batch",)))
        print(check.__name__)
