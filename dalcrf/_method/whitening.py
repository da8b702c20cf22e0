"""Rotating dense features so that M = Σ a x xᵀ is diagonal for each type.

A rotation changes neither the objective nor ‖w‖. It only lets a diagonal stand in for M, so an inexact one
costs speed and never correctness. On the host it is found in float64.
"""

import itertools
from collections.abc import Callable

import numpy as np

from dalcrf._data.arrays import as_array, constant, namespace
from dalcrf._data.segments import gram_by, multiply_by, multiply_stacks
from dalcrf._data.shapes import Tensor, Weights
from dalcrf._data.sparse import SparseRows
from dalcrf._method.task import Task

_EIGEN_BUDGET = 1e10  # types · features³ beyond which the plain diagonal of M has to do.


def whiten(task: Task, add_up: Callable[[Tensor], Tensor] = lambda partial: partial) -> Task:
    """Rotate the features that are dense and narrow enough. `add_up` completes M across processes."""
    if task.regulariser.l1 is not None:  # ‖w‖₁ is about the user's own columns.
        return task
    graph = task.graph
    bases = []
    for kind, weight, ties in (("node", task.weight, ("full",)), ("edge", task.edge_weight(), task.ties)):
        features = getattr(graph, f"{kind}_features")
        types = getattr(graph, f"{kind}_types")
        count = getattr(graph, f"num_{kind}_types")
        width = features.shape[1]
        basis = None
        if not isinstance(features, SparseRows) and worth_rotating(count, width):
            basis = eigenbasis(constant(add_up(gram_by(types, features, weight, count))), ties)
            graph = graph.replace(**{f"{kind}_features": multiply_by(types, features, basis)})
        bases.append(basis)
    return task.replace(graph=graph, bases=tuple(bases))


def rotate_weights(task: Task, weights: Weights, *, back: bool = False) -> Weights:
    """Express weights in the basis of a whitened task, or bring them back from it."""
    return tuple(
        own if basis is None else multiply_stacks(basis if back else basis.swapaxes(1, 2), own)
        for own, basis in itertools.zip_longest(map(as_array, weights), task.bases)
    )


def worth_rotating(types: int, width: int) -> bool:
    """Say whether dense features are several, yet few enough to find their eigenvectors."""
    return width > 1 and types * width**3 <= _EIGEN_BUDGET


def eigenbasis(matrices: Tensor, ties: tuple[str, ...]) -> Tensor:
    """Return a rotation per type, which mixes only features that are tied alike."""
    xp = namespace(matrices)
    if len(set(ties)) == 1:
        return xp.linalg.eigh(matrices)[1]
    basis = 0
    for name in sorted(set(ties)):
        members = np.array(ties) == name
        own = xp.linalg.eigh(matrices[:, members][:, :, members])[1]
        place = np.cumsum(members) - 1
        basis += own[:, place][:, :, place] * np.outer(members, members)
    return basis
