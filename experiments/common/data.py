"""Readers of the public data sets. experiments/README.md gives each file's source and form.

Labels are integers from 0, and -1 is void.
"""

import gzip
import zipfile
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import scipy.io.arff
import scipy.sparse
from PIL import Image

import dalcrf

Split = Literal["train", "val", "test"]
Examples = tuple[list[np.ndarray], list[np.ndarray]]
Sentence = list[tuple[str, str]]

_SPLIT_CODES = {"train": 0, "test": 1, "val": 2}


class Citations(NamedTuple):
    """Papers as bags of words, the citations between them, their topics, and a mask per split."""

    features: scipy.sparse.csr_array
    edges: np.ndarray
    labels: np.ndarray
    train: np.ndarray
    val: np.ndarray
    test: np.ndarray


def locate(folder: Path | str, name: str) -> Path:
    """Return the path of a data file, or raise if it is missing."""
    path = Path(folder) / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. experiments/README.md says where to get it.")
    return path


def ocr(folder: Path | str) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """Return each word's pixels [letters, 128], its labels [letters], and all the words' folds."""
    with np.load(locate(folder, "ocr_letters.npz")) as file:
        starts = np.flatnonzero(np.diff(file["graph"], prepend=-1))
        words, labels = np.split(file["x"], starts[1:]), np.split(file["y"].astype(np.int32), starts[1:])
        return words, labels, file["fold"][starts].astype(np.int32)


def ocr_split(folder: Path | str, size: Literal["small", "large"]) -> tuple[Examples, Examples]:
    """Return (words, labels) to train on and to test on. "small" trains on fold 1, "large" tests on it."""
    words, labels, folds = ocr(folder)
    train = {"small": folds == 1, "large": folds != 1}[size]
    first, second = np.flatnonzero(train), np.flatnonzero(~train)
    return (
        ([words[i] for i in first], [labels[i] for i in first]),
        ([words[i] for i in second], [labels[i] for i in second]),
    )


def yeast(folder: Path | str, split: Literal["train", "test"]) -> tuple[np.ndarray, np.ndarray]:
    """Return features [genes, 103] and binary labels [genes, 14]."""
    records, _ = scipy.io.arff.loadarff(locate(folder, f"yeast-{split}.arff"))
    table = np.column_stack([records[name].astype(np.float32) for name in records.dtype.names])
    return table[:, :-14], table[:, -14:].astype(np.int32)


def snakes(folder: Path | str, split: Literal["train", "test"]) -> Examples:
    """Return RGB images [height, width, 3] and their labels [height, width]."""
    with np.load(locate(folder, "snakes.npz")) as file:
        pixels, labels, codes, shapes = file["x"], file["y"].astype(np.int32), file["split"], file["shape"]
    ends = np.cumsum(shapes.prod(axis=1))
    chosen = np.flatnonzero(codes[ends - 1] == _SPLIT_CODES[split])
    pixels, labels = np.split(pixels, ends[:-1]), np.split(labels, ends[:-1])
    return [pixels[i].reshape(*shapes[i], 3) for i in chosen], [labels[i].reshape(shapes[i]) for i in chosen]


def conll2000(folder: Path | str, split: Literal["train", "test"]) -> tuple[list[Sentence], list[list[str]]]:
    """Return sentences of (word, part of speech), and their chunk tags."""
    rows = dalcrf.io.read_conll(locate(folder, f"conll2000/{split}.txt.gz"))
    return [[token[:2] for token in row] for row in rows], [[token[2] for token in row] for row in rows]


def wnut17(folder: Path | str, split: Literal["train", "test"]) -> tuple[list[list[str]], list[list[str]]]:
    """Return sentences of words, and their entity tags."""
    rows = dalcrf.io.read_conll(next(locate(folder, "wnut17").glob(f"*{split}*")))
    return [[word for word, _ in row] for row in rows], [[tag for _, tag in row] for row in rows]


def sudokus(folder: Path | str, name: Literal["newspapers", "clues17"]) -> tuple[np.ndarray, np.ndarray]:
    """Return puzzles and their solutions, [puzzles, 81], with digits from 0 and -1 for a blank."""
    rows = np.loadtxt(locate(folder, f"sudoku/{name}.csv.gz"), str, delimiter=",", skiprows=1)
    return tuple(np.array([[int(digit) - 1 for digit in grid] for grid in column]) for column in rows.T[:2])


