"""A learning problem cut into blocks of whole examples, and the loops over them, for XLA or for NumPy."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from dalcrf._data.pytree import Pytree, static
from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import (
    Labels,
    PerClique,
    Scalar,
    Seed,
    Tables,
    Tensor,
    Weights,
    finite,
    is_traced,
    namespace,
    pad_rows,
    take_rows,
)
from dalcrf._kernels.features import Features
from dalcrf._kernels.sweeps import CACHED_ENTRIES, scan_blocks, sweep, take
from dalcrf._learning.host_features import HostFeatures, design_matrix
from dalcrf._learning.oracles import Oracle
from dalcrf._learning.packing import Packing
from dalcrf._method.problem import Shared
from dalcrf._method.regulariser import Regulariser, tie
from dalcrf._planning.blocks import features_in_blocks
from dalcrf._planning.task import Group, Task

Carry = TypeVar("Carry")

_PRIOR = 0.1  # In M, a feature counts this much towards the entries that it was not seen with, in all.


class Labelled(Pytree):
    """The nodes of one block, or one of its groups.

    Attributes:
        features: The `Features` or `HostFeatures` of each clique, or of one if they are all alike.
        weight: Each clique's, which is 0 for padding.
        entries: The place of each clique's true labels in its flattened table.
    """

    features: Any
    weight: PerClique
    entries: Tensor

    def truth(self, like: Tables) -> Tables:
        """Return the one-hot true tables times their weights, added up if `like` is one table for all."""
        size = math.prod(like.shape[:-1])
        if like.shape[-1] == 1:
            return sum_by(self.entries, self.weight.astype(like.dtype), size).reshape(like.shape)
        one_hot = self.entries[:, None] == np.arange(size, dtype=np.int32)
        return (one_hot * self.weight[:, None]).T.reshape(like.shape)


class Examples(Pytree):
    """One block.

    Attributes:
        cliques: The nodes, and then each group.
        offsets: The nodes' fixed scores [K, nodes], if any.
    """

    oracle: Oracle
    cliques: tuple[Labelled, ...]
    offsets: Tables | None

    @property
    def clique_weights(self) -> list[PerClique]:
        """The weight of each of the `cliques`."""
        return [part.weight for part in self.cliques]

    def touched(self, arrays: Weights) -> Weights:
        """Take from arrays in the shape of the weights what this block's features touch."""
        if (used := getattr(self.cliques[0].features, "used", None)) is None:
            return arrays
        return arrays[0].reshape(-1, arrays[0].shape[-1]).take(used, 0)[None], *arrays[1:]

    def with_touched(self, arrays: Weights, touched: Weights) -> Weights:
        """Put back what `touched` took. This may overwrite `arrays`."""
        if (used := getattr(self.cliques[0].features, "used", None)) is None:
            return touched
        # NumPy scatters each feature's weights twice as fast as one item than as a row.
        item = f"V{arrays[0].itemsize * arrays[0].shape[-1]}"
        arrays[0].view(item).put(used, touched[0].view(item))
        return arrays[0], *touched[1:]


class ExampleProblem(Pytree, Shared):
    """Everything that defines the objective under an entropy of whole graphs.

    Attributes:
        blocks: Stacked, or in a list if the fit runs in NumPy.
        strength: γ.
        regulariser: r.
        gram: The diagonal of M for each entry of a table: Σ a x² over the cliques whose true entry it is.
        raw_gram: That of a `Problem`.
        group_weight: Σ a over the edges and factors.
        ties: Those of the weights of the nodes, and of each group.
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

    return _examples(task, packing, map(features, task.cliques, feature_rows(task, packing)))


def host_blocks(task: Task, packing: Packing, *, narrow: bool) -> list[Examples]:
    """Cut a concrete task into the packing's blocks, for NumPy. The nodes' features may be `narrow`."""
    stacked = _examples(task, packing, [None] * len(task.cliques))
    matrices = [design_matrix(group) for group in task.cliques]
    rows = feature_rows(task, packing)

    def block(index: int) -> Examples:
        examples = jax.tree.map(operator.itemgetter(index), stacked)
        cliques: list[Labelled] = []
        for part, group, matrix, row in zip(examples.cliques, task.cliques, matrices, rows, strict=True):
            matrix = (
                matrix[row[index].clip(max=len(group) - 1)] if len(group) else np.zeros((1, matrix.shape[1]))
            )
            cliques.append(
                part.replace(features=HostFeatures(matrix, group.shape, narrow=narrow and not cliques))
            )
        return examples.replace(cliques=tuple(cliques))

    return [*map(block, range(len(rows[0])))]


def feature_rows(task: Task, packing: Packing) -> list[Tensor]:
    """Return the packing's rows, but only one live clique for those that share their scores."""
    return [
        pad_rows(group.weight, len(group) + 1).argmax() + np.zeros((len(rows), 1), np.int32)
        if shared
        else rows
        for group, rows, shared in zip(task.cliques, packing.rows, packing.shared, strict=True)
    ]


def _examples(task: Task, packing: Packing, features: Iterable[Any]) -> Examples:
    def labelled(group: Group, rows: Tensor, features: Features) -> Labelled:
        return Labelled(
            features,
            take_rows(group.weight, rows, 0),
            take_rows(group.true_entries(task.labels).clip(0), rows, 0),
        )

    offsets = task.node_scores
    return Examples(
        oracle=packing.oracle,
        cliques=tuple(map(labelled, task.cliques, packing.rows, features)),
        offsets=None if offsets is None else take_rows(finite(offsets), packing.rows[0], 0).mT,
    )


def _gram(group: Group, labels: Labels) -> tuple[Tensor, Tensor]:
    """Return M's diagonal for each entry of a table, and for all together."""
    types, width = group.shape[:2]
    kinds = group.types * group.entries + group.true_entries(labels).clip(0)
    each = (
        group.replace(types=kinds, shape=(types * group.entries, width))
        .gram()
        .reshape(types, group.entries, width)
    )
    whole = each.sum(1).reshape(types, width, *[1] * len(group.table))
    by_entry = each.mT.copy().reshape(group.shape) + _PRIOR / group.entries * whole
    # A metric that treats tied weights alike keeps them tied.
    return tie(by_entry, tuple(name.removeprefix("anti") for name in group.ties)), whole


def visit_blocks(
    problem: ExampleProblem, visit: Callable[..., tuple], states: Any, carry: Carry
) -> tuple[Carry, Any]:
    """Call `visit(carry, examples, state)` on each block, as `lax.scan` would. The `states` may be None."""
    if not isinstance(problem.blocks, list):
        return scan_blocks(lambda carry, block: visit(carry, *block), carry, (problem.blocks, states))
    outputs = []
    for examples, state in zip(problem.blocks, states or itertools.repeat(None), strict=False):
        carry, output = visit(carry, examples, state)
        outputs.append(output)
    return carry, outputs


def update_blocks(
    problem: ExampleProblem, update: Callable[..., tuple], states: Any, carry: Carry, seed: Seed
) -> tuple[Any, Carry]:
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
