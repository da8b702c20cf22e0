"""What a look at a block of examples finds, and the bounds on the optimum that follow, at any iterate.

The upper bound is the loss at w. The lower bound is D at the best point between the solver's μ and the μ*
that w asks for. At an exact μ* itself, that is P(w) - ‖∇P(w)‖² / 2λ.

    gap = Σ_blocks [loss - ⟨θ, μ - y⟩ - h(μ)] + r(w) + r*(-Ψ(μ - y)) + ⟨w, Ψ(μ - y)⟩
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dalcrf._data.shapes import (
    Scalar,
    Tables,
    Tensor,
    Weights,
    divide,
    is_traced,
    max_normalise,
    namespace,
    scale,
)
from dalcrf._learning.blocks import ExampleProblem, Examples, by_features, visit_blocks
from dalcrf._method.certificate import Audit, Certificate
from dalcrf._method.regulariser import tie
from dalcrf._method.roundoff import accurate_sum, epsilon, per_feature, weight_noise, widened


class DualBlock(NamedTuple):
    """All that learning keeps of a block's μ. Each field is linear or concave in μ, so two can be mixed.

    Attributes:
        errors: The nodes' μ - y times their weights, and then Ψ(μ - y) of each group.
        value: A lower bound on h(μ) + ⟨offsets, μ - y⟩, that allows for rounding.
    """

    errors: tuple[Tensor, ...]
    value: Scalar

    def moments(self, examples: Examples) -> Weights:
        """Return Ψ(μ - y), in the weights that the block has `touched`."""
        return examples.cliques[0].features.moments(self.errors[0]), *self.errors[1:]

    def worth(self, slopes: Sequence[Tensor]) -> Scalar:
        """Return ⟨θ, μ - y⟩ + h(μ) from below, given the `slopes` of a look."""
        return self.value + sum(
            (slope * errors).sum() for slope, errors in zip(slopes, self.errors, strict=True)
        )


class Look(NamedTuple):
    """What some weights make of a block.

    Attributes:
        dual: That of μ*.
        slopes: The derivatives of ⟨w, Ψ(μ - y)⟩ in a `DualBlock`'s errors.
        loss: An upper bound on the block's loss, but for `rounding`.
        gap: How far μ* falls short of that. If it is exact, that is only rounding.
    """

    dual: DualBlock
    slopes: Sequence[Tensor]
    loss: Scalar
    rounding: Scalar
    gap: Scalar
    residual: Scalar
    memory: Any


def look(
    problem: ExampleProblem, examples: Examples, weights: Weights, memory: Any, *, refine: bool = True
) -> Look:
    """Ask a block's oracle about the weights that it has `touched`. Its memory may first be refined."""
    nodes, *groups = examples.cliques
    strength = problem.strength
    learned, scores = _scores(examples, weights, strength)
    if refine:
        memory = examples.oracle.refine(scores, examples.clique_weights, memory)
    expected = examples.oracle.expect(scores, examples.clique_weights, memory)
    errors = [(expected.gradient[0] - nodes.truth(learned)).astype(learned.dtype)]
    true_score = 0
    for place, group in enumerate(groups, 1):
        truth = group.truth(scores[place])
        errors.append(tie(group.features.moments(expected.gradient[place] - truth), problem.ties[place]))
        true_score += accurate_sum((truth * scores[place]).reshape(-1, truth.shape[-1]).sum(0))[0]
    slopes = learned, *weights[1:]
    products = [*map(operator.mul, slopes, errors)]
    loss = strength * (expected.value - true_score)
    gap = strength * expected.gap
    rounding = strength * (expected.rounding + 2 * epsilon(scores[1]) * abs(true_score))
    rounding += 2 * epsilon(learned) * sum(abs(product).sum() for product in products)
    return Look(
        dual=DualBlock(tuple(errors), loss - gap - rounding - sum(product.sum() for product in products)),
        slopes=slopes,
        loss=loss,
        rounding=rounding,
        gap=gap,
        residual=expected.residual,
        memory=memory,
    )


def _scores(examples: Examples, weights: Weights, strength: Scalar) -> tuple[Tables, list[Tables]]:
    """Return the nodes' learned scores, and all scores in units of γ.

    Each node's true label is made to score 0, and each other table's best entry, so that little cancels.
    """
    labels = examples.cliques[0].entries

    def above_truth(scores: Tables) -> Tables:
        return scores - scores[labels, np.arange(len(labels))]

    nodes, *groups = (part.features.times(w) for part, w in zip(examples.cliques, weights, strict=True))
    learned = above_truth(nodes)
    if examples.offsets is None:
        nodes = learned / strength
    else:
        nodes = scale(learned + above_truth(examples.offsets), 1 / strength)
    dtype = nodes.dtype if is_traced(nodes) else np.float64
    return learned, [nodes, *(max_normalise(tables.astype(dtype))[0] / strength for tables in groups)]


