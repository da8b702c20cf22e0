from functools import partial

import jax
import jax.extend
import numpy as np
import PIL.Image
import pytest
import scipy.special
import skimage

from dalcrf import batch, pad
from dalcrf.datasets import make_shapes
from dalcrf.image import refine, refine_dense, region_graph, region_labels

PIXELS = skimage.util.img_as_ubyte(make_shapes(1, shape=(24, 32), noise=0.05)[0][0]) // 64 * 64
SEGMENTS = 7 * skimage.segmentation.slic(PIXELS, 20, compactness=40) - 20
IDS = np.unique(SEGMENTS)


def assert_same(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), first, second)


def test_nodes_hold_each_regions_colour_and_position():
    for row, region in zip(region_graph(PIXELS, SEGMENTS).node_features, IDS, strict=True):
        colours, centre = PIXELS[region == SEGMENTS] / 255, np.argwhere(region == SEGMENTS).mean(axis=0)
        np.testing.assert_allclose(
            row, [*colours.mean(0), *colours.std(0), *(centre + 0.5) / (24, 32)], atol=1e-6
        )


def test_edges_match_scikit_images_adjacency_graph():
    graph = region_graph(PIXELS, SEGMENTS)
    expected = skimage.graph.RAG(graph.segments, connectivity=1).edges
    assert sorted(map(sorted, graph.edges.tolist())) == sorted(map(sorted, expected))


def test_edges_point_down_and_measure_contrast_and_direction():
    graph = region_graph([[0.0, 0.0], [1.0, 0.0]], [[3, 2], [1, 0]])
    assert graph.edges.tolist() == [[1, 0], [2, 0], [3, 1], [3, 2]]
    assert_same(graph.edge_features, np.array([[1, 1 / np.e, 0], [1, 1, 1], [1, 1 / np.e, 1], [1, 1, 0]]))


def test_one_region_and_concentric_regions_are_finite():
    assert region_graph(np.zeros((3, 3)), np.zeros((3, 3), int)).num_edges == 0
    assert region_graph(np.zeros((3, 3)), np.pad([[1]], 1)).edge_features.tolist() == [[1, 1, 0]]


def test_stored_pixels_give_the_same_graph_as_floats():
    photo, grey = PIL.Image.fromarray(PIXELS), PIXELS[..., 0]
    rgba, deep = photo.convert("RGBA"), grey * np.uint16(257)
    for stored in (PIXELS, PIXELS * np.uint16(257), photo, rgba, np.asarray(rgba), photo.quantize()):
        assert_same(region_graph(stored, SEGMENTS), region_graph(PIXELS / 255, SEGMENTS))
    for stored in (grey, PIL.Image.fromarray(grey).convert("LA"), PIL.Image.fromarray(deep)):
        assert_same(region_graph(stored, SEGMENTS), region_graph(np.dstack([grey / 255] * 3), SEGMENTS))


def test_coarse_feature_maps_pool_as_if_enlarged():
    maps = np.random.default_rng(0).normal(size=(6, 4, 5)).astype(np.float32)
    enlarged = maps.repeat(4, axis=0).repeat(8, axis=1)
    expected = np.array([enlarged[region == SEGMENTS].mean(axis=0) for region in IDS])

    def pool(features):
        return region_graph(PIXELS, SEGMENTS, features=features).node_features

    for pooled in (pool(maps), jax.jit(pool)(maps), pool(enlarged), pool(expected)):
        assert_same(pooled, expected)


def test_labels_are_the_majority_of_pixels_that_are_not_void():
    mask = np.random.default_rng(0).choice([-100, 0, 3, 200, 255], SEGMENTS.shape)
    mask[IDS[2] == SEGMENTS] = 255
    votes = [mask[(region == SEGMENTS) & (mask >= 0) & (mask != 255)] for region in IDS]
    expected = [np.bincount(vote).argmax() if len(vote) else -1 for vote in votes]
    assert region_labels(mask, SEGMENTS, void=255).tolist() == expected
    assert region_labels([[1, 2]], [[0, 1]], void=[1, 2]).tolist() == [-1, -1]


