"""Mean field on a CRF that joins every pair of pixels, through a low-rank stand-in for its bilateral filter.

Each pixel belongs softly to landmarks in the space of colour and position. A landmark's belief is the mean of
its pixels' marginals, and the message to a pixel is the mean of its landmarks' beliefs.

The compiled programs see the pixels as one long row, so pictures of any shape and like size share them.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from dalcrf._data.environment import require_memory
from dalcrf._data.shapes import (
    Mask,
    NodeRows,
    Pytree,
    Scalar,
    Tables,
    Tensor,
    as_array,
    constant,
    namespace,
    pad_rows,
    static,
)
from dalcrf._images.contrast import GOLDEN, Pixels, standardised
from dalcrf._images.pixels import Bands, three_if_grey
from dalcrf._kernels.tables import largest, out_of_place, scaled, total, unfused
from dalcrf._planning.task import bucket
from dalcrf._runtime.engine import backend_for

Points = Float[Tensor, "points coordinates"]
Beliefs = Float[Tensor, "landmarks labels"]

_SAMPLE = 16  # The landmarks learn from at least this many pixels each, if the image has them.
_CENTRING = 2  # Steps of soft k-means that move the landmarks.
_BLOCK = 2**18  # Memberships of all the pixels are made this many at a time, and stay in the cache.
_RADIUS = 2  # Of the local blur, in pixels.
_TURNS = {2: [GOLDEN], 3: [0.7548776662466927, 0.5698402909980532]}  # Of sequences with low discrepancy.


class Kernels(Pytree):
    """The settings of `dalcrf.image.refine_dense`."""

    strength: Scalar
    reach: Scalar
    colour: Scalar
    smoothness: Scalar
    spacing: Float[Tensor, " axes"]
    steps: int = static()


class _Row(Pytree):
    """The pixels in row-major order, with `_RADIUS` of padding after each line, which the blur may read.

    Attributes:
        strides: The distance between neighbours along each axis.
        margins: For each axis, a bound on how far the blur reads.
    """

    live: Mask
    strides: Int[Tensor, " axes"]
    margins: tuple[int, ...] = static()


def mean_field(logs: Bands, bands: Bands, kernels: Kernels, landmarks: int) -> Bands:
    """Settle the landmarks' beliefs on a sample of the pixels, tell every pixel, and then smooth locally."""
    *shape, labels = logs.shape
    backend = backend_for(logs, bands, kernels)
    rounded = bucket if backend.bucketed else int
    spaced = shape[0], *(side + _RADIUS for side in shape[1:])
    size = rounded(math.prod(spaced))
    sample = _sample(shape, landmarks)
    count = math.prod(logs[sample].shape[:-1])
    require_memory(
        (size * (10 * labels + 6 * bands.shape[-1] + 20) + 3 * landmarks * rounded(count)) * logs.itemsize,
        f"Refining {'×'.join(f'{side:,}' for side in shape)} pixels with {labels:,} labels and "
        f"{landmarks:,} landmarks",
        "Use a smaller image, or fewer landmarks.",
    )

    def in_row(array: Tensor) -> Tensor:
        widths = [(0, wide - side) for wide, side in zip(spaced, shape, strict=True)]
        return pad_rows(namespace(array).pad(array, [*widths, (0, 0)]).reshape(-1, array.shape[-1]), size)

    points = _embedded(bands, kernels).astype(logs.dtype)
    few = [pad_rows(array[sample].reshape(count, -1), rounded(count)) for array in (points, logs)]
    centres = points[_spread_over(shape, landmarks)]
    live = np.arange(rounded(count)) < count
    centres, beliefs = backend.call(_settle, *few, live, centres, kernels)

    strides = [math.prod(spaced[axis + 1 :]) for axis in range(len(shape))]
    margins = [max(size // 8, 1 << (_RADIUS * stride).bit_length()) for stride in strides[:-1]]
    row = _Row(in_row(np.ones((*shape, 1), bool))[:, 0], np.array(strides, np.int32), (*margins, _RADIUS))
    marginals = backend.call(_smooth, in_row(points), in_row(logs), centres, beliefs, row, kernels)
    return as_array(marginals)[: math.prod(spaced)].reshape(*spaced, labels)[*map(slice, shape)]


def _embedded(bands: Bands, kernels: Kernels) -> Bands:
    """Place each pixel in the space of colour and position, in units of the kernel's widths."""
    xp = namespace(bands, kernels)
    shape = bands.shape[:-1]
    colours: Pixels = three_if_grey(standardised(bands.reshape(math.prod(shape), -1))) / kernels.colour
    sides = np.array(shape, bands.dtype)
    units = kernels.spacing / (sides * kernels.spacing).max() / kernels.reach
    indices = xp.indices(shape, bands.dtype, sparse=True)
    places = xp.broadcast_arrays(*((own - sides[axis] / 2) * units[axis] for axis, own in enumerate(indices)))
    return xp.stack([*colours.T.reshape(-1, *shape), *places], axis=-1)


def _sample(shape: list[int], landmarks: int) -> tuple[slice, ...]:
    """Return the coarsest regular grid that leaves each landmark enough pixels."""
    stride = 1
    spare = math.prod(shape) // (_SAMPLE * landmarks)
    while math.prod(min(stride + 1, side) for side in shape) <= spare:
        stride += 1
    return tuple(slice(min(stride, side) // 2, None, stride) for side in shape)


def _spread_over(shape: list[int], count: int) -> tuple[np.ndarray, ...]:
    """Return the indices of a Fibonacci lattice, which covers any box evenly."""
    turns = np.arange(count) + 0.5
    fractions = turns / count, *(turns * angle % 1 for angle in _TURNS[len(shape)])
    return tuple((own * side).astype(np.int32) for own, side in zip(fractions, shape, strict=True))


def _settle(points: Points, logs: NodeRows, live: Mask, centres: Points, kernels: Kernels) -> tuple:
    """Move the landmarks to a sample of the pixels, and return them with their beliefs."""

    def memberships(centres: Points) -> Float[Tensor, "points landmarks"]:
        powers = _closeness(points, centres)
        return powers * (live / powers.sum(1))[:, None]

    def step(_: int, beliefs: Beliefs) -> Beliefs:
        messages = _product(members, beliefs)
        return _pooled(members, jax.nn.softmax(logs + kernels.strength * messages), otherwise=0)

    centres = lax.fori_loop(0, _CENTRING, lambda _, old: _pooled(memberships(old), points, old), centres)
    members = memberships(centres)
    start = jnp.zeros((len(centres), logs.shape[1]), logs.dtype)
    return centres, lax.fori_loop(0, kernels.steps, step, start)


def _smooth(
    points: Points, logs: NodeRows, centres: Points, beliefs: Beliefs, row: _Row, kernels: Kernels
) -> NodeRows:
    """Add the landmarks' messages, and run mean field between each pixel and those within two of it."""
    counted = jnp.pad(beliefs, [(0, 0), (0, 1)], constant_values=1)

    @jax.checkpoint
    def message(point: Tensor) -> Tensor:
        sums = _product(_closeness(point[None], centres), counted)[0]
        return sums[:-1] / sums[-1]

    def softmax(scores: Tables) -> Tables:
        powers = unfused(jnp.exp(out_of_place(scores) - largest(scores)))
        return scaled(powers, row.live / total(powers))

    def step(_: int, marginals: Tables) -> Tables:
        return softmax(unfused(scores + kernels.smoothness * _blurred(marginals, row, kernels.spacing)))

    messages = lax.map(message, points, batch_size=max(_BLOCK // len(centres), 1))
    scores = unfused((logs + kernels.strength * messages).T)
    return lax.fori_loop(0, kernels.steps, step, softmax(scores)).T


def _closeness(points: Points, centres: Points) -> Float[Tensor, "points landmarks"]:
    """Return exp(−distance²), with each row divided by its largest."""
    exponents = 2 * _product(points, centres.T) - (centres**2).sum(1)
    return jnp.exp(exponents - constant(exponents).max(1, keepdims=True))


def _pooled(members: Float[Tensor, "points landmarks"], rows: Tensor, otherwise: Tensor) -> Tensor:
    """Average rows over each landmark's members. A landmark with next to none gets `otherwise`."""
    trace = 1e-6
    return (_product(rows.T, members).T + trace * otherwise) / (members.sum(0)[:, None] + trace)


def _blurred(planes: Tables, row: _Row, spacing: Tensor) -> Tables:
    """Apply a binomial filter whose deviation is the finest spacing, along every axis."""
    size = planes.shape[1]
    for axis, margin in enumerate(row.margins):  # In this order, the padding that each axis reads is still 0.
        side = (spacing.min() / spacing[axis]) ** 2 / 4
        middle = 1 - 2 * side
        stride = 1 if margin == _RADIUS else row.strides[axis]
        wider = unfused(jnp.pad(planes, [(0, 0), (margin, margin)]))
        planes = sum(
            tap
            * lax.dynamic_slice_in_dim(wider, margin + shift * stride, size, 1, allow_negative_indices=False)
            for distance, tap in enumerate([middle**2 + 2 * side**2, 2 * side * middle, side**2])
            for shift in {distance, -distance}
        )
    return planes


def _product(first: Tensor, second: Tensor) -> Tensor:
    return jnp.matmul(first, second, precision="highest")
