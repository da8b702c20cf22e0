"""A learning problem cut into blocks of whole examples, and the loops over them, for XLA or for NumPy."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from dalcrf._data.arrays import (
    Labels,
    PerClique,
    Scalar,
    Seed,
    Tables,
    Tensor,
    Tree,
    Weights,
    finite,
    is_traced,
    namespace,
    take_rows,
)
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.segments import sum_by
from dalcrf._kernels.features import Features
from dalcrf._kernels.sweeps import CACHED_ENTRIES, scan_blocks, sweep, take
from dalcrf._learning.host_features import HostFeatures, design_matrices
from dalcrf._learning.oracles import CliqueWeights, Oracle
from dalcrf._learning.packing import Packing
from dalcrf._method.problem import Shared
from dalcrf._method.regulariser import Regulariser, tie
from dalcrf._method.roundoff import accurate_sums_by
from dalcrf._planning.blocks import features_in_blocks
from dalcrf._planning.task import Group, Task

_PRIOR = 0.1  # In M, a feature counts this much towards the entries that it was not seen with, in all.


class Examples(Pytree):
    """One block. Each tuple has an item for the nodes, and then one for each group.

    Attributes:
        features: The `Features` or `HostFeatures` of each clique, or of one if they are all alike.
        weights: The weight of each clique, which is 0 for padding.
        entries: The place of each clique's true labels in its flattened table.
        offsets: The nodes' fixed scores [K, nodes], if any.
    """

    oracle: Oracle
    features: tuple
    weights: CliqueWeights
    entries: Sequence[Tensor]
    offsets: Tables | None

    def scores(self, weights: Weights) -> list[Tables]:
        """Apply Ψᵀ to the weights that this block has `touched`."""
        return [features.times(w) for features, w in zip(self.features, weights, strict=True)]

    def truth(self, place: int, like: Tables) -> Tables:
        """Return a group's one-hot true tables times their weights, added up if `like` is one for all."""
        entries = self.entries[place]
        weight = self.weights[place]
        size = math.prod(like.shape[:-1])
        if like.shape[-1] == 1:
            count = partial(sum_by, entries, length=size)
            weight = weight.astype(like.dtype)
            counts = accurate_sums_by(count, entries, weight) if is_traced(like) else count(weight)
            return counts.reshape(like.shape)
        if is_traced(like):
            return (jax.nn.one_hot(entries, size, dtype=weight.dtype, axis=0) * weight).reshape(like.shape)
        tables = np.zeros((len(entries), size), weight.dtype)
        tables[np.arange(len(entries)), entries] = weight
        return tables.T.reshape(like.shape)

    def at_truth(self, place: int, tables: Tables) -> PerClique:
        """Look up the true entry of each of a group's cliques, in its own table or the one that all share."""
        count = tables.shape[-1]
        return tables.reshape(-1, count)[self.entries[place], np.arange(count)]

    def touched(self, arrays: Weights) -> Weights:
        """Take from arrays in the shape of the weights what this block's features touch."""
        if (used := getattr(self.features[0], "used", None)) is None:
            return arrays
        nodes, edges = arrays
        return nodes.reshape(-1, nodes.shape[-1]).take(used, 0)[None], edges

    def with_touched(self, arrays: Weights, touched: Weights) -> Weights:
        """Put back what `touched` took. This may overwrite `arrays`."""
        if (used := getattr(self.features[0], "used", None)) is None:
            return touched
        nodes = arrays[0]
        # NumPy scatters each feature's weights twice as fast as one item than as a row.
        item = f"V{nodes.itemsize * nodes.shape[-1]}"
        nodes.view(item).put(used, touched[0].view(item))
        return nodes, touched[1]


class ExampleProblem(Pytree, Shared):
    """Everything that defines the objective under an entropy of whole graphs.

    Attributes:
        blocks: The `Examples`: stacked, or in a list if the fit runs in NumPy.
        strength: γ.
        regulariser: r.
        gram: The diagonal of M for each entry of a table: Σ a x² over the cliques whose true entry it is.
        raw_gram: The sizes of the features for the rounding allowances, as in a `Problem`.
        group_weight: Σ a over the edges and factors.
        ties: How the weights of the nodes, and of each group, are tied.
        axis: The mesh axis along which blocks are sharded, if any.
    """

    blocks: Any
    strength: Scalar
    regulariser: Regulariser
    gram: Weights
    raw_gram: Weights
    group_weight: Scalar
    ties: tuple[tuple[str, ...], ...] = static()
    axis: str | None = static(default=None)

    @classmethod
    def of(cls, task: Task, blocks: Examples | list[Examples]) -> "ExampleProblem":
        """Take a task, and the blocks that it was cut into."""
        by_entry, whole = zip(*(_gram(group, task.labels) for group in task.cliques), strict=True)
        return cls(
            blocks=blocks,
            strength=task.entropy.strength,
            regulariser=task.regulariser,
            gram=by_entry,
            raw_gram=tuple(map(Group.raw_gram, task.cliques, whole)),
            group_weight=sum(group.weight.sum() for group in task.groups),
            ties=tuple(group.ties for group in task.cliques),
        )

    def tied(self, weights: Weights) -> Weights:
        """Project weights onto the subspace that the ties allow."""
        return tuple(map(tie, weights, self.ties))


