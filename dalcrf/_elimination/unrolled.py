"""Elimination of a batch of pieces, one step of their tree after another, in NumPy or in a trace."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import FORBIDDEN, Namespace, Tensor, constant
from dalcrf._elimination.contraction import (
    MEMBERS,
    Scope,
    Tree,
    eliminate,
    log_softmax,
    marginalise,
    sum_to_operands,
)

Tick = Callable[[float], object]
"""Is told the entries of each step, for a progress bar."""


class Eliminated(NamedTuple):
    """What the pass up leaves for the passes back. Entries are in the order of the tree's leaves.

    Attributes:
        values: Each member's log Z, or its best score.
        operands: The two of each step that eliminates a node. A pass for marginals uses them up.
    """

    values: Tensor
    operands: list[tuple[Tensor, Tensor]]
    tree: Tree
    xp: Namespace
    tick: Tick

    def marginals(self) -> Tensor:
        """Return the marginals of all factors, [entries, members]."""
        return self._downward(self.tree.leaves, in_logarithms=False)

    def node_log_marginals(self) -> Tensor:
        """Return the log marginals of the first factors, which are the nodes."""
        return self._downward(len(self.tree.sizes), in_logarithms=True)

    def _downward(self, leaves: int, *, in_logarithms: bool) -> Tensor:
        xp = self.xp
        tree = self.tree
        members = len(self.values)
        certain = 0 if in_logarithms else 1
        tables = {tree.steps[-1].result: xp.full(members, certain, self.values.dtype)}
        for step in reversed(tree.steps):
            marginal = tables.pop(step.result).reshape(1, *step.shape)
            if in_logarithms:
                if step.node is not None:
                    marginal = marginal + log_softmax(xp.add(*self.operands.pop()), (0,))[0]
                pair = sum_to_operands(step, marginal, lambda table, axes: log_softmax(table, axes)[1])
            elif step.node is None:
                pair = sum_to_operands(step, marginal)
            else:  # The operands get no name, so that they are freed before their marginals are reshaped.
                pair = marginalise(xp, step, *self.operands.pop(), marginal)
            for (number, axes, _), table in zip(step.operands, pair, strict=True):
                back = sorted(range(len(axes)), key=axes.__getitem__)
                tables[number] = table.reshape([tree.shapes[number][axis] for axis in axes]).transpose(back)
            self.tick(step.entries * members)
        return xp.concatenate([tables[leaf].reshape(-1, members) for leaf in range(leaves)])

    def backtrack(self, noise: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Choose each node's best rank, given the later nodes'.

        Args:
            noise: [nodes, K, samples, members], which is added first, or None. Gumbel's makes the best rank
                a draw from the softmax.

        Returns:
            The ranks, [nodes, samples, members]. With noise, also how far each rank scored below the best
            without it: arrays that join to [entries of the nodes, samples, members].
        """
        xp = self.xp
        nodes = range(len(self.tree.sizes))
        sizes = (*self.tree.sizes, len(self.values))
        ranks = {MEMBERS: np.arange(len(self.values), dtype=np.int32)[None]}
        margins = {}

        def index(scope: Scope) -> Tensor:
            flat: Tensor = 0
            for node in scope:
                flat = flat * sizes[node] + ranks[node]
            return flat

        operands = reversed(self.operands)
        for step in reversed(self.tree.steps):
            if step.node is not None:
                indices = [*map(index, step.kept)]
                small, large = (
                    xp.asarray(table)[
                        :, *(0 if n == 1 else i for i, n in zip(indices, operand.shape[1:], strict=True))
                    ]
                    for table, operand in zip(next(operands), step.operands, strict=True)
                )
                totals = small + large
                if noise is not None:
                    margins[step.node] = totals - totals.max(0, initial=FORBIDDEN)
                    totals = margins[step.node] + noise[step.node, : len(totals)]
                ranks[step.node] = totals.argmax(0).astype(np.int32)
        return xp.stack([ranks[node] for node in nodes]), [margins.get(node) for node in nodes]


def upward(xp: Namespace, tree: Tree, entries: Tensor, tick: Tick, *, maximum: bool) -> Eliminated:
    """Eliminate all nodes, given the leaves' [entries, members]."""
    shapes = tree.shapes[: tree.leaves]
    leaves = xp.split(entries, np.cumsum([-math.prod(shape) for shape in shapes[:-1]], dtype=int))
    tables = {number: leaf.reshape(shapes[number]) for number, leaf in enumerate(leaves)}
    shift = zero = np.zeros(entries.shape[1], entries.dtype)
    operands = []
    for step in tree.steps:
        small, large = [
            tables.pop(number, zero).transpose(axes).reshape(shape) for number, axes, shape in step.operands
        ]
        shape = tree.shapes[step.result]
        if step.node is None:
            table = (small + large).reshape(shape)
        else:
            operands.append((small, large))
            table = eliminate(xp, step, small, large, maximum=maximum).reshape(shape)
            if xp is not np:  # float32 could not hold the differences beside a growing total.
                axes = [axis for axis, length in enumerate(shape) if length != MEMBERS]
                peak = constant(table).max(axes, keepdims=True, initial=FORBIDDEN)
                table = table - peak
                shift = shift + peak.ravel()
        tables[step.result] = table
        tick(step.entries * len(zero))
    values = xp.maximum(table + shift, FORBIDDEN)
    return Eliminated(values=values, operands=operands, tree=tree, xp=xp, tick=tick)
