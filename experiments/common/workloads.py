"""Learning problems on the functional core, shared by the certified fits and the benchmark."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.feature_extraction import DictVectorizer

import dalcrf
from experiments.common import data, features


class Workload(NamedTuple):
    """A training problem, the options of `fit` that define its objective, and a test score for its model."""

    graph: dalcrf.Graph
    labels: np.ndarray
    options: dict[str, Any]
    score: Callable[[dalcrf.Model], float]

    def fit(self, **options: Any) -> dalcrf.FitResult:
        return dalcrf.fit(self.graph, self.labels, progress=False, **(self.options | options))


def potts(count: int = 50, *, shape: tuple[int, int] = (10, 10), num_labels: int = 5) -> Workload:
    """Gaussian-mixture Potts grids."""
    images, masks = dalcrf.datasets.make_potts_grids(
        count + 2, shape=shape, num_labels=num_labels, num_features=max(10, num_labels)
    )
    graphs = [
        dalcrf.Graph(features.with_bias(image).reshape(-1, image.shape[-1] + 1), dalcrf.grid_edges(*shape))
        for image in images
    ]
    return _workload((graphs[:count], masks[:count]), (graphs[count:], masks[count:]), regularization=10.0)


def ocr(
    folder: Path, size: Any = "small", *, limit: int | None = None, regularization: float = 3.0
) -> Workload:
    """OCR words as chains of pixels and a bias."""
    train, test = (
        ([dalcrf.chain(features.with_bias(word)) for word in words[:limit]], labels[:limit])
        for words, labels in data.ocr_split(folder, size)
    )
    return _workload(train, test, num_labels=26, regularization=regularization)


def yeast(folder: Path, *, limit: int | None = None) -> Workload:
    """Yeast, on a complete graph."""
    return _workload(*yeast_graphs(folder, limit=limit), regularization=30.0)


def yeast_graphs(folder: Path, *, limit: int | None) -> list[tuple[list[dalcrf.Graph], Any]]:
    """Yeast's 14 labels as a complete graph, with a type per label and per pair, on standardised features."""
    splits = [data.yeast(folder, split) for split in ("train", "test")]
    mean, spread, pairs = splits[0][0].mean(0), splits[0][0].std(0), np.transpose(np.triu_indices(14, 1))
    types = {"node_types": np.arange(14), "edge_types": np.arange(len(pairs))}
    return [
        (
            [
                dalcrf.Graph(np.tile(row, (14, 1)), pairs, **types)
                for row in features.with_bias((x[:limit] - mean) / spread)
            ],
            y[:limit],
        )
        for x, y in splits
    ]


def camvid_grids(
    folder: Path, split: Any, *, downscale: int, limit: int | None
) -> tuple[list[dalcrf.Graph], Any]:
    """CamVid's images as grids with contrast on the edges, and their labels."""
    images, masks = data.camvid(folder, split, downscale=downscale, limit=limit)
    return [dalcrf.grid(features.pixels(image), contrast=image) for image in images], masks


def camvid(folder: Path, images: int = 10) -> Workload:
    """CamVid at 40×30."""
    train, test = (camvid_grids(folder, split, downscale=4, limit=images) for split in ("train", "test"))
    return _workload(train, test, num_labels=11)


def snakes(folder: Path, *, limit: int | None = None) -> Workload:
    """Snakes, with pystruct's features."""
    train, test = (
        ([dalcrf.Graph(*features.snake_graph(image)) for image in images[:limit]], masks[:limit])
        for images, masks in (data.snakes(folder, "train"), data.snakes(folder, "test"))
    )
    return _workload(train, test, num_labels=11)


def conll2000(folder: Path, *, limit: int | None = None) -> Workload:
    """CoNLL-2000 with CRFsuite's template, scored by span F1."""
    (train, train_tags), (test, test_tags) = (
        [part[:limit] for part in data.conll2000(folder, split)] for split in ("train", "test")
    )
    vectorizer = DictVectorizer(dtype=np.float32)

    def chains(sentences: list[data.Sentence], transform: Any) -> dalcrf.Graph:
        rows = transform([token for sentence in sentences for token in features.chunking(sentence)])
        return dalcrf.Graph(rows, dalcrf.batch(dalcrf.chain(np.zeros((len(s), 0))) for s in sentences).edges)

    graph = chains(train, vectorizer.fit_transform)
    tags, labels = np.unique(np.concatenate(train_tags), return_inverse=True)

    def score(model: dalcrf.Model) -> float:
        predicted = tags[np.asarray(dalcrf.predict(model, chains(test, vectorizer.transform)))]
        return dalcrf.metrics.span_f1(test_tags, np.split(predicted, np.cumsum([len(s) for s in test])[:-1]))

    return Workload(graph, labels, {"regularization": 0.3}, score)


def joined(graphs: list[dalcrf.Graph], labels: Any) -> tuple[dalcrf.Graph, np.ndarray]:
    """Return the union of some examples, and its labels."""
    return dalcrf.batch(graphs), np.concatenate([np.ravel(part) for part in labels])


def without_edges(graph: dalcrf.Graph) -> dalcrf.Graph:
    """Keep the nodes alone."""
    fields = "edges", "edge_features", "edge_types"
    return graph.replace(**{name: getattr(graph, name)[:0] for name in fields})


def accuracy(model: dalcrf.Model, graphs: list[dalcrf.Graph], labels: Any, **options: Any) -> float:
    """Return the share of labelled nodes that `predict` gets right, about 50,000 nodes at a time."""
    step, hits = max(1, 50_000 * len(graphs) // sum(graph.num_nodes for graph in graphs)), []
    for first in range(0, len(graphs), step):
        graph, truth = joined(graphs[first : first + step], labels[first : first + step])
        hits.append((np.asarray(dalcrf.predict(model, graph, **options)) == truth)[truth >= 0])
    return float(np.concatenate(hits).mean())


def _workload(train: Any, test: Any, **options: Any) -> Workload:
    return Workload(*joined(*train), options, lambda model: accuracy(model, *test))
