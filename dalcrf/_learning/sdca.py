"""SDCA with whole examples as cliques, so that A has no rows. With H = 1 / (λ + σM), a block step is

    μ* = the marginals of θ(w);    μ ← μ + t (μ* - μ);    w ← w - t HΨ(μ* - μ)

and each epoch recentres, w ← w - H (λw + Ψ(μ - y)). A block's entropy is kept as a running lower bound, which
is linear in t. So the best t has a closed form, and no step lowers the dual.
"""

import operator
from functools import partial
from typing import Any, NamedTuple

import jax

from dalcrf._data.arrays import Count, Scalar, Seed, Weights, divide, namespace
from dalcrf._learning.blocks import ExampleProblem, Examples, by_features, update_blocks, visit_blocks
from dalcrf._learning.certificate import DualBlock, certify_examples, inner, look, plus
from dalcrf._method.certificate import Audit
from dalcrf._runtime.driver import Solver

# These change the speed, and never the optimum.
_PROXIMAL = 1.0  # The first σ, times γ and the number of blocks.
_DAMPING = 0.7  # The share of the best step that is taken.
_BALANCE = 0.12  # The first `balance`, times the square root of the number of blocks.
_BALANCES = 0.015, 0.24  # Its limits. A low one is quicker, but can leave w wandering for ever.
_UNDER_L1 = 1 / 3  # The share of it to start from, since weights are slower to find their zeros.
_PACE = 0.15  # σ changes by this power of the imbalance.
_RANGE = 1 / 30, 4.0  # The imbalance is first clipped to this range.
_PROXIMALS = 1e-7, 1e3  # The limits of σγ.


class SDCAState(NamedTuple):
    """Where the solver stands.

    Attributes:
        blocks: Each block's `DualBlock`, and its oracle's memory.
        errors: Ψ(μ - y), as a running sum.
        proximal: σ.
        balance: σ seeks the value at which the move of w is this share of the blocks' gaps.
        gap: The gap of the last certificate. One that is higher doubles the balance.
    """

    blocks: Any
    weights: Weights
    errors: Weights
    proximal: Scalar
    balance: Scalar
    gap: Scalar


class ExampleSDCA(Solver[ExampleProblem, SDCAState]):
    """The solver that `IDAL` stands for under the entropies of whole graphs.

    Attributes:
        proximal: The first σ.
    """

    proximal: Scalar | None = None

    def step(self, problem: ExampleProblem, state: SDCAState, seed: Seed) -> SDCAState:
        """Recentre, and step on each block once."""
        regulariser = problem.regulariser
        xp = namespace(state.weights)
        metric = regulariser.metric(state.proximal, problem.gram)

        def recentre(*arrays: Weights) -> tuple:
            return 0, [regulariser.smooth_prox(*arrays)]

        def close(centre: Weights, errors: Weights, changes: Weights, metric: Weights) -> tuple:
            weights = _moved(problem, centre, metric, changes)
            errors = plus(errors, changes)
            return _square(regulariser.force(weights, errors, metric), metric) / 2, [weights, errors]

        _, (centre,) = by_features(recentre, state.weights, state.errors, metric)
        start = jax.tree.map(xp.zeros_like, (centre, state.proximal))
        blocks, (changes, gaps) = update_blocks(
            problem, partial(_block_step, problem, centre, metric), state.blocks, start, seed
        )
        motion, (weights, errors) = by_features(close, centre, state.errors, changes, metric)

        # A high σ holds w back from the μ that it should follow, and a low one shortens the steps in μ.
        factor = divide(state.balance * gaps, motion, 1.0).clip(*_RANGE) ** _PACE
        proximal = (state.proximal * problem.strength * factor).clip(*_PROXIMALS) / problem.strength
        return state._replace(
            blocks=blocks, weights=weights, errors=errors, proximal=proximal.astype(state.proximal.dtype)
        )

    def certify(self, problem: ExampleProblem, state: SDCAState) -> Audit:
        return certify_examples(problem, state.blocks, state.weights)

    def review(self, problem: ExampleProblem, state: SDCAState, audit: Audit, steps: Count) -> SDCAState:
        gap = audit.certificate.gap
        balance = (
            namespace(gap).where(gap > state.gap, 2 * state.balance, state.balance).clip(max=_BALANCES[1])
        )
        return state._replace(weights=audit.weights, errors=audit.errors, balance=balance, gap=gap)


def start_sdca(problem: ExampleProblem, solver: ExampleSDCA, warm: Weights | None) -> SDCAState:
    """Start from the true labels with w = 0, or from the marginals that earlier weights ask for.

    Nothing else of an earlier fit is kept, since its running bounds need not hold for this problem.
    """
    xp = namespace(problem.gram)
    labels = problem.gram[0].shape[-1]
    zeros = tuple(xp.zeros(gram.shape, gram.dtype) for gram in problem.gram)
    dtype = zeros[0].dtype
    weights = zeros if warm is None else problem.tied(tuple(w + 0 for w in warm))

    def visit(count: Scalar, examples: Examples, _: None) -> tuple:
        memory = examples.oracle.first_memory(labels)
        if warm is None:
            nodes = xp.zeros((len(examples.weights[0]), labels), dtype).T
            return count + 1, (DualBlock((nodes, *zeros[1:]), 0 * count), memory)
        asked = look(problem, examples, examples.touched(weights), memory)
        return count + 1, (asked.dual, asked.memory)

    count, blocks = visit_blocks(problem, visit, None, xp.zeros((), dtype))
    proximal = _PROXIMAL / (count * problem.strength) if solver.proximal is None else solver.proximal
    balance = (_BALANCE / count**0.5).clip(*_BALANCES)
    return SDCAState(
        blocks=blocks,
        weights=weights,
        errors=tuple(map(xp.zeros_like, zeros)),  # The first certificate fills them in.
        proximal=xp.asarray(proximal, dtype),
        balance=balance if problem.regulariser.l1 is None else _UNDER_L1 * balance,
        gap=xp.asarray(xp.inf, dtype),
    )


def _block_step(
    problem: ExampleProblem, centre: Weights, metric: Weights, examples: Examples, block: tuple, carry: tuple
) -> tuple:
    """Move a block's μ towards μ*. The carry is the epoch's change of Ψ(μ - y), and its sum of gaps."""
    dual, memory = block
    all_changes, gaps = carry
    centre, metric, changes = map(examples.touched, (centre, metric, all_changes))
    asked = look(problem, examples, _moved(problem, centre, metric, changes), memory)
    move = DualBlock(tuple(map(operator.sub, asked.dual.errors, dual.errors)), asked.dual.value - dual.value)
    change, slope = problem.add_up((move.moments(examples), asked.worth(move)))
    length = (_DAMPING * divide(slope, _square(change, metric), slope > 0)).clip(0, 1).astype(centre[0].dtype)
    dual = DualBlock(plus(dual.errors, move.errors, length), dual.value + length * move.value)
    all_changes = examples.with_touched(all_changes, plus(changes, change, length))
    return (dual, asked.memory), (all_changes, gaps + slope.clip(0))


def _moved(problem: ExampleProblem, centre: Weights, metric: Weights, changes: Weights) -> Weights:
    """Return w after these changes of Ψ(μ - y)."""
    return problem.regulariser.shrink(
        tuple(map(operator.sub, centre, map(operator.mul, metric, changes))), metric
    )


def _square(vector: Weights, metric: Weights) -> Scalar:
    return inner(vector, map(operator.mul, metric, vector))
