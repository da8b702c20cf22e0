"""Graphs over the regions of an image, and the clean-up of a segmentation.

An image is an array or a PIL image: grey, RGB, RGBA or palette. Floats run from 0 to 1. Unsigned integers,
int8 and int16 run up to their type's largest value. A second or fourth band that is constant is ignored. If
it varies, say what it is: `alpha=True` ignores it, and `alpha=False` counts every band, of any number.
"""

from typing import Any

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from dalcrf._api.checks import Checks, as_count
from dalcrf._api.infer import infer_nodes
from dalcrf._api.pair_arguments import Potts
from dalcrf._data.arrays import as_array, as_floats, as_integers, is_traced, namespace, nan_unless
from dalcrf._data.environment import entry_point
from dalcrf._data.graph import Graph
from dalcrf._images.graphs import RegionGraph, grid_edges, majority
from dalcrf._images.long_range import Kernels, mean_field
from dalcrf._images.pixels import (
    Bands,
    as_bands,
    as_colours,
    as_label_image,
    as_rows,
    check_finite,
    check_plane,
    clip_outliers,
    place,
    similarity,
)
from dalcrf._method.entropies import Shearer
from dalcrf._method.entropy import Entropy

__all__ = ["refine", "refine_dense", "region_graph", "region_labels"]


@entry_point
def refine(
    probabilities: Any,
    image: Any,
    *,
    strength: Any = 2.0,
    alpha: bool | None = None,
    entropy: Entropy = Shearer(),
    tolerance: Any = 1e-3,
    max_epochs: int = 1000,
    key: Any = None,
) -> Float[Array, "height width labels"]:
    """Clean up a classifier's probabilities without training, so that labels change where the image does.

    Neighbours that agree gain strength · exp(−β‖difference of colours‖²), against the log-probabilities.
    The result is the marginals of that Potts model. It works under `jit` and `grad`.

    Args:
        probabilities: [height, width, labels], not logits. A probability of 0 stays 0, so to clean up
            hard labels, first mix their one-hot rows with a little of the uniform distribution.
        image: The image, of the same height and width.
        strength: How much to smooth. At 0 every pixel keeps its most likely label.
        alpha: Whether a second or fourth band of the image is alpha, and is ignored. Needed if it varies.
        entropy: The default gives no new zeros, and at a strength of 0 returns the probabilities as they
            are. `Gini(0.5)` gives exact zeros.
        tolerance: That of `dalcrf.infer`.
        max_epochs: Likewise.
        key: Likewise.

    Returns:
        New probabilities. Their `argmax(-1)` is the cleaned segmentation.

    Example:
        >>> speckled = [[[0.9, 0.1], [0.4, 0.6], [0.9, 0.1], [0.4, 0.6]]]
        >>> refine(speckled, [[0.0, 0.0, 0.0, 1.0]]).argmax(-1).tolist()
        [[0, 0, 0, 1]]
    """
    checks = Checks()
    logs, colours = _logs_and_colours(checks, probabilities, image, alpha, axes=2)
    strength = checks.number(strength, "strength", logs.dtype, zero=True)
    edges = grid_edges(*logs.shape[:2])
    alike = similarity(*clip_outliers(colours), edges).astype(logs.dtype)
    result = infer_nodes(
        as_rows(nan_unless(checks.valid, logs)),
        Potts(strength * alike),
        edges,
        entropy=entropy,
        tolerance=tolerance,
        max_epochs=max_epochs,
        key=key,
    )
    return jax.device_put(as_array(result.nodes).reshape(logs.shape))


