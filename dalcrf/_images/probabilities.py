"""A classifier's probabilities for the pixels of an image, as scores."""

from typing import Any

import numpy as np
from jaxtyping import Float

from dalcrf._api.checks import Checks
from dalcrf._data.arrays import as_floats, namespace
from dalcrf._data.shapes import Tensor
from dalcrf._images.pixels import Bands, check_finite, check_plane, place


def as_log_probabilities(
    checks: Checks, probabilities: Any, colours: Bands
) -> Float[Tensor, "height width labels"]:
    """Check probabilities and their image, and take the logarithm, which is -inf at 0."""
    probabilities, shape = as_floats(probabilities, "probabilities"), colours.shape[:2]
    if probabilities.shape in (shape, (*shape, 1)):
        raise ValueError(
            f"probabilities has shape {list(probabilities.shape)}, but the image needs "
            f"[{shape[0]}, {shape[1]}, ...] with a channel for each of at least two classes. "
            "For a sigmoid's output p, stack them with np.dstack([1 - p, p])."
        )
    check_plane(probabilities, shape, "probabilities", ndim=3)
    check_finite(checks, colours, "image")
    xp, rows = namespace(probabilities), probabilities.reshape(shape[0] * shape[1], probabilities.shape[2])
    checks.refuse(
        ~((rows >= 0) & (rows < np.inf)).all(axis=1) | ~(rows > 0).any(axis=1),
        lambda pixel: (
            f"probabilities must be finite, not negative and not all 0, but {place(pixel, shape)} has "
            f"{rows[pixel]}. Pass logits through a softmax."
        ),
    )
    possible = probabilities > 0
    return xp.where(possible, xp.log(xp.where(possible, probabilities, 1)), -np.inf)
