"""Mean field on a CRF that joins every pair of pixels, through a low-rank stand-in for its bilateral filter.

Each pixel belongs softly to landmarks in the space of colour and position. A landmark's belief is the mean of
its pixels' marginals, and the message to a pixel is the mean of its landmarks' beliefs.

The compiled programs see the pixels as one long row, so pictures of any shape and like size share them.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import Scalar, Tensor, as_array, constant, namespace, pad_rows
from dalcrf._data.memory import require_memory
from dalcrf._data.pytree import Pytree, static
from dalcrf._images.pixels import GOLDEN, Bands, Pixels, as_rows, standardised, three_if_grey
from dalcrf._kernels.fusion import out_of_place, unfused
from dalcrf._kernels.tables import largest, scaled, total
from dalcrf._planning.task import bucket
from dalcrf._runtime.engine import backend_for

_SAMPLE = 16  # The landmarks learn from at least this many pixels each, if the image has them.
_CENTRING = 2  # The steps of soft k-means that move the landmarks.
_BLOCK = 2**18  # Memberships of all the pixels are made this many at a time, and stay in the cache.
_RADIUS = 2  # How far the local blur reads, in pixels.
_TRACE = 1e-6  # A landmark whose memberships sum to less than this has next to no members.
_product = partial(jnp.matmul, precision="highest")
_TURNS = {2: [GOLDEN], 3: [0.7548776662466927, 0.5698402909980532]}  # The steps of even sequences.


class Kernels(Pytree):
    """The settings of `dalcrf.image.refine_dense`."""

    strength: Scalar
    reach: Scalar
    colour: Scalar
    smoothness: Scalar
    spacing: Tensor
    steps: int = static()


class _Row(Pytree):
    """The pixels in row-major order, with `_RADIUS` of padding after each line, which the blur may read.

    Attributes:
        live: False for the padding.
        strides: The distance between neighbours along each axis.
        margins: For each axis, a bound on how far the blur reads.
    """

    live: Array
    strides: Tensor
    margins: tuple[int, ...] = static()


def mean_field(logs: Bands, bands: Bands, kernels: Kernels, landmarks: int) -> Bands:
    """Settle the landmarks' beliefs on a sample of the pixels, tell every pixel, and then smooth locally."""
    *shape, labels = logs.shape
    backend = backend_for(logs, bands, kernels)
    rounded = bucket if backend.bucketed else int
    spaced = shape[0], *(side + _RADIUS for side in shape[1:])
    size = rounded(math.prod(spaced))
    sample = _sample(shape, landmarks)
    live = np.ones((*shape, 1), bool)
    sample_size = rounded(live[sample].size)
    require_memory(
        (size * (10 * labels + 6 * bands.shape[-1] + 20) + 3 * landmarks * sample_size) * logs.itemsize,
        f"Refining {'×'.join(f'{side:,}' for side in shape)} pixels with {labels:,} labels and "
        f"{landmarks:,} landmarks",
        "Use a smaller image, or fewer landmarks.",
    )
    points = _embedded(bands, kernels).astype(logs.dtype)
    sampled = [pad_rows(as_rows(image[sample]), sample_size) for image in (points, logs, live)]
    centres, beliefs = backend.call(_settle, *sampled, points[_spread_over(shape, landmarks)], kernels)

    def in_row(image: Bands) -> Pixels:
        widths = [(0, 0), *[(0, _RADIUS)] * (len(shape) - 1), (0, 0)]
        return pad_rows(as_rows(namespace(image).pad(image, widths)), size)

    strides = [math.prod(spaced[axis + 1 :]) for axis in range(len(shape))]
    margins = [max(size // 8, 1 << (_RADIUS * stride).bit_length()) for stride in strides[:-1]]
    row = _Row(live=in_row(live).ravel(), strides=np.array(strides, np.int32), margins=(*margins, _RADIUS))
    marginals = backend.call(_smooth, in_row(points), in_row(logs), centres, beliefs, row, kernels)
    return as_array(marginals)[: math.prod(spaced)].reshape(*spaced, labels)[*map(slice, shape)]


def _embedded(bands: Bands, kernels: Kernels) -> Bands:
    """Place each pixel in the space of colour and position, in units of the kernel's widths."""
    xp = namespace(bands, kernels)
    shape = bands.shape[:-1]
    colours = three_if_grey(standardised(bands)) / kernels.colour
    sides = np.array(shape, bands.dtype)
    units = kernels.spacing / (sides * kernels.spacing).max() / kernels.reach
    # The transpose puts the coordinates on the last axis, where they meet their `sides` and `units`.
    places = (xp.indices(shape, bands.dtype).T - sides / 2) * units
    return xp.stack([*colours.T.reshape(-1, *shape), *places.T], axis=-1)


def _sample(shape: list[int], landmarks: int) -> tuple[slice, ...]:
    """Return the coarsest regular grid that leaves each landmark enough pixels."""
    stride = 1
    spare = math.prod(shape) // (_SAMPLE * landmarks)
    while math.prod(min(stride + 1, side) for side in shape) <= spare:
        stride += 1
    return tuple(slice(min(stride, side) // 2, None, stride) for side in shape)


def _spread_over(shape: list[int], count: int) -> tuple[np.ndarray, ...]:
    """Return the indices of a Fibonacci lattice, which covers any box evenly."""
    fractions = np.outer(np.arange(count) + 0.5, [1 / count, *_TURNS[len(shape)]]) % 1
    return tuple((fractions * shape).astype(np.int32).T)


def _settle(points: Array, logs: Array, live: Array, centres: Array, kernels: Kernels) -> tuple[Array, Array]:
    """Move the landmarks' centres to a sample of the pixels, and return them with their beliefs."""

    def memberships(centres: Array) -> Array:
        powers = _closeness(points, centres)
        return powers * (live / powers.sum(1, keepdims=True))

    def step(_: int, beliefs: Array) -> Array:
        messages = _product(members, beliefs)
        return _pooled(members, jax.nn.softmax(logs + kernels.strength * messages), otherwise=0)

    centres = lax.fori_loop(0, _CENTRING, lambda _, old: _pooled(memberships(old), points, old), centres)
    members = memberships(centres)
    start = jnp.zeros((len(centres), logs.shape[1]), logs.dtype)
    return centres, lax.fori_loop(0, kernels.steps, step, start)


def _smooth(points: Array, logs: Array, centres: Array, beliefs: Array, row: _Row, kernels: Kernels) -> Array:
    """Add the landmarks' messages, and run mean field between each pixel and those within two of it."""
    # A last column of ones makes one product give the messages and their normalisers.
    counted = jnp.pad(beliefs, [(0, 0), (0, 1)], constant_values=1)

    @jax.checkpoint
    def message(point: Array) -> Array:
        sums = _product(_closeness(point, centres), counted)
        return sums[:-1] / sums[-1]

    def softmax(scores: Array) -> Array:
        powers = unfused(jnp.exp(out_of_place(scores) - largest(scores)))
        return scaled(powers, row.live / total(powers))

    def step(_: int, marginals: Array) -> Array:
        return softmax(unfused(scores + kernels.smoothness * _blurred(marginals, row, kernels.spacing)))

    messages = lax.map(message, points, batch_size=max(_BLOCK // len(centres), 1))
    scores = unfused((logs + kernels.strength * messages).T)
    return lax.fori_loop(0, kernels.steps, step, softmax(scores)).T


def _closeness(points: Array, centres: Array) -> Array:
    """Return exp(−distance²) from a point, or from each, to the centres, divided by the point's largest."""
    exponents = 2 * _product(points, centres.T) - (centres**2).sum(1)
    return jnp.exp(exponents - constant(exponents).max(-1, keepdims=True))


def _pooled(members: Array, rows: Array, otherwise: Tensor) -> Array:
    """Average rows over each landmark's members. A landmark with next to none gets `otherwise`."""
    return (_product(rows.T, members).T + _TRACE * otherwise) / (members.sum(0)[:, None] + _TRACE)


def _blurred(planes: Tensor, row: _Row, spacing: Array) -> Array:
    """Apply a binomial filter whose deviation is the finest spacing, along every axis of [labels, pixels]."""
    size = planes.shape[1]
    for axis, margin in enumerate(row.margins):  # In this order, the padding that each axis reads is still 0.
        side = (spacing.min() / spacing[axis]) ** 2 / 4
        middle = 1 - 2 * side
        taps = middle**2 + 2 * side**2, 2 * side * middle, side**2
        stride = 1 if margin == _RADIUS else row.strides[axis]
        wider = unfused(jnp.pad(planes, [(0, 0), (margin, margin)]))
        planes = sum(
            taps[abs(shift)]
            * lax.dynamic_slice_in_dim(wider, margin + shift * stride, size, 1, allow_negative_indices=False)
            for shift in range(-_RADIUS, _RADIUS + 1)
        )
    return planes