@entry_point
def refine_dense(
    probabilities: Any,
    image: Any,
    *,
    strength: Any = 3.0,
    reach: Any = 0.075,
    colour: Any = 0.1,
    smoothness: Any = 8.0,
    spacing: Any = (1.0, 1.0),
    alpha: bool | None = None,
    landmarks: int = 256,
    steps: int = 5,
) -> Float[Array, "*image labels"]:
    """Clean up a classifier's probabilities, so that pixels of like colour agree even when far apart.

    It approximates the fully connected CRF of Krähenbühl and Koltun by a few steps of mean field. Unlike the
    rest of dalcrf it has no certificate, and no tolerance. It works under `jit`, `vmap` and `grad`, with
    derivatives in the probabilities, the image and the four numbers below.

    Args:
        probabilities: [height, width, labels], as for `refine`, or [depth, height, width, labels] with three
            spacings. A probability of 0 stays 0.
        image: The image or volume, of the same shape. Neither its scale nor a fill value matters.
        strength: What a label gains, in log-probability, if all pixels of like colour within reach have it.
        reach: How far pixels hear each other, as a share of the image's longest side.
        colour: How far their colours may differ, in standard deviations of the image's.
        smoothness: What a label gains if all pixels within two of this one have it, whatever their colour.
        spacing: The distance between neighbours along each axis, in any one unit. Three make it a volume.
            Along a coarser axis, `reach` and `smoothness` span fewer pixels.
        alpha: Whether a second or fourth band of the image is alpha, and is ignored. Needed if it varies.
        landmarks: The points of colour and position through which pixels talk. The time grows with them,
            and a shorter `reach` needs more.
        steps: Of mean field.

    Returns:
        New probabilities, which are overconfident. Their `argmax(-1)` is the cleaned segmentation.

    Example:
        >>> doubtful = [[[0.9, 0.1], [0.1, 0.9], [0.9, 0.1], [0.55, 0.45]]]
        >>> refine_dense(doubtful, [[0.0, 1.0, 0.0, 1.0]], reach=2, smoothness=0).argmax(-1).tolist()
        [[0, 1, 0, 1]]
    """
    checks = Checks()
    spacing = as_floats(spacing, "spacing")
    if spacing.shape not in ((2,), (3,)):
        raise ValueError(f"spacing must be two numbers for an image or three for a volume, not {spacing}.")
    checks.refuse(
        ~((spacing > 0) & (spacing < np.inf)),
        lambda _: f"spacing must be finite and positive, not {spacing}.",
    )
    logs, colours = _logs_and_colours(checks, probabilities, image, alpha, axes=len(spacing))
    shape = logs.shape
    landmarks = as_count(landmarks, "landmarks", 1)
    if len(spacing) == 3 and len(logs) == 1:
        logs = logs[0]
        colours = colours[0]
        spacing = spacing[1:]
    kernels = Kernels(
        strength=checks.number(strength, "strength", logs.dtype, zero=True),
        reach=checks.number(reach, "reach", logs.dtype),
        colour=checks.number(colour, "colour", logs.dtype),
        smoothness=checks.number(smoothness, "smoothness", logs.dtype, zero=True),
        spacing=spacing.astype(logs.dtype),
        steps=as_count(steps, "steps", 0),
    )
    marginals = mean_field(nan_unless(checks.valid, logs), colours, kernels, landmarks) if logs.size else logs
    return jax.device_put(marginals.reshape(shape))


def region_graph(
    image: Any, segments: Any, *, features: Any = None, alpha: bool | None = None
) -> RegionGraph:
    """Build a graph with a node per region, and an edge between regions that touch.

    Nodes come in the order of their ids. An edge runs from the upper region to the lower, and has three
    features: 1; the likeness exp(−β‖difference‖²) of the mean colours, as in `dalcrf.grid`; and how
    squarely the first region lies above the second, from 0 (side by side) to 1. To learn that sky lies
    above road with few weights, fit with `pairwise=("symmetric", "symmetric", "antisymmetric")`.

    Args:
        image: [height, width] or [height, width, channels].
        segments: [height, width] region ids, such as those of `skimage.segmentation.slic`. Any integers do.
        features: Maps of shape [rows, columns, d] that cover the image at any resolution, such as a
            network's, to average over each region; they may be traced. Or [regions, d], to use as given.
            The default is 8 numbers: the mean and the standard deviation of red, green and blue, and the
            centre's row and column as shares of the height and width. Other bands give two numbers each.
        alpha: Whether a second or fourth band of the image is alpha, and is ignored. Needed if it varies.

    Returns:
        A `Graph` that also has `segments`, the node of each pixel. Its `node_labels(mask)` is
        `region_labels`, and its `to_image(values)` paints predictions or marginals over the regions.

    Example:
        >>> graph = region_graph([[0.1, 0.1], [0.9, 0.8]], [[7, 7], [3, 5]])
        >>> graph.edges.tolist()
        [[0, 1], [2, 0], [2, 1]]
        >>> graph.to_image(["road", "car", "sky"]).tolist()
        [['sky', 'sky'], ['road', 'car']]
    """
    checks = Checks()
    bands = as_bands(checks, image, alpha)
    rgb = as_colours(bands, alpha=False).astype(np.float64)
    check_finite(checks, rgb, "image")
    segments, regions = _number(segments)
    check_plane(segments, rgb.shape[:2], "segments", ndim=2)
    centres = _pool(np.indices(segments.shape).transpose(1, 2, 0) + 0.5, segments)

    if features is None:
        # Noise and resampling overshoot a little. Values far outside mean another scale.
        if abs(rgb).max() > 4:
            raise ValueError(
                f"image has values from {rgb.min():g} to {rgb.max():g}: scale them to [0, 1], or store as "
                "uint8."
            )
        means = _pool(rgb, segments)
        deviations = _pool((rgb - means[segments]) ** 2, segments) ** 0.5
        features = np.hstack([means, deviations, centres / segments.shape])
    elif not scipy.sparse.issparse(features):
        features = as_floats(features, "features")
    if features.ndim == 3:
        features = _pool(features, segments)
    elif features.ndim != 2 or features.shape[0] != regions:
        raise ValueError(
            f"features must be maps of shape [rows, columns, d], or have a row for each of the {regions} "
            f"regions, but has shape {list(features.shape)}."
        )

    pairs = segments.ravel()[grid_edges(*segments.shape)]
    edges = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]]), axis=0)
    down, right = (centres[edges[:, 1]] - centres[edges[:, 0]]).T
    # The upper region comes first, or the left one if they are level.
    backwards = np.where(down == 0, right, down) < 0
    edges[backwards] = edges[backwards, ::-1]
    above = np.sin(np.arctan2(abs(down), abs(right)))

    # A region that is mostly outliers has no say in the scale of the likeness.
    pixels = np.column_stack(clip_outliers(bands.astype(np.float64)))
    pooled = _pool(pixels.reshape(*segments.shape, -1), segments)
    alike = similarity(pooled[:, :-1], pooled[:, -1] > 0.5, edges)
    edge_features = np.column_stack([np.ones_like(alike), alike, above])
    return RegionGraph._assemble(**vars(Graph(features, edges, edge_features)), segments=segments)


