"""Bounds on the optimum under `TreeReweighted`, at any iterate.

The upper bound is the loss at w, from an upward pass. The lower bound is D at the best point between the
solver's μ and the μ* that w asks for. At μ* itself, on a forest, that is P(w) - ‖∇P(w)‖² / 2λ.

    gap = Σ_blocks [loss - ⟨θ, μ - y⟩ - h(μ)] + r(w) + r*(-Ψ(μ - y)) + ⟨w, Ψ(μ - y)⟩
"""

from typing import Any, NamedTuple

import jax

from dalcrf._data.arrays import namespace
from dalcrf._data.shapes import Scalar, Tensor, Weights
from dalcrf._kernels.tables import divide
from dalcrf._method.certificate import Audit, Certificate
from dalcrf._method.roundoff import epsilon, per_feature, weight_noise, widened
from dalcrf._method.ties import tie
from dalcrf._trees.blocks import by_features, visit_blocks
from dalcrf._trees.expectation import DualBlock, Search, expect
from dalcrf._trees.problem import Examples, TreeProblem


class _Sums(NamedTuple):
    """Totals over the blocks.

    Attributes:
        held: Ψ(μ - y), computed afresh.
        asked: Ψ(μ* - y).
        terms: The loss, its rounding, the gap's first term at μ and at μ*, and Σ a · ‖μ* - y‖₁².
        peaks: The largest residual, and the largest weight.
    """

    held: Weights
    asked: Weights
    terms: Tensor
    peaks: Tensor


def errors_of(examples: Examples, dual: DualBlock) -> Weights:
    """Return a block's Ψ(μ - y), in its `own` weights."""
    return examples.nodes.outer_sum(dual.nodes.T, examples.weight), dual.edges


def add_errors(examples: Examples, total: Weights, dual: DualBlock) -> Weights:
    """Add a block's Ψ(μ - y) to `total`, which may be overwritten."""
    return examples.with_own(total, plus(examples.own(total), errors_of(examples, dual)))


def plus(first: Weights, second: Weights, factor: Scalar | int | None = None) -> Weights:
    """Return first + second, or first + factor · second."""
    if factor is None:
        return first[0] + second[0], first[1] + second[1]
    return first[0] + factor * second[0], first[1] + factor * second[1]


def inner(first: Weights, second: Weights) -> Scalar:
    """Return the inner product."""
    return (first[0] * second[0]).sum() + (first[1] * second[1]).sum()


def certify(problem: TreeProblem, blocks: Any, weights: Weights) -> Audit:
    """Bring the weights to what the bounds assume, and compute those block by block."""
    weights = problem.agreed((weights[0], tie(weights[1], problem.ties)))
    xp = namespace(weights)

    def visit(examples: Examples, held: tuple[DualBlock, Search], sums: _Sums) -> tuple[None, _Sums]:
        found = expect(problem, examples, examples.own(weights), held[1])
        gap = found.loss + found.rounding - found.dual_value(held[0])
        off_truth = 2 * (examples.weight * xp.einsum("nk->n", xp.abs(found.dual.nodes))).sum()
        # Rounding moves the gap of exact marginals to second order only.
        asked = found.gap + divide(4 * found.rounding**2, problem.strength * examples.weight.sum())
        return None, _Sums(
            add_errors(examples, sums.held, held[0]),
            add_errors(examples, sums.asked, found.dual),
            sums.terms + xp.stack([found.loss, found.rounding, gap, asked, off_truth]),
            xp.maximum(sums.peaks, xp.stack([found.residual, examples.weight.max()])),
        )

    held, asked = (jax.tree.map(xp.zeros_like, weights) for _ in range(2))
    start = _Sums(held, asked, xp.zeros(5, weights[0].dtype), xp.zeros(2, weights[0].dtype))
    sums = visit_blocks(problem, visit, blocks, start)[1]
    sums = _Sums(*problem.add_up(sums[:3]), problem.maximum(sums.peaks))
    certificate = _bounds(problem, weights, sums)
    return Audit(certificate, weights, sums.held, certificate.gap, certificate.primal)


def _bounds(problem: TreeProblem, weights: Weights, sums: _Sums) -> Certificate:
    xp = namespace(weights)
    regulariser = problem.regulariser
    unit = epsilon(weights[0])
    loss, rounding, held_gap, asked_gap, off_truth = sums.terms
    residual, heaviest = sums.peaks
    noise = weight_noise(problem.raw_gram, weights, heaviest)
    # The edges' sums cancel against those of their true labels.
    cancelled = 2 * unit * xp.sqrt(per_feature(problem.raw_gram[1])) * xp.sqrt(problem.edge_weight)

    def products(weights: Weights, held: Weights, asked: Weights) -> tuple[Tensor, tuple[()]]:
        imbalance = regulariser.imbalance(weights, held)
        change = plus(regulariser.imbalance(weights, asked), imbalance, -1)
        return xp.stack([inner(imbalance, change), inner(change, change)]), ()

    def weights_gap(
        weights: Weights, held: Weights, asked: Weights, noise: Weights
    ) -> tuple[Scalar, tuple[()]]:
        return regulariser.gap(weights, plus(held, plus(asked, held, -1), mix), noise), ()

    overlap, square = by_features(products, weights, sums.held, sums.asked)[0]
    slope = regulariser.strength * (held_gap - asked_gap) - overlap
    mix = xp.clip(divide(slope, square, slope > 0), 0, 1).astype(weights[0].dtype)
    gap = widened(xp.abs((1 - mix) * held_gap + mix * asked_gap), noise.all_scores / (2 * problem.strength))
    gap += by_features(
        weights_gap, weights, sums.held, sums.asked, (noise.moments[0], noise.moments[1] + cancelled)
    )[0]
    upper = loss + regulariser.value(weights)
    rounding += xp.sqrt(off_truth + problem.edge_weight * (off_truth > 0)) * xp.sqrt(
        noise.worst_scores
    ) + 4 * unit * xp.abs(upper)
    found = upper + rounding, upper - rounding - gap, gap, residual, residual**2, held_gap, 0 * gap
    return Certificate(*(xp.asarray(value, weights[0].dtype) for value in found))
