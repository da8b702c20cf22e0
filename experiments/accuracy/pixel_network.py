"""A small segmentation network, whose probabilities the experiments on pixels start from.

It is the first three stages of a frozen ResNet-18, a linear classifier on cells of 4×4 pixels, and bilinear
enlargement of its logits.
"""

from pathlib import Path

import numpy as np
import scipy.special
import skimage.transform
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.accuracy.resnet import feature_maps
from experiments.common import data

SETS = {"camvid": data.camvid, "msrc21": data.msrc21}
_CELLS = 100  # Learn from this many cells of each training image.


class Network:
    """Trains on one data set, or reads what an earlier run left in `out`."""

    def __init__(self, folder: Path, name: str, out: Path) -> None:
        path = out / f"{name}_network.npy"
        if not path.exists():
            out.mkdir(parents=True, exist_ok=True)
            np.save(path, _train(*SETS[name](folder, "train")))
        self.weights = np.load(path)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Return [height, width, labels] probabilities for a uint8 RGB image."""
        logits = _cells(image) @ self.weights[:-1] + self.weights[-1]
        planes = [skimage.transform.rescale(plane, 4, order=1, mode="edge") for plane in logits.T]
        return scipy.special.softmax(np.stack(planes).T[: image.shape[0], : image.shape[1]], axis=-1)


def _cells(image: np.ndarray) -> np.ndarray:
    maps = feature_maps(image, 3)
    rows, columns = maps[0].shape[:2]
    enlarged = [own.repeat(2**i, 0).repeat(2**i, 1)[:rows, :columns] for i, own in enumerate(maps)]
    y, x = np.meshgrid(np.linspace(-1, 1, rows), np.linspace(-1, 1, columns), indexing="ij")
    return np.dstack([*enlarged, x**2, y, y**2]).astype(np.float32)


def _train(images: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
    """Return the classifier's weights, with its intercepts as a last row."""
    rng, features, labels = np.random.default_rng(0), [], []
    for image, mask in zip(images, masks, strict=True):
        places = rng.permutation(np.argwhere(mask >= 0))[:_CELLS].T
        features.append(_cells(image)[*places // 4])
        labels.append(mask[*places])
    scaler, classifier = StandardScaler(), LogisticRegression(C=0.003, max_iter=300, tol=1e-3)
    make_pipeline(scaler, classifier).fit(np.concatenate(features), np.concatenate(labels))
    weights = classifier.coef_ / scaler.scale_
    return np.vstack([weights.T, classifier.intercept_ - weights @ scaler.mean_]).astype(np.float32)