def stacked_blocks(task: Task, packing: Packing) -> Examples:
    """Cut a task into the packing's blocks, for XLA."""

    def features(group: Group, rows: Tensor) -> Features:
        return features_in_blocks(
            group, lambda array: namespace(array).moveaxis(take_rows(array, rows, 0), 1, -1)
        )

    return _examples(task, packing).replace(features=tuple(map(features, task.cliques, packing.feature_rows)))


def host_blocks(task: Task, packing: Packing, *, narrow: bool) -> list[Examples]:
    """Cut a concrete task into the packing's blocks, for NumPy. The nodes' features may be `narrow`."""
    stacked = _examples(task, packing)
    blocks = []
    for index, matrices in enumerate(
        zip(*map(design_matrices, task.cliques, packing.feature_rows), strict=True)
    ):
        features = [*map(HostFeatures, matrices, task.weight_shapes)]
        if narrow:
            features[0] = features[0].narrowed()
        blocks.append(jax.tree.map(operator.itemgetter(index), stacked).replace(features=features))
    return blocks


def _examples(task: Task, packing: Packing) -> Examples:
    """Cut all but the features."""
    cuts = [*zip(task.cliques, packing.rows, strict=True)]
    offsets = task.node_scores
    return Examples(
        oracle=packing.oracle,
        features=(),
        weights=[take_rows(group.weight, rows, 0) for group, rows in cuts],
        entries=[take_rows(group.true_entries(task.labels).clip(0), rows, 0) for group, rows in cuts],
        offsets=None if offsets is None else take_rows(finite(offsets), packing.rows[0], 0).mT,
    )


def _gram(group: Group, labels: Labels) -> tuple[Tensor, Tensor]:
    """Return M's diagonal for each entry of a table, and for all together."""
    types, width = group.shape[:2]
    kinds = group.types * group.entries + group.true_entries(labels).clip(0)
    each = group.replace(types=kinds, shape=(types * group.entries, width)).gram()
    each = each.reshape(types, group.entries, width)
    whole = each.sum(1).reshape(types, width, *[1] * len(group.table))
    by_entry = each.mT.copy().reshape(group.shape) + _PRIOR / group.entries * whole
    # A metric that treats tied weights alike keeps them tied.
    return tie(by_entry, tuple(name.removeprefix("anti") for name in group.ties)), whole


def visit_blocks(problem: ExampleProblem, visit: Callable, states: Any, carry: Tree) -> tuple[Tree, Any]:
    """Call `visit(carry, examples, state)` on each block, as `lax.scan` would. The `states` may be None."""
    if not isinstance(problem.blocks, list):
        return scan_blocks(lambda carry, block: visit(carry, *block), carry, (problem.blocks, states))
    outputs = []
    for examples, state in zip(problem.blocks, states or itertools.repeat(None), strict=False):
        carry, output = visit(carry, examples, state)
        outputs.append(output)
    return carry, outputs


def update_blocks(
    problem: ExampleProblem, update: Callable, states: Any, carry: Tree, seed: Seed
) -> tuple[Any, Tree]:
    """Replace each block's state, in random order, by `update(examples, state, carry)`."""
    blocks = problem.blocks
    if not isinstance(blocks, list):
        return sweep(
            lambda index, *rest: update(take(blocks, index), *rest), states, carry, seed[0] ^ seed[1]
        )
    for index in np.random.default_rng(seed.tolist()).permutation(len(blocks)):
        states[index], carry = update(blocks[index], states[index], carry)
    return states, carry


def by_features(function: Callable[..., tuple], *arrays: Weights) -> tuple[Tensor, Sequence[Weights]]:
    """Apply a function that treats each feature alone, and returns a sum and new values for the first arrays.

    NumPy takes a few features at a time, so that its temporaries stay small, and overwrites those arrays.
    """
    if is_traced(arrays):
        return function(*arrays)
    types, width, labels = arrays[0][0].shape
    stride = max(CACHED_ENTRIES // (types * labels), 1)
    total = 0
    for first in range(0, max(width, 1), stride):
        # The edges go with the first features of the nodes.
        views = [
            (nodes[:, first : first + stride], edges[:, : 0 if first else None]) for nodes, edges in arrays
        ]
        term, new = function(*views)
        total += term
        for view, values in zip(itertools.chain(*views), itertools.chain(*new), strict=False):
            view[...] = values
    return total, arrays[: len(new)]
