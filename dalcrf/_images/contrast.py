"""Differences of colour, on a scale that a fill value does not move."""

import numpy as np
from jaxtyping import Float

from dalcrf._data.shapes import EdgeList, Mask, PerClique, Tensor, constant, namespace, surely

Pixels = Float[Tensor, "nodes bands"]

GOLDEN = (5**0.5 - 1) / 2
_SAMPLE = 1024
_GAP = 8.0  # An outlier is this many times as far from the centre as any ordinary value.
_BYTE = 256.0  # Or this many, in a picture with no larger value. So no picture of 8 bits has outliers.


def contrast_features(pixels: Pixels, edges: EdgeList, live: Mask) -> Float[Tensor, "edges 2"]:
    """Return 1 and the likeness of its two pixels for each edge. Masked pixels have no say."""
    alike = similarity(*clip_outliers(pixels, live), edges)
    return namespace(alike).stack([namespace(alike).ones_like(alike), alike], axis=1)


def similarity(colours: Pixels, ordinary: Mask, edges: EdgeList) -> PerClique:
    """Return exp(−β‖difference‖²) along each edge, with β = 1 / (2 mean ‖difference‖²) over ordinary ones."""
    colours = _within_one(colours)
    counted = ordinary[edges[:, 0]] & ordinary[edges[:, 1]]
    squares = ((colours[edges[:, 0]] - colours[edges[:, 1]]) ** 2).sum(axis=1)
    return namespace(squares, counted).exp(-squares / (2 * _positive(_mean(squares, counted))))


def standardised(pixels: Pixels) -> Pixels:
    """Centre each band, and divide all by one deviation. Outliers count in neither."""
    pixels, ordinary = clip_outliers(pixels)
    planes = _within_one(pixels).T.copy()  # NumPy sums long rows far sooner than short ones.
    planes = planes - _mean(planes, ordinary)[:, None]
    return (planes / _positive(_mean(planes**2, ordinary).mean()) ** 0.5).T


def clip_outliers(pixels: Pixels, live: Mask = np.True_) -> tuple[Pixels, Mask]:
    """Bring gross outliers within reach of the other values, and mark the live pixels that have none.

    Only a wide, empty gap sets values apart, so a long tail stays as it is. Masked pixels become 0, and
    what is not finite stays so.
    """
    xp = namespace(pixels, live)
    live = namespace(live).broadcast_to(live, len(pixels))
    pixels = pixels if surely(live.all()) else xp.where(live[:, None], pixels, 0)
    if not pixels.size:
        return pixels, live
    with np.errstate(over="ignore", invalid="ignore"):  # Floats are often filled with their largest value.
        values = constant(pixels)
        centre, radius = _bulk(values, live)
        distances = abs(values - centre) * live[:, None]
        gap = xp.where(abs(values).max() < _BYTE, _BYTE, _GAP).astype(pixels.dtype)
        if surely(distances.max() <= gap * radius):
            return pixels, live
        radius = xp.maximum(radius, xp.where(distances > 0, distances, np.inf).min())
        for _ in range(3):
            radius = (distances * (distances <= gap * radius)).max()
        far = (distances > gap * radius) & xp.isfinite(values)
        clipped = centre + xp.sign(values - centre) * _GAP * radius
    return xp.where(far, clipped, pixels), live & ~far.any(axis=1)


def _bulk(pixels: Pixels, live: Mask) -> tuple[Tensor, Tensor]:
    """Return each band's median, and how far from it 99% of the values lie, in a sample.

    The lowest and the highest value have no say, since a fill value may cover most of a picture.
    """
    xp = namespace(pixels, live)
    size = len(pixels)
    rows = np.arange(size) if size <= _SAMPLE else (np.arange(_SAMPLE) * GOLDEN % 1 * size).astype(np.int32)
    sample = pixels[rows]
    live = live[rows, None]
    highest = xp.where(live, sample, sample.min()).max(axis=0)
    sample = xp.sort(xp.where(live, sample, highest), axis=0)
    low = sample == sample[0]
    high = sample == sample[-1]
    # The median of the values between those two. If there are none, it is the one that is nearer to 0.
    lowest_is_far = abs(sample[0]) > abs(sample[-1])
    middle = (len(sample) + low.sum(axis=0) - high.sum(axis=0) - 1 + lowest_is_far) // 2
    centre = xp.take_along_axis(sample, middle[None], axis=0)
    distances = xp.sort(xp.where(low | high, 0, abs(sample - centre)).ravel())
    return centre, distances[-1 - len(distances) // 100]


def _within_one(values: Tensor) -> Tensor:
    """Remove the scale, since squares would leave float32's range at an extreme one."""
    return values / _positive(abs(constant(values)).max(initial=0))


def _mean(values: Tensor, counted: Mask) -> Tensor:
    return (counted * values).sum(axis=-1) / _positive(counted.sum()).astype(values.dtype)


def _positive(divisor: Tensor) -> Tensor:
    return namespace(divisor).where(divisor > 0, divisor, 1)
