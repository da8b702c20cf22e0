"""The passes over a plan: up to log Z or the best score, and back down to marginals or labels.

All take `scores`: the nodes' [nodes, K], and then each group's. NumPy works in float64, and if any input is
traced the same code emits JAX. A piece's value stands at its first node, and is below `FORBIDDEN / 2` if it
allows nothing. Its marginals and labels then mean nothing.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import FORBIDDEN, Labels, Namespace, PerClique, Tensor, constant, namespace
from dalcrf._elimination.contraction import eliminate, marginalise
from dalcrf._elimination.plan import Batch, EliminationPlan
from dalcrf._elimination.tree import MEMBERS, Tree
from dalcrf._runtime.host import is_shown

_AT_ONCE = 1 << 22  # NumPy takes as many members at a time as have so many entries.
_LONG = 3  # Seconds, after which a bar appears.

Operands = list[tuple[Tensor, Tensor] | None]
Tick = Callable[[float], object]


def log_partition(plan: EliminationPlan, scores: Sequence[Tensor]) -> PerClique:
    """Return [nodes], with each piece's log Z."""
    xp = namespace(plan, scores)
    values = []
    with _progress(xp, plan, 1) as tick:
        for batch, leaves in _leaves(xp, plan, scores):
            values.append((batch.nodes[0], _upward(xp, batch.tree, leaves, tick)[0]))
    return _gathered(xp, values, len(plan.solved), scores[0].dtype)


def marginals(plan: EliminationPlan, scores: Sequence[Tensor]) -> tuple[PerClique, list[Tensor]]:
    """Return `log_partition`, and its gradient in the scores.

    The gradient is the marginals, added up over the factors that share a table.
    """
    xp = namespace(plan, scores)
    values = []
    found = []
    with _progress(xp, plan, 2) as tick:
        for batch, leaves in _leaves(xp, plan, scores):
            value, operands = _upward(xp, batch.tree, leaves, tick)
            mass = xp.ones_like(value)
            values.append((batch.nodes[0], value))
            found.append((batch.positions, _downward(xp, batch.tree, operands, mass, tick)))
    ends = np.cumsum([own.size for own in scores])
    flat = _gathered(xp, found, int(ends[-1]), scores[0].dtype)
    if plan.folded.size:
        flat += sum_by(plan.folded[0], flat[plan.folded[1]], len(flat))
    tables = [part.reshape(own.shape) for part, own in zip(xp.split(flat, ends[:-1]), scores, strict=True)]
    return _gathered(xp, values, len(plan.solved), scores[0].dtype), tables


def best_labelling(plan: EliminationPlan, scores: Sequence[Tensor]) -> tuple[PerClique, Labels]:
    """Return [nodes] with each piece's best score, and labels that reach it. Nodes not solved get 0."""
    values, labels = _labellings(plan, scores, None)
    return values, labels[0]


def draw(plan: EliminationPlan, scores: Sequence[Tensor], noise: Tensor) -> tuple[PerClique, Tensor]:
    """Return `log_partition`, and [samples, nodes] exact samples, given [samples, nodes, K] Gumbel noise."""
    return _labellings(plan, scores, noise)


def _labellings(
    plan: EliminationPlan, scores: Sequence[Tensor], noise: Tensor | None
) -> tuple[PerClique, Tensor]:
    xp = namespace(plan, scores, noise)
    count = len(plan.solved)
    values = []
    found = []
    rows = np.arange(1 if noise is None else len(noise))
    with _progress(xp, plan, 1) as tick:
        for batch, leaves in _leaves(xp, plan, scores):
            value, operands = _upward(xp, batch.tree, leaves, tick, maximum=noise is None)
            own = None if noise is None else noise[:, batch.nodes].transpose(1, 3, 0, 2)
            ranks = _backtrack(xp, batch.tree, operands, own, len(value))
            values.append((batch.nodes[0], value))
            found.append((batch.nodes[:, None] + count * rows[:, None], ranks))
    ranks = _gathered(xp, found, len(rows) * count, np.int32).astype(np.int32).reshape(len(rows), count)
    return _gathered(xp, values, count, scores[0].dtype), xp.asarray(plan.ranked)[np.arange(count), ranks]