def cora(folder: Path | str) -> Citations:
    """Return the Cora citation graph, with the Planetoid split."""
    with np.load(locate(folder, "cora.npz")) as file:
        parts = file["x_data"], file["x_indices"], file["x_indptr"]
        return Citations(
            scipy.sparse.csr_array(parts, tuple(file["x_shape"])),
            file["edges"],
            file["y"].astype(np.int32),
            **{split: file["split"] == code for split, code in _SPLIT_CODES.items()},
        )


def camvid(folder: Path | str, split: Split, *, downscale: int = 1, limit: int | None = None) -> Examples:
    """Return RGB images [120, 160, 3] of uint8, and their labels [120, 160] in 0 to 10.

    Args:
        downscale: Average the pixels of each square this wide, and take the label at its centre.
        limit: Keep this many images, evenly spaced, since neighbours are near copies of each other.
    """
    return _segmentations(locate(folder, "camvid.zip"), split, downscale, limit)


def msrc21(folder: Path | str, split: Split, *, downscale: int = 1, limit: int | None = None) -> Examples:
    """Return RGB images of several sizes, and their labels in 0 to 20. The options are `camvid`'s."""
    return _segmentations(locate(folder, "msrc21.zip"), split, downscale, limit)


def class_names(folder: Path | str, name: Literal["camvid", "msrc21"]) -> list[str]:
    """Return the names of a segmentation set's labels."""
    with zipfile.ZipFile(locate(folder, f"{name}.zip")) as archive:
        return archive.read("classes.txt").decode().split()


def uai_networks(folder: Path | str) -> list[Path]:
    """Return the paths of the UAI networks, for `dalcrf.io.read_uai` and `uai_solution`."""
    return sorted(locate(folder, "uai").glob("*.uai"))


def network(folder: Path | str, name: str) -> tuple[np.ndarray, list]:
    """Read a network of `uai/` or `networks/` with its evidence."""
    stem = network_stem(folder, name)
    return dalcrf.io.read_factors(stem if stem.exists() else f"{stem}.gz", f"{stem}.evid")


def network_stem(folder: Path | str, name: str) -> Path:
    """Return the path that all of a network's files begin with."""
    plain = Path(folder, "uai", f"{name}.uai")
    return plain if plain.exists() else locate(folder, "networks") / f"{name}.uai"


def uai_solution(network: Path) -> tuple[np.ndarray, float]:
    """Return the published marginals [nodes, labels], padded with zeros, and the natural log of Z."""
    plain = Path(f"{network}.MAR")
    text = plain.read_bytes() if plain.exists() else gzip.decompress(Path(f"{plain}.gz").read_bytes())
    _, nodes, *rest = text.split()
    tokens = iter(rest)
    rows = [[float(next(tokens)) for _ in range(int(next(tokens)))] for _ in range(int(nodes))]
    labels = max(map(len, rows))
    log10 = float(locate(network.parent, f"{network.name}.PR").read_text().split()[-1])
    return np.array([row + [0.0] * (labels - len(row)) for row in rows]), float(log10 * np.log(10))


def _segmentations(path: Path, split: Split, downscale: int, limit: int | None) -> Examples:
    images, masks = [], []
    with zipfile.ZipFile(path) as archive:
        names = sorted(Path(name).stem for name in archive.namelist() if Path(name).match(f"{split}/*/*.jpg"))
        if not names:
            raise ValueError(f"{path} has no {split}/images/*.jpg. experiments/README.md gives its form.")
        for index in np.linspace(0, len(names) - 1, min(limit or len(names), len(names)), dtype=int):
            image = Image.open(archive.open(f"{split}/images/{names[index]}.jpg")).convert("RGB")
            image = image.reduce(downscale)
            mask = Image.open(archive.open(f"{split}/labels/{names[index]}.png"))
            mask = np.array(mask.resize(image.size, Image.Resampling.NEAREST), np.int32)
            images.append(np.array(image))
            masks.append(np.where(mask == 255, -1, mask))
    return images, masks
