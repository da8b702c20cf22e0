"""The flax layer under `jit`: on padded chains beside plain scans, and on a batch of full-size images."""

import argparse
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
from flax import nnx
from jax import Array, lax

import dalcrf
from experiments.benchmark.clock import (
    Job,
    Row,
    Time,
    Timing,
    figure,
    in_new_process,
    measure,
    peak_bytes,
    row,
    timed,
)

_CHAINS = (32, 50, 9), (32, 128, 23), (64, 256, 45)  # The batch, the padded length and the labels.


def forward_algorithm(table: Array, logits: Array, labels: Array, mask: Array) -> Array:
    """Return minus the log-likelihood of chains that are padded at their ends, as pytorch-crf computes it."""

    def step(totals: Array, turn: tuple[Array, Array]) -> tuple[Array, None]:
        following = jax.nn.logsumexp(totals[:, :, None] + table, axis=1) + turn[0]
        return jnp.where(turn[1][:, None], following, totals), None

    totals = lax.scan(step, logits[:, 0], (logits.swapaxes(0, 1)[1:], mask.T[1:]))[0]
    return jax.nn.logsumexp(totals, axis=1).sum() - true_score(table, logits, labels, mask)


def true_score(table: Array, logits: Array, labels: Array, mask: Array) -> Array:
    on_nodes = jnp.take_along_axis(logits, labels[..., None], 2)[..., 0]
    return (on_nodes * mask).sum() + (table[labels[:, :-1], labels[:, 1:]] * mask[:, 1:]).sum()


def viterbi(table: Array, logits: Array, mask: Array) -> Array:
    """Return the best labels of such chains, with -1 for padding."""

    def step(totals: Array, turn: tuple[Array, Array]) -> tuple[Array, Array]:
        paths, kept = totals[:, :, None] + table, turn[1][:, None]
        pointers = jnp.where(kept, paths.argmax(1), jnp.arange(len(table)))
        return jnp.where(kept, paths.max(1) + turn[0], totals), pointers

    def back(labels: Array, pointers: Array) -> tuple[Array, Array]:
        return jnp.take_along_axis(pointers, labels[:, None], 1)[:, 0], labels

    totals, pointers = lax.scan(step, logits[:, 0], (logits.swapaxes(0, 1)[1:], mask.T[1:]))
    first, rest = lax.scan(back, totals.argmax(1), pointers, reverse=True)
    return jnp.where(mask, jnp.concatenate([first[None], rest]).T, -1)


def chain_job(shape: tuple[int, int, int], method: str, plain: bool) -> Job:
    """Take the loss and its gradient in the logits and the table, or decode. The mask is traced."""
    rng, (batch, length, count) = np.random.default_rng(0), shape
    logits, labels = 3 * rng.normal(size=shape).astype(np.float32), rng.integers(count, size=shape[:2])
    mask = np.arange(length) < rng.integers(length // 4, length + 1, size=(batch, 1))
    start = nnx.initializers.normal(1.0)
    layer = dalcrf.nn.CRF(count, entropy=dalcrf.TreeReweighted(), kernel_init=start, rngs=nnx.Rngs(0))
    definition, state = nnx.split(layer)

    def loss(state: nnx.State, logits: Array, labels: Array, mask: Array) -> Array:
        if plain:
            return forward_algorithm(state.kernel[0, 0], logits, labels, mask)
        return nnx.merge(definition, state).loss(logits, labels, mask=mask)

    def decode(state: nnx.State, logits: Array, _: Array, mask: Array) -> Array:
        if plain:
            return viterbi(state.kernel[0, 0], logits, mask)
        return nnx.merge(definition, state).decode(logits, mask=mask)

    step = jax.jit(jax.value_and_grad(loss, (0, 1)) if method == "loss" else decode)
    arguments = state, *jax.device_put((logits, labels, mask))
    return lambda: jax.device_get(jax.tree.leaves(step(*arguments)))


def chains(options: argparse.Namespace) -> Iterator[Row]:
    """Race the scans that people write by hand."""
    for shape in _CHAINS[:1] if options.quick else _CHAINS:
        for method, against in ("loss", "the forward algorithm"), ("decode", "Viterbi"):
            job, work = partial(chain_job, shape, method), f"{method}, {'×'.join(map(str, shape))}"
            ours, plain = (measure(partial(job, own), options.runs) for own in (False, True))
            error = max(map(lambda a, b: abs(a - b).max() / abs(b).max(), ours.result, plain.result))
            yield row(against, work, ours, plain, f"they differ by {error:.0e}")


def image_batch(shape: tuple[int, int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Draw blobs of labels, and logits that favour them, with noise that varies smoothly and by the pixel."""
    rng, logits, labels = np.random.default_rng(0), np.empty(shape, np.float32), np.empty(shape[:3], np.int32)
    for own, truth in zip(logits, labels, strict=True):
        coarse, fine = (
            np.dstack([scipy.ndimage.zoom(plane, cell, np.float32, order=1) for plane in planes])
            for cell in (64, 8)
            for planes in [rng.normal(size=(shape[3], shape[1] // cell, shape[2] // cell))]
        )
        truth[:], own[:] = coarse.argmax(2), 20 * coarse + 3 * fine + rng.normal(size=shape[1:])
    return logits, labels


def image_step(shape: tuple[int, int, int, int], slots: int) -> tuple[Time, Time, str]:
    """Take one training step's loss and gradient. Time the compiling and the run, and say how it ended."""
    start = nnx.initializers.constant(1.0)
    layer = dalcrf.nn.CRF(shape[3], pairwise="potts", slots=slots, kernel_init=start, rngs=nnx.Rngs(0))
    definition, state = nnx.split(layer)

    def loss(state: nnx.State, logits: Array, labels: Array) -> tuple[Array, tuple[Array, Array]]:
        value, out = nnx.merge(definition, state).loss_with_info(logits, labels)
        return value, (out.converged, out.epochs)

    arguments = state, *jax.device_put(image_batch(shape))
    step, compiling = timed(jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True)).lower(*arguments).compile)
    ((_, (converged, epochs)), _), running = timed(partial(step, *arguments))
    ending = f"{'not ' * (not converged)}converged after {epochs} epochs, in {peak_bytes() / 1e9:.2g} GB"
    return compiling, running, ending


def images(options: argparse.Namespace) -> Iterator[Row]:
    """Train on a batch whose whole tables would take 44 GB."""
    shape = (1, 64, 64, 21) if options.quick else (8, 512, 512, 21)
    runs = [in_new_process(image_step, shape, 16) for _ in range(options.runs)]
    compiling, running, endings = zip(*runs, strict=True)
    note = f"{endings[0]}; {Timing(compiling)} s to compile and {Timing(running)} s to run"
    yield figure("", f"{'×'.join(map(str, shape))}, Potts, 16 slots", note)


PARTS = {"layer_chains": chains, "layer_images": images}
