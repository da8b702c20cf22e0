from pathlib import Path

import numpy as np
import pytest

from experiments.common import data as read


def test_a_missing_file_points_to_the_readme(tmp_path: Path) -> None:
    with pytest.raises(FileNotFoundError, match="ocr_letters.npz.*experiments/README.md"):
        read.ocr(tmp_path)


def test_ocr_splits_whole_words_by_fold(data: Path) -> None:
    (words, labels), (others, _) = read.ocr_split(data, "small")
    assert (len(words), len(others)) == (704, 6173)
    assert np.concatenate(words).shape == (5375, 128)
    assert list(map(len, words)) == list(map(len, labels))


def test_yeast_has_binary_labels_last(data: Path) -> None:
    features, labels = read.yeast(data, "test")
    assert features.shape == (917, 103) and labels.shape == (917, 14)
    assert labels.mean() == pytest.approx(0.304, abs=1e-3)


def test_the_background_of_snakes_is_blue(data: Path) -> None:
    images, labels = read.snakes(data, "test")
    assert len(images) == 100
    for image, truth in zip(images, labels, strict=True):
        np.testing.assert_array_equal((image == (0, 0, 255)).all(axis=-1), truth == 0)


def test_conll_has_the_published_size(data: Path) -> None:
    sentences, tags = read.conll2000(data, "test")
    assert (len(sentences), sum(map(len, sentences)), sum(map(len, tags))) == (2012, 47377, 47377)


def test_cora_has_the_planetoid_split(data: Path) -> None:
    cora = read.cora(data)
    assert cora.features.shape == (2708, 1433)
    assert (cora.train.sum(), cora.val.sum(), cora.test.sum()) == (140, 500, 1000)


def test_downscaled_labels_come_from_the_centre_of_each_square(data: Path) -> None:
    _, full = read.camvid(data, "train", limit=3)
    images, small = read.camvid(data, "train", limit=3, downscale=4)
    assert np.shape(images) == (3, 30, 40, 3)
    np.testing.assert_array_equal(small, np.array(full)[:, 2::4, 2::4])
    assert np.min(full) == -1 and np.max(full) < len(read.class_names(data, "camvid"))


def test_msrc_images_and_labels_agree_in_size(data: Path) -> None:
    images, labels = read.msrc21(data, "val", downscale=3)
    assert len(images) == 59
    assert [image.shape[:2] for image in images] == [mask.shape for mask in labels]


def test_uai_solutions_are_padded_and_in_natural_logs(tmp_path: Path) -> None:
    (tmp_path / "a.uai.MAR").write_bytes(b"MAR\r\n2  2 0.25 0.75\r\n3 0.5 0.5 0\r\n\r\n")
    (tmp_path / "a.uai.PR").write_text("PR\n2\n")
    marginals, log_partition = read.uai_solution(tmp_path / "a.uai")
    assert marginals.tolist() == [[0.25, 0.75, 0], [0.5, 0.5, 0]]
    assert log_partition == pytest.approx(np.log(100))
