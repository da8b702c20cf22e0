import itertools

import numpy as np
import pytest

from dalcrf import datasets


@pytest.mark.parametrize("name", datasets.__all__)
def test_the_seed_fixes_the_data(name):
    make = getattr(datasets, name)
    np.testing.assert_equal(make(3, seed=1), make(3, seed=1))
    assert repr(make(3, seed=1)[0]) != repr(make(3, seed=2)[0])
    with pytest.raises(ValueError, match="count must be at least 1, not 0"):
        make(0)


def test_shapes_show_every_label_and_noise_confuses_single_pixels():
    images, masks = datasets.make_shapes(10)
    assert all(len(np.unique(mask)) == 4 for mask in masks)
    means = np.array([images[masks == label].mean(axis=0) for label in range(4)])
    nearest = np.linalg.norm(images[..., None, :] - means, axis=-1).argmin(axis=-1)
    assert 0.6 < np.mean(nearest == masks) < 0.9


@pytest.mark.parametrize("coupling", [0.8, -0.5])
def test_potts_labels_follow_the_enumerated_distribution(coupling):
    def agreements(grids):
        across, down = grids[:, :, 1:] == grids[:, :, :-1], grids[:, 1:] == grids[:, :-1]
        return across.sum(axis=(1, 2)) + down.sum(axis=(1, 2))

    every = agreements(np.reshape(list(itertools.product(range(3), repeat=9)), (-1, 3, 3)))
    exact = np.bincount(every, np.exp(coupling * every))
    _, labels = datasets.make_potts_grids(10_000, shape=(3, 3), num_labels=3, coupling=coupling)
    # Three standard errors of a frequency.
    np.testing.assert_allclose(
        np.bincount(agreements(labels), minlength=13) / 10_000, exact / exact.sum(), atol=0.015
    )


def test_potts_features_are_gaussian_around_their_label():
    features, labels = datasets.make_potts_grids(100, noise=0.5)
    for label in range(5):
        np.testing.assert_allclose(features[labels == label].mean(axis=0), np.eye(10)[label], atol=0.05)
        np.testing.assert_allclose(features[labels == label].std(axis=0), 0.5, atol=0.05)


def test_sentences_have_valid_tags_and_the_asked_share_of_noise():
    sentences, tag_lists = datasets.make_sentences(noise=0.3)
    assert list(map(len, sentences)) == list(map(len, tag_lists))
    pairs = {pair for tags in tag_lists for pair in itertools.pairwise(["O", *tags])}
    assert all(before[2:] == after[2:] for before, after in pairs if after.startswith("I"))
    assert np.mean([word["word"] == "?" for words in sentences for word in words]) == pytest.approx(
        0.3, abs=0.03
    )


@pytest.mark.parametrize(("correlation", "low", "high"), [(0, -0.05, 0.05), (0.8, 0.3, 0.8)])
def test_multilabel_correlation_is_not_explained_by_the_features(correlation, low, high):
    features, labels = datasets.make_multilabel(5000, correlation=correlation)
    residuals = labels - features @ np.linalg.lstsq(features, labels - 0.5)[0]
    assert low < np.diag(np.corrcoef(residuals.T), 1).mean() < high


@pytest.mark.parametrize("homophily", [0.2, 0.9])
def test_communities_have_the_asked_degree_and_homophily(homophily):
    (features, edges), labels = datasets.make_communities(5003, homophily=homophily)
    assert (edges[:, 0] < edges[:, 1]).all() and 2 * len(edges) / 5003 == pytest.approx(6, rel=0.01)
    assert np.mean(labels[edges[:, 0]] == labels[edges[:, 1]]) == pytest.approx(homophily, abs=0.015)
    np.testing.assert_allclose(features[labels == 3].mean(axis=0), np.eye(20)[3], atol=0.08)
