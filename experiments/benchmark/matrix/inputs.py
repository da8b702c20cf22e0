"""The matrix's inputs, each in two sizes. They are synthetic, and no other benchmark has them."""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.special

import dalcrf
from experiments.benchmark.matrix.cells import LARGE, SMALL

_SEED = 2718


class Scores(NamedTuple):
    """Scores with one table for all edges, and true labels. `shape` is that of the nodes of one example."""

    nodes: np.ndarray
    table: np.ndarray
    edges: np.ndarray
    labels: np.ndarray
    shape: tuple[int, ...]


class Picture(NamedTuple):
    """A classifier's probabilities, the picture that it saw, and the true labels."""

    probabilities: np.ndarray
    image: np.ndarray
    labels: np.ndarray


class Segments(NamedTuple):
    """A batch of a semi-Markov CRF's scores, and a labelling of each member."""

    scores: np.ndarray
    table: np.ndarray
    labelling: tuple[np.ndarray, np.ndarray]


def blobs(rng: np.random.Generator, shape: tuple[int, ...], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw noisy logits, and the labels that they favour, which form blobs along the last two axes."""
    fields = scipy.ndimage.gaussian_filter(rng.normal(size=(*shape, count)), 3, axes=(-3, -2))
    labels = fields.argmax(-1).astype(np.int32)
    return (2 * np.eye(count)[labels] + rng.normal(size=fields.shape)).astype(np.float32), labels


def _on_grid(height: int, width: int, count: int) -> Scores:
    logits, labels = blobs(np.random.default_rng(_SEED), (height, width), count)
    return Scores(
        nodes=logits.reshape(-1, count),
        table=0.8 * np.eye(count, dtype=np.float32),
        edges=dalcrf.grid_edges(height, width),
        labels=labels.ravel(),
        shape=(height, width),
    )


def _on_chains(*shape: int) -> Scores:
    rng = np.random.default_rng(_SEED)
    *_, length, count = shape
    nodes = 2 * rng.standard_normal(shape, np.float32)
    return Scores(
        nodes=nodes,
        table=rng.standard_normal((count, count), np.float32),
        edges=dalcrf.chain_edges(length),
        labels=(nodes + 2 * rng.gumbel(size=shape)).argmax(-1).astype(np.int32),
        shape=(length,),
    )


def grid(size: str) -> Scores:
    return _on_grid(*{SMALL: (11, 13, 4), LARGE: (57, 83, 9)}[size])


def strip(size: str) -> Scores:
    """A grid that is narrow enough for `Exact`."""
    return _on_grid(*{SMALL: (3, 7, 3), LARGE: (4, 90, 5)}[size])


def chain(size: str) -> Scores:
    return _on_chains(*{SMALL: (23, 7), LARGE: (2900, 17)}[size])


def chains(size: str) -> Scores:
    return _on_chains(*{SMALL: (5, 19, 7), LARGE: (48, 110, 29)}[size])


def _on_graph(rng: np.random.Generator, edges: np.ndarray, count: int) -> Scores:
    nodes = rng.standard_normal((edges.max() + 1, count), np.float32)
    labels = (nodes + rng.gumbel(size=nodes.shape)).argmax(1).astype(np.int32)
    table = 0.8 * np.eye(count, dtype=np.float32)
    return Scores(nodes=nodes, table=table, edges=edges, labels=labels, shape=labels.shape)


def molecules(size: str) -> Scores:
    """Many small graphs that all differ: each is a tree with two more edges."""
    rng = np.random.default_rng(_SEED)
    edges = []
    first = 0
    for count in rng.integers(7, 25, {SMALL: 5, LARGE: 300}[size]):
        children = np.arange(1, count)
        edges += [first + np.stack([rng.integers(children), children], 1)]
        edges += [first + rng.choice(count, (2, 2), replace=False)]
        first += count
    return _on_graph(rng, np.concatenate(edges), 5)


def hubs(size: str) -> Scores:
    """Each node cites two earlier ones, and mostly the earliest."""
    rng = np.random.default_rng(_SEED)
    citing = np.arange(2, {SMALL: 60, LARGE: 4300}[size]).repeat(2)
    cited = (citing * rng.random(len(citing)) ** 3).astype(int)
    return _on_graph(rng, np.unique(np.stack([cited, citing], 1), axis=0), 5)


def matching(size: str) -> Scores:
    """Scores of as many nodes as labels, with no edges."""
    count = {SMALL: 7, LARGE: 43}[size]
    return _on_chains(count, count)._replace(edges=np.zeros((0, 2), np.int32))


def segments(size: str) -> Segments:
    rng = np.random.default_rng(_SEED)
    shape = {SMALL: (5, 19, 3, 4), LARGE: (24, 110, 7, 13)}[size]
    return Segments(
        scores=rng.standard_normal(shape, np.float32),
        table=rng.standard_normal((shape[-1], shape[-1]), np.float32),
        labelling=(rng.integers(shape[-1], size=shape[:2]), np.ones(shape[:2], bool)),
    )


def picture(size: str) -> Picture:
    rng = np.random.default_rng(_SEED)
    *shape, count = {SMALL: (23, 31, 4), LARGE: (170, 230, 9)}[size]
    logits, labels = blobs(rng, shape, count)
    image = rng.random((count, 3))[labels] + 0.05 * rng.normal(size=(*shape, 3))
    return Picture(scipy.special.softmax(logits, -1), image.clip(0, 1).astype(np.float32), labels)


def pictures(size: str) -> tuple[list[dalcrf.Graph], list[np.ndarray]]:
    """Examples to learn from, whose features are noisy logits."""
    *shape, count = {SMALL: (3, 11, 13, 4), LARGE: (6, 29, 37, 6)}[size]
    images, masks = blobs(np.random.default_rng(_SEED), shape, count)
    return [*map(dalcrf.grid, images)], list(masks)


@cache
def sentences(size: str) -> tuple[list[list[dict]], list[list[str]]]:
    return dalcrf.datasets.make_sentences({SMALL: 13, LARGE: 1700}[size], seed=_SEED)


def label_sets(size: str) -> tuple[np.ndarray, np.ndarray]:
    rows, labels = {SMALL: (70, 4), LARGE: (1300, 13)}[size]
    return dalcrf.datasets.make_multilabel(rows, num_labels=labels, seed=_SEED)
