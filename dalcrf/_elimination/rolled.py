"""Elimination as a `lax.scan` over buckets, for a trace, in which unrolled steps would each be compiled.

A node's bucket is the table over that node and its separator, which is the later nodes that its message is
about. All buckets are padded to one shape, [labels of the node, entries of the separator, members], and index
arrays take the place of their axes. The messages that wait for their buckets are added up in a few registers.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import FORBIDDEN, Mask, Tensor, constant
from dalcrf._elimination.contraction import Scope, Tree, log_softmax
from dalcrf._elimination.order import bucket_tree

_FEWEST_STEPS = 200  # Fewer take only seconds to compile when unrolled, and batches then run faster.
_MOST_ENTRIES = 1 << 24  # In the padded buckets of all members.
_WASTE = 4  # Those may have so many times the entries of the unrolled steps,
_ENTRIES_PER_STEP = 256  # and this many more for each, which cost no more than calling it would.


class Buckets(NamedTuple):
    """The buckets, children before their parents.

    Attributes:
        nodes: The node that each eliminates.
        register: Where its children's messages wait.
        parent_register: Where its own goes.
        readers: [buckets, K, M]. For each entry of the parent, the entry of this bucket's message in it.
    """

    nodes: Tensor
    register: Tensor
    parent_register: Tensor
    readers: Tensor


class FactorGroup(NamedTuple):
    """The factors that lie along the same axes of their buckets.

    Attributes:
        owners: The bucket of each.
        positions: [factors, K, *separator]: the places of their entries among those of all factors. The axes
            that they lack have length 1.
    """

    owners: np.ndarray
    positions: np.ndarray


class Layout(NamedTuple):
    """A tree's buckets, and where the factors go.

    Attributes:
        shape: That of a bucket, with an axis for the node and one for each node of its separator.
        has_label: [buckets, K], which is False in the padding.
    """

    buckets: Buckets
    shape: list[int]
    has_label: Mask
    groups: list[FactorGroup]

    def by_bucket(self, entries: Tensor) -> list[Tensor]:
        """Add up each group's factors in each bucket, given their [entries, members]. This is linear."""
        count = len(self.has_label)
        return [jax.ops.segment_sum(entries[group.positions], group.owners, count) for group in self.groups]

    def joined(self, tables: list[Tensor]) -> Tensor:
        """Add up the groups' tables of one bucket. This is linear too."""
        members = tables[0].shape[-1]
        whole = jnp.broadcast_to(functools.reduce(jnp.add, tables), (*self.shape, members))
        return whole.reshape(self.shape[0], -1, members)

    def node_entries(self, rows: Tensor) -> Tensor:
        """Turn [buckets, K, ...] into [entries of the nodes, ...]."""
        by_node = self.buckets.nodes.argsort()
        return rows[by_node][self.has_label[by_node]]

    def registers(self, members: int, fill: float, dtype: Tensor) -> Tensor:
        """Return room for a bucket in each register."""
        shape = self.buckets.register.max() + 1, *self.buckets.readers.shape[1:], members
        return jnp.full(shape, fill, dtype)


def lay_out(tree: Tree, members: int) -> Layout | None:
    """Lay a tree out in buckets, unless it is short, or its tables are large or of very different sizes."""
    if len(tree.steps) < _FEWEST_STEPS:
        return None
    *_, homes, cliques = bucket_tree(tree.factors, tree.sizes, tree.order)
    lengths = ([tree.sizes[node] for node in clique] for clique in cliques)
    shape = [*map(max, itertools.zip_longest(*lengths, fillvalue=1))]
    affordable = sum(_WASTE * step.entries * members + _ENTRIES_PER_STEP for step in tree.steps)
    if len(cliques) * math.prod(shape) * members > min(affordable, _MOST_ENTRIES):
        return None
    labels = np.indices(shape, np.int32, sparse=True)

    def entries_of(scope: Scope, lengths: Iterable[int], node: int) -> np.ndarray:
        """Find the entry of a table over `scope` in each entry of a node's bucket. Padding repeats others."""
        entries = np.zeros([1] * len(shape), np.int32)
        for other, length in zip(scope, lengths, strict=True):
            entries = entries * length + labels[cliques[node].index(other)] % tree.sizes[other]
        return entries

    def readers(node: int) -> np.ndarray:
        separator = cliques[node][1:]
        entries = entries_of(separator, shape[1 : 1 + len(separator)], parents[node])
        return np.broadcast_to(entries * math.prod(shape[1 + len(separator) :]), shape).reshape(shape[0], -1)

    parents = [clique[1] if len(clique) > 1 else clique[0] for clique in cliques]
    nodes, register = _depth_first(tree.order, parents)
    bucket_of = nodes.argsort()
    by_shape = collections.defaultdict(list)
    start = 0
    for scope, node, table in zip(tree.factors, homes, tree.shapes, strict=False):
        positions = start + entries_of(scope, table[:-1], node)
        by_shape[positions.shape].append((bucket_of[node], positions))
        start += math.prod(table[:-1])
    return Layout(
        buckets=Buckets(
            nodes=nodes,
            register=register[nodes],
            parent_register=register[parents][nodes],
            readers=np.stack([*map(readers, nodes)]),
        ),
        shape=shape,
        has_label=np.arange(shape[0]) < np.take(tree.sizes, nodes)[:, None],
        groups=[FactorGroup(*map(np.array, zip(*factors, strict=True))) for factors in by_shape.values()],
    )


