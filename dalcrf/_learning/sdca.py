"""SDCA with whole examples as cliques, so that A has no rows. With H = 1 / (λ + σM), a block step is

    μ* = the marginals of θ(w);    μ ← μ + t (μ* - μ);    w ← w - t HΨ(μ* - μ)

and each epoch recentres, w ← w - H (λw + Ψ(μ - y)). A block's entropy is kept as a running lower bound, which
is linear in t. So the best t has a closed form, and no step lowers the dual.
"""

import operator
from typing import Any, NamedTuple

import jax

from dalcrf._data.shapes import Count, Scalar, Seed, Weights, divide, namespace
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
_PACE, _RANGE = 0.15, (1 / 30, 4.0)  # σ changes by this power of the imbalance, within this range.
_LOWEST, _HIGHEST = 1e-7, 1e3  # The limits of σγ.


class _Memory(NamedTuple):
    """What a step leaves to the next.

    Attributes:
        errors: Ψ(μ - y), as a running sum.
        proximal: σ.
        balance: σ seeks the value at which the move of w is this share of the blocks' gaps.
        gap: That of the last certificate. One that is higher doubles the balance.
    """

    errors: Weights
    proximal: Scalar
    balance: Scalar
    gap: Scalar


class SDCAState(NamedTuple):
    """Where the solver stands. `blocks` holds each block's `DualBlock`, and its oracle's memory."""

    blocks: Any
    weights: Weights
    memory: _Memory


class ExampleSDCA(Solver[ExampleProblem, SDCAState]):
    """The solver that `IDAL` stands for under the entropies of whole graphs.

    Attributes:
        proximal: The first σ.
    """

    proximal: Scalar | None = None

    def step(self, problem: ExampleProblem, state: SDCAState, seed: Seed) -> SDCAState:
        """Recentre, and step on each block once."""
        errors, proximal, balance, _ = state.memory
        regulariser = problem.regulariser
        xp = namespace(state.weights)
        metric = regulariser.metric(proximal, problem.gram)

        def recentre(weights: Weights, errors: Weights, metric: Weights) -> tuple[Scalar, list[Weights]]:
            return 0 * proximal, [regulariser.smooth_prox(weights, errors, metric)]

        def close(
            centre: Weights, errors: Weights, changes: Weights, metric: Weights
        ) -> tuple[Scalar, list[Weights]]:
            weights = regulariser.shrink(_moved(centre, metric, changes), metric)
            errors = plus(errors, changes)
            force = regulariser.force(weights, errors, metric)
            return inner(force, map(operator.mul, metric, force)) / 2, [weights, errors]

        (centre,) = by_features(recentre, state.weights, errors, metric)[1]

        def block_step(
            examples: Examples, block: tuple[DualBlock, Any], carry: tuple[Weights, Scalar]
        ) -> tuple:
            dual, memory = block
            changes, gaps = carry
            local_centre, local_metric, local_changes = map(examples.touched, (centre, metric, changes))
            weights = regulariser.shrink(_moved(local_centre, local_metric, local_changes), local_metric)
            asked = look(problem, examples, weights, memory)
            move = DualBlock(
                tuple(map(operator.sub, asked.dual.errors, dual.errors)), asked.dual.value - dual.value
            )
            change, slope = problem.add_up((move.moments(examples), move.worth(asked.slopes)))
            curvature = inner(change, map(operator.mul, local_metric, change))
            length = (_DAMPING * divide(slope, curvature, slope > 0)).clip(0, 1).astype(proximal.dtype)
            dual = DualBlock(plus(dual.errors, move.errors, length), dual.value + length * move.value)
            changes = examples.with_touched(changes, plus(local_changes, change, length))
            return (dual, asked.memory), (changes, gaps + slope.clip(0))

        start = jax.tree.map(xp.zeros_like, centre), xp.zeros_like(proximal)
        blocks, (changes, gaps) = update_blocks(problem, block_step, state.blocks, start, seed)
        motion, (weights, errors) = by_features(close, centre, errors, changes, metric)

        # A high σ holds w back from the μ that it should follow, and a low one shortens the steps in μ.
        ratio = divide(balance * gaps, motion, 1.0)
        scaled = proximal * problem.strength * xp.clip(ratio, *_RANGE) ** _PACE
        proximal = (xp.clip(scaled, _LOWEST, _HIGHEST) / problem.strength).astype(proximal.dtype)
        return SDCAState(blocks, weights, state.memory._replace(errors=errors, proximal=proximal))

    def certify(self, problem: ExampleProblem, state: SDCAState) -> Audit:
        return certify_examples(problem, state.blocks, state.weights)

    def review(self, problem: ExampleProblem, state: SDCAState, audit: Audit, steps: Count) -> SDCAState:
        memory = state.memory
        gap = audit.certificate.gap
        xp = namespace(state.weights)
        balance = xp.where(gap > memory.gap, xp.minimum(2 * memory.balance, _BALANCES[1]), memory.balance)
        return state._replace(
            weights=audit.weights, memory=_Memory(audit.errors, memory.proximal, balance, gap)
        )


def start_sdca(problem: ExampleProblem, solver: ExampleSDCA, warm: Weights | None) -> SDCAState:
    """Start from the true labels with w = 0, or from the marginals that earlier weights ask for.

    Nothing else of an earlier fit is kept, since its running bounds need not hold for this problem.
    """
    xp = namespace(problem.gram)
    labels = problem.gram[0].shape[-1]
    zeros = jax.tree.map(lambda gram: xp.zeros(gram.shape, gram.dtype), problem.gram)
    weights = zeros if warm is None else problem.tied(tuple(part + 0 for part in warm))

    def visit(count: Scalar, examples: Examples, _: None) -> tuple:
        memory = examples.oracle.first_memory(labels)
        if warm is None:
            nodes = xp.zeros((len(examples.cliques[0].weight), labels), count.dtype).T
            return count + 1, (DualBlock((nodes, *zeros[1:]), 0 * count), memory)
        asked = look(problem, examples, examples.touched(weights), memory)
        return count + 1, (asked.dual, asked.memory)

    count, blocks = visit_blocks(problem, visit, None, xp.zeros((), zeros[0].dtype))
    proximal = _PROXIMAL / (count * problem.strength) if solver.proximal is None else solver.proximal
    # The first certificate fills in the errors.
    balance = xp.clip(_BALANCE / xp.sqrt(count), *_BALANCES)
    numbers = proximal, balance if problem.regulariser.l1 is None else _UNDER_L1 * balance, xp.inf
    memory = _Memory(jax.tree.map(xp.zeros_like, zeros), *(xp.asarray(x, zeros[0].dtype) for x in numbers))
    return SDCAState(blocks, weights, memory)


def _moved(weights: Weights, metric: Weights, errors: Weights) -> Weights:
    return tuple(map(operator.sub, weights, map(operator.mul, metric, errors)))
