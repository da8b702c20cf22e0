"""Synthetic data in which neighbours help. Each function returns (inputs, labels), fixed by `seed`."""

import colorsys
from typing import Any

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

__all__ = ["make_communities", "make_multilabel", "make_potts_grids", "make_sentences", "make_shapes"]

# The words that announce an entity, and the words it is made of. Some names fit several types.
_ENTITIES = {
    "PER": ("met asked thanked", "Ada Grace Alan Emmy Noether Hopper Jordan Victoria Florence Lincoln"),
    "LOC": ("in near from", "Lake Port Cape Oslo Lima Kyoto Jordan Victoria Florence Lincoln"),
    "ORG": ("joined founded left", "Bank Labs Press Union Acme Royal Oslo Kyoto Hopper Lincoln"),
}
_FILLERS = ("we", "they", "then", "later", "today", "also", "and", "soon", "once", "again")


def make_shapes(
    count: int = 20,
    *,
    shape: tuple[int, int] = (48, 64),
    num_labels: int = 4,
    noise: float = 0.25,
    seed: int = 0,
) -> tuple[Float[np.ndarray, "count height width 3"], Int[np.ndarray, "count height width"]]:
    """Draw noisy pictures of discs, squares and triangles on a background.

    Args:
        count: The number of images.
        shape: Their height and width.
        num_labels: Label 0 is the background. Each other label has a colour, and one shape in each image.
        noise: The standard deviation of the noise on each channel.
        seed: The random seed.

    Returns:
        RGB images from 0 to 1, and the label of each pixel.

    Example:
        >>> images, masks = make_shapes(2)
        >>> images.shape, np.unique(masks).tolist()
        ((2, 48, 64, 3), [0, 1, 2, 3])
    """
    _at_least(0, noise=noise)
    _at_least(1, count=count, shape=min(shape))
    _at_least(2, num_labels=num_labels)
    rng = np.random.default_rng(seed)
    points = np.tensordot([1j, 1], np.indices(shape) + 0.5, axes=1)  # The pixels' centres, as x + iy.
    masks = np.zeros((count, *shape), np.int32)
    radius = 0.36 * np.sqrt(np.prod(shape) / num_labels)
    for mask in masks:
        for label, centre in enumerate(_scatter(rng, num_labels - 1, shape), start=1):
            sides = (3, 24, 4)[label % 3]  # A polygon of 24 sides passes for a disc.
            normals = np.exp(2j * np.pi * (np.arange(sides) / sides + rng.random()))
            reach = ((points - centre)[..., None] * normals).real.max(axis=-1)
            mask[reach < radius * rng.uniform(0.85, 1.15) * np.cos(np.pi / sides) ** 0.5] = label
    # By default amber, green and red, like the labels in `plot.segmentation`.
    hues = np.geomspace(0.11, 0.97, num_labels - 1)
    colours = np.array([(0.2, 0.22, 0.3), *(colorsys.hsv_to_rgb(hue, 0.65, 0.85) for hue in hues)])
    return _noisy(rng, colours[masks], noise).clip(0, 1), masks


