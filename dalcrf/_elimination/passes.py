"""The passes over a plan: up to log Z or the best score, and back down to marginals or labels.

All take `scores`: the nodes' [nodes, K], and then each group's. NumPy works in float64, and if any input is
traced the same code emits JAX, but for the pieces that are `rolled`. A piece's value stands at its first
node, and is below `FORBIDDEN / 2` if it allows nothing. Its marginals and labels then mean nothing.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dalcrf._data.arrays import FORBIDDEN, Namespace, PerClique, Tensor, constant, namespace
from dalcrf._data.segments import sum_by
from dalcrf._elimination import rolled
from dalcrf._elimination.contraction import (
    MEMBERS,
    Scope,
    Tree,
    eliminate,
    log_total,
    marginalise,
    sum_to_operands,
)
from dalcrf._elimination.plan import EliminationPlan, PieceBatch
from dalcrf._runtime.host import is_shown

_AT_ONCE = 1 << 22  # NumPy takes as many members at a time as have so many entries.
_MANY_ENTRIES = 5e7  # A run with fewer needs no progress bar.
_DELAY = 3  # The seconds after which a bar appears.

Operands = list[tuple[Tensor, Tensor]] | rolled.Eliminated
"""The two operands of each step that eliminates a node, which a pass back uses up, or the rolled buckets."""

Tick = Callable[[float], object]


def log_partition(plan: EliminationPlan, scores: list[Tensor]) -> tuple[PerClique, list[Tensor]]:
    """Return [nodes] with each piece's log Z, and an empty list in place of marginals."""
    return _up_and_back(namespace(plan, scores), plan, scores)[0], []


def marginals(plan: EliminationPlan, scores: list[Tensor]) -> tuple[PerClique, list[Tensor]]:
    """Return each piece's log Z, and the marginals, which are its gradient in the scores."""
    xp = namespace(plan, scores)
    values, leaves = _up_and_back(xp, plan, scores, _downward, passes=2)
    ends = np.cumsum([tables.size for tables in scores])
    flat = _scattered(xp, leaves, int(ends[-1]), values.dtype)
    if plan.folded.size:
        flat += sum_by(plan.folded[0], flat[plan.folded[1]], len(flat))
    groups = zip(xp.split(flat, ends[:-1]), scores, strict=True)
    return values, [entries.reshape(tables.shape) for entries, tables in groups]


def log_marginals(
    plan: EliminationPlan, scores: list[Tensor], *, maximum: bool = False
) -> tuple[PerClique, list[Tensor]]:
    """Return each piece's log Z, and the logarithms of the nodes' marginals, which never underflow.

    With `maximum`, these are each piece's best score, and how far below it the best with each label lies.
    """
    xp = namespace(plan, scores)
    way_back = partial(_downward, in_logarithms=True, maximum=maximum)
    values, leaves = _up_and_back(xp, plan, scores, way_back, passes=2, maximum=maximum)
    flat = _scattered(xp, leaves, sum(tables.size for tables in scores), values.dtype)
    logs = flat[: plan.allowed.size].reshape(plan.allowed.shape)
    return values, [xp.where(plan.allowed & (logs > FORBIDDEN / 2), logs, -np.inf)]


def draw(plan: EliminationPlan, scores: list[Tensor], noise: Tensor = None) -> tuple[PerClique, Tensor]:
    """Return each piece's log Z and [samples, nodes] exact samples, given [samples, nodes, K] Gumbel noise.

    With no noise, return each piece's best score and one row of labels that reach it. The nodes that the
    plan leaves out get 0.
    """
    xp = namespace(plan, scores, noise)
    count = len(plan.solved)
    samples = 1 if noise is None else len(noise)
    values, ranks = _up_and_back(xp, plan, scores, partial(_backtrack, noise), maximum=noise is None)
    rows = count * np.arange(samples)[:, None]
    placed = [(nodes[:, None] + rows, chosen) for nodes, chosen in ranks]
    ranks = _scattered(xp, placed, samples * count, np.int32).reshape(samples, count)
    return values, xp.asarray(plan.ranked)[np.arange(count), ranks]