def _depth_first(order: Scope, parents: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Order the nodes by subtrees, and give each a register.

    A node's largest child comes first and shares its register, so there are at most log₂(nodes) + 1.
    """
    children: list[list[int]] = [[] for _ in order]
    descendants = [1] * len(order)
    for node in order[:-1]:
        children[parents[node]].append(node)
        descendants[parents[node]] += descendants[node]
    register = np.zeros(len(order), np.int32)
    downward = []
    waiting = [order[-1]]
    while waiting:
        downward.append(node := waiting.pop())
        largest_first = sorted(children[node], key=descendants.__getitem__, reverse=True)
        register[largest_first] = register[node] + (np.arange(len(largest_first)) > 0)
        waiting += largest_first
    return np.array(downward[::-1], np.int32), register


class Eliminated(NamedTuple):
    """What the pass up leaves for the passes back. Its methods are those of `unrolled.Eliminated`.

    Attributes:
        conditionals: For each bucket, the log probability of each label given the separator. After a pass
            for the maximum, it is what the label loses.
        like: The shape and type of the factors' entries.
    """

    values: Tensor
    conditionals: Tensor
    layout: Layout
    like: jax.ShapeDtypeStruct

    def marginals(self) -> Tensor:
        def spread(entries: Tensor) -> Tensor:
            return jax.vmap(self.layout.joined)(self.layout.by_bucket(entries))

        return jax.linear_transpose(spread, self.like)(jnp.exp(self._downward()))[0]

    def node_log_marginals(self) -> Tensor:
        return self.layout.node_entries(log_softmax(self._downward(), (2,))[1][:, :, 0])

    def _downward(self) -> Tensor:
        """Return the log marginal of each bucket. A parent stays in its register until its last child."""
        *_, width, members = self.conditionals.shape

        def distribute(registers: Tensor, step: tuple[Buckets, Tensor]) -> tuple[Tensor, Tensor]:
            bucket, conditional = step
            parent = registers[bucket.parent_register].reshape(-1, members)
            readers = bucket.readers.ravel()
            separator = jnp.maximum(jax.ops.segment_max(constant(parent), readers, width), FORBIDDEN)
            total = jax.ops.segment_sum(jnp.exp(parent - separator[readers]), readers, width)
            separator += jnp.log(jnp.where(total > 0, total, 1))
            return registers.at[bucket.register].set(separator + conditional), separator + conditional

        certain = self.layout.registers(members, -np.inf, self.conditionals.dtype).at[0, 0, 0].set(0)
        return lax.scan(distribute, certain, (self.layout.buckets, self.conditionals), reverse=True)[1]

    def backtrack(self, noise: Tensor) -> tuple[Tensor, list[Tensor]]:
        count, labels, width, members = self.conditionals.shape
        if noise is None:
            noise = jnp.zeros((count, labels, 1, members), self.conditionals.dtype)

        def choose(chosen: Tensor, step: tuple[Buckets, Tensor, Tensor]) -> tuple[Tensor, tuple]:
            bucket, conditional, noise = step
            separator = bucket.readers.ravel()[chosen[bucket.parent_register]]
            margins = conditional[:, separator, np.arange(members)]
            rank = (margins + noise).argmax(0).astype(np.int32)
            return chosen.at[bucket.register].set(rank * width + separator), (rank, margins)

        # Each register holds the entry that was chosen in its bucket.
        buckets = self.layout.buckets
        chosen = jnp.zeros((buckets.register.max() + 1, *noise.shape[2:]), np.int32)
        steps = buckets, self.conditionals, noise[buckets.nodes, :labels]
        _, (ranks, margins) = lax.scan(choose, chosen, steps, reverse=True)
        return ranks[buckets.nodes.argsort()], [self.layout.node_entries(margins)]


def upward(layout: Layout, entries: Tensor, *, maximum: bool) -> Eliminated:
    """Eliminate all nodes, given the factors' [entries, members]."""

    def eliminate(registers: Tensor, step: tuple) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        bucket, has_label, tables = step
        scores = jnp.where(has_label[:, None, None], layout.joined(tables), -np.inf)
        scores += registers[bucket.register]
        if maximum:
            message = scores.max(0, initial=FORBIDDEN)
            conditionals = scores - message
        else:
            conditionals, (message,) = log_softmax(scores, (0,))
        peak = constant(message).max(0)  # float32 could not hold the differences beside a growing total.
        registers = registers.at[bucket.register].set(0)
        registers = registers.at[bucket.parent_register].add((message - peak)[bucket.readers])
        return registers, (conditionals, peak)

    empty = layout.registers(entries.shape[1], 0, entries.dtype)
    steps = layout.buckets, layout.has_label, layout.by_bucket(entries)
    registers, (conditionals, peaks) = lax.scan(eliminate, empty, steps)
    return Eliminated(
        values=jnp.maximum(registers[0, 0, 0] + peaks.sum(0), FORBIDDEN),
        conditionals=conditionals,
        layout=layout,
        like=jax.ShapeDtypeStruct(entries.shape, entries.dtype),
    )
