import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import PIL.Image
import pytest
import scipy.sparse

from dalcrf import CRFClassifier, batch, chain, chain_edges, grid, grid_edges, pad, volume, volume_edges

PIXELS = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)


@pytest.mark.parametrize("length", [0, 1, 4])
@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.csr_array, np.ndarray.tolist])
def test_chain_joins_each_position_to_the_next(length, store):
    graph = chain(store(np.ones((length, 2))))
    assert graph.num_nodes == length
    assert graph.edges.tolist() == [[i, i + 1] for i in range(length - 1)]


@pytest.mark.parametrize(("height", "width"), [(3, 4), (1, 3), (3, 1), (1, 1), (0, 3), (3, 0)])
def test_grid_lists_edges_right_then_down(height, width):
    right = [[r * width + c, r * width + c + 1] for r in range(height) for c in range(width - 1)]
    down = [[r * width + c, (r + 1) * width + c] for r in range(height - 1) for c in range(width)]
    graph = grid(np.zeros((height, width)), contrast=True)
    assert graph.edges.tolist() == right + down
    assert graph.edge_types.tolist() == [0] * len(right) + [1] * len(down)
    assert graph.num_edge_types == 2
    assert (graph.edge_features == 1).all()


def test_contrast_follows_its_formula_however_pixels_are_stored():
    colours = PIXELS.reshape(12, 3).astype(float)
    squares = np.array([np.sum((colours[s] - colours[t]) ** 2) for s, t in grid_edges(3, 4)])
    expected = np.c_[np.ones(17), np.exp(-squares / (2 * squares.mean()))]
    photo = PIL.Image.fromarray(PIXELS)
    for stored in (
        True,
        PIXELS,
        PIXELS / 255,
        PIXELS * np.uint16(257),
        photo.convert("RGBA"),
        photo.quantize(),
    ):
        np.testing.assert_allclose(grid(PIXELS, contrast=stored).edge_features, expected, rtol=1e-5)


def test_masked_pixels_do_not_change_the_contrast():
    padded = np.pad(PIXELS.astype(float), [(0, 2), (0, 1), (0, 0)], constant_values=np.nan)
    graph = grid(padded, contrast=True, node_mask=np.isfinite(padded[..., 0]))
    live = graph.node_mask[graph.edges].all(axis=1)
    np.testing.assert_allclose(
        graph.edge_features[live], grid(PIXELS, contrast=True).edge_features, rtol=1e-5
    )


def test_builders_work_on_tracers():
    def build(x):
        return grid(x, contrast=True, node_offsets=x, node_mask=x[..., 0] > 0.2), chain(
            x[0], node_offsets=x[1]
        )

    x = (PIXELS / 255).astype(np.float32)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), jax.jit(build)(x), build(x))
    slope = jax.jit(jax.grad(lambda x: grid(x, contrast=True).edge_features.sum()))(np.ones((2, 2)))
    assert (slope == 0).all()


def test_labels_return_to_the_image_shape_through_padding():
    graph = pad(grid(np.zeros((2, 2))), nodes=6, edges=8)
    labels = graph.node_labels(np.array([[3, 255], [0, 1]], np.uint8), void=255)
    assert labels.tolist() == [3, -1, 0, 1, -1, -1]
    assert graph.to_image(labels).tolist() == [[3, -1], [0, 1]]
    assert graph.to_image(np.zeros((6, 5))).shape == (2, 2, 5)


def test_grids_of_different_shapes_batch():
    assert batch([grid(np.zeros((1, 2))), grid(np.zeros((2, 1)))]).edge_types.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: chain_edges(-1), "length must be an integer of at least 0, not -1"),
        (lambda: grid_edges(2, 2.5), "width must be an integer"),
        (lambda: chain([1.0, 2.0]), r"must have shape \[rows, features\]"),
        (lambda: grid(np.zeros(4)), r"features must have shape \[height, width\]"),
        (lambda: grid(PIXELS, contrast=np.zeros((4, 3))), r"contrast has shape \[4, 3, 1\].*\[3, 4, ...\]"),
        (lambda: grid([[0, np.nan]], contrast=True), "not finite at row 0, column 1"),
        (lambda: grid(PIXELS, contrast=True, edge_features=np.ones((17, 1))), "not both"),
        (lambda: grid(PIXELS, node_mask=np.ones((4, 3), bool)), r"node_mask has shape \[4, 3\]"),
        (lambda: grid(PIXELS).node_labels(np.zeros((4, 3), int)), r"labels has shape \[4, 3\]"),
        (lambda: grid(PIXELS).to_image(np.zeros(11)), r"\[11\], but there are 12 nodes"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("shape", "connectivity"), [((3, 4), 8), ((1, 3), 8), ((2, 3, 4), 6), ((3, 2, 4), 26), ((1, 0, 2), 26)]
)
def test_lattices_join_each_pair_of_neighbours_once_with_a_type_per_direction(shape, connectivity):
    build, list_edges = (grid, grid_edges) if len(shape) == 2 else (volume, volume_edges)
    graph, places = build(np.zeros(shape), connectivity=connectivity), np.array([*np.ndindex(shape)])
    reach = 1 if connectivity == 6 else np.inf
    pairs = itertools.combinations(range(len(places)), 2)
    wanted = [[s, t] for s, t in pairs if np.linalg.norm(places[s] - places[t], reach) == 1]
    assert sorted(graph.edges.tolist()) == wanted
    np.testing.assert_array_equal(graph.edges, list_edges(*shape, connectivity=connectivity))
    steps = {
        (kind, *places[t] - places[s]) for (s, t), kind in zip(graph.edges, graph.edge_types, strict=True)
    }
    assert len(steps) == len(set(graph.edge_types)) <= graph.num_edge_types == connectivity // 2


