"""The layer behaves as flax's own do."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from dalcrf import Exact
from dalcrf.nn import CRF

LOGITS = np.random.default_rng(0).normal(0, 2, (2, 4, 3)).astype(np.float32)
LABELS = np.array([[0, 1, 2, 0], [1, 2, 0, 0]])


def layer(seed=0, **options):
    allowed = ~np.eye(3, k=2, dtype=bool)
    start = nnx.initializers.normal(2.0)
    return CRF(3, boundaries=True, constraints=allowed, kernel_init=start, rngs=nnx.Rngs(seed), **options)


def test_parameters_are_stored_in_param_dtype_and_solved_in_float32():
    small, wide = layer(param_dtype=jnp.bfloat16), layer()
    assert {leaf.dtype for leaf in jax.tree.leaves(nnx.state(small))} == {jnp.dtype(jnp.bfloat16)}
    wide.kernel[...] = small.kernel[...].astype(np.float32)
    value = small.loss(LOGITS, LABELS)
    assert value.dtype == np.float32 and value == wide.loss(LOGITS, LABELS)
    slope = nnx.eval_shape(nnx.grad(lambda crf: crf.loss(jnp.bfloat16(LOGITS), LABELS)), small)
    assert slope.kernel.dtype == jnp.bfloat16
    with pytest.raises(TypeError, match="float type"):
        layer(param_dtype=int)


def test_stock_initialisers_see_a_fan_of_types_by_features_by_labels():
    sizes = {"num_edge_types": 2, "num_edge_features": 3}
    kernel = CRF(24, kernel_init=nnx.initializers.lecun_normal(), rngs=nnx.Rngs(0), **sizes).kernel[...]
    assert kernel.std() == pytest.approx((2 * 3 * 24) ** -0.5, rel=0.05)
    assert CRF(2, kernel_init=lambda key, shape: np.ones(shape), rngs=nnx.Rngs(0)).kernel[...].all()


def test_a_stack_of_layers_runs_under_vmap_and_scan():
    keys = jax.random.split(jax.random.key(0), 3)
    stack, wanted = nnx.vmap(layer)(keys), [layer(key).loss(LOGITS, LABELS) for key in keys]
    assert len(set(map(float, wanted))) == 3
    mapped = nnx.jit(nnx.vmap(lambda crf: crf.loss(LOGITS, LABELS)))(stack)
    total = nnx.scan(lambda total, crf: total + crf.loss(LOGITS, LABELS), out_axes=nnx.Carry)(0.0, stack)
    # Each is within the tolerance of 1e-3 for each of 14 cliques.
    np.testing.assert_allclose([*mapped, total / 3], [*wanted, np.mean(wanted)], atol=0.015)


def test_a_checkpoint_restores_into_an_abstract_layer(tmp_path):
    crf = layer(5)
    crf.start_scores[...] = jnp.arange(3.0)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(crf))
        checkpointer.wait_until_finished()
        definition, abstract = nnx.split(nnx.eval_shape(layer))
        restored = nnx.merge(definition, checkpointer.restore(tmp_path / "state", abstract))
    assert restored.loss(LOGITS, LABELS) == crf.loss(LOGITS, LABELS) != layer().loss(LOGITS, LABELS)
    np.testing.assert_array_equal(restored.constraints, crf.constraints)


def test_a_traced_strength_goes_to_the_method_and_not_to_the_layer():
    with pytest.raises(TypeError, match="Pass entropy= to its method"):
        jax.grad(lambda strength: layer(entropy=Exact(strength)).loss(LOGITS, LABELS))(1.0)

    def loss(strength):
        return layer().loss(LOGITS, LABELS, entropy=Exact(strength))

    assert float(jax.grad(loss)(1.0)) == pytest.approx(float(loss(1.05) - loss(0.95)) / 0.1, rel=0.01)
