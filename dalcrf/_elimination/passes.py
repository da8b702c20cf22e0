"""The passes over a plan: up to log Z or the best score, and back down to marginals or labels.

All take `scores`: the nodes' [nodes, K], and then each group's. NumPy works in float64, and if any input is
traced the passes are JAX's. `_upward` chooses among their forms for a batch. A piece's value stands at its
first node, and is below `FORBIDDEN / 2` if it allows nothing. Its marginals and labels then mean nothing.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dalcrf._data.arrays import FORBIDDEN, Labels, Namespace, NodeRows, PerClique, Tensor, namespace
from dalcrf._data.memory import memory_limit
from dalcrf._data.segments import sum_by
from dalcrf._elimination import rolled, unrolled
from dalcrf._elimination.contraction import Tree
from dalcrf._elimination.halves import sum_by_halves
from dalcrf._elimination.plan import EliminationPlan, PieceBatch
from dalcrf._elimination.unrolled import Tick
from dalcrf._elimination.waves import sum_in_waves
from dalcrf._runtime.host import is_shown

_AT_ONCE = 1 << 22  # NumPy takes as many members at a time as have so many entries.
_KEPT_BYTES = 16  # For each entry that is kept between passes down, with as much again to work in.
_MANY_ENTRIES = 5e7  # A run with fewer needs no progress bar.
_DELAY = 3  # The seconds after which a bar appears.

Eliminated = rolled.Eliminated | unrolled.Eliminated

Found = list[tuple[Any, Any]]
"""Each batch, and any waves, with something that was found in it."""


class Purpose(enum.Enum):
    """What a pass up is for."""

    SUMS = enum.auto()  # log Z and the marginals.
    CONDITIONALS = enum.auto()  # Each node's log probabilities given the later nodes, however low.
    MAXIMUM = enum.auto()


def log_partition(plan: EliminationPlan, scores: list[Tensor]) -> tuple[PerClique, list[Tensor]]:
    """Return [nodes] with each piece's log Z, and an empty list in place of marginals."""
    return _up_and_back(namespace(plan, scores), plan, scores, lambda *_: None)[0], []


def marginals(plan: EliminationPlan, scores: list[Tensor]) -> tuple[PerClique, list[Tensor]]:
    """Return each piece's log Z, and the marginals, which are its gradient in the scores."""
    xp = namespace(plan, scores)
    values, found = _up_and_back(xp, plan, scores, lambda _, eliminated: eliminated.marginals(), passes=2)
    ends = np.cumsum([tables.size for tables in scores])
    flat = _scattered(xp, [(batch.positions, rows) for batch, rows in found], int(ends[-1]), values.dtype)
    if plan.folded.size:
        flat += sum_by(plan.folded[0], flat[plan.folded[1]], len(flat))
    groups = zip(xp.split(flat, ends[:-1]), scores, strict=True)
    return values, [entries.reshape(tables.shape) for entries, tables in groups]


def log_marginals(plan: EliminationPlan, scores: list[Tensor]) -> tuple[PerClique, list[Tensor]]:
    """Return each piece's log Z, and the logarithms of the nodes' marginals, which never underflow."""
    xp = namespace(plan, scores)
    values, found = _up_and_back(
        xp,
        plan,
        scores,
        lambda _, eliminated: eliminated.node_log_marginals(),
        passes=2,
        purpose=Purpose.CONDITIONALS,
    )
    return values, [_node_scores(xp, plan, found, values.dtype)]


def draw(plan: EliminationPlan, scores: list[Tensor], noise: Tensor = None) -> tuple[PerClique, Tensor]:
    """Return each piece's log Z and [samples, nodes] exact samples, given [samples, nodes, K] Gumbel noise.

    With no noise, return each piece's best score and one row of labels that reach it. The nodes that the
    plan leaves out get 0.
    """
    xp = namespace(plan, scores, noise)

    def ranks(batch: PieceBatch, eliminated: Eliminated) -> Tensor:
        return eliminated.backtrack(_noise_of(batch, noise))[0]

    values, found = _up_and_back(
        xp, plan, scores, ranks, purpose=Purpose.MAXIMUM if noise is None else Purpose.CONDITIONALS
    )
    return values, _labels(xp, plan, found, 1 if noise is None else len(noise))


