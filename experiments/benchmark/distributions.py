"""Distributions under `jit`, with gradients: beside the layer's loss, and beside plain scans."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

import dalcrf
from experiments.benchmark.clock import Row, Timing, row, timed
from experiments.benchmark.layer import forward_algorithm, true_score

_CHAINS = (32, 50, 9), (32, 128, 45)  # The batch, the length and the labels.
_SEGMENTS = 32, 128, 10, 20  # The batch, the length, the longest segment and the labels.
_CALLS = 15


def by_turns(losses: dict[str, Callable[..., Array]], *arguments: object, runs: int) -> dict[str, Timing]:
    """Time each loss with its gradient in the first two arguments, once compiled."""
    arguments = jax.device_put(arguments)
    jobs = [partial(jax.jit(jax.value_and_grad(loss, (0, 1))), *arguments) for loss in losses.values()]
    turns = [[timed(job)[1] for job in jobs] for _ in range(1 + _CALLS * runs)]
    return dict(zip(losses, map(Timing, zip(*turns[1:], strict=True)), strict=True))


def by_products(table: Array, logits: Array, labels: Array, mask: Array) -> Array:
    """Return what `forward_algorithm` does, by matrix products with no guard against underflow."""
    peaks = lax.stop_gradient(logits.max(2))
    factors = jnp.exp(logits - peaks[..., None]).swapaxes(0, 1)
    pairs = jnp.exp(table)

    def step(belief: Array, turn: tuple[Array, Array]) -> tuple[Array, Array]:
        factor, live = turn
        following = (belief @ pairs) * factor
        total = following.sum(1)
        return jnp.where(live[:, None], following / total[:, None], belief), jnp.where(live, total, 1)

    last, totals = lax.scan(step, factors[0], (factors[1:], mask.T[1:]))
    log_partition = jnp.log(totals).sum() + jnp.log(last.sum(1)).sum() + (peaks * mask).sum()
    return log_partition - true_score(table, logits, labels, mask)


def chain_losses(length: int, labels: int) -> dict[str, Callable[..., Array]]:
    """Each takes the logits, the table, the true labels, the mask, and a teacher's logits."""
    edges = dalcrf.chain_edges(length)
    layer = dalcrf.nn.CRF(labels, rngs=nnx.Rngs(0))

    def crf(logits: Array, table: Array, mask: Array) -> dalcrf.Distribution:
        return dalcrf.Distribution(logits, table, edges, node_mask=mask)

    def one_loss(logits: Array, table: Array, truth: Array, mask: Array) -> Array:
        return dalcrf.loss(logits, table, edges, truth, node_mask=mask, entropy=dalcrf.Exact())

    def member(logits: Array, table: Array, mask: Array) -> Array:
        return crf(logits, table, mask).log_partition()

    def divergence(logits: Array, table: Array, _: Array, mask: Array, other: Array, *, swap: bool) -> Array:
        student, teacher = crf(logits, table, mask), crf(other, other[0, :labels], mask)
        return (student.kl_divergence(teacher) if swap else teacher.kl_divergence(student)).sum()

    return {
        "the layer's loss": lambda x, table, y, mask, _: layer.loss(x, y, mask=mask, edge_scores=table),
        "a plain scan": lambda x, table, y, mask, _: forward_algorithm(table, x, y, mask),
        "a scan of matrix products": lambda x, table, y, mask, _: by_products(table, x, y, mask),
        "vmap(loss)": lambda x, table, y, mask, _: jax.vmap(one_loss, (0, None, 0, 0))(
            x, table, y, mask
        ).sum(),
        "log_partition": lambda x, table, y, mask, _: member(x, table, mask).sum(),
        "log_partition under vmap": lambda x, table, y, mask, _: jax.vmap(member, (0, None, 0))(
            x, table, mask
        ).sum(),
        "log_prob": lambda x, table, y, mask, _: crf(x, table, mask).log_prob(y).sum(),
        "entropy": lambda x, table, y, mask, _: crf(x, table, mask).entropy().sum(),
        "KL from a teacher": partial(divergence, swap=False),
        "KL to a teacher": partial(divergence, swap=True),
    }


def chains(options: argparse.Namespace) -> Iterator[Row]:
    for shape in [(4, 10, 3)] if options.quick else _CHAINS:
        rng = np.random.default_rng(0)
        batch, length, labels = shape
        logits, other = 3 * rng.normal(size=(2, *shape)).astype(np.float32)
        table = rng.normal(size=(labels, labels)).astype(np.float32)
        truth = rng.integers(labels, size=shape[:2])
        mask = np.arange(length) < rng.integers(length // 4, length + 1, size=(batch, 1))
        times = by_turns(chain_losses(length, labels), logits, table, truth, mask, other, runs=options.runs)
        layer = times.pop("the layer's loss")
        for name, timing in times.items():
            yield row("the layer's loss", f"{name}, {'×'.join(map(str, shape))}", timing, layer)


def plain_segment_loss(segments: Array, transitions: Array, labels: Array, starts: Array) -> Array:
    """Return minus the log-likelihood, by a scan that keeps longest · K² scores at each position."""
    batch, length, longest, count = segments.shape
    extents = np.arange(longest)
    firsts = np.arange(length)[:, None] - extents
    by_end = segments[:, firsts.clip(0), extents].swapaxes(0, 1)

    def step(before: Array, turn: tuple[Array, Array]) -> tuple[Array, None]:
        scores, first = turn
        tables = jnp.where(first[:, None, None] > 0, transitions, 0) + scores[:, :, None]
        ending = jax.nn.logsumexp(before[..., None] + tables, (1, 2))
        return jnp.concatenate([ending[:, None], before[:, :-1]], 1), None

    start = jnp.full((batch, longest, count), -1e30).at[:, 0, 0].set(0)
    log_partition = jax.nn.logsumexp(lax.scan(step, start, (by_end, firsts))[0][:, 0], 1)
    positions = np.arange(length)
    lasts = lax.cummin(jnp.where(jnp.roll(starts, -1, 1), positions, length), 1, reverse=True)
    terms = segments[np.arange(batch)[:, None], positions, lasts - positions, labels]
    terms += transitions[jnp.roll(labels, 1, 1), labels] * (positions > 0)
    return log_partition.sum() - (terms * starts).sum()


def segments(options: argparse.Namespace) -> Iterator[Row]:
    shape = (4, 10, 5, 3) if options.quick else _SEGMENTS
    rng = np.random.default_rng(0)
    scores = rng.normal(size=shape).astype(np.float32)
    transitions = rng.normal(size=shape[-1:] * 2).astype(np.float32)
    truth = dalcrf.SegmentDistribution(scores, transitions).sample(jax.random.key(0))

    def loss(scores: Array, transitions: Array, *labelling: Array) -> Array:
        return -dalcrf.SegmentDistribution(scores, transitions).log_prob(labelling).sum()

    losses = {"ours": loss, "plain": plain_segment_loss}
    ours, plain = (jax.jit(function)(scores, transitions, *truth) for function in losses.values())
    times = by_turns(losses, scores, transitions, *truth, runs=options.runs)
    work = f"the loss of segments, {'×'.join(map(str, shape))}"
    yield row(
        "a plain scan", work, times["ours"], times["plain"], f"they differ by {abs(ours / plain - 1):.0e}"
    )


PARTS = {"distributions": chains, "segments": segments}
