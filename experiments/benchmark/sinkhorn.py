"""The gradient through a batch of soft matchings, beside Sinkhorn's iteration with no gradient."""

import argparse
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import dalcrf
from experiments.benchmark.clock import Row, repeated, row, timed

_TOLERANCE = 1e-5  # The default of `infer`: how far a column's sum may be from 1.
_MOST_STEPS = 200_000


@jax.jit
def sinkhorn(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Normalise columns and rows by turns, in logarithms. Return the marginals, and the steps taken."""

    def step(carry: tuple) -> tuple:
        logs, columns, steps = carry
        logs = jax.nn.log_softmax(logs - columns, -1)
        return logs, jnp.log(jnp.exp(logs).sum(-2, keepdims=True) + 1e-30), steps + 1

    def going(carry: tuple) -> jax.Array:
        _, columns, steps = carry
        return (abs(columns).max() > _TOLERANCE) & (steps < _MOST_STEPS)

    logs, _, steps = jax.lax.while_loop(going, step, (scores, jnp.ones_like(scores[:, :1]), 0))
    return jnp.exp(logs), steps


def soft_matchings(options: argparse.Namespace) -> Iterator[Row]:
    """Stop both at the same error in the columns' sums."""
    batch, size = (2, 5) if options.quick else (16, 20)
    noise, weights = np.random.default_rng(2).normal(size=(2, batch, size, size)).astype(np.float32)
    rules = [dalcrf.factors.AllDifferent([np.arange(size)])]

    def output(scores: jax.Array, weights: jax.Array) -> tuple[jax.Array, tuple]:
        out = dalcrf.infer(scores, factors=rules, entropy=dalcrf.Shannon())
        return (weights * out.nodes).sum(), (out.nodes, out.converged)

    gradient = jax.jit(jax.vmap(jax.grad(output, has_aux=True)))
    _, first = timed(partial(gradient, noise, weights))
    timed(partial(sinkhorn, noise))
    for scale in (1, 5, 20):
        (_, (marginals, converged)), ours = repeated(partial(gradient, scale * noise, weights), options.runs)
        (scaled, steps), theirs = repeated(partial(sinkhorn, scale * noise), options.runs)
        note = (
            f"{converged.sum()} converged, after a first call of {first.wall:.2g} s; within "
            f"{abs(marginals - scaled).max():.0e} of Sinkhorn's {int(steps):,} steps"
        )
        yield row("Sinkhorn", f"{batch} matchings of {size}×{size}, scores of {scale}", ours, theirs, note)


PARTS = {"sinkhorn": soft_matchings}
