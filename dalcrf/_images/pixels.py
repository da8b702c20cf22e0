"""Images as arrays, and their differences of colour on a scale that a fill value does not move."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from dalcrf._api.checks import Checks
from dalcrf._data.arrays import (
    EdgeList,
    Mask,
    PerClique,
    Tensor,
    as_array,
    as_floats,
    constant,
    namespace,
    surely,
)
from dalcrf._data.missing import as_codes

Shape = tuple[int, ...]
Bands = Float[Tensor, "*image bands"]
Pixels = Float[Tensor, "nodes bands"]

GOLDEN = (5**0.5 - 1) / 2
_SAMPLE = 1024
_GAP = 8.0  # An outlier is this many times as far from the centre as any ordinary value.
_BYTE = 256.0  # Or this many, in a picture with no larger value. So no picture of 8 bits has outliers.


def as_pixels(image: Any, name: str, *, axes: int = 2, rgba: bool = False) -> Bands:
    """Convert to [*image, channels], keeping the dtype. A colour PIL image is RGB, or may stay `rgba`."""
    import PIL.Image  # Imported here, so that programs with no images start sooner.

    if isinstance(image, PIL.Image.Image) and PIL.Image.getmodebase(image.mode) != "L":
        image = image if rgba and image.mode == "RGBA" else image.convert("RGB")
    pixels = as_array(image)
    if pixels.ndim not in (axes, axes + 1):
        sides = "height, width" if axes == 2 else "depth, height, width"
        raise ValueError(
            f"{name} must have shape [{sides}] or [{sides}, channels], but has shape {list(pixels.shape)}."
        )
    return pixels if pixels.ndim > axes else pixels[..., None]


def as_rows(image: Bands) -> Pixels:
    """Merge all axes but the last, which gives a row for each pixel."""
    return image.reshape(math.prod(image.shape[:-1]), image.shape[-1])


def as_bands(checks: Checks, image: Any, alpha: bool | None, *, axes: int = 2) -> Bands:
    """Return the bands of a picture that count, as they are stored."""
    pixels = as_pixels(image, "image", axes=axes, rgba=True)
    bands = pixels.shape[-1]
    drops_alpha = alpha or alpha is None
    if bands == 0 or (bands > 4 and drops_alpha):
        raise ValueError(
            f"image must be grey, RGB or RGBA with the channels last, but has shape {list(pixels.shape)}. "
            "If its last axis holds more bands than four, pass alpha=False. If it is a volume, call "
            "refine_dense with three spacings, or build its graph with dalcrf.volume."
        )
    if alpha is None and bands in (2, 4):
        last = pixels[..., -1].ravel()
        checks.refuse(
            last != last[:1],
            lambda _: (
                f"The last of the {bands} bands of image varies. If it is alpha, pass alpha=True to ignore "
                "it. If it is data, such as infrared or depth, pass alpha=False to count it."
            ),
        )
    return without_alpha(pixels) if drops_alpha else pixels


def three_if_grey(bands: Bands) -> Bands:
    """Make one band three equal ones."""
    return bands[..., [0, 0, 0]] if bands.shape[-1] == 1 else bands


def as_colours(image: Any, alpha: bool | None) -> Bands:
    """Convert a picture to floats on which white is 1. Grey becomes three equal bands."""
    bands = as_bands(Checks(), image, alpha)
    # Python's and JAX's own integers say nothing of a range, so they keep their values.
    ranged = bands.dtype.kind == "u" or (bands.dtype.kind == "i" and bands.dtype.itemsize <= 2)
    return three_if_grey(as_floats(bands, "image") / float(np.iinfo(bands.dtype).max if ranged else 1))


def without_alpha(pixels: Bands) -> Bands:
    """Drop the last band, if it is the second or the fourth."""
    return pixels[..., :-1] if pixels.shape[-1] in (2, 4) else pixels


def as_label_image(labels: Any, shape: Shape, void: Any) -> Tensor:
    """Convert to int32 in the image's shape, with -1 where the label is missing, negative or in `void`."""
    labels = as_codes(labels, "labels", void)
    check_plane(labels, shape, "labels", len(shape))
    return labels


