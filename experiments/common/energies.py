"""Three energies of computer vision, on full-size images. Scores are minus the costs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import skimage.data
from PIL import Image
from sklearn.linear_model import LogisticRegression

import dalcrf
from experiments.common import data, features

PICTURES = {"train": "0001TP_006690", "val": "0016E5_07959", "test": "0001TP_008550"}


class Energy(NamedTuple):
    """Costs [height, width, K] whose least is 0 at each pixel, plus weight · min(|k - l|, limit) on edges.

    Without a limit the pairs are Potts': unequal labels cost `weight`. `quality` judges a labelling against
    the truth, and more is better.
    """

    costs: np.ndarray
    weight: float
    limit: float | None
    quality: Callable[[np.ndarray], float]

    def table(self) -> np.ndarray:
        labels = np.arange(self.costs.shape[2])
        return self.weight * np.minimum(abs(labels[:, None] - labels), self.limit or 1).astype(float)

    def of(self, labels: Any) -> float:
        """Return a labelling's energy, in double precision."""
        labels, table = np.asarray(labels, int).reshape(self.costs.shape[:2]), self.table()
        pairs = table[labels[1:], labels[:-1]].sum() + table[labels[:, 1:], labels[:, :-1]].sum()
        return float(np.take_along_axis(self.costs, labels[..., None], 2).sum(dtype=float) + pairs)

    def decode(self, **options: Any) -> dalcrf.Decoding:
        height, width, labels = self.costs.shape
        pairs = dalcrf.pairs.Potts(self.weight)
        if self.limit is not None:
            pairs = dalcrf.pairs.Linear(self.weight, self.limit)
        edges = dalcrf.grid_edges(height, width)
        return dalcrf.decode(-self.costs.reshape(-1, labels), pairs, edges, **options)


def picture(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return one of CamVid's pictures at 480×360, and its labels."""
    image, mask = (
        np.array(Image.open(data.locate(folder, f"samples/{PICTURES[split]}{ending}.png")))
        for ending in ("", "_label")
    )
    return image[..., :3], np.where(mask == 11, -1, mask.astype(np.int32))


def pixel_classifier(
    folder: Path, read: Callable[..., data.Examples] = data.camvid, estimator: Any = None
) -> Callable[[np.ndarray], np.ndarray]:
    """Fit a classifier of colour and position, by default logistic. Give its probabilities for an image."""
    images, masks = read(folder, "train", limit=40)
    rows = np.concatenate(
        [features.pixels(image)[mask >= 0] for image, mask in zip(images, masks, strict=True)]
    )
    labels = np.concatenate([mask[mask >= 0] for mask in masks])
    classifier = LogisticRegression(max_iter=500, tol=1e-3) if estimator is None else estimator
    classifier.fit(rows[::37], labels[::37])

    def probabilities(image: np.ndarray) -> np.ndarray:
        rows = features.pixels(image).reshape(-1, classifier.n_features_in_)
        seen = classifier.predict_proba(rows) @ np.eye(labels.max() + 1)[classifier.classes_]
        return seen.reshape(*image.shape[:2], -1).astype(np.float32)

    return probabilities


def segmentation(probabilities: np.ndarray, mask: np.ndarray, weight: float = 2.0) -> Energy:
    """Minus the log-probabilities, judged by the share of pixels that are right."""
    return _energy(
        -np.log(probabilities), weight, None, lambda x: (x.reshape(mask.shape) == mask)[mask >= 0].mean()
    )


def stereo(weight: float = 10.0, limit: float = 16.0, *, step: int = 1) -> Energy:
    """Middlebury's motorcycle, judged by the share of disparities within one pixel of the truth.

    A disparity costs the colours' absolute difference, summed over the bands and cut off at 60.
    """
    left, right, truth = (part[::step, ::step] for part in skimage.data.stereo_motorcycle())
    left, right, truth = left.astype(np.float32), right.astype(np.float32), truth / step
    costs = np.full((*truth.shape, 64 // step), 60, np.float32)
    for shift in range(costs.shape[2]):
        differences = abs(left[:, shift:] - right[:, : truth.shape[1] - shift]).sum(2)
        costs[:, shift:, shift] = np.minimum(differences, 60)
    seen = np.isfinite(truth)
    return _energy(costs, weight, limit, lambda x: (abs(x.reshape(truth.shape) - truth) <= 1)[seen].mean())


def denoising(weight: float = 1.2, limit: float = 256.0, *, step: int = 1) -> Energy:
    """The cameraman at 256×256 with Gaussian noise of deviation 20, judged by PSNR in decibels.

    A grey level costs its squared difference from the noisy one, over 20.
    """
    clean = skimage.data.camera().reshape(256, 2, 256, 2).mean((1, 3))[::step, ::step]
    noisy = (clean + 20 * np.random.default_rng(0).normal(size=clean.shape)).astype(np.float32)
    costs = (noisy[..., None] - np.arange(256, dtype=np.float32)) ** 2 / 20
    return _energy(
        costs, weight, limit, lambda x: 10 * np.log10(255**2 / ((x.reshape(clean.shape) - clean) ** 2).mean())
    )


def _energy(costs: np.ndarray, weight: float, limit: float | None, quality: Callable[..., float]) -> Energy:
    costs -= costs.min(2, keepdims=True)
    return Energy(costs, weight, limit, lambda labels: float(quality(np.asarray(labels))))
