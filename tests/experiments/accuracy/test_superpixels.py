from pathlib import Path

import numpy as np
import pytest

from experiments.accuracy import region_features, resnet, superpixels


def test_features_are_standardised_by_the_training_images_alone(data: Path, tmp_path: Path) -> None:
    sets = region_features.load(data, "camvid", ("train", "test"), stages=0, out=tmp_path, limit=2)
    train, test = (np.vstack([graph.node_features for graph in regions.graphs]) for regions in sets)
    np.testing.assert_allclose([train.mean(axis=0), train.std(axis=0) - 1], 0, atol=1e-4)
    assert np.abs(test.mean(axis=0)).max() > 0.01


def test_the_networks_maps_cover_an_image_of_any_size() -> None:
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("safetensors")
    image = np.random.default_rng(0).integers(256, size=(21, 40, 3), dtype=np.uint8)
    maps = resnet.feature_maps(image, 2)
    assert [own.shape for own in maps] == [(6, 10, 64), (3, 5, 128)]
    assert all(own.min() == 0 < own.max() < 100 for own in maps)


def test_the_command_beats_chance_with_and_without_edges(
    data: Path, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    superpixels.main([str(data), "--quick", "--out", str(tmp_path)])
    header, _, *lines = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    assert [row["edges"] for row in rows] == ["no", "yes"]
    assert all(float(row["test"]) > 0.3 for row in rows)  # The commonest class has about a quarter.