def test_labels_return_to_the_image_through_padding():
    graph = region_graph(PIXELS, SEGMENTS)
    padded, mask = pad(graph, nodes=40), SEGMENTS % 3
    labels = padded.node_labels(mask)
    assert (labels[len(IDS) :] == -1).all()
    np.testing.assert_array_equal(padded.to_image(labels), mask)
    assert batch([graph, padded]).num_nodes == len(IDS) + 40


def test_superpixels_keep_most_labels_of_a_real_photograph(data):
    photo, mask = (PIL.Image.open(data / "samples" / f"0016E5_07959{end}.png") for end in ("", "_label"))
    graph = region_graph(photo, skimage.segmentation.slic(np.asarray(photo), 500))
    assert np.mean(graph.to_image(graph.node_labels(mask, void=11)) == np.asarray(mask)) > 0.85


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: region_graph(PIXELS, SEGMENTS.T), r"segments has shape \[32, 24\].*\[24, 32\]"),
        (lambda: region_graph(PIXELS.astype(float), SEGMENTS), r"scale them to \[0, 1\]"),
        (lambda: region_graph(PIXELS.transpose(2, 0, 1), SEGMENTS), "channels last"),
        (lambda: region_graph([[0, np.nan]], [[0, 1]]), "not finite at row 0, column 1"),
        (lambda: region_graph([[0, 1]], [[0, 1]], features=np.ones((3, 2))), "each of the 2 regions"),
        (lambda: region_labels(PIXELS, SEGMENTS), r"labels has shape \[24, 32, 3\]"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.fixture(scope="module")
def speckled():
    """Probabilities that are wrong on a third of the pixels, a clean picture, and the truth."""
    (image,), (truth,) = make_shapes(1, shape=(24, 32), noise=0.02)
    logits = np.eye(4)[truth] + np.random.default_rng(0).normal(0, 0.8, (24, 32, 4))
    return scipy.special.softmax(logits, axis=-1), image, truth


def test_refine_removes_speckle_and_needs_the_image_to_keep_borders(speckled):
    probabilities, image, truth = speckled
    guided, blind = (refine(probabilities, guide) for guide in (image, np.zeros_like(image)))
    np.testing.assert_allclose(guided.sum(-1), 1, atol=1e-5)
    before, after, unguided = ((p.argmax(-1) == truth).mean() for p in (probabilities, guided, blind))
    assert before < 0.7 < unguided < after
    assert after > 0.99 and guided.min() > 0


def test_refine_changes_nothing_at_strength_zero(speckled):
    probabilities, image, _ = speckled
    refined = refine(probabilities, image, strength=0, tolerance=1e-6)
    np.testing.assert_allclose(refined, probabilities, atol=1e-3)


def test_refine_keeps_exact_zeros_and_reads_pixels_as_stored(speckled):
    probabilities, image, truth = speckled
    sparse, stored = np.where(probabilities < 0.1, 0, probabilities), skimage.util.img_as_ubyte(image)
    refined = refine(sparse, PIL.Image.fromarray(stored).convert("RGBA"))
    assert not refined[sparse == 0].any()
    assert (refined.argmax(-1) == truth)[
        np.take_along_axis(sparse, truth[..., None], -1)[..., 0] > 0
    ].mean() > 0.9
    np.testing.assert_allclose(refined, refine(sparse, stored / 255), atol=1e-3)


def test_refine_has_finite_gradients_at_exact_zeros():
    probabilities = np.array([[[1.0, 0.0], [0.4, 0.6]]], np.float32)
    slope = jax.jit(jax.grad(lambda p, strength: refine(p, [[0, 0]], strength=strength)[0, 1, 0], (0, 1)))
    to_probabilities, to_strength = slope(probabilities, 0.5)
    assert np.isfinite(to_probabilities).all()
    # The first pixel is fixed, so the second's share is the sigmoid of log(0.4 / 0.6) + strength.
    share = scipy.special.expit(np.log(0.4 / 0.6) + 0.5)
    wanted = share * (1 - share) * np.array([1, 1 / 0.4])
    np.testing.assert_allclose([to_strength, to_probabilities[0, 1, 0]], wanted, rtol=1e-2)


@pytest.mark.parametrize(
    ("probabilities", "options", "message"),
    [
        ([[[0.5, 0.5], [-1.0, 2.0]]], {}, "row 0, column 1.*softmax"),
        ([[[0.0, 0.0], [0.5, 0.5]]], {}, "not all 0, but row 0, column 0"),
        ([[[0.5, 0.5], [np.nan, 0.5]]], {}, "must be finite"),
        (np.ones((3, 1, 2, 2)), {}, "For a volume, call refine_dense with three spacings"),
        ([[0.5, 0.5]], {}, r"shape \[1, 2\], but the image needs \[1, 2, ...\]"),
        ([[[0.5, 0.5], [0.5, 0.5]]], {"strength": -1}, "strength must be finite and 0 or more"),
    ],
)
def test_refine_names_bad_input(probabilities, options, message):
    with pytest.raises(ValueError, match=message):
        refine(probabilities, [[0.0, 1.0]], **options)


@pytest.mark.parametrize("shape", [(1, 2), (1, 2, 1)])
def test_one_channel_is_refused_with_the_way_to_stack_two(shape):
    with pytest.raises(ValueError, match=r"np.stack\(\[1 - p, p\], axis=-1\)"):
        refine(np.full(shape, 0.3), [[0.0, 1.0]])


@pytest.mark.parametrize("bands", [2, 4])
def test_a_border_in_the_last_band_counts_only_without_alpha(speckled, bands):
    probabilities, _, truth = speckled
    image = np.dstack([np.zeros((24, 32, bands - 1)), truth / 3])
    for call in (partial(refine, probabilities), partial(refine_dense, probabilities)):
        with pytest.raises(ValueError, match="alpha=True to ignore.*alpha=False to count"):
            call(image)
    with pytest.raises(ValueError, match="alpha=True"):
        region_graph(image, SEGMENTS)
    assert_same(refine(probabilities, image, alpha=True), refine(probabilities, 0 * truth))
    assert (region_graph(image, SEGMENTS, alpha=True).edge_features[:, 1] == 1).all()
    wanted = refine(probabilities, truth / 3)
    np.testing.assert_allclose(refine(probabilities, image, alpha=False), wanted, atol=1e-3)
    regions = region_graph(image, SEGMENTS, alpha=False)
    assert_same(regions.edge_features, region_graph(truth / 3, SEGMENTS).edge_features)
    assert regions.node_features.shape[1] == 2 * bands + 2


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.uint32])
def test_other_integers_stand_for_the_floats_of_scikit_image(dtype):
    stored = (PIXELS / 255 * np.iinfo(dtype).max).astype(dtype)
    floats = skimage.util.img_as_float(stored)
    assert_same(region_graph(stored, SEGMENTS), region_graph(floats, SEGMENTS))


@pytest.mark.parametrize("function", [refine, refine_dense])
def test_an_object_survives_a_fill_value(function):
    truth = np.pad(np.ones((6, 6), int), [(9, 9), (13, 13)])
    scan, probabilities = (40 + 60 * truth).astype(np.int16), np.eye(4)[truth] * 0.1 + 0.225
    clean, regions = function(probabilities, scan).argmax(-1), region_graph(scan, SEGMENTS)
    scan[0, 0] = -32768
    assert (clean == truth).mean() > 0.99 and (function(probabilities, scan).argmax(-1) == clean)[1:].all()
    # The pixel still tints its own region.
    np.testing.assert_allclose(region_graph(scan, SEGMENTS).edge_features, regions.edge_features, atol=0.4)


@pytest.mark.parametrize("function", [refine, refine_dense])
def test_pictures_of_like_size_share_programs(speckled, function):
    probabilities, image, _ = speckled
    function(probabilities, image)
    before = jax.extend.backend.get_backend().live_executables()
    for height, width in [(23, 32), (24, 31), (23, 31)]:
        assert function(probabilities[:height, :width], image[:height, :width]).shape == (height, width, 4)
    assert len(jax.extend.backend.get_backend().live_executables()) <= len(before)
