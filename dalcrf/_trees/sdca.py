"""SDCA with whole examples as cliques, so that A has no rows. With H = 1 / (λ + σM), a block step is

    μ* = the marginals of θ(w);    μ ← μ + t (μ* - μ);    w ← w - t HΨ(μ* - μ)

and each epoch recentres, w ← w - H (λw + Ψ(μ - y)). A block's entropy is kept as a running lower bound, which
is linear in t. So the best t has a closed form, and no step lowers the dual.
"""

from typing import Any, NamedTuple

import jax

from dalcrf._data.arrays import namespace
from dalcrf._data.shapes import Count, Scalar, Seed, Weights
from dalcrf._kernels.tables import divide
from dalcrf._method.certificate import Audit
from dalcrf._method.ties import tie
from dalcrf._runtime.solver import Solver
from dalcrf._trees.blocks import by_features, update_blocks, visit_blocks
from dalcrf._trees.certificate import certify, errors_of, inner, plus
from dalcrf._trees.expectation import DualBlock, Search, expect, first_search
from dalcrf._trees.problem import Examples, TreeProblem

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


class Iterate(NamedTuple):
    """Where the solver stands. `blocks` holds each block's `DualBlock` and `Search`."""

    blocks: Any
    weights: Weights
    memory: _Memory


class TreeSDCA(Solver[TreeProblem, Iterate]):
    """The solver that `IDAL` stands for under `TreeReweighted`.

    Attributes:
        proximal: The first σ.
    """

    proximal: Scalar | None = None

    def step(self, problem: TreeProblem, state: Iterate, seed: Seed) -> Iterate:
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
            return inner(force, (metric[0] * force[0], metric[1] * force[1])) / 2, [weights, errors]

        (centre,) = by_features(recentre, state.weights, errors, metric)[1]

        def block_step(
            examples: Examples, held: tuple[DualBlock, Search], carry: tuple[Weights, Scalar]
        ) -> tuple:
            dual, search = held
            changes, gaps = carry
            own_metric = examples.own(metric)
            own_changes = examples.own(changes)
            weights = regulariser.shrink(_moved(examples.own(centre), own_metric, own_changes), own_metric)
            found = expect(problem, examples, weights, search)
            move = DualBlock(*(new - old for new, old in zip(found.dual, dual, strict=True)))
            change, slope = problem.add_up((errors_of(examples, move), found.dual_value(move)))
            on_nodes, on_edges = change
            curvature = xp.vdot(on_nodes, own_metric[0] * on_nodes) + (own_metric[1] * on_edges**2).sum()
            length = xp.clip(_DAMPING * divide(slope, curvature, slope > 0), 0, 1).astype(proximal.dtype)
            dual = DualBlock(*(old + length * part for old, part in zip(dual, move, strict=True)))
            changes = examples.with_own(changes, plus(own_changes, change, length))
            return (dual, found.search), (changes, gaps + xp.maximum(slope, 0))

        start = jax.tree.map(xp.zeros_like, centre), xp.zeros_like(proximal)
        held, (changes, gaps) = update_blocks(problem, block_step, state.blocks, start, seed)
        motion, (weights, errors) = by_features(close, centre, errors, changes, metric)

        # A high σ holds w back from the μ that it should follow, and a low one shortens the steps in μ.
        ratio = divide(balance * gaps, motion, 1.0)
        scaled = proximal * problem.strength * xp.clip(ratio, *_RANGE) ** _PACE
        proximal = (xp.clip(scaled, _LOWEST, _HIGHEST) / problem.strength).astype(proximal.dtype)
        return Iterate(held, weights, state.memory._replace(errors=errors, proximal=proximal))

    def certify(self, problem: TreeProblem, state: Iterate) -> Audit:
        return certify(problem, state.blocks, state.weights)

    def review(self, problem: TreeProblem, state: Iterate, audit: Audit, steps: Count) -> Iterate:
        memory = state.memory
        gap = audit.certificate.gap
        xp = namespace(state.weights)
        balance = xp.where(gap > memory.gap, xp.minimum(2 * memory.balance, _BALANCES[1]), memory.balance)
        return state._replace(
            weights=audit.weights, memory=_Memory(audit.errors, memory.proximal, balance, gap)
        )


def start(problem: TreeProblem, solver: TreeSDCA, warm: Weights | None) -> Iterate:
    """Start from the true labels with w = 0, or from the marginals that earlier weights ask for.

    Nothing else of an earlier fit is kept, since its running bounds need not hold for this problem.
    """
    xp = namespace(problem.gram)
    labels = problem.gram[0].shape[-1]
    zeros = jax.tree.map(lambda gram: xp.zeros(gram.shape, gram.dtype), problem.gram)
    weights = zeros if warm is None else (warm[0] + 0, tie(warm[1] + 0, problem.ties))

    def visit(examples: Examples, _: None, count: Scalar) -> tuple[tuple[DualBlock, Search], Scalar]:
        search = first_search(examples, labels)
        if warm is None:
            nodes = xp.zeros((len(examples.weight), labels), zeros[0].dtype)
            return (DualBlock(nodes, zeros[1], nodes.sum()), search), count + 1
        found = expect(problem, examples, examples.own(weights), search)
        return (found.dual, found.search), count + 1

    held, blocks = visit_blocks(problem, visit, None, xp.zeros((), zeros[0].dtype))
    proximal = _PROXIMAL / (blocks * problem.strength) if solver.proximal is None else solver.proximal
    # The first certificate fills in the errors.
    balance = xp.clip(_BALANCE / xp.sqrt(blocks), *_BALANCES)
    numbers = proximal, balance if problem.regulariser.l1 is None else _UNDER_L1 * balance, xp.inf
    memory = _Memory(jax.tree.map(xp.zeros_like, zeros), *(xp.asarray(x, zeros[0].dtype) for x in numbers))
    return Iterate(held, weights, memory)


def _moved(weights: Weights, metric: Weights, errors: Weights) -> Weights:
    return weights[0] - metric[0] * errors[0], weights[1] - metric[1] * errors[1]
