import jax
import numpy as np
import pytest
import scipy.ndimage
import scipy.spatial
import scipy.special

from dalcrf.datasets import make_shapes
from dalcrf.image import refine_dense

(IMAGE,), (TRUTH,) = make_shapes(1, shape=(24, 32), noise=0.02)
LOGITS = np.eye(4)[TRUTH] + np.random.default_rng(0).normal(0, 0.8, (24, 32, 4))
PROBABILITIES = scipy.special.softmax(LOGITS, axis=-1)


@pytest.mark.parametrize(("shape", "spacing"), [((24, 32), (1, 1)), ((4, 6, 32), (2.5, 0.7, 1))])
def test_it_follows_mean_field_on_all_pairs_of_pixels(shape, spacing):
    colours = (IMAGE - IMAGE.mean((0, 1))).reshape(-1, 3)
    points = np.c_[colours / colours.std() / 0.2, np.argwhere(np.ones(shape)) * spacing / 32 / 0.15]
    weights = scipy.special.softmax(-scipy.spatial.distance.cdist(points, points, "sqeuclidean") / 2, axis=1)
    wanted = PROBABILITIES.reshape(-1, 4)
    for _ in range(5):
        wanted = scipy.special.softmax(LOGITS.reshape(-1, 4) + 3 * weights @ wanted, axis=1)
    inputs = PROBABILITIES.reshape(*shape, 4), IMAGE.reshape(*shape, 3)
    got = np.reshape(refine_dense(*inputs, reach=0.15, colour=0.2, smoothness=0, spacing=spacing), (-1, 4))
    # Landmarks only stand in for the filter.
    assert np.abs(got - wanted).mean() < np.abs(PROBABILITIES.reshape(-1, 4) - wanted).mean() / 10


@pytest.mark.parametrize(("shape", "spacing"), [((24, 32), (1, 1)), ((4, 6, 32), (2.5, 0.7, 1))])
def test_smoothness_is_mean_field_with_a_filter_as_wide_as_the_finest_spacing(shape, spacing):
    logits, wanted = LOGITS.reshape(*shape, 4), PROBABILITIES.reshape(*shape, 4)
    got = refine_dense(wanted, IMAGE.reshape(*shape, 3), strength=0, smoothness=2, spacing=spacing)
    for _ in range(5):
        for axis, variance in [*enumerate((min(spacing) / np.array(spacing)) ** 2)]:
            half = [variance / 4, 1 - variance / 2, variance / 4]
            wanted = scipy.ndimage.convolve1d(wanted, np.convolve(half, half), axis, mode="constant")
        wanted = scipy.special.softmax(logits + 2 * wanted, axis=-1)
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_volume_of_one_slice_is_an_image():
    deep = refine_dense(PROBABILITIES[None], IMAGE[None], spacing=(0.1, 3, 3))
    np.testing.assert_allclose(deep[0], refine_dense(PROBABILITIES, IMAGE), atol=1e-4)


def test_a_wrong_patch_is_mended_from_far_away_and_only_with_the_image():
    image = np.tile([0.0, 1.0], (24, 1)).repeat(16, 1)[..., None] * np.ones(3)
    truth = image[..., 0].astype(int)
    probabilities = np.where(np.eye(4)[truth], 0.7, 0.1)
    probabilities[4:20, 16:24] = 0.5, 0.3, 0.1, 0.1
    guided, blind = (refine_dense(probabilities, guide, reach=0.5) for guide in (image, 0 * image))
    assert (guided.argmax(-1) == truth).all() and (blind.argmax(-1) != truth).any()
    np.testing.assert_allclose(blind.sum(-1), 1, atol=1e-5)


def test_smoothness_alone_removes_speckle_and_nothing_else_changes_nothing():
    smooth, same = (refine_dense(PROBABILITIES, IMAGE, strength=0, smoothness=gain) for gain in (4, 0))
    assert (PROBABILITIES.argmax(-1) == TRUTH).mean() < 0.7 < 0.9 < (smooth.argmax(-1) == TRUTH).mean()
    np.testing.assert_allclose(same, PROBABILITIES, atol=1e-6)


def test_zeros_stay_and_the_images_scale_does_not_matter():
    sparse = np.where(PROBABILITIES < 0.1, 0, PROBABILITIES)
    refined = refine_dense(sparse, IMAGE)
    assert not refined[sparse == 0].any()
    np.testing.assert_allclose(refine_dense(sparse, 255 * IMAGE - 100), refined, atol=1e-3)


def test_derivatives_match_finite_differences(float64):
    sparse = np.where(PROBABILITIES < 0.1, 0, PROBABILITIES)[:6, :5]

    @jax.jit
    @jax.value_and_grad
    def value(inputs):
        probabilities, image, reach = inputs
        return (refine_dense(probabilities, image, reach=reach, landmarks=8, steps=2) * LOGITS[:6, :5]).sum()

    rng, inputs = np.random.default_rng(1), (sparse, IMAGE[:6, :5].astype(float), np.float64(0.4))
    for moved, slope in enumerate(value(inputs)[1]):
        step = 1e-6 * inputs[moved] * rng.normal(size=slope.shape)
        ahead, behind = (
            value(tuple(x + sign * step if i == moved else x for i, x in enumerate(inputs)))[0]
            for sign in (1, -1)
        )
        assert float(ahead - behind) == pytest.approx(2 * float((slope * step).sum()), rel=1e-4)
    assert np.isnan(value((-sparse, *inputs[1:]))[0])


def test_bad_input_is_refused_before_any_work(monkeypatch):
    with pytest.raises(ValueError, match="reach must be finite and positive"):
        refine_dense(PROBABILITIES, IMAGE, reach=0)
    for spacing in (1, (1, 0), (1, 1, 1, 1)):
        with pytest.raises(ValueError, match="spacing must be"):
            refine_dense(PROBABILITIES, IMAGE, spacing=spacing)
    with pytest.raises(ValueError, match="np.stack"):
        refine_dense(PROBABILITIES[..., :1], IMAGE)
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "1")
    with pytest.raises(MemoryError, match="fewer landmarks"):
        refine_dense(PROBABILITIES, IMAGE, landmarks=10**6)
