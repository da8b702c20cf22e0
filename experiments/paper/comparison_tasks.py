"""The tasks of Hu and Obozinski (2018), with their λ, ρ and γ, at sizes that one-clique steps can afford."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import dalcrf
from experiments.accuracy import region_features
from experiments.common import data, features

Labelled = tuple[dalcrf.Graph, np.ndarray]


@dataclasses.dataclass(eq=False)
class Task:
    """Labelled training and test graphs, `fit`'s options, the paper's ρ, and the passes to test at."""

    train: Labelled
    test: Labelled
    objective: dict[str, Any]
    penalty: float
    stops: tuple[int, ...] = (5, 20, 60, 200)

    def accuracy(self, model: dalcrf.Model) -> float:
        """Return the share of labelled test nodes whose largest marginal is the true label."""
        graph, labels = self.test
        predicted = np.asarray(dalcrf.predict(model, graph, method="marginal", tolerance=1e-4))
        return float((predicted == labels)[labels >= 0].mean())


def potts(folder: Path, out: Path, quick: bool, *, strength: float) -> Task:
    """Gaussian-mixture Potts: 10×10 grids with 5 labels, 10 to train on and 50 to test on."""

    def sample(count: int, seed: int) -> Labelled:
        grids, labels = dalcrf.datasets.make_potts_grids(1 if quick else count, seed=seed)
        return dalcrf.batch([dalcrf.grid(grid) for grid in grids]), labels.ravel()

    return Task(sample(10, 0), sample(50, 1), {"regularization": 10.0, "entropy": dalcrf.Gini(strength)}, 1.0)


def msrc21(folder: Path, out: Path, quick: bool) -> Task:
    """MSRC-21 superpixels: every 20th training image and every 16th test image."""
    stages, limit = (0, 2) if quick else (2, None)
    train, test = region_features.load(
        folder, "msrc21", ("train", "test"), stages=stages, out=out, limit=limit
    )

    def sample(regions: region_features.Regions, stride: int) -> Labelled:
        pairs = list(zip(*regions, strict=True))[::stride]
        graph = dalcrf.batch([graph for graph, _ in pairs])
        graph = graph.replace(node_features=features.with_bias(graph.node_features))
        return graph, np.concatenate([graph.node_labels(mask) for graph, mask in pairs])

    objective = {"regularization": 10.0, "entropy": dalcrf.Gini(10.0), "num_labels": 21}
    return Task(sample(train, 20), sample(test, 16), objective, 1.0, stops=(10, 30, 100))


def yeast(folder: Path, out: Path, quick: bool) -> Task:
    """Yeast: the first 50 training genes and 200 test genes. Each label and each pair is a type."""
    pairs = np.transpose(np.triu_indices(14, 1))
    types = {"node_types": np.arange(14), "edge_types": np.arange(len(pairs))}

    def sample(split: Any, count: int) -> Labelled:
        genes, labels = (array[: 2 if quick else count] for array in data.yeast(folder, split))
        graphs = [dalcrf.Graph(np.tile(gene, (14, 1)), pairs, **types) for gene in features.with_bias(genes)]
        return dalcrf.batch(graphs), labels.ravel()

    return Task(sample("train", 50), sample("test", 200), {"regularization": 1.0}, 0.1)


TASKS: dict[str, Callable[[Path, Path, bool], Task]] = {
    "potts-10": functools.partial(potts, strength=10.0),
    "potts-1": functools.partial(potts, strength=1.0),
    "msrc21": msrc21,
    "yeast": yeast,
}
