"""Rotating dense features so that M = Σ a x xᵀ is diagonal for each type.

A rotation changes neither the objective nor ‖w‖. It only lets a diagonal stand in for M, so an inexact one
costs speed and never correctness. On the host it is found in float64.
"""

from collections.abc import Callable

import numpy as np

from dalcrf._data.arrays import Tensor, Weights, as_array, constant, namespace
from dalcrf._data.segments import gram_by, multiply_by, multiply_stacks
from dalcrf._data.sparse import SparseRows
from dalcrf._planning.task import Group, Task

_EIGEN_BUDGET = 1e10  # types · features³ beyond which the plain diagonal of M has to do.


def whiten(task: Task, add_up: Callable[[Tensor], Tensor] = lambda partial: partial) -> Task:
    """Rotate the features that are dense and narrow enough. `add_up` completes M across processes."""

    def rotated(group: Group) -> Group:
        types, width = group.shape[:2]
        if isinstance(group.features, SparseRows) or width < 2 or types * width**3 > _EIGEN_BUDGET:
            return group
        matrices = constant(add_up(gram_by(group.types, group.features, group.weight, types)))
        basis = _eigenbasis(matrices, group.ties)
        return group.replace(features=multiply_by(group.types, group.features, basis), basis=basis)

    if task.regulariser.l1 is not None:  # ‖w‖₁ is about the user's own columns.
        return task
    return task.replace(cliques=tuple(map(rotated, task.cliques)))


def rotate_weights(task: Task, weights: Weights, *, back: bool = False) -> Weights:
    """Express weights in the basis of a whitened task, or bring them back from it."""
    return tuple(
        w if group.basis is None else multiply_stacks(group.basis if back else group.basis.mT, w)
        for w, group in zip(map(as_array, weights), task.cliques, strict=True)
    )


def _eigenbasis(matrices: Tensor, ties: tuple[str, ...]) -> Tensor:
    """Return a rotation per type, which mixes only features that are tied alike."""
    xp = namespace(matrices)
    if len(set(ties)) == 1:
        return xp.linalg.eigh(matrices)[1]
    basis = 0
    for name in sorted(set(ties)):
        members = np.array(ties) == name
        vectors = xp.linalg.eigh(matrices[:, members][:, :, members])[1]
        place = np.cumsum(members) - 1
        basis += vectors[:, place][:, :, place] * np.outer(members, members)
    return basis