def completion(
    plan: EliminationPlan, scores: list[Tensor]
) -> tuple[Labels, Callable[[NodeRows], tuple[Labels, NodeRows]]]:
    """Return the two things that `labellings.list_best` asks for.

    One pass up serves every labelling, unless there is no room to keep the tables of all pieces.
    """
    xp = namespace(plan, scores)
    pass_up = partial(_up_and_back, xp, plan, scores, purpose=Purpose.MAXIMUM)
    entries = sum(batch.tree.stored * batch.nodes.shape[1] for batch in plan.batches)
    has_room = _KEPT_BYTES * entries <= memory_limit(on_host=True)
    kept = pass_up(lambda _, eliminated: eliminated)[1] if has_room else None
    order = xp.concatenate([batch.nodes[np.flip(batch.tree.order)].ravel() for batch in plan.batches])

    def complete(clamps: NodeRows) -> tuple[Labels, NodeRows]:
        noise = xp.take_along_axis(clamps, plan.ranked, 1)[None]

        def way_back(batch: PieceBatch, eliminated: Eliminated) -> tuple[Tensor, list[Tensor]]:
            return eliminated.backtrack(_noise_of(batch, noise))

        if kept is None:
            _, found = pass_up(way_back)
        else:
            found = [(batch, way_back(batch, eliminated)) for batch, eliminated in kept]
        ranks = [(batch, chosen) for batch, (chosen, _) in found]
        margins = [(batch, xp.concatenate(rows)) for batch, (_, rows) in found]
        return _labels(xp, plan, ranks, 1)[0], _node_scores(xp, plan, margins, scores[0].dtype)

    return order.argsort(), complete


def _up_and_back(
    xp: Namespace,
    plan: EliminationPlan,
    scores: list[Tensor],
    way_back: Callable[[Any, Any], Any],
    *,
    passes: int = 1,
    purpose: Purpose = Purpose.SUMS,
) -> tuple[PerClique, Found]:
    """Return the pieces' values, and what the `way_back` finds in each batch.

    NumPy takes the members a few at a time, so that it has room for their tables.
    """
    allowed = xp.where(plan.allowed, scores[0], -np.inf)
    flat = xp.concatenate([tables.ravel() for tables in (allowed, *scores[1:])])
    if plan.folded.size:
        flat += sum_by(plan.folded[1], flat[plan.folded[0]], len(flat))
    values: list[tuple[Tensor, Tensor]] = []
    found: Found = []

    def solve(batch: PieceBatch) -> None:
        eliminated = _upward(xp, batch.tree, flat[batch.positions], tick, purpose)
        values.append((batch.nodes[0], eliminated.values))
        found.append((batch, way_back(batch, eliminated)))

    with _progress(xp, plan, passes) as tick:
        for whole in plan.batches:
            members = whole.nodes.shape[1]
            stride = max(_AT_ONCE // whole.tree.stored, 1) if xp is np and members > 1 else members
            for first in range(0, members, stride):
                some = slice(first, first + stride)
                solve(PieceBatch(whole.nodes[:, some], whole.positions[:, some], whole.tree))
    if plan.waves is not None:
        summed = sum_in_waves(plan.waves, flat)
        values.append((plan.waves.nodes, summed.values))
        found.append((plan.waves, way_back(plan.waves, summed)))
    return _scattered(xp, values, len(allowed), flat.dtype), found


def _upward(xp: Namespace, tree: Tree, entries: Tensor, tick: Tick, purpose: Purpose) -> Any:
    """Choose how to pass up a tree, given its leaves' [entries, members]."""
    maximum = purpose is Purpose.MAXIMUM
    if xp is np and purpose is Purpose.SUMS and (summed := sum_by_halves(tree, entries)):
        return summed
    if xp is not np and (layout := rolled.lay_out(tree, entries.shape[1])):
        return rolled.upward(layout, entries, maximum=maximum)
    return unrolled.upward(xp, tree, entries, tick, maximum=maximum)


def _noise_of(batch: PieceBatch, noise: Tensor) -> Tensor:
    """Turn [samples, nodes, K] into what `backtrack` takes."""
    return None if noise is None else noise[:, batch.nodes].transpose(1, 3, 0, 2)


def _labels(xp: Namespace, plan: EliminationPlan, found: Found, samples: int) -> Tensor:
    """Turn the batches' ranks into labels, [samples, nodes]."""
    count = len(plan.solved)
    rows = count * np.arange(samples)[:, None]
    placed = [(batch.nodes[:, None] + rows, ranks) for batch, ranks in found]
    ranks = _scattered(xp, placed, samples * count, np.int32).reshape(samples, count)
    return xp.asarray(plan.ranked)[np.arange(count), ranks]


def _node_scores(xp: Namespace, plan: EliminationPlan, found: Found, dtype: Tensor) -> NodeRows:
    """Turn scores of the entries of the batches' nodes into [nodes, K], with -inf for what is forbidden."""
    placed = [(batch.positions[: len(rows)], rows) for batch, rows in found]
    rows = _scattered(xp, placed, plan.allowed.size, dtype).reshape(plan.allowed.shape)
    return xp.where(plan.allowed & (rows > FORBIDDEN / 2), rows, -np.inf)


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
