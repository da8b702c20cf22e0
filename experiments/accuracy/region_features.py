"""MSRC-21 and CamVid as graphs of superpixels, described by colour, position and a ResNet's feature maps."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
from skimage.segmentation import slic
from sklearn.preprocessing import StandardScaler

import dalcrf
from experiments.accuracy import resnet
from experiments.common import data

SUPERPIXELS = {"msrc21": 60, "camvid": 100}

WIDTHS = 8, 72, 200, 456
"""The number of node features with 0, 1, 2 and 3 of the ResNet's stages."""


class Regions(NamedTuple):
    """A graph for each image, and the label of each of its pixels."""

    graphs: list[dalcrf.Graph]
    masks: list[np.ndarray]


def describe(image: np.ndarray, superpixels: int, network: bool) -> dalcrf.Graph:
    """Give each superpixel its colour and position, followed by the mean of each stage's feature maps."""
    segments = slic(image, superpixels, compactness=20, sigma=0.5)
    maps = resnet.feature_maps(image, len(WIDTHS) - 1) if network else []
    graphs = [dalcrf.image.region_graph(image, segments, features=own) for own in (None, *maps)]
    return graphs[0].replace(node_features=np.hstack([graph.node_features for graph in graphs]))


def read(folder: Path, name: str, split: data.Split, limit: int | None, network: bool) -> Regions:
    """Describe the images of one split."""
    images, masks = getattr(data, name)(folder, split, limit=limit)
    return Regions([describe(image, SUPERPIXELS[name], network) for image in images], masks)


def load(
    folder: Path, name: str, splits: Sequence[data.Split], *, stages: int, out: Path, limit: int | None = None
) -> list[Regions]:
    """Return the splits, standardised by the first. Features are computed once, and kept under `out`."""
    cached, width = joblib.Memory(out, verbose=0).cache(read), WIDTHS[stages]
    sets = [cached(folder.resolve(), name, split, limit, stages > 0) for split in splits]
    scaler = StandardScaler().fit(np.vstack([graph.node_features[:, :width] for graph in sets[0].graphs]))

    def standardised(graph: dalcrf.Graph) -> dalcrf.Graph:
        return graph.replace(node_features=scaler.transform(graph.node_features[:, :width]))

    return [Regions([standardised(graph) for graph in graphs], masks) for graphs, masks in sets]
