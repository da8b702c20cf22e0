"""Mean field on a CRF that joins every pair of pixels, through a low-rank stand-in for its bilateral filter.

Each pixel belongs softly to landmarks in the space of colour and position. A landmark believes the mean of
its pixels' probabilities, and a pixel hears the mean of its landmarks' beliefs.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from dalcrf._data.shapes import Scalar, Tensor
from dalcrf._images.pixels import Bands
from dalcrf._kernels.fusion import unfused
from dalcrf._kernels.tables import largest, total

Planes = Float[Tensor, "height width labels"]
Points = Float[Tensor, "points coordinates"]

_SAMPLE = 16  # The landmarks learn from at least this many pixels each, if the image has them.
_CENTRING = 2  # Steps of soft k-means that move the landmarks.
_BLOCK = 2**18  # Memberships of all the pixels are made this many at a time, and stay in the cache.
_BINOMIAL = (1, 4, 6, 4, 1)  # A Gaussian with a deviation of one pixel.
_GOLDEN = (5**0.5 - 1) / 2


class Kernels(NamedTuple):
    """The settings of `dalcrf.image.refine_dense` that are traced."""

    strength: Scalar
    reach: Scalar
    colour: Scalar
    smoothness: Scalar


def working_entries(pixels: int, labels: int, landmarks: int) -> int:
    """Estimate how many numbers `mean_field` holds at once."""
    return 6 * pixels * labels + 3 * landmarks * min(pixels, 4 * _SAMPLE * landmarks)


@jax.jit(static_argnames=("landmarks", "steps"))
def mean_field(logs: Planes, colours: Bands, kernels: Kernels, *, landmarks: int, steps: int) -> Planes:
    """Settle the landmarks' beliefs on a sample of the pixels, tell every pixel, and then smooth locally."""
    height, width, labels = logs.shape
    points = _embedded(colours, kernels)
    stride = max(1, min(math.isqrt(height * width // (_SAMPLE * landmarks)), height, width))
    sample, own = (
        plane[stride // 2 :: stride, stride // 2 :: stride].reshape(-1, plane.shape[2])
        for plane in (points, logs)
    )

    centres = points[_spread_over(height, width, landmarks)]
    for _ in range(_CENTRING):
        centres = _pooled(_memberships(sample, centres), sample, otherwise=centres)
    members = _memberships(sample, centres)

    def settle(_: int, beliefs: Tensor) -> Tensor:
        heard = _product(members, beliefs)
        return _pooled(members, jax.nn.softmax(own + kernels.strength * heard), otherwise=0)

    beliefs = lax.fori_loop(0, steps, settle, jnp.zeros((landmarks, labels), logs.dtype))
    hear = jax.checkpoint(lambda point: _product(_memberships(point[None], centres), beliefs)[0])
    heard = lax.map(hear, points.reshape(height * width, -1), batch_size=max(_BLOCK // landmarks, 1))
    scores = logs + kernels.strength * heard.reshape(logs.shape)
    return _smoothed(scores.transpose(2, 0, 1), kernels.smoothness, steps).transpose(1, 2, 0)


def _smoothed(scores: Float[Tensor, "labels height width"], smoothness: Scalar, steps: int) -> Tensor:
    """Run mean field between each pixel and those within two of it."""

    def softmax(planes: Tensor) -> Tensor:
        rows = planes.reshape(len(planes), -1)
        powers = unfused(jnp.exp(rows - largest(rows)))
        return (powers / total(powers)).reshape(planes.shape)

    def step(_: int, marginals: Tensor) -> Tensor:
        return softmax(unfused(scores + smoothness * _blurred(unfused(_blurred(marginals, 1)), 2)))

    scores = unfused(scores)
    return lax.fori_loop(0, steps, step, softmax(scores))


def _embedded(colours: Bands, kernels: Kernels) -> Bands:
    """Place each pixel in the space of colour and position, in units of the kernel's widths."""
    colours = colours - colours.mean((0, 1))
    variance = (colours**2).mean()
    colours = colours * lax.rsqrt(jnp.where(variance > 0, variance, 1))
    sides = colours.shape[:2]
    places = (jnp.stack(jnp.indices(sides, colours.dtype), axis=2) / max(sides)) - 0.5
    return jnp.concatenate([colours / kernels.colour, places / kernels.reach], axis=2)


def _spread_over(height: int, width: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of a Fibonacci lattice, which covers any rectangle evenly."""
    turns = np.arange(count) + 0.5
    return (turns / count * height).astype(np.int32), (turns * _GOLDEN % 1 * width).astype(np.int32)


def _memberships(points: Points, centres: Points) -> Float[Tensor, "points landmarks"]:
    """Return the softmax of minus the squared distances."""
    return jax.nn.softmax(2 * _product(points, centres.T) - (centres**2).sum(1))


def _pooled(members: Float[Tensor, "points landmarks"], rows: Tensor, otherwise: Tensor) -> Tensor:
    """Average rows over each landmark's members. A landmark with next to none gets `otherwise`."""
    trace = 1e-6
    return (_product(rows.T, members).T + trace * otherwise) / (members.sum(0)[:, None] + trace)


def _blurred(planes: Tensor, axis: int) -> Tensor:
    wider = unfused(jnp.pad(planes, [(2, 2) if other == axis else (0, 0) for other in range(3)]))
    shifted = (lax.slice_in_dim(wider, i, i + planes.shape[axis], axis=axis) for i in range(len(_BINOMIAL)))
    return sum(tap / sum(_BINOMIAL) * part for tap, part in zip(_BINOMIAL, shifted, strict=True))


def _product(first: Tensor, second: Tensor) -> Tensor:
    return jnp.matmul(first, second, precision="highest")
