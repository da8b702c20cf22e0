"""A learning problem cut into blocks of whole examples, for XLA or for NumPy."""

import math
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from dalcrf._data.arrays import is_traced, namespace, pad_rows, take_rows
from dalcrf._data.graph import at_nodes
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import EdgeList, Ends, Labels, Mask, NodeRows, PerClique, Scalar, Tensor, Weights
from dalcrf._data.sparse import Rows, without_overflow
from dalcrf._kernels.features import Features
from dalcrf._kernels.host_features import HostFeatures
from dalcrf._kernels.scores import finite
from dalcrf._messages.timetable import Scope, Timetable, appearances, by_levels
from dalcrf._method.problem import Shared
from dalcrf._method.regulariser import Regulariser
from dalcrf._method.task import Task, gram_diagonal, raw_gram
from dalcrf._method.ties import tie
from dalcrf._trees.loops import Loops
from dalcrf._trees.packing import Packing
from dalcrf._trees.schedule import Schedule

Block = TypeVar("Block")

_PRIOR = 0.1  # In M, a feature counts this much towards labels that it was not seen with, in all.


class Examples(Pytree):
    """One block.

    Attributes:
        graph: Its edges. On a forest their order is that of the slots.
        nodes: The nodes' features.
        edges: Those of each slot, or of one edge if all are alike.
        weight: Each node's, 0 for padding.
        edge_weight: Each slot's, 0 unless it is live.
        labels: Each node's, 0 for padding.
        pairs: The labels of each slot's first and second node.
        offsets: [nodes, K], if any.
    """

    graph: Schedule | Loops
    nodes: Features | HostFeatures
    edges: Features | HostFeatures
    weight: PerClique
    edge_weight: PerClique
    labels: Labels
    pairs: Ends
    offsets: NodeRows | None

    def own(self, arrays: Weights) -> Weights:
        """Take from arrays in the shape of the weights what this block's features touch."""
        used = getattr(self.nodes, "used", None)
        return arrays if used is None else (_by_feature(arrays[0]).take(used, 0)[None], arrays[1])

    def with_own(self, arrays: Weights, own: Weights) -> Weights:
        """Put back what `own` took. This may overwrite `arrays`."""
        if (used := getattr(self.nodes, "used", None)) is None:
            return own
        _as_items(arrays[0]).put(used, _as_items(own[0]))
        return arrays[0], own[1]


class TreeProblem(Pytree, Shared):
    """Everything that defines the objective under `TreeReweighted`.

    Attributes:
        blocks: Stacked, or in a list if the fit runs in NumPy.
        strength: γ.
        regulariser: r.
        gram: The diagonal of M for each label, or pair: Σ a x² over the cliques that have it.
        raw_gram: That of a `Problem`.
        edge_weight: Σ a over the edges.
        ties: Those of the edge weights.
        axis: The mesh axis along which blocks are sharded, if any.
    """

    blocks: Examples | list[Examples]
    strength: Scalar
    regulariser: Regulariser
    gram: Weights
    raw_gram: Weights
    edge_weight: Scalar
    ties: tuple[str, ...] = static()
    axis: str | None = static(default=None)

    def in_numpy(self) -> "TreeProblem":
        """Unstack concrete blocks, and give them features that NumPy multiplies."""
        assert isinstance(self.blocks, Examples)
        blocks: list[Any] = _unstacked(self.blocks, len(self.blocks.weight))
        return self.replace(
            blocks=[
                own.replace(
                    nodes=HostFeatures(own.nodes, narrow=True), edges=HostFeatures(own.edges, narrow=False)
                )
                for own in blocks
            ]
        )