def test_a_volume_of_one_slice_is_a_grid():
    flat, deep = grid(PIXELS, contrast=True, connectivity=8), volume([PIXELS], contrast=True, connectivity=26)
    np.testing.assert_array_equal(flat.edges, deep.edges)
    np.testing.assert_array_equal(flat.edge_features, deep.edge_features)


@pytest.mark.parametrize("dtype", [np.int16, np.uint32, np.uint64])
def test_contrast_survives_the_whole_range_of_a_type(dtype):
    stored = (PIXELS / 256 * np.iinfo(dtype).max).astype(dtype)
    wanted = grid(PIXELS, contrast=True).edge_features
    np.testing.assert_allclose(grid(PIXELS, contrast=stored).edge_features, wanted, atol=1e-3)


def test_contrast_counts_the_last_band_unless_it_is_alpha():
    bands = np.dstack([0 * PIXELS, PIXELS[..., 0]])
    wanted, photo = grid(PIXELS[..., 0], contrast=True).edge_features, PIL.Image.fromarray(bands)
    for graph in (grid(bands, contrast=True), grid(PIXELS, contrast=photo, alpha=False)):
        np.testing.assert_allclose(graph.edge_features, wanted, rtol=1e-5)
    assert (grid(bands, contrast=True, alpha=True).edge_features == 1).all()


@pytest.mark.parametrize("fill", [-9999, -32768, np.finfo(np.float32).max])
@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("noise", [0, 5])
def test_a_fill_value_leaves_the_contrast_of_other_pixels(fill, rows, noise):
    scan = np.pad(np.full((6, 8), 100), [(34, 2), (16, 16)], constant_values=40).astype(np.float32)
    scan += np.random.default_rng(0).normal(0, noise, scan.shape).round()
    scan[:rows, : rows + 5] = fill
    filled, masked = (grid(scan, contrast=True, node_mask=mask) for mask in (None, scan != fill))
    live = masked.node_mask[masked.edges]
    np.testing.assert_allclose(*(g.edge_features[live.all(1)] for g in (filled, masked)), atol=1e-5)
    assert (filled.edge_features[live.sum(1) == 1, 1] < 1e-3).all()


def test_building_graphs_starts_no_backend():
    program = (
        "import dalcrf, dalcrf.image; dalcrf.grid_edges(3, 4); dalcrf.volume([[[0, 1]]], contrast=True); "
        "dalcrf.image.region_graph([[0, 1]], [[0, 1]]).node_labels([[1, 0]])"
    )
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"JAX_PLATFORMS": "none"}, check=True)


@pytest.mark.parametrize(
    "labels",
    [
        [[2, None]],
        [[2.0, np.nan]],
        [[2, -100]],
        np.ma.masked_equal(np.uint8([[2, 9]]), 9),
        np.uint8([[2, 255]]),
    ],
)
def test_missing_pixels_have_no_label(labels):
    assert grid([[0, 0]]).node_labels(labels, void=255).tolist() == [2, -1]


def test_the_estimator_cleans_up_noisy_volumes():
    rng, truth = np.random.default_rng(0), np.indices((4, 4, 4))[0] // 2
    scans = [volume(2 * truth - 1 + rng.normal(0, 1.2, truth.shape)) for _ in range(6)]
    crf = CRFClassifier(pairwise="potts").fit(scans[:4], [truth] * 4)
    assert crf.predict(scans[4:])[0].shape == truth.shape
    alone = np.mean([(scan.node_features.reshape(truth.shape) > 0) == truth for scan in scans[4:]])
    assert crf.score(scans[4:], [truth] * 2) > alone + 0.1
