"""`dalcrf.image`, and the functions that build graphs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.sparse

import dalcrf
from experiments.benchmark.matrix.cells import EVERY, VARIANT, Work
from experiments.benchmark.matrix.inference import ON_LOOPS
from experiments.benchmark.matrix.inputs import Picture, picture
from experiments.peers import pydensecrf


def _refine(given: Picture, **options: Any) -> jax.Array:
    return dalcrf.image.refine(*given[:2], **options)


def _regions(size: str) -> tuple[Picture, np.ndarray]:
    """Cut a picture into squares of 25 pixels."""
    given = picture(size)
    rows, columns = np.indices(given.labels.shape) // 5
    return given, rows * (columns.max() + 1) + columns


def _volume(size: str) -> np.ndarray:
    return np.stack([picture(size).image] * 3)


def _rows(size: str) -> list[dalcrf.Graph]:
    """Make each row of a picture a chain."""
    return [*map(dalcrf.chain, picture(size).image)]


def _graph(size: str) -> dalcrf.Graph:
    return dalcrf.grid(picture(size).image)


def _adjacency(size: str) -> scipy.sparse.csr_array:
    graph = _graph(size)
    upper = scipy.sparse.coo_array((np.ones(graph.num_edges), graph.edges.T), [graph.num_nodes] * 2)
    return (upper + upper.T).tocsr()


def works() -> Iterator[Work]:
    yield Work("image.refine", picture, _refine, ("pydensecrf",), EVERY)
    for name in ON_LOOPS:
        if name != "Shearer":  # That is the default.
            call = partial(_refine, entropy=getattr(dalcrf, name)())
            yield Work(f"image.refine {name}", picture, call, ("image.refine",), sizes=VARIANT)
    yield Work(
        "image.refine_dense",
        picture,
        lambda given: dalcrf.image.refine_dense(*given[:2]),
        ("pydensecrf",),
        EVERY,
    )
    yield Work(
        "image.region_graph",
        _regions,
        lambda given: dalcrf.image.region_graph(given[0].image, given[1]),
        ("plain region graph",),
    )
    yield Work(
        "image.region_labels",
        _regions,
        lambda given: dalcrf.image.region_labels(given[0].labels, given[1]),
        ("plain votes",),
    )

    edges = ("plain edges",)
    yield Work("grid", picture, lambda given: dalcrf.grid(given.image, contrast=True), ("plain contrast",))
    yield Work("volume", _volume, partial(dalcrf.volume, contrast=True), ("plain contrast of a volume",))
    yield Work("grid_edges", picture, lambda given: dalcrf.grid_edges(*given.labels.shape), edges)
    yield Work("volume_edges", picture, lambda given: dalcrf.volume_edges(1, *given.labels.shape), edges)
    yield Work("chain_edges", picture, lambda given: dalcrf.chain_edges(given.labels.size), edges)
    yield Work("chain", picture, lambda given: dalcrf.chain(given.image.reshape(-1, 3)), edges)
    yield Work("Graph", _graph, lambda graph: dalcrf.Graph(graph.node_features, graph.edges), edges)
    yield Work("pad", _graph, lambda graph: dalcrf.pad(graph, nodes=graph.num_nodes + 9), edges)
    yield Work("batch", _rows, dalcrf.batch, ("plain batch",))
    yield Work("edges_from_adjacency", _adjacency, dalcrf.edges_from_adjacency, ("SciPy's triu",))


def _edges(shape: tuple[int, ...]) -> np.ndarray:
    nodes = np.arange(np.prod(shape)).reshape(shape)
    lines = (np.moveaxis(nodes, axis, 0) for axis in range(len(shape)))
    return np.concatenate([np.column_stack([line[:-1].ravel(), line[1:].ravel()]) for line in lines])


def _contrast(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    steps = (np.diff(image, axis=axis).reshape(-1, 3) for axis in range(image.ndim - 1))
    squares = np.concatenate([(step**2).sum(1) for step in steps])
    return _edges(image.shape[:-1]), np.exp(-squares / (2 * squares.mean()))


def _region_graph(given: tuple[Picture, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of regions that touch, and the means of the colours, their squares and the places."""
    image = given[0].image
    segments = given[1].ravel()
    pairs = segments[_edges(image.shape[:2])]
    planes = [*image.T, *image.T**2, *np.indices(image.shape[1::-1])]
    means = [np.bincount(segments, plane.T.ravel()) / np.bincount(segments) for plane in planes]
    return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0), np.transpose(means)


def _votes(given: tuple[Picture, np.ndarray]) -> np.ndarray:
    votes = np.zeros((given[1].max() + 1, given[0].labels.max() + 1), int)
    np.add.at(votes, (given[1], given[0].labels), 1)
    return votes.argmax(1)


def _batch(graphs: list[dalcrf.Graph]) -> tuple[np.ndarray, np.ndarray]:
    starts = np.cumsum([0, *(graph.num_nodes for graph in graphs)])
    edges = [graph.edges + start for graph, start in zip(graphs, starts, strict=False)]
    return np.concatenate([graph.node_features for graph in graphs]), np.concatenate(edges)


def _dense_crf(given: Picture) -> np.ndarray:
    return pydensecrf.refine(given.probabilities, (255 * given.image).astype(np.uint8))


def yardsticks() -> Iterator[Work]:
    yield Work("pydensecrf", picture, _dense_crf)
    yield Work("plain region graph", _regions, _region_graph)
    yield Work("plain votes", _regions, _votes)
    yield Work("plain edges", picture, lambda given: _edges(given.labels.shape))
    yield Work("plain contrast", picture, lambda given: _contrast(given.image))
    yield Work("plain contrast of a volume", _volume, _contrast)
    yield Work("plain batch", _rows, _batch)
    yield Work("SciPy's triu", _adjacency, lambda matrix: np.transpose(scipy.sparse.triu(matrix, 1).coords))