def _leaves(
    xp: Namespace, plan: EliminationPlan, scores: Sequence[Tensor]
) -> Iterator[tuple[Batch, list[Tensor]]]:
    """Yield batches that NumPy has room for, each with its factors' tables."""
    parts = [xp.where(plan.allowed, scores[0], -np.inf), *scores[1:]]
    flat = xp.concatenate([part.ravel() for part in parts], dtype=float if xp is np else scores[0].dtype)
    if plan.folded.size:
        flat += sum_by(plan.folded[1], flat[plan.folded[0]], len(flat))
    for whole in plan.batches:
        tree = whole.tree
        members = whole.nodes.shape[1]
        stride = max(_AT_ONCE // tree.stored(), 1) if xp is np and members > 1 else members
        shapes = tree.shapes[: tree.leaves]
        ends = list(itertools.accumulate(-math.prod(shape) for shape in shapes))
        for first in range(0, members, stride):
            own = slice(first, first + stride)
            batch = Batch(whole.nodes[:, own], whole.positions[:, own], tree)
            tables = xp.split(flat[batch.positions], ends[:-1])
            yield batch, [table.reshape(shape) for table, shape in zip(tables, shapes, strict=True)]


def _upward(
    xp: Namespace, tree: Tree, leaves: list[Tensor], tick: Tick, *, maximum: bool = False
) -> tuple[Tensor, Operands]:
    """Return each member's value, and the operands of the steps that eliminate a node."""
    zero = np.zeros(leaves[0].shape[-1], leaves[0].dtype)
    tables = dict(enumerate(leaves))
    operands = []
    shift = zero
    for number, step in enumerate(tree.steps, tree.leaves + 1):
        small, large = (
            tables.pop(own.table, zero).transpose(own.axes).reshape(own.shape) for own in step.operands
        )
        table = eliminate(xp, step, small, large, maximum=maximum).reshape(tree.shapes[number])
        if xp is not np and step.node is not None:
            # float32 could not hold the differences beside a growing total.
            axis = tree.shapes[number].index(MEMBERS)
            peak = constant(table).max(
                np.delete(np.arange(table.ndim), axis).tolist(), keepdims=True, initial=FORBIDDEN
            )
            table = table - peak
            shift = shift + peak.ravel()
        tables[number] = table
        operands.append(None if step.node is None else (small, large))
        tick(step.entries * len(zero))
    return xp.maximum(table + shift, FORBIDDEN), operands


def _downward(xp: Namespace, tree: Tree, operands: Operands, mass: Tensor, tick: Tick) -> Tensor:
    """Return the leaves' marginals, [entries, members]. It uses up the operands."""
    found = {len(tree.shapes) - 1: mass}
    for number, step in reversed(list(enumerate(tree.steps, tree.leaves + 1))):
        parts = marginalise(xp, step, operands.pop(), found.pop(number))
        for (table, axes, _), part in zip(step.operands, parts, strict=True):
            back = sorted(range(len(axes)), key=axes.__getitem__)
            found[table] = part.reshape([tree.shapes[table][axis] for axis in axes]).transpose(back)
        tick(step.entries * len(mass))
    return xp.concatenate([found[leaf].reshape(-1, len(mass)) for leaf in range(tree.leaves)])


def _backtrack(xp: Namespace, tree: Tree, operands: Operands, noise: Tensor | None, members: int) -> Tensor:
    """Choose each node's rank given those of the later nodes. Return [nodes, samples, members]."""
    ranks = {MEMBERS: np.arange(members, dtype=np.int32)[None]}

    def index(nodes: tuple[int, ...]) -> Tensor:
        flat: Tensor = 0
        for node in nodes:
            flat = flat * (members if node == MEMBERS else tree.sizes[node]) + ranks[node]
        return flat

    for step, pair in zip(tree.steps[::-1], operands[::-1], strict=True):
        if step.node is not None and pair is not None:
            at = [index(nodes) for nodes in step.kept]
            small, large = (
                xp.asarray(own)[:, *(i if n != 1 else 0 for i, n in zip(at, operand.shape[1:], strict=True))]
                for own, operand in zip(pair, step.operands, strict=True)
            )
            totals = small + large
            if noise is not None:  # The best label under Gumbel noise is a draw from the softmax.
                totals = totals - totals.max(0, initial=FORBIDDEN) + noise[step.node, : len(totals)]
            ranks[step.node] = totals.argmax(0).astype(np.int32)
    return xp.stack([ranks[node] for node in range(len(tree.sizes) - 1)])


def _gathered(xp: Namespace, parts: list[tuple[Tensor, Tensor]], length: int, dtype: Tensor) -> Tensor:
    """Add values into a vector, each at its position."""
    if not parts:
        return xp.zeros(length, dtype)
    index, values = (xp.concatenate([own.ravel() for own in column]) for column in zip(*parts, strict=True))
    return sum_by(index, values, length)


@contextlib.contextmanager
def _progress(xp: Namespace, plan: EliminationPlan, passes: int) -> Iterator[Tick]:
    """Give a function that counts entries. A long run shows a bar, on a terminal or in a notebook."""
    if xp is not np or not is_shown(None) or plan.seconds < _LONG / 10:
        yield lambda entries: None
        return
    from tqdm import tqdm

    total = sum(step.entries * batch.nodes.shape[1] for batch in plan.batches for step in batch.tree.steps)
    layout = "elimination: {percentage:.0f}% [{elapsed}<{remaining}]"
    with tqdm(total=passes * total, bar_format=layout, delay=_LONG, leave=False) as bar:
        yield bar.update