def _up_and_back(
    xp: Namespace,
    plan: EliminationPlan,
    scores: list[Tensor],
    way_back: Callable[..., tuple[Tensor, Tensor]] | None = None,
    *,
    passes: int = 1,
    maximum: bool = False,
) -> tuple[PerClique, Tensor]:
    """Return the pieces' values, and a list of what the `way_back` finds in each batch.

    NumPy takes the members a few at a time, so that it has room for their tables.
    """
    allowed = xp.where(plan.allowed, scores[0], -np.inf)
    flat = xp.concatenate([tables.ravel() for tables in (allowed, *scores[1:])])
    if plan.folded.size:
        flat += sum_by(plan.folded[1], flat[plan.folded[0]], len(flat))
    values = []
    results = []
    with _progress(xp, plan, passes) as tick:
        for whole in plan.batches:
            members = whole.nodes.shape[1]
            stride = max(_AT_ONCE // whole.tree.stored(), 1) if xp is np and members > 1 else members
            for first in range(0, members, stride):
                some = slice(first, first + stride)
                batch = PieceBatch(whole.nodes[:, some], whole.positions[:, some], whole.tree)
                value, operands = _upward(xp, batch.tree, flat[batch.positions], tick, maximum=maximum)
                values.append((batch.nodes[0], value))
                if way_back is not None:
                    results.append(way_back(xp, batch, operands, tick))
    return _scattered(xp, values, len(allowed), flat.dtype), results


def _upward(
    xp: Namespace, tree: Tree, entries: Tensor, tick: Tick, *, maximum: bool
) -> tuple[Tensor, Operands]:
    """Take the leaves' [entries, members]. Return each member's value, and what a pass back reads."""
    if xp is not np and (layout := rolled.lay_out(tree, entries.shape[1])) is not None:
        return rolled.upward(layout, entries, maximum=maximum)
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
    return xp.maximum(table + shift, FORBIDDEN), operands


def _downward(
    xp: Namespace,
    batch: PieceBatch,
    operands: Operands,
    tick: Tick,
    *,
    in_logarithms: bool = False,
    maximum: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the positions of the leaves' entries and their marginals, both [entries, members].

    In logarithms, only those of the nodes are sure to be there.
    """
    if isinstance(operands, rolled.Eliminated):
        if not in_logarithms:
            return batch.positions, operands.marginals(len(batch.positions))
        logs = operands.node_log_marginals(maximum=maximum)
        return batch.positions[: len(logs)], logs
    tree = batch.tree
    members = batch.nodes.shape[1]
    add_logs = partial(log_total, maximum=maximum)
    certain = 0 if in_logarithms else 1
    tables = {tree.steps[-1].result: xp.full(members, certain, operands[-1][1].dtype)}
    for step in reversed(tree.steps):
        marginal = tables.pop(step.result).reshape(1, *step.shape)
        if in_logarithms:
            if step.node is not None:
                joint = xp.add(*operands.pop())
                marginal = marginal + (joint - add_logs(joint, (0,)))
            pair = sum_to_operands(step, marginal, add_logs)
        elif step.node is None:
            pair = sum_to_operands(step, marginal)
        else:  # The operands get no name, so that they are freed before their marginals are reshaped.
            pair = marginalise(xp, step, *operands.pop(), marginal)
        for (number, axes, _), table in zip(step.operands, pair, strict=True):
            back = sorted(range(len(axes)), key=axes.__getitem__)
            tables[number] = table.reshape([tree.shapes[number][axis] for axis in axes]).transpose(back)
        tick(step.entries * members)
    return batch.positions, xp.concatenate([tables[leaf].reshape(-1, members) for leaf in range(tree.leaves)])


def _backtrack(
    noise: Tensor, xp: Namespace, batch: PieceBatch, operands: Operands, tick: Tick
) -> tuple[Tensor, Tensor]:
    """Choose each node's rank given the later nodes'. Return the nodes, and [nodes, samples, members]."""
    count, members = batch.nodes.shape
    sizes = (*batch.tree.sizes, members)
    ranks = {MEMBERS: np.arange(members, dtype=np.int32)[None]}
    if noise is not None:
        noise = noise[:, batch.nodes].transpose(1, 3, 0, 2)
    if isinstance(operands, rolled.Eliminated):
        return batch.nodes, operands.backtrack(noise)

    def index(nodes: Scope) -> Tensor:
        flat: Tensor = 0
        for node in nodes:
            flat = flat * sizes[node] + ranks[node]
        return flat

    for step in reversed(batch.tree.steps):
        if step.node is not None:
            indices = [*map(index, step.kept)]
            small, large = (
                xp.asarray(table)[
                    :, *(0 if n == 1 else i for i, n in zip(indices, operand.shape[1:], strict=True))
                ]
                for table, operand in zip(operands.pop(), step.operands, strict=True)
            )
            totals = small + large
            if noise is not None:  # The best label under Gumbel noise is a draw from the softmax.
                totals = totals - totals.max(0, initial=FORBIDDEN) + noise[step.node, : len(totals)]
            ranks[step.node] = totals.argmax(0).astype(np.int32)
    return batch.nodes, xp.stack([ranks[node] for node in range(count)])


def _scattered(xp: Namespace, placed: list[tuple[Tensor, Tensor]], length: int, dtype: Tensor) -> Tensor:
    """Add up pairs of positions and values into a vector."""
    if not placed:
        return xp.zeros(length, dtype)
    positions, values = (
        xp.concatenate([array.ravel() for array in column]) for column in zip(*placed, strict=True)
    )
    return sum_by(positions, values, length)


@contextlib.contextmanager
def _progress(xp: Namespace, plan: EliminationPlan, passes: int) -> Iterator[Tick]:
    """Give a function that counts entries. A long run shows a bar, on a terminal or in a notebook."""
    total = passes * sum(plan.work()) if xp is np and is_shown(None) else 0
    if total < _MANY_ENTRIES:
        yield lambda entries: None
        return
    from tqdm import tqdm

    layout = "elimination: {percentage:.0f}% [{elapsed}<{remaining}]"
    with tqdm(total=total, bar_format=layout, delay=_DELAY, leave=False) as bar:
        yield bar.update
