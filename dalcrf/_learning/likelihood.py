"""The negative marginal log-likelihood, with A(θ) the maximum of ⟨θ, μ⟩ + h(μ) that `infer` finds:

    P(w) = A(θ) - A(θ, with each node held to its allowed labels) + r(w)

Its loss has the gradient Ψ(μ_free - μ_held). With every label known the second term is linear, and P is
`fit`'s objective. Otherwise P is not convex, and fixing μ_held gives a convex upper bound that touches it at
w. That is `fit`'s problem with soft labels, and the gap is the one of that problem.
"""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import jax
import numpy as np

from dalcrf._data.arrays import Weights, divide, scale
from dalcrf._learning.blocks import host_blocks
from dalcrf._learning.host_features import HostFeatures, design_matrices
from dalcrf._learning.oracles import ChainOracle, CliqueScores, EngineOracle, Expectation, Oracle
from dalcrf._learning.packing import in_one_block
from dalcrf._messages.engine import MessageEngine
from dalcrf._method.regulariser import tie
from dalcrf._planning.task import Task
from dalcrf._planning.whitening import rotate_weights, whiten
from dalcrf._runtime.engine import HOST, Engine
from dalcrf._runtime.threads import in_threads

_ROUNDING = 16 * np.finfo(np.float64).eps
_LEAST_VARIANCE = 1e-3  # Of each entry of a table, in the estimate of the curvature.


class Point(NamedTuple):
    """The objective at some weights. Arrays in the shape of the weights are flat.

    Attributes:
        value: An upper bound on P, but for `rounding`.
        gap: How far above P that may be.
        errors: Ψ(μ_free - μ_held), inside the ties.
        free: μ_free for each group, times the weights.
        held: μ_held for each group, times the weights.
        held_value: ⟨θ, μ_held⟩ + h(μ_held), from below.
    """

    weights: np.ndarray
    value: float
    gap: float
    rounding: float
    errors: np.ndarray
    free: CliqueScores
    held: CliqueScores
    held_value: float


class Likelihood:
    """P, for a concrete task.

    Args:
        engine: The one that finds A, or None if the examples are chains with one table.
        allowed: [nodes, K], the labels that each node may have had. None takes the task's labels.
    """

    def __init__(self, task: Task, engine: Engine | None, allowed: np.ndarray | None) -> None:
        self.dtype = task.dtype
        self.strength = float(task.entropy.strength)
        self.regulariser = jax.tree.map(float, task.regulariser)
        self.allowed = allowed
        self.shapes = task.weight_shapes
        self.spans = [*starmap(slice, pairwise(accumulate(map(math.prod, self.shapes), initial=0)))]
        # The two terms nearly cancel, so both must give an edge the same mean of its ends' weights.
        self.task = task = task.with_weight(task.weight.astype(np.float64))
        packing = in_one_block(task, Oracle())
        (self.examples,) = host_blocks(task, packing, narrow=False)
        self.clique_weights = self.examples.weights
        self.mass = float(sum(map(np.sum, self.clique_weights)))
        if engine is None:
            self.oracle: Oracle = ChainOracle(_ROUNDING)
            incoming = np.bincount(task.edges[:, 1].clip(0), task.groups[0].weight, task.num_nodes)
            self.clique_weights = task.weight, incoming
        else:
            self.oracle = EngineOracle.of(engine, HOST, task)
        self.truths = [*starmap(self.examples.truth, enumerate(self._scores(np.zeros(task.num_weights))))]
        # The curvature is taken to be diagonal in the whitened features.
        self.whitened = whiten(task)
        matrices = map(design_matrices, self.whitened.cliques, packing.feature_rows)
        self.squares = [*map(HostFeatures, (matrix**2 for (matrix,) in matrices), self.shapes)]
        self.multipliers = None, None
        self.by_messages = isinstance(engine, MessageEngine)

    def split(self, flat: np.ndarray) -> Weights:
        """View a flat vector in the shapes of the weights."""
        return tuple(flat[span].reshape(shape) for span, shape in zip(self.spans, self.shapes, strict=True))

    def join(self, weights: Iterable[np.ndarray]) -> np.ndarray:
        """Project weights onto their ties, and flatten them."""
        return np.concatenate(
            [*map(tie, weights, (group.ties for group in self.task.cliques))], None, dtype=float
        )

    def at(self, weights: np.ndarray, accuracy: float) -> Point:
        """Evaluate, with a gap of about `accuracy` where inference is not exact."""
        free, held = self._expect(self._scores(weights), accuracy / (self.strength * max(self.mass, 1e-30)))
        self.multipliers = free.multipliers, held.multipliers
        value = self.strength * (free.value - held.value + held.gap) + self.regulariser.value(weights)
        rounding = free.rounding + held.rounding + _ROUNDING * (abs(free.value) + abs(held.value))
        return Point(
            weights=weights,
            value=float(value),
            gap=float(self.strength * (free.gap + held.gap)),
            rounding=float(self.strength * rounding + _ROUNDING * value),
            errors=self.moments(map(np.subtract, free.gradient, held.gradient)),
            free=free.gradient,
            held=held.gradient,
            held_value=self.strength * (held.value - held.gap),
        )

    def _scores(self, weights: np.ndarray) -> CliqueScores:
        scores = self.examples.scores(self.split(weights / self.strength))
        if (offsets := self.examples.offsets) is not None:
            scores[0] += scale(offsets.astype(float), 1 / self.strength)
        return scores

    def _expect(self, scores: CliqueScores, tolerance: float) -> list[Expectation]:
        """Find A with the nodes free, and with them held. Each solve starts from its last multipliers."""
        expect = self.oracle.replace(tolerance=tolerance).expect
        free_start, held_start = self.multipliers
        free = partial(expect, scores, self.clique_weights, free_start)
        if self.allowed is None:
            true_score = sum(map(np.vdot, self.truths, scores))
            return [free(), Expectation(value=true_score, gradient=self.truths, rounding=0)]
        nodes = np.where(self.allowed.T, scores[0], -np.inf)
        held = partial(expect, [nodes, *scores[1:]], self.clique_weights, held_start)
        # The first solve compiles the program that both threads use.
        threads = 2 if self.by_messages and free_start is not None else 1
        return in_threads(operator.call, [free, held], threads)

    def moments(self, tables: Iterable[np.ndarray]) -> np.ndarray:
        """Apply Ψ to the tables of the nodes and of each group."""
        return self.join(map(HostFeatures.moments, self.examples.features, tables))

    def preconditioner(self, point: Point) -> Callable[[np.ndarray], np.ndarray]:
        """Return an estimate of the inverse Hessian.

        An entry's variance μ (1 - μ) is about |μ_free - μ_held|, which also vanishes far from every label.
        A shared table holds sums, in which that cancels, so it takes the nodes' mean.
        """
        node_variance = divide(np.abs(point.free[0] - point.held[0]).sum(), point.free[0].sum())
        curvatures = []
        for squares, free, held in zip(self.squares, point.free, point.held, strict=True):
            variance = node_variance * (free + held) / 2 if free.shape[-1] == 1 else np.abs(free - held)
            curvature = squares.moments(variance + _LEAST_VARIANCE * free) / (2 * self.strength)
            curvatures.append(curvature + self.regulariser.strength)

        def precondition(gradient: np.ndarray) -> np.ndarray:
            rotated = rotate_weights(self.whitened, self.split(gradient))
            return self.join(
                rotate_weights(self.whitened, tuple(map(np.divide, rotated, curvatures)), back=True)
            )

        return precondition
