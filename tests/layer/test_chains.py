"""The layer's default on chains is the CRF itself, which these tests enumerate."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from dalcrf.nn import CRF

RNG = np.random.default_rng(2)
LOGITS = RNG.normal(0, 2, (2, 4, 3)).astype(np.float32)
LABELS = np.array([[0, 1, 2, 0], [1, 2, 0, -100]])
HOLES = np.array([[-100, 1, -100, 0], [1, 2, -100, 0]])
CANDIDATES = np.eye(3, dtype=bool)[LABELS.clip(0)] | (RNG.random((2, 4, 3)) < 0.4)


def layer(**options):
    crf = CRF(3, boundaries=True, kernel_init=nnx.initializers.normal(1.0), rngs=nnx.Rngs(0), **options)
    crf.start_scores[...], crf.end_scores[...] = jnp.array([1.0, -2, 0]), jnp.array([-1.0, 3, 0])
    return crf


def chances(crf, logits):
    """Return the probability of every labelling of one chain, with an axis for each position."""
    paths = np.indices((3,) * len(logits))
    start, end, table = (
        np.float64(x) for x in (crf.start_scores[...], crf.end_scores[...], crf.kernel[0, 0])
    )
    scores = sum(map(np.take, np.float64(logits), paths)) + table[paths[:-1], paths[1:]].sum(0)
    powers = np.exp(scores + start[paths[0]] + end[paths[-1]])
    return powers / powers.sum()


def marginals(joint):
    return np.array([np.moveaxis(joint, axis, 0).reshape(3, -1).sum(1) for axis in range(joint.ndim)])


def test_padding_by_label_is_padding():
    crf = layer()
    wanted = [-np.log(chances(crf, x[y >= 0])[*y[y >= 0]]) for x, y in zip(LOGITS, LABELS, strict=True)]
    each = jax.jit(lambda labels: crf.loss(LOGITS, labels, reduction="none"))
    for found in (each(LABELS), crf.loss(LOGITS, LABELS, reduction="none")):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)
    void = np.where(LABELS < 0, 255, LABELS)
    assert crf.loss(LOGITS, void, ignore_label=255) == pytest.approx(sum(wanted), rel=1e-5)
    assert crf.loss(LOGITS, LABELS.clip(0), sample_weight=LABELS >= 0) == pytest.approx(sum(wanted), rel=1e-5)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_skipping_leaves_marginals_in_the_order_of_the_logits(reduction):
    crf = layer()
    out = crf.loss_with_info(LOGITS, HOLES, skip_masked=True, reduction=reduction)[1]
    nodes, edges = np.reshape(out.nodes, (2, 4, 3)), np.reshape(out.edges, (2, 3, 3, 3))
    for own, logits, live in zip(nodes, LOGITS, HOLES >= 0, strict=True):
        np.testing.assert_allclose(own[live], marginals(chances(crf, logits[live])), atol=1e-6)
        assert not own[~live].any()
    np.testing.assert_allclose(edges[0], [*np.zeros((2, 3, 3)), chances(crf, LOGITS[0, [1, 3]])], atol=1e-6)


def test_candidates_are_summed_over_and_have_a_gradient():
    crf, wanted, slopes = layer(), 0, []
    for logits, allowed in zip(LOGITS, CANDIDATES, strict=True):
        joint = chances(crf, logits)
        held = joint * np.einsum("a,b,c,d->abcd", *allowed)
        wanted -= np.log(held.sum())
        slopes.append(marginals(joint) - marginals(held / held.sum()))
        np.testing.assert_allclose(crf(logits, allowed=allowed), marginals(held / held.sum()), atol=1e-6)
        assert crf.decode(logits, allowed=allowed).tolist() == np.argwhere(held == held.max())[0].tolist()
    step = jax.jit(jax.value_and_grad(lambda logits, allowed: crf.loss(logits, None, allowed=allowed)))
    value, slope = step(LOGITS, CANDIDATES)
    np.testing.assert_allclose([value, crf.loss(LOGITS, None, allowed=CANDIDATES)], wanted, rtol=1e-5)
    np.testing.assert_allclose(slope, slopes, atol=1e-5)
    with pytest.raises(ValueError, match="leaves node 0 no label"):
        crf.loss(LOGITS, None, allowed=CANDIDATES & False)


def test_a_tokens_weight_multiplies_its_loss_given_the_labels_before_it():
    crf, weight, wanted = layer(), RNG.uniform(0.5, 2, (2, 4)), []
    for logits, labels, own in zip(LOGITS, LABELS, weight, strict=True):
        joint, labels = chances(crf, logits[labels >= 0]), labels[labels >= 0]
        prefixes = np.log([joint[*labels[:length]].sum() for length in range(len(labels) + 1)])
        wanted.append(-np.diff(prefixes) @ own[: len(labels)])
    np.testing.assert_allclose(crf.loss(LOGITS, LABELS, sample_weight=weight, reduction="none"), wanted, 1e-5)
    with pytest.raises(ValueError, match="sample_weight must be finite and 0 or more"):
        crf.loss(LOGITS, LABELS, sample_weight=-weight)


def test_bad_traced_input_passes_for_no_answer():
    crf = layer(constraints=np.eye(3))

    @jax.jit
    def answers(logits, mask):
        losses = crf.loss(logits, 0 * LABELS, mask=mask, reduction="none")
        return crf.decode(logits, mask=mask), crf(logits, mask=mask), losses

    ones, blocked = np.ones((2, 4), np.float32), LOGITS.copy()
    blocked[0, :2] = [[0, -np.inf, -np.inf], [-np.inf, 0, 0]]
    good, (labels, nodes, losses) = answers(LOGITS, ones), answers(blocked, ones)
    assert np.isnan(nodes[0]).all() and losses[0] == np.inf
    for own, wanted in zip((labels, nodes, losses), good, strict=True):
        np.testing.assert_allclose(own[1], wanted[1], atol=1e-6, equal_nan=False)
    labels, nodes, losses = answers(LOGITS, ones * np.float32([0, 0, 0, -1e9]))
    assert (labels == -1).all() and np.isnan(nodes).all() and np.isnan(losses).all()


def test_unsigned_logits_are_refused():
    with pytest.raises(TypeError, match="logits has dtype uint8"):
        layer().decode(-np.ones((4, 3), np.uint8))


def test_results_lie_on_the_inputs_device():
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, __file__], env=os.environ | settings, check=True, timeout=300)


if __name__ == "__main__":
    from dalcrf.image import refine_dense

    crf, device = layer(), jax.devices()[1]
    logits, uniform = jax.device_put((LOGITS, np.ones((2, 4, 3))), device)
    results = crf.loss(logits, LABELS), crf.marginals_with_info(logits), crf.decode(logits)
    for leaf in jax.tree.leaves((results, refine_dense(uniform, LOGITS, landmarks=2))):
        assert leaf.devices() == {device}
