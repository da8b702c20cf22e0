"""The functions of `dalcrf.ops`, and the entropies' own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import scipy.special

import dalcrf
from dalcrf import ops
from experiments.benchmark.matrix.cells import EVERY, TRACED, VARIANT, Work
from experiments.benchmark.matrix.inference import on_scores
from experiments.benchmark.matrix.inputs import grid


class Point(NamedTuple):
    """Tables in their simplices, and the rest of what the method's formulas take."""

    nodes: np.ndarray
    tables: np.ndarray
    multipliers: np.ndarray
    graph: dalcrf.Graph
    labels: np.ndarray


def _point(size: str) -> Point:
    given = grid(size)
    nodes = scipy.special.softmax(given.nodes, 1)
    ends = nodes[given.edges]
    return Point(
        nodes=nodes,
        tables=ends[:, 0, :, None] * ends[:, 1, None],
        multipliers=ends,
        graph=dalcrf.Graph(given.nodes, given.edges),
        labels=given.labels,
    )


def _weights(at: Point) -> tuple[np.ndarray, np.ndarray]:
    return at.tables[:1], at.tables[None, :1]


def _on_tables(function: Callable[[np.ndarray], Any], at: Point) -> Any:
    return function(at.tables)


def works() -> Iterator[Work]:
    passed = ("plain pass over the tables",)
    for name, call, against, doors in [
        ("consistency", lambda at: ops.consistency(*at[:2], at.graph.edges), passed, EVERY),
        ("moments", lambda at: ops.moments(at.graph, *at[:2]), passed, EVERY),
        ("moments_adjoint", lambda at: ops.moments_adjoint(at.graph, _weights(at)), passed, EVERY),
        (
            "consistency_adjoint",
            lambda at: ops.consistency_adjoint(at.tables[:, :2], at.graph.edges, len(at.nodes)),
            passed,
            EVERY,
        ),
        ("augmented_dual", lambda at: ops.augmented_dual(at.graph, at.labels, *at[:3]), passed, EVERY),
        (
            "certificate",
            lambda at: ops.certificate(at.graph, at.labels, *at[:3]),
            ("ops.augmented_dual",),
            TRACED,
        ),
        ("project_simplex", lambda at: ops.project_simplex(3 * at.nodes), ("optax's projection",), EVERY),
    ]:
        yield Work(f"ops.{name}", _point, call, against, doors)
    for name in "Gini", "QuadraticTRW", "Shannon", "Shearer":
        for method in "value", "conjugate":
            call = partial(_on_tables, getattr(getattr(dalcrf, name)(), method))
            yield Work(f"{name}.{method}", _point, call, passed, ("eager", "jit"), VARIANT)


def yardsticks() -> Iterator[Work]:
    yield Work(
        "plain pass over the tables", _point, on_scores(lambda _, tables: (tables.sum(1), tables.sum(2)))
    )
    project = jax.vmap(optax.projections.projection_simplex)
    yield Work("optax's projection", _point, on_scores(lambda nodes, _: project(3 * nodes)))
