"""The negative marginal log-likelihood, with A(θ) the maximum of ⟨θ, μ⟩ + h(μ) that `infer` finds:

    P(w) = A(θ) - A(θ, with each node held to its allowed labels) + r(w)

Its loss has the gradient Ψ(μ_free - μ_held). With every label known the second term is linear, and P is
`fit`'s objective. Otherwise P is not convex, and fixing μ_held gives a convex upper bound that touches it at
w. That is `fit`'s problem with soft labels, and the gap is the one of that problem.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from dalcrf._data.shapes import Weights
from dalcrf._likelihood.features import Design
from dalcrf._likelihood.oracles import labelled, make_oracle
from dalcrf._messages.engine import MessageEngine
from dalcrf._method.task import Task
from dalcrf._method.ties import tie
from dalcrf._runtime.engine import Engine
from dalcrf._runtime.threads import side_by_side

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
        self.ties = task.ties
        self.dtype = task.weight.dtype
        self.strength = float(task.entropy.strength)
        # The two terms nearly cancel, so both must give an edge the same mean of its ends' weights.
        task = task.replace(weight=task.weight.astype(np.float64))
        graph = task.graph
        groups = task.groups()
        self.shapes = task.weight_shapes()
        self.regulariser = jax.tree.map(float, task.regulariser)
        self.mass = float(task.weight.sum() + sum(own.weight.sum() for own in groups))
        rotate = task.regulariser.l1 is None  # Exact zeros are those of the user's own columns.
        nodes = graph.node_features, graph.node_types, task.weight, self.shapes[0]
        self.designs = [Design(*nodes, ties=("full",), share=False, rotate=rotate)] + [
            Design(own.features, own.types, own.weight, own.shape, ties=own.ties, share=True, rotate=rotate)
            for own in groups
        ]
        self.offsets = 0.0 if graph.node_offsets is None else graph.node_offsets.astype(np.float64)
        self.allowed = allowed
        self.free = make_oracle(engine, task, self.dtype)
        self.by_messages = allowed is not None and isinstance(engine, MessageEngine)
        self.in_threads = False  # Until the first solve has compiled the program that both use.
        counts = [design.count for design in self.designs]
        self.held = labelled(task, counts) if allowed is None else make_oracle(engine, task, self.dtype)

    def split(self, flat: np.ndarray) -> Weights:
        """View a flat vector in the shapes of the weights."""
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in self.shapes[:-1]]))
        return tuple(map(np.reshape, parts, self.shapes))

    def join(self, weights: Any) -> np.ndarray:
        """Project weights onto their ties, and flatten them."""
        nodes, edges, *factors = weights
        return np.concatenate([nodes, tie(edges, self.ties), *factors], axis=None, dtype=np.float64)

    def at(self, weights: np.ndarray, accuracy: float) -> Point:
        """Evaluate, with a gap of about `accuracy` where inference is not exact."""
        nodes, *groups = map(Design.scores, self.designs, self.split(weights))
        nodes, *groups = (own / self.strength for own in (nodes + self.offsets, *groups))
        tolerance = accuracy / (self.strength * max(self.mass, 1e-30))
        allowed = nodes if self.allowed is None else np.where(self.allowed, nodes, -np.inf)
        solve_free = partial(self.free, [nodes, *groups], tolerance)
        solve_held = partial(self.held, [allowed, *groups], tolerance)
        free, held = side_by_side(solve_free, solve_held) if self.in_threads else (solve_free(), solve_held())
        self.in_threads = self.by_messages

        errors = self.moments(map(np.subtract, free.tables, held.tables))
        value = self.strength * (free.value - held.value + held.gap) + self.regulariser.value(weights)
        rounding = free.rounding + held.rounding + _ROUNDING * (abs(free.value) + abs(held.value))
        gap = self.strength * (free.gap + held.gap)
        rounding = self.strength * rounding + _ROUNDING * value
        return Point(
            weights=weights,
            value=float(value),
            gap=float(gap),
            rounding=float(rounding),
            errors=errors,
            free=free.tables,
            held=held.tables,
            held_value=self.strength * (held.value - held.gap),
        )

    def moments(self, tables: Iterable[np.ndarray]) -> np.ndarray:
        """Apply Ψ to the tables of the nodes and of each group."""
        return self.join([design.moments(own) for design, own in zip(self.designs, tables, strict=True)])

    def preconditioner(self, point: Point) -> Callable[[np.ndarray], np.ndarray]:
        """Return an estimate of the inverse Hessian.

        An entry's variance μ (1 - μ) is about |μ_free - μ_held|, which also vanishes far from every label.
        A shared table holds sums, in which that cancels, so it takes the nodes' mean.
        """
        variances = [np.abs(free - held) for free, held in zip(point.free, point.held, strict=True)]
        for place, design in enumerate(self.designs):
            if design.shared:
                mean = variances[0].sum() / point.free[0].sum()
                variances[place] = mean * (point.free[place] + point.held[place]) / 2
        curvatures = [
            design.moments(own + _LEAST_VARIANCE * free, squared=True) / (2 * self.strength)
            + self.regulariser.strength
            for design, own, free in zip(self.designs, variances, point.free, strict=True)
        ]

        def precondition(gradient: np.ndarray) -> np.ndarray:
            parts = zip(self.designs, self.split(gradient), curvatures, strict=True)
            return self.join([design.precondition(own, curvature) for design, own, curvature in parts])

        return precondition
