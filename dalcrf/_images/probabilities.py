"""A classifier's probabilities for the pixels of an image, as scores."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from dalcrf._api.checks import Checks
from dalcrf._data.shapes import Tensor, as_floats, namespace
from dalcrf._images.pixels import Bands, as_bands, check_finite, check_plane, place


def logs_and_colours(
    checks: Checks, probabilities: Any, image: Any, alpha: bool | None, axes: int = 2
) -> tuple[Float[Tensor, "*image labels"], Bands]:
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
    rows = probabilities.reshape(math.prod(shape), probabilities.shape[-1])
    checks.refuse(
        ~((rows >= 0) & (rows < np.inf)).all(axis=1) | ~(rows > 0).any(axis=1),
        lambda pixel: (
            f"probabilities must be finite, not negative and not all 0, but {place(pixel, shape)} has "
            f"{rows[pixel]}. Pass logits through a softmax."
        ),
    )
    possible = probabilities > 0
    return xp.where(possible, xp.log(xp.where(possible, probabilities, 1)), -np.inf), colours