def make_potts_grids(
    count: int = 50,
    *,
    shape: tuple[int, int] = (10, 10),
    num_labels: int = 5,
    num_features: int = 10,
    coupling: float = 1.0,
    noise: float = 0.7,
    sweeps: int = 60,
    seed: int = 0,
) -> tuple[Float[np.ndarray, "count height width features"], Int[np.ndarray, "count height width"]]:
    """Sample Gaussian-mixture Potts grids, the kind of synthetic task in Hu and Obozinski (2018).

    The labels follow p(y) ∝ exp(coupling · the number of neighbours that agree). A node with label k has
    Gaussian features whose mean is the k-th unit vector, whatever the seed.

    Args:
        count: The number of grids.
        shape: Their height and width.
        num_labels: The number of labels.
        num_features: At least `num_labels`. The others are pure noise.
        coupling: Above log(1 + √num_labels) one label takes over a large grid, and more sweeps are needed.
        noise: The standard deviation of each feature.
        sweeps: Rounds of Gibbs sampling, from a uniform start.
        seed: The random seed.

    Returns:
        The features and the label of each node.

    Example:
        >>> features, labels = make_potts_grids(3)
        >>> features.shape, labels.shape
        ((3, 10, 10, 10), (3, 10, 10))
    """
    _at_least(0, noise=noise, sweeps=sweeps)
    _at_least(1, count=count, shape=min(shape))
    _at_least(2, num_labels=num_labels)
    _at_least(num_labels, num_features=num_features)
    rng = np.random.default_rng(seed)
    # A border of -1 agrees with no label. Squares of one colour on a chessboard are sampled together.
    board = np.full((shape[0] + 2, shape[1] + 2, count), -1, np.int16)
    inside = board[1:-1, 1:-1]
    inside[:] = rng.integers(num_labels, size=inside.shape)
    squares = [np.argwhere(np.indices(shape).sum(axis=0) % 2 == colour).T + 1 for colour in (0, 1)]
    choices = np.arange(num_labels, dtype=np.int16)[:, None, None]
    for rows, columns in squares * sweeps:
        neighbours = board[[rows - 1, rows + 1, rows, rows], [columns, columns, columns - 1, columns + 1]]
        agreeing = (neighbours[:, None] == choices).sum(axis=0, dtype=np.int8)
        scores = np.float32(coupling) * agreeing
        odds = np.exp(scores - scores.max(axis=0))
        for label in range(1, num_labels):  # `cumsum` along the first axis takes nine times as long.
            odds[label] += odds[label - 1]
        board[rows, columns] = (odds < odds[-1] * rng.random(odds.shape[1:], np.float32)).sum(axis=0)
    labels = inside.transpose(2, 0, 1).astype(np.int32, order="C")
    return _noisy(rng, np.eye(num_labels, num_features)[labels], noise), labels


def make_sentences(
    count: int = 200, *, noise: float = 0.2, seed: int = 0
) -> tuple[list[list[dict[str, Any]]], list[list[str]]]:
    """Make up sentences that name people, places and organisations, with BIO tags.

    Args:
        count: The number of sentences.
        noise: The chance that a word is unreadable, and replaced by "?".
        seed: The random seed.

    Returns:
        A feature dict for each word of each sentence, and the tags.

    Example:
        >>> sentences, tags = make_sentences(5)
        >>> sorted(sentences[0][0]), tags[0][0]
        (['capitalised', 'previous', 'word'], 'O')
    """
    _at_least(0, noise=noise)
    _at_least(1, count=count)
    rng = np.random.default_rng(seed)
    sentences = []
    tag_lists = []
    for _ in range(count):
        words = []
        tags = []
        for kind in rng.choice(list(_ENTITIES), rng.integers(1, 4)):
            cues, names = map(str.split, _ENTITIES[kind])
            lead = [*rng.choice(_FILLERS, rng.integers(1, 4)), rng.choice(cues)]
            name = list(rng.choice(names, rng.integers(1, 4), replace=False))
            words += lead + name
            tags += ["O"] * len(lead) + [f"B-{kind}"] + [f"I-{kind}"] * (len(name) - 1)
        seen = np.where(rng.random(len(words)) < noise, "?", words).tolist()
        sentences.append(
            [
                {"word": word.lower(), "capitalised": word.istitle(), "previous": previous.lower()}
                for previous, word in zip(["<start>", *seen], seen, strict=False)
            ]
        )
        tag_lists.append(tags)
    return sentences, tag_lists