def check_plane(array: Tensor, shape: Shape, name: str, ndim: int) -> None:
    """Raise unless `array` has `ndim` axes, of which the first are the image's."""
    if array.ndim != ndim or array.shape[: len(shape)] != shape:
        wanted = ", ".join([*map(str, shape), *["..."] * (ndim - len(shape))])
        raise ValueError(f"{name} has shape {list(array.shape)}, but the image needs [{wanted}].")


def check_finite(checks: Checks, pixels: Bands, name: str) -> None:
    """Refuse pixels that hold NaN or an infinity."""
    checks.refuse(
        ~namespace(pixels).isfinite(pixels).ravel(),
        lambda entry: f"{name} is not finite at {place(entry // pixels.shape[-1], pixels.shape[:-1])}.",
    )


def place(pixel: int, shape: Shape) -> str:
    """Say where the pixel with a row-major index is."""
    words = "row {}, column {}" if len(shape) == 2 else "slice {}, row {}, column {}"
    return words.format(*np.unravel_index(pixel, shape))


def similarity(colours: Pixels, ordinary: Mask, edges: EdgeList) -> PerClique:
    """Return exp(−β‖difference‖²) along each edge.

    β is 1 / (2 mean ‖difference‖²), with the mean over the edges between `ordinary` pixels.
    """
    first, second = edges.T
    planes = _planes(colours)
    squares = ((planes.take(first, 1) - planes.take(second, 1)) ** 2).sum(0)
    mean = _mean(squares, ordinary[first] & ordinary[second])
    return namespace(mean).exp(-squares / (2 * _positive(mean)))


def standardised(image: Bands) -> Pixels:
    """Centre each band, and divide all by one deviation. Outliers count in neither."""
    pixels, ordinary = clip_outliers(image)
    planes = _planes(pixels)
    planes = planes - _mean(planes, ordinary)[:, None]
    return (planes / _positive(_mean(planes**2, ordinary).mean()) ** 0.5).T


def clip_outliers(image: Bands, live: Mask = np.True_) -> tuple[Pixels, Mask]:
    """Bring gross outliers within reach of the other values, and mark the live pixels that have none.

    Only a wide, empty gap sets values apart, so a long tail stays as it is. Masked pixels become 0, and
    what is not finite stays so. The results and `live` have a row for each pixel.
    """
    pixels = as_rows(image)
    xp = namespace(pixels, live)
    live = live & np.ones(len(pixels), bool)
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
    return xp.where(far, clipped, pixels), live & ~far.any(1)


def _bulk(pixels: Pixels, live: Mask) -> tuple[Tensor, Tensor]:
    """Return each band's median, and how far from it 99% of the values lie, in a sample.

    The lowest and the highest value have no say, since a fill value may cover most of a picture.
    """
    xp = namespace(pixels, live)
    size = len(pixels)
    rows = np.arange(size) if size <= _SAMPLE else (np.arange(_SAMPLE) * GOLDEN % 1 * size).astype(np.int32)
    sample = pixels[rows]
    live = live[rows, None]
    highest = xp.where(live, sample, sample.min()).max(0)
    sample = xp.sort(xp.where(live, sample, highest), 0)
    low = sample == sample[0]
    high = sample == sample[-1]
    # The median of the values between those two. If there are none, it is the one that is nearer to 0.
    lowest_is_far = abs(sample[0]) > abs(sample[-1])
    middle = (len(sample) + low.sum(0) - high.sum(0) - 1 + lowest_is_far) // 2
    centre = xp.take_along_axis(sample, middle[None], 0)
    distances = xp.sort(xp.where(low | high, 0, abs(sample - centre)).ravel())
    return centre, distances[-1 - len(distances) // 100]


def _planes(pixels: Pixels) -> Tensor:
    """Return [bands, pixels], which NumPy sums far sooner. The scale goes, or squares could overflow."""
    return pixels.T.copy() / _positive(abs(constant(pixels)).max(initial=0))


def _mean(values: Tensor, counted: Mask) -> Tensor:
    """Average the `counted` values along the last axis."""
    return (counted * values).sum(-1) / _positive(counted.sum()).astype(values.dtype)


def _positive(divisor: Tensor) -> Tensor:
    """Put 1 in the place of a divisor of 0."""
    return divisor + (divisor == 0)
