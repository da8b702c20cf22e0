"""Images as arrays, and the contrast between their parts."""

from typing import Any

import numpy as np
import PIL.Image

from dalcrf._data.arrays import as_array, as_floats, as_integers, is_traced, namespace


def as_pixels(image: Any, name: str) -> Any:
    """Convert to [height, width, channels], keeping the dtype. A colour PIL image becomes RGB."""
    if isinstance(image, PIL.Image.Image) and PIL.Image.getmodebase(image.mode) != "L":
        image = image.convert("RGB")
    pixels = as_array(image)
    if pixels.ndim not in (2, 3):
        raise ValueError(
            f"{name} must have shape [height, width] or [height, width, channels], "
            f"but has shape {list(pixels.shape)}."
        )
    return pixels if pixels.ndim == 3 else pixels[..., None]


def as_rgb(image: Any) -> np.ndarray:
    """Convert to float RGB without alpha. Unsigned integers are scaled to [0, 1]."""
    pixels = as_pixels(image, "image")
    if not 1 <= pixels.shape[2] <= 4:
        raise ValueError(
            f"image must be grey, RGB or RGBA with the channels last, but has shape {list(pixels.shape)}."
        )
    white = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    return as_floats(pixels[..., [0, 1, 2] if pixels.shape[2] > 2 else [0, 0, 0]], "image") / white


def as_label_image(labels: Any, shape: tuple[int, int], void: Any) -> Any:
    """Convert to int32 [height, width], with -1 where the label is negative or in `void`."""
    labels = as_integers(labels, "labels")
    check_plane(labels, shape, "labels", ndim=2)
    xp = namespace(labels)
    return xp.where((labels < 0) | xp.isin(labels, xp.asarray(-1 if void is None else void)), -1, labels)


def check_plane(array: Any, shape: tuple[int, int], name: str, ndim: int) -> None:
    """Raise unless `array` has `ndim` axes, of which the first two are the image's."""
    if array.ndim != ndim or array.shape[:2] != shape:
        wanted = f"[{shape[0]}, {shape[1]}{', ...' * (ndim - 2)}]"
        raise ValueError(f"{name} has shape {list(array.shape)}, but the image needs {wanted}.")


def check_finite(pixels: Any, name: str) -> None:
    """Raise if a pixel holds NaN or an infinity, unless the pixels are traced."""
    if not is_traced(pixels) and not np.isfinite(pixels).all():
        row, column, _ = np.argwhere(~np.isfinite(pixels))[0]
        raise ValueError(f"{name} is not finite at row {row}, column {column}.")


def similarity(colours: Any, edges: Any, live: Any = None) -> Any:
    """Return exp(−β‖difference‖²) along each edge, with β = 1 / (2 mean ‖difference‖²) over live edges."""
    xp = namespace(colours, live)
    live = np.ones(len(edges), bool) if live is None else live
    squares = live * ((colours[edges[:, 0]] - colours[edges[:, 1]]) ** 2).sum(axis=1)
    mean = squares.sum() / xp.maximum(live.sum(), 1).astype(squares.dtype)
    return xp.exp(-squares / (2 * xp.where(mean > 0, mean, 1)))
