"""The negative marginal log-likelihood, with A(θ) the maximum of ⟨θ, μ⟩ + h(μ) that `infer` finds:

    P(w) = A(θ) - A(θ, with each node held to its allowed labels) + r(w)

Its loss has the gradient Ψ(μ_free - μ_held). With every label known the second term is linear, and P is
`fit`'s objective. Otherwise P is not convex, and fixing μ_held gives a convex upper bound that touches it at
w. That is `fit`'s problem with soft labels, and the gap is the one of that problem.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from dalcrf._data.shapes import Weights, divide, scale
from dalcrf._elimination.engine import ExactEngine
from dalcrf._forests.engine import ForestEngine
from dalcrf._learning.blocks import Labelled, host_blocks
from dalcrf._learning.host_features import HostFeatures
from dalcrf._learning.oracles import ChainOracle, EngineOracle, Expectation, Oracle
from dalcrf._learning.packing import in_one_block, lie_in_chains
from dalcrf._messages.engine import MessageEngine
from dalcrf._method.regulariser import tie
from dalcrf._planning.task import Task, are_alike
from dalcrf._planning.whitening import rotate_weights, whiten
from dalcrf._runtime.engine import HOST, Engine
from dalcrf._runtime.host import side_by_side

_ROUNDING = 16 * np.finfo(np.float64).eps
_LEAST_VARIANCE = 1e-3  # Of each entry of a table, in the estimate of the curvature.


class Point(NamedTuple):
    """The objective at some weights. Arrays in the shape of the weights are flat.

    Attributes:
        value: An upper bound on P, but for `rounding`.
        gap: How far above P that may be.
        errors: Ψ(μ_free - μ_held), inside the ties.
        free: μ_free for each group, times the weights.
        held: Likewise.
        held_value: ⟨θ, μ_held⟩ + h(μ_held), from below.
    """

    weights: np.ndarray
    value: float
    gap: float
    rounding: float
    errors: np.ndarray
    free: Sequence[np.ndarray]
    held: Sequence[np.ndarray]
    held_value: float


class Likelihood:
    """P, for a concrete task.

    Args:
        engine: The one that finds A.
        allowed: [nodes, K], the labels that each node may have had. None takes the task's labels.
    """

    def __init__(self, task: Task, engine: Engine, allowed: np.ndarray | None) -> None:
        self.dtype = task.dtype
        self.strength = float(task.entropy.strength)
        self.regulariser = jax.tree.map(float, task.regulariser)
        self.allowed = allowed
        # The two terms nearly cancel, so both must give an edge the same mean of its ends' weights.
        self.task = task = task.with_weight(task.weight.astype(np.float64))
        self.mass = float(sum(group.weight.sum() for group in task.cliques))
        on_chains = (
            isinstance(engine, ForestEngine | ExactEngine) and task.is_pairwise and lie_in_chains(task)
        )
        on_chains = on_chains and are_alike(task.groups[0])
        self.oracle = ChainOracle() if on_chains else EngineOracle.of(engine, HOST, task)
        packing = in_one_block(task, self.oracle if on_chains else Oracle())
        (self.examples,) = host_blocks(task, packing, narrow=False)
        # The curvature is taken to be diagonal in the whitened features.
        self.whitened = whiten(task)
        self.squares = [
            HostFeatures(part.features.matrix**2, part.features.shape)
            for part in host_blocks(self.whitened, packing, narrow=False)[0].cliques
        ]
        self.memories = [self.oracle.first_memory(task.num_labels)] * 2
        self.by_messages = allowed is not None and isinstance(engine, MessageEngine)
        self.in_threads = False  # Until the first solve has compiled the program that both use.

    def split(self, flat: np.ndarray) -> Weights:
        """View a flat vector in the shapes of the weights."""
        shapes = self.task.weight_shapes
        return tuple(map(np.reshape, np.split(flat, np.cumsum([*map(math.prod, shapes[:-1])])), shapes))

    def join(self, weights: Iterable[np.ndarray]) -> np.ndarray:
        """Project weights onto their ties, and flatten them."""
        tied = [tie(part, group.ties) for part, group in zip(weights, self.task.cliques, strict=True)]
        return np.concatenate(tied, axis=None, dtype=np.float64)

    def at(self, weights: np.ndarray, accuracy: float) -> Point:
        """Evaluate, with a gap of about `accuracy` where inference is not exact."""
        examples = self.examples
        nodes, *groups = (
            part.features.times(w)
            for part, w in zip(examples.cliques, self.split(weights / self.strength), strict=True)
        )
        if examples.offsets is not None:
            nodes = nodes + scale(examples.offsets.astype(np.float64), 1 / self.strength)
        tolerance = accuracy / (self.strength * max(self.mass, 1e-30))

        def expect(side: int, nodes: np.ndarray) -> Expectation:
            if (request := self.memories[side]) is not None:
                request = request.replace(tolerance=np.array(tolerance, request.tolerance.dtype))
            expected = self.oracle.expect([nodes, *groups], examples.clique_weights, request)
            self.memories[side] = expected.memory if request is not None else None
            return expected

        def expect_held() -> Expectation:
            if self.allowed is not None:
                return expect(1, np.where(self.allowed.T, nodes, -np.inf))
            truths = [*map(Labelled.truth, examples.cliques, (nodes, *groups))]
            value = sum(
                (truth * scores).sum() for truth, scores in zip(truths, (nodes, *groups), strict=True)
            )
            return Expectation(value=value, gradient=truths, rounding=0)

        expect_free = partial(expect, 0, nodes)
        free, held = (
            side_by_side(expect_free, expect_held) if self.in_threads else (expect_free(), expect_held())
        )
        self.in_threads = self.by_messages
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

    def moments(self, tables: Iterable[np.ndarray]) -> np.ndarray:
        """Apply Ψ to the tables of the nodes and of each group."""
        return self.join(
            part.features.moments(each) for part, each in zip(self.examples.cliques, tables, strict=True)
        )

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