def plus(first: Sequence[Tensor], second: Sequence[Tensor], factor: Scalar | int | None = None) -> Weights:
    """Return first + second, or first + factor · second."""
    return tuple(map(operator.add, first, second if factor is None else (factor * part for part in second)))


def inner(first: Weights, second: Iterable[Tensor]) -> Scalar:
    """Return the inner product."""
    return sum(map(namespace(first).vdot, first, second))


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


def certify_examples(problem: ExampleProblem, blocks: Any, weights: Weights) -> Audit:
    """Bring the weights to what the bounds assume, and compute those block by block."""
    weights = problem.agreed(problem.tied(weights))
    xp = namespace(weights)

    def visit(sums: _Sums, examples: Examples, block: tuple[DualBlock, Any]) -> tuple[_Sums, None]:
        def added(total: Weights, dual: DualBlock) -> Weights:
            return examples.with_touched(total, plus(examples.touched(total), dual.moments(examples)))

        held, memory = block
        asked = look(problem, examples, examples.touched(weights), memory)
        weight = examples.cliques[0].weight
        held_gap = asked.loss + asked.rounding - held.worth(asked.slopes)
        # Rounding moves the gap of exact marginals to second order only.
        asked_gap = asked.gap + divide(4 * asked.rounding**2, problem.strength * weight.sum())
        off_truth = 2 * abs(asked.dual.errors[0]).sum()
        sums = _Sums(
            held=added(sums.held, held),
            asked=added(sums.asked, asked.dual),
            terms=sums.terms + xp.stack([asked.loss, asked.rounding, held_gap, asked_gap, off_truth]),
            peaks=xp.maximum(sums.peaks, xp.stack([asked.residual, weight.max()])),
        )
        return sums, None

    held, asked = (jax.tree.map(xp.zeros_like, weights) for _ in range(2))
    start = _Sums(held, asked, xp.zeros(5, weights[0].dtype), xp.zeros(2, weights[0].dtype))
    sums = visit_blocks(problem, visit, blocks, start)[0]
    sums = _Sums(*problem.add_up(sums[:3]), problem.maximum(sums.peaks))
    return Audit(
        jax.tree.map(lambda bound: xp.asarray(bound, weights[0].dtype), _bounds(problem, weights, sums)),
        weights,
        sums.held,
    )


def _bounds(problem: ExampleProblem, weights: Weights, sums: _Sums) -> Certificate:
    regulariser = problem.regulariser
    unit = epsilon(weights[0])
    loss, rounding, held_gap, asked_gap, off_truth = sums.terms
    residual, heaviest = sums.peaks
    noise = weight_noise(problem.raw_gram, weights, heaviest)
    # The groups' sums cancel against those of their true labels.
    cancelled = [
        2 * unit * (per_feature(gram) * problem.group_weight) ** 0.5 for gram in problem.raw_gram[1:]
    ]
    moment_noise = noise.moments[0], *plus(noise.moments[1:], cancelled)

    def products(weights: Weights, held: Weights, asked: Weights) -> tuple[Tensor, tuple[()]]:
        imbalance = regulariser.imbalance(weights, held)
        change = plus(regulariser.imbalance(weights, asked), imbalance, -1)
        return namespace(weights).stack([inner(imbalance, change), inner(change, change)]), ()

    def weights_gap(
        weights: Weights, held: Weights, asked: Weights, noise: Weights
    ) -> tuple[Scalar, tuple[()]]:
        return regulariser.gap(weights, plus(held, plus(asked, held, -1), mix), noise), ()

    # The gap is a parabola in the share of μ* that is mixed into μ.
    overlap, square = by_features(products, weights, sums.held, sums.asked)[0]
    slope = regulariser.strength * (held_gap - asked_gap) - overlap
    mix = divide(slope, square, slope > 0).clip(0, 1).astype(weights[0].dtype)
    gap = widened(abs((1 - mix) * held_gap + mix * asked_gap), noise.all_scores / (2 * problem.strength))
    gap += by_features(weights_gap, weights, sums.held, sums.asked, moment_noise)[0]
    primal = loss + regulariser.value(weights)
    rounding += (off_truth + problem.group_weight * (off_truth > 0)) ** 0.5 * noise.worst_scores**0.5
    rounding += 4 * unit * abs(primal)
    return Certificate(
        primal=primal + rounding,
        dual=primal - rounding - gap,
        gap=gap,
        residual=residual,
        violation=residual**2,
        inner_gap=held_gap,
    )
