"""Krähenbühl and Koltun's fully connected CRF, from the package pydensecrf2."""

import numpy as np


def refine(
    probabilities: np.ndarray,
    image: np.ndarray,
    *,
    strength: float = 3.0,
    reach: float = 0.15,
    colour: float = 13.0,
    smoothness: float = 2.0,
) -> np.ndarray:
    """Take five steps of mean field, as `dalcrf.image.refine_dense` does.

    `reach` is a share of the image's longer side, and `colour` is in grey levels. The kernel for smoothness
    has a deviation of one pixel at a width of 160.
    """
    from pydensecrf.densecrf import DenseCRF2D

    height, width, labels = probabilities.shape
    crf, side = DenseCRF2D(width, height, labels), max(height, width)
    costs = -np.log(np.maximum(probabilities, 1e-30), dtype=np.float32)
    crf.setUnaryEnergy(np.ascontiguousarray(costs.reshape(-1, labels).T))
    crf.addPairwiseGaussian(sxy=side / 160, compat=smoothness)
    crf.addPairwiseBilateral(sxy=reach * side, srgb=colour, rgbim=np.array(image, order="C"), compat=strength)
    return np.array(crf.inference(5)).T.reshape(probabilities.shape)