def make_multilabel(
    count: int = 500, *, num_labels: int = 6, num_features: int = 20, correlation: float = 0.8, seed: int = 0
) -> tuple[Float[np.ndarray, "count features"], Int[np.ndarray, "count labels"]]:
    """Sample a table whose binary labels stay correlated once the features are known.

    A label is 1 where a linear function of the features, plus Gaussian noise, is positive. The functions
    depend on the seed, so split one table into training and test rows.

    Args:
        count: The number of rows.
        num_labels: The number of labels.
        num_features: The number of features, which are standard normal.
        correlation: The noise of labels j and k has this correlation to the power |j − k|.
        seed: The random seed.

    Returns:
        The features, and the labels as 0 or 1.

    Example:
        >>> X, Y = make_multilabel(100)
        >>> X.shape, Y.shape
        ((100, 20), (100, 6))
    """
    _at_least(1, count=count, num_labels=num_labels, num_features=num_features)
    if not -1 < correlation < 1:
        raise ValueError(f"correlation must lie strictly between -1 and 1, not {correlation}.")
    rng = np.random.default_rng(seed)
    weights = rng.normal(0, num_features**-0.5, (num_features, num_labels))
    features = rng.standard_normal((count, num_features), np.float32)
    covariance = scipy.linalg.toeplitz(correlation ** np.arange(num_labels))
    noise = rng.multivariate_normal(np.zeros(num_labels), covariance, count, method="cholesky")
    return features, (features @ weights + noise > 0).astype(np.int32)


def make_communities(
    count: int = 1000,
    *,
    num_labels: int = 5,
    num_features: int = 20,
    noise: float = 0.7,
    degree: float = 6.0,
    homophily: float = 0.8,
    seed: int = 0,
) -> tuple[tuple[Float[np.ndarray, "count features"], Int[np.ndarray, "edges 2"]], Int[np.ndarray, " count"]]:
    """Sample one large graph whose edges mostly join nodes of one label, as citations do.

    Args:
        count: The number of nodes.
        num_labels: The number of labels. The nodes take them in turn.
        num_features: The number of features. Those of label k are the kth unit vector, plus noise.
        noise: The standard deviation of that Gaussian noise.
        degree: The mean number of edges at a node, before repeated ones are dropped.
        homophily: The chance that an edge joins equal labels.
        seed: The random seed.

    Returns:
        The features and the edges, which are the arguments of `Graph`, and the labels.

    Example:
        >>> (features, edges), labels = make_communities()
        >>> features.shape, round(float(np.mean(labels[edges[:, 0]] == labels[edges[:, 1]])), 1)
        ((1000, 20), 0.8)
    """
    _at_least(0, noise=noise, degree=degree)
    _at_least(1, count=count)
    _at_least(2, num_labels=num_labels)
    _at_least(num_labels, num_features=num_features)
    if not 0 <= homophily <= 1:
        raise ValueError(f"homophily must lie between 0 and 1, not {homophily}.")
    rng = np.random.default_rng(seed)
    labels = (np.arange(count) % num_labels).astype(np.int32)
    first, second = rng.integers(count, size=(2, round(count * degree / 2)))
    shift = np.where(rng.random(len(first)) < homophily, 0, rng.integers(1, num_labels, len(first)))
    second += (first + shift) % num_labels - labels[second]
    edges = np.sort(np.c_[first, second][(first != second) & (second < count)], axis=1)
    features = _noisy(rng, np.eye(num_labels, num_features)[labels], noise)
    return (features, np.unique(edges, axis=0).astype(np.int32)), labels


def _noisy(rng: np.random.Generator, means: np.ndarray, noise: float) -> np.ndarray:
    """Add Gaussian noise of this standard deviation."""
    return np.asarray(means + rng.normal(0, noise, means.shape), np.float32)


def _scatter(rng: np.random.Generator, count: int, shape: tuple[int, int]) -> np.ndarray:
    """Place points in an image as x + iy: the best spread of several tries, so that shapes seldom hide."""
    tries = rng.uniform(0.2, 0.8, (20, count, 2)) @ [1j * shape[0], shape[1]]
    first, second = np.triu_indices(count, 1)
    return tries[np.abs(tries[:, first] - tries[:, second]).min(axis=1, initial=np.inf).argmax()]


def _at_least(least: int, **arguments: float) -> None:
    """Refuse any of the arguments that is smaller, or NaN."""
    for name, value in arguments.items():
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}, not {value}.")