def tree_problem(task: Task, packing: Packing) -> TreeProblem:
    """Cut a task into the packing's blocks."""
    graph = task.graph
    xp = namespace(task, packing)
    shapes = task.weight_shapes()
    weight = _partitioned(task.weight, packing.nodes)
    labels = _partitioned(task.labels.clip(0), packing.nodes)
    edge_weight = task.edge_weight()
    live = _partitioned(edge_weight, packing.edges) > 0

    def in_slots(array: Tensor, index: Tensor) -> Tensor:
        return xp.take_along_axis(array, index, 1)

    structure: Schedule | Loops
    if (plan := packing.schedule) is None:
        structure = _loops(packing, live, task)
        edges = packing.edges
        ends = structure.ends
    else:
        live = plan.live & in_slots(live, plan.edge)
        structure = plan.replace(live=live)
        edges = in_slots(packing.edges, plan.edge)
        ends = xp.stack([plan.earlier, plan.later], 1)
        if plan.flipped is not None:
            ends = xp.where(plan.flipped[:, None], ends[:, ::-1], ends)
    if packing.alike:
        edges = xp.broadcast_to(pad_rows(edge_weight, len(edge_weight) + 1).argmax(), (len(weight), 1))
    blocks = Examples(
        graph=structure,
        nodes=_features(graph.node_features, graph.node_types, packing.nodes, shapes[0]),
        edges=_features(without_overflow(graph.edge_features), graph.edge_types, edges, shapes[1]),
        weight=weight,
        edge_weight=in_slots(weight, ends[:, 1]) * live,
        labels=labels,
        pairs=xp.stack([in_slots(labels, ends[:, 0]), in_slots(labels, ends[:, 1])], 1),
        offsets=None
        if graph.node_offsets is None
        else _partitioned(finite(graph.node_offsets), packing.nodes),
    )
    first, second = at_nodes(task.labels.clip(0), graph.edges.clip(0)).T
    on_nodes, whole = _gram(
        graph.node_features, graph.node_types, task.labels.clip(0), task.weight, shapes[0]
    )
    on_edges, whole_edges = _gram(
        graph.edge_features, graph.edge_types, first * task.num_labels + second, edge_weight, shapes[1]
    )
    # A metric that treats tied weights alike keeps them tied.
    on_edges = tie(on_edges, tuple(name.removeprefix("anti") for name in task.ties))
    sizes = raw_gram(whole, task.bases[0]), raw_gram(whole_edges, task.bases[1])
    settings = task.entropy.strength, task.regulariser
    return TreeProblem(blocks, *settings, (on_nodes, on_edges), sizes, edge_weight.sum(), task.ties)


def _loops(packing: Packing, live: Mask, task: Task) -> Loops:
    """Order the blocks' messages, unless the packing has."""
    ends = packing.ends.clip(0)
    timetables = packing.timetable

    def order(block: tuple[EdgeList, Mask]) -> Timetable:
        return by_levels(Scope(*block, entries=task.num_labels**2), packing.nodes.shape[1], shared=False)

    if timetables is None:
        timetables = lax.map(order, (ends, live))
    if is_traced(timetables):
        chances = lax.map(partial(appearances, dtype=task.weight.dtype), timetables)
    else:
        chances = np.stack([appearances(own, task.weight.dtype) for own in _unstacked(timetables, len(ends))])
    return Loops(timetable=timetables, ends=ends.swapaxes(1, 2), appearances=chances)


def _unstacked(blocks: Block, count: int) -> list[Block]:
    return [jax.tree.map(itemgetter(index), blocks) for index in range(count)]


def pair_counts(examples: Examples, like: Tensor) -> Tensor:
    """Sum the slots' one-hot true tables, each times its weight. `like` gives K and the dtype."""
    labels = len(like)
    weight = examples.edge_weight.astype(like.dtype)
    return sum_by(examples.pairs[0] * labels + examples.pairs[1], weight, labels**2).reshape(labels, labels)


def _partitioned(rows: Tensor, index: Tensor) -> Tensor:
    return take_rows(pad_rows(rows, max(len(rows), 1)), index, 0)


def _features(rows: Rows, types: Tensor, index: Tensor, shape: tuple[int, ...]) -> Features:
    return Features.partitioned(
        rows, types, shape, lambda x: namespace(x, index).moveaxis(_partitioned(x, index), 1, -1)
    )


def _gram(
    rows: Rows, types: Tensor, labels: Tensor, weight: PerClique, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Return M's diagonal for each label, and for all together."""
    count, width, *table = shape
    size = math.prod(shape[2:])
    each = gram_diagonal(rows, types * size + labels, weight, (count * size, width)).reshape(
        count, size, width
    )
    whole = each.sum(1).reshape(count, width, *[1] * len(table))
    return each.swapaxes(1, 2).copy().reshape(shape) + _PRIOR / size * whole, whole


def _as_items(weights: np.ndarray) -> np.ndarray:
    """View each feature's weights as one item, which NumPy scatters twice as fast as a row."""
    return weights.view(f"V{weights.itemsize * weights.shape[-1]}")


def _by_feature(weights: np.ndarray) -> np.ndarray:
    return weights.reshape(-1, weights.shape[-1])
