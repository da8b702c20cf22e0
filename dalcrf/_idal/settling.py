"""Going on with a solve until its support has settled, before its tables are differentiated.

Under an entropy with exact zeros, the derivative jumps wherever an entry enters or leaves the support. A gap
of 1e-5 still leaves some entries on the wrong side, and each of them changes the derivative by percents.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.shapes import Count, Flag, Scalar
from dalcrf._idal.solver import IDAL, BlockIDAL
from dalcrf._kernels.blocks import scramble
from dalcrf._kernels.ends import node_rows
from dalcrf._kernels.sweeps import take
from dalcrf._method.consistency import consistency
from dalcrf._method.problem import Problem, State
from dalcrf._method.roundoff import epsilon
from dalcrf._runtime.driver import CHUNK

_ROUNDINGS, _STILL = 8, 1e-9  # Tables are at rest within so many roundings, or in float64 within the second.
_PATIENCE = 100  # The epochs in which their unrest must halve, or else it is taken for rounding.


class _Progress(NamedTuple):
    """A solve that is settling. `least_unrest` is its unrest when that last halved, at `halved_at` epochs."""

    state: State
    epochs: Count
    unrest: Scalar
    least_unrest: Scalar
    halved_at: Count


def settled(problem: Problem, state: State, max_epochs: Count) -> State:
    """Step on a problem of one block until the tables neither move nor disagree."""
    if problem.entropy._entropic:  # Its tables have no zeros, and their derivative is continuous.
        return state
    solver = BlockIDAL(IDAL())
    at_rest = max(_ROUNDINGS * epsilon(state.nodes), _STILL)

    def step(epoch: Count, state: State) -> State:
        return solver.step(problem, state, scramble(jnp.stack([epoch, ~epoch])))

    def chunk(now: _Progress) -> _Progress:
        state = now.state
        epochs = now.epochs + CHUNK
        if problem.has_weights:
            state = solver.review(problem, state, solver.certify(problem, state), now.epochs)
        state = lax.fori_loop(now.epochs, epochs, step, state)
        unrest = _unrest(problem, now.state, state)
        halved = unrest < now.least_unrest / 2
        return _Progress(
            state=state,
            epochs=epochs,
            unrest=unrest,
            least_unrest=jnp.where(halved, unrest, now.least_unrest),
            halved_at=jnp.where(halved, epochs, now.halved_at),
        )

    def going(now: _Progress) -> Flag:
        patient = now.epochs - now.halved_at < jnp.maximum(_PATIENCE, now.halved_at)
        return (now.unrest > at_rest) & patient & (now.epochs < max_epochs)

    unknown = jnp.full((), jnp.inf, state.nodes.dtype)
    zero = np.int32(0)
    start = _Progress(solver.init(problem, state), zero, unknown, unknown, zero)
    return lax.while_loop(going, chunk, start).state.replace(memory=None)


def _unrest(problem: Problem, before: State, after: State) -> Scalar:
    """Return the most that a node's marginal has moved, or that a clique disagrees with its nodes."""
    rows = node_rows(after.nodes)
    sides = take((problem.groups, after.groups), 0)
    violations = [consistency(group, rows, tables) for group, (tables, _) in zip(*sides, strict=True)]
    moved = jnp.where(problem.nodes.weight[:, None] > 0, after.nodes - before.nodes, 0)
    return jnp.stack(jax.tree.map(lambda part: jnp.abs(part).max(), [moved, *violations])).max()
