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

from dalcrf._data.arrays import (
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
from dalcrf._learning.oracles import CliqueScores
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
        return examples.features[0].moments(self.errors[0]), *self.errors[1:]


class Look(NamedTuple):
    """What some weights make of a block.

    Attributes:
        dual: What learning keeps of μ*.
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

    def worth(self, dual: DualBlock) -> Scalar:
        """Return ⟨θ, μ - y⟩ + h(μ) at a block's μ, from below."""
        products = map(operator.mul, self.slopes, dual.errors)
        return dual.value + sum(product.sum(dtype=self.loss.dtype) for product in products)


def look(
    problem: ExampleProblem, examples: Examples, weights: Weights, memory: Any, *, refine: bool = True
) -> Look:
    """Ask a block's oracle about the weights that it has `touched`. Its memory may first be refined."""
    strength = problem.strength
    learned, scores = _scores(examples, weights, strength)
    if refine:
        memory = examples.oracle.refine(scores, examples.weights, memory)
    expected = examples.oracle.expect(scores, examples.weights, memory)

    errors = [(expected.gradient[0] - examples.truth(0, learned)).astype(learned.dtype)]
    true_score = 0
    for place, tables in enumerate(scores[1:], 1):
        moments = examples.features[place].moments(expected.gradient[place] - examples.truth(place, tables))
        errors.append(tie(moments, problem.ties[place]))
        # The counts in a shared table of the truth are too inexact for this sum.
        true_score += accurate_sum(examples.weights[place] * examples.at_truth(place, tables))[0]

    slopes = learned, *weights[1:]
    products = [*map(operator.mul, slopes, errors)]
    loss = strength * (expected.value - true_score)
    gap = strength * expected.gap
    rounding = strength * (expected.rounding + 2 * epsilon(scores[1]) * abs(true_score))
    rounding += 2 * epsilon(learned) * sum(abs(product).sum() for product in products)
    value = loss - gap - rounding - sum(product.sum(dtype=loss.dtype) for product in products)
    return Look(
        dual=DualBlock(tuple(errors), value),
        slopes=slopes,
        loss=loss,
        rounding=rounding,
        gap=gap,
        residual=expected.residual,
        memory=memory,
    )


def _scores(examples: Examples, weights: Weights, strength: Scalar) -> tuple[Tables, CliqueScores]:
    """Return the nodes' learned scores, and all scores in units of γ.

    Each node's true label is made to score 0, and each other table's best entry, so that little cancels.
    """
    nodes, *groups = examples.scores(weights)
    learned = nodes - examples.at_truth(0, nodes)
    if (offsets := examples.offsets) is None:
        nodes = learned / strength
    else:
        nodes = scale(learned + (offsets - examples.at_truth(0, offsets)), 1 / strength)
    dtype = nodes.dtype if is_traced(nodes) else np.float64
    return learned, [nodes, *(max_normalise(tables.astype(dtype))[0] / strength for tables in groups)]


def plus(first: Sequence[Tensor], second: Sequence[Tensor], factor: Scalar = None) -> Weights:
    """Return first + second, or first + factor · second."""
    return tuple(map(operator.add, first, second if factor is None else (factor * term for term in second)))


def inner(first: Weights, second: Iterable[Tensor]) -> Scalar:
    """Return the inner product."""
    return sum(map(namespace(first).vdot, first, second))


def certify_examples(problem: ExampleProblem, blocks: Any, weights: Weights) -> Audit:
    """Bring the weights to what the bounds assume, and compute those block by block."""
    weights = problem.agreed(problem.tied(weights))
    xp = namespace(weights)

    def visit(errors: list[Weights], examples: Examples, block: tuple) -> tuple:
        """Add to Ψ(μ - y) and to Ψ(μ* - y), and return the block's terms of some sums and of some maxima."""

        def added(total: Weights, dual: DualBlock) -> Weights:
            return examples.with_touched(total, plus(examples.touched(total), dual.moments(examples)))

        dual, memory = block
        asked = look(problem, examples, examples.touched(weights), memory)
        weight = examples.weights[0]
        kept_gap = asked.loss + asked.rounding - asked.worth(dual)
        # Rounding moves the gap of exact marginals to second order only.
        asked_gap = asked.gap + divide(4 * asked.rounding**2, problem.strength * weight.sum())
        off_truth = 2 * abs(asked.dual.errors[0]).sum()  # At least Σ a · ‖μ* - y‖₁².
        terms = asked.loss, asked.rounding, kept_gap, asked_gap, off_truth, asked.residual, weight.max()
        return [*map(added, errors, (dual, asked.dual))], xp.stack(terms)

    errors, terms = visit_blocks(problem, visit, blocks, jax.tree.map(xp.zeros_like, [weights, weights]))
    terms = xp.asarray(terms).T
    errors, (loss, rounding, kept_gap, asked_gap, off_truth) = problem.add_up((errors, terms[:5].sum(1)))
    residual, heaviest = problem.maximum(terms[5:].max(1))

    noise = weight_noise(problem.raw_gram, weights, heaviest.astype(weights[0].dtype))
    mix, weights_gap = _best_mixture(problem, weights, errors, kept_gap - asked_gap, noise.moments)
    gap = widened(abs((1 - mix) * kept_gap + mix * asked_gap), noise.all_scores / (2 * problem.strength))
    gap += weights_gap
    primal = loss + problem.regulariser.value(weights)
    rounding += (off_truth + problem.group_weight * (off_truth > 0)) ** 0.5 * noise.worst_scores**0.5
    rounding += 4 * epsilon(weights[0]) * abs(primal)
    certificate = Certificate(
        primal=primal + rounding,
        dual=primal - rounding - gap,
        gap=gap,
        residual=residual,
        violation=residual**2,
        inner_gap=kept_gap,
    )
    return Audit(
        jax.tree.map(lambda bound: xp.asarray(bound, weights[0].dtype), certificate), weights, errors[0]
    )


def _best_mixture(
    problem: ExampleProblem, weights: Weights, errors: list[Weights], gain: Scalar, noise: Weights
) -> tuple[Scalar, Scalar]:
    """Return the share of μ* to mix into μ, in which the gap is a parabola, and the regulariser's gap there.

    Args:
        errors: Ψ(μ - y) and Ψ(μ* - y).
        gain: How much smaller the gap's first term is at μ* than at μ.
        noise: The size of the error in each feature's table of Ψ(μ - y), before any cancelling.
    """
    regulariser = problem.regulariser

    def products(weights: Weights, kept: Weights, asked: Weights) -> tuple:
        imbalance = regulariser.imbalance(weights, kept)
        change = plus(regulariser.imbalance(weights, asked), imbalance, -1)
        return namespace(weights).stack([inner(imbalance, change), inner(change, change)]), ()

    def gap(weights: Weights, kept: Weights, asked: Weights, noise: Weights) -> tuple:
        return regulariser.gap(weights, plus(kept, plus(asked, kept, -1), mix), noise), ()

    overlap, square = by_features(products, weights, *errors)[0]
    slope = regulariser.strength * gain - overlap
    mix = divide(slope, square, slope > 0).clip(0, 1).astype(weights[0].dtype)
    # The groups' sums cancel against those of their true labels.
    cancelled = [per_feature(gram) ** 0.5 for gram in problem.raw_gram[1:]]
    noise = noise[0], *plus(noise[1:], cancelled, 2 * epsilon(weights[0]) * problem.group_weight**0.5)
    return mix, by_features(gap, weights, *errors, noise)[0]
