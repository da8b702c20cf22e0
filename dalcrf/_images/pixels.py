"""Images as arrays."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from dalcrf._api.checks import Checks
from dalcrf._data.missing import as_codes
from dalcrf._data.shapes import Tensor, as_array, as_floats, namespace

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


def as_bands(checks: Checks, image: Any, alpha: bool | None, *, axes: int = 2) -> Shaped[Tensor, "*image n"]:
    """Return the bands of a picture that count, as they are stored."""
    pixels = as_pixels(image, "image", axes=axes, rgba=True)
    if (bands := pixels.shape[-1]) == 0 or (bands > 4 and (alpha or alpha is None)):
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
    return without_alpha(pixels) if alpha or alpha is None else pixels


def three_if_grey(bands: Bands) -> Bands:
    """Make one band three equal ones."""
    return bands[..., [0, 0, 0]] if bands.shape[-1] == 1 else bands


def as_colours(image: Any, alpha: bool | None) -> Bands:
    """Convert a picture to floats on which white is 1. Grey becomes three equal bands."""
    bands = as_bands(Checks(), image, alpha)
    # Python's and JAX's own integers say nothing of a range, so they keep their values.
    ranged = bands.dtype.kind == "u" or (bands.dtype.kind == "i" and bands.dtype.itemsize <= 2)
    return three_if_grey(as_floats(bands, "image") / float(np.iinfo(bands.dtype).max if ranged else 1))


def without_alpha(pixels: Shaped[Tensor, "*image bands"]) -> Shaped[Tensor, "*image fewer"]:
    """Drop a second or fourth band that is the last."""
    return pixels[..., :-1] if pixels.shape[-1] in (2, 4) else pixels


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
        ~namespace(pixels).isfinite(pixels).ravel(),
        lambda entry: f"{name} is not finite at {place(entry // pixels.shape[-1], pixels.shape[:-1])}.",
    )


def place(pixel: int, shape: Shape) -> str:
    """Say where the pixel with a row-major index is."""
    indices = zip(_PLACES[-len(shape) :], np.unravel_index(pixel, shape), strict=True)
    return ", ".join(f"{axis} {index}" for axis, index in indices)