def region_labels(mask: Any, segments: Any, *, void: Any = None) -> Int[np.ndarray, " regions"]:
    """Give each region its commonest label, in the order of `region_graph`'s nodes.

    Args:
        mask: [height, width] integer labels. A palette image gives its indices.
        segments: [height, width] region ids.
        void: A label, or a list of labels, that does not vote. Negative labels, None and NaN never vote.

    Returns:
        The labels, with -1 for a region that is all void. A tie goes to the smaller label.

    Example:
        >>> region_labels([[2, 255, 255, 255]], [[0, 0, 0, 1]], void=255).tolist()
        [2, -1]
    """
    segments, regions = _number(segments)
    return majority(as_label_image(mask, segments.shape, void), segments, regions)


def _number(segments: Any) -> tuple[np.ndarray, int]:
    """Renumber the regions from 0 in the order of their ids, and count them."""
    segments = as_integers(segments, "segments")
    if segments.ndim != 2 or not segments.size:
        raise ValueError(f"segments must have shape [height, width], but has shape {list(segments.shape)}.")
    ids, nodes = np.unique(segments, return_inverse=True)
    return nodes.reshape(segments.shape).astype(np.int32), len(ids)


def _pool(maps: Any, segments: np.ndarray) -> Any:
    """Average [rows, columns, d] maps over each region. A pixel reads the cell that holds its centre."""
    rows, columns = (
        (2 * np.arange(pixels) + 1) * cells // (2 * pixels)
        for pixels, cells in zip(segments.shape, maps.shape, strict=False)
    )
    nodes = segments.ravel()
    cells = (rows[:, None] * maps.shape[1] + columns).ravel()
    areas = np.bincount(nodes)[:, None]
    values = as_rows(maps)
    counts = scipy.sparse.csr_array((np.ones(len(nodes)), (nodes, cells)), (len(areas), len(values))).tocoo()
    if is_traced(maps):
        return jax.ops.segment_sum(counts.data[:, None] * values[counts.col], counts.row, len(areas)) / areas
    return counts @ values / areas


def _logs_and_colours(
    checks: Checks, probabilities: Any, image: Any, alpha: bool | None, axes: int
) -> tuple[Bands, Bands]:
    """Check probabilities and their image. Return their logarithm, which is -inf at 0, and its bands."""
    probabilities = as_floats(probabilities, "probabilities")
    if axes == 2 and probabilities.ndim == 4:
        raise ValueError(
            f"probabilities has shape {list(probabilities.shape)}, but one image needs [height, width, "
            "labels]. For a volume, call refine_dense with three spacings, as in spacing=(1, 1, 1). For a "
            "batch of images, use a loop or jax.vmap."
        )
    colours = as_floats(as_bands(checks, image, alpha, axes=axes), "image")
    shape = colours.shape[:-1]
    if probabilities.shape in (shape, (*shape, 1)):
        raise ValueError(
            f"probabilities has shape {list(probabilities.shape)}, but the image needs "
            f"[{', '.join(map(str, shape))}, ...] with a channel for each of at least two classes. "
            "For a sigmoid's output p, pass np.stack([1 - p, p], axis=-1)."
        )
    check_plane(probabilities, shape, "probabilities", ndim=axes + 1)
    check_finite(checks, colours, "image")
    xp = namespace(probabilities)
    rows = as_rows(probabilities)
    checks.refuse(
        ~((rows >= 0) & (rows < np.inf)).all(1) | ~(rows > 0).any(1),
        lambda pixel: (
            f"probabilities must be finite, not negative and not all 0, but {place(pixel, shape)} has "
            f"{rows[pixel]}. Pass logits through a softmax."
        ),
    )
    possible = probabilities > 0
    return xp.where(possible, xp.log(xp.where(possible, probabilities, 1)), -np.inf), colours
