"""Images as arrays, and the contrast between their parts."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from dalcrf._api.checks import Checks
from dalcrf._data.arrays import as_array, as_floats, namespace
from dalcrf._data.missing import as_codes
from dalcrf._data.notices import warn
from dalcrf._data.shapes import EdgeList, Mask, PerClique, Tensor

Shape = tuple[int, ...]
Bands = Float[Tensor, "*image bands"]

_AXES = {2: "height, width", 3: "depth, height, width"}
_PLACES = ("slice", "row", "column")


def as_pixels(image: Any, name: str, *, axes: int = 2, rgba: bool = False) -> Shaped[Tensor, "*image bands"]:
    """Convert to [*image, channels], keeping the dtype. A colour PIL image is RGB, or may stay `rgba`."""
    import PIL.Image  # Here, so that programs with no images start sooner.

    if isinstance(image, PIL.Image.Image) and PIL.Image.getmodebase(image.mode) != "L":
        image = image if rgba and image.mode == "RGBA" else image.convert("RGB")
    pixels = as_array(image)
    if pixels.ndim not in (axes, axes + 1):
        raise ValueError(
            f"{name} must have shape [{_AXES[axes]}] or [{_AXES[axes]}, channels], "
            f"but has shape {list(pixels.shape)}."
        )
    return pixels if pixels.ndim > axes else pixels[..., None]


def as_colours(image: Any, alpha: bool) -> Bands:
    """Convert a picture to floats on which white is 1. Grey becomes three equal bands."""
    pixels = as_pixels(image, "image", rgba=True)
    if pixels.shape[2] == 0 or (alpha and pixels.shape[2] > 4):
        raise ValueError(
            f"image must be grey, RGB or RGBA with the channels last, but has shape {list(pixels.shape)}. "
            "For more bands than four, pass alpha=False."
        )
    # Python's and JAX's own integers say nothing of a range, so they keep their values.
    ranged = pixels.dtype.kind == "u" or (pixels.dtype.kind == "i" and pixels.dtype.itemsize <= 2)
    bands = as_floats(without_alpha(pixels, "image") if alpha else pixels, "image")
    bands = bands / float(np.iinfo(pixels.dtype).max if ranged else 1)
    return bands[..., [0, 0, 0]] if bands.shape[2] == 1 else bands


def without_alpha(pixels: Shaped[Tensor, "*image bands"], name: str) -> Shaped[Tensor, "*image fewer"]:
    """Drop a second or fourth band that is the last, and warn if that loses anything."""
    if pixels.shape[-1] not in (2, 4):
        return pixels
    last = pixels[..., -1].ravel()
    if namespace(last) is np and (last != last[:1]).any():
        warn(
            f"The last of the {pixels.shape[-1]} bands of {name} varies, but is taken for alpha and ignored. "
            "To count it, pass alpha=False. If it is alpha, drop it."
        )
    return pixels[..., :-1]


def as_label_image(labels: Any, shape: Shape, void: Any) -> Int[Tensor, "*image"]:
    """Convert to int32 in the image's shape, with -1 where the label is missing, negative or in `void`."""
    labels = as_codes(labels, "labels", void)
    check_plane(labels, shape, "labels", ndim=len(shape))
    return labels


def check_plane(array: Tensor, shape: Shape, name: str, ndim: int) -> None:
    """Raise unless `array` has `ndim` axes, of which the first are the image's."""
    if array.ndim != ndim or array.shape[: len(shape)] != shape:
        wanted = ", ".join([*map(str, shape), *["..."] * (ndim - len(shape))])
        raise ValueError(f"{name} has shape {list(array.shape)}, but the image needs [{wanted}].")


def check_finite(checks: Checks, pixels: Bands, name: str) -> None:
    """Refuse pixels that hold NaN or an infinity."""
    checks.refuse(
        ~namespace(pixels).isfinite(pixels).all(axis=-1).ravel(),
        lambda pixel: f"{name} is not finite at {place(pixel, pixels.shape[:-1])}.",
    )


def place(pixel: int, shape: Shape) -> str:
    """Say where the pixel with a row-major index is."""
    indices = zip(_PLACES[-len(shape) :], np.unravel_index(pixel, shape), strict=True)
    return ", ".join(f"{axis} {index}" for axis, index in indices)


def similarity(colours: Float[Tensor, "nodes bands"], edges: EdgeList, live: Mask | None = None) -> PerClique:
    """Return exp(−β‖difference‖²) along each edge, with β = 1 / (2 mean ‖difference‖²) over live edges."""
    xp = namespace(colours, live)
    live = np.ones(len(edges), bool) if live is None else live
    # The result has no scale, but its squares would leave float32's range at an extreme one.
    peak = abs(colours).max(initial=0)
    colours = colours / xp.where(peak > 0, peak, 1)
    squares = live * ((colours[edges[:, 0]] - colours[edges[:, 1]]) ** 2).sum(axis=1)
    mean = squares.sum() / xp.maximum(live.sum(), 1).astype(squares.dtype)
    return xp.exp(-squares / (2 * xp.where(mean > 0, mean, 1)))
