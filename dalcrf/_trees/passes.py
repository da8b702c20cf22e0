"""One pass of messages along a schedule, with max or log-sum-exp, and the labels that follow from it.

Pair scores and messages are in the schedule's slots. Everything runs in NumPy on host arrays.
"""

from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import namespace
from dalcrf._data.shapes import Labels, Mask, NodeRows, PerClique, Tables
from dalcrf._kernels.fusion import materialised
from dalcrf._kernels.pair_scores import PairScores
from dalcrf._kernels.products import top
from dalcrf._kernels.tables import FORBIDDEN, first_largest
from dalcrf._trees.propagation import Kept, propagate
from dalcrf._trees.schedule import Schedule


class Pass(NamedTuple):
    """The outcome of one pass.

    Attributes:
        received: [nodes, K], the sum of the messages to each node.
        messages: [K, slots]. The highest entry of each is 0.
        offsets: [slots], what was taken from each message to make it so.
        sent: [K, slots], the `cavity` that each message was made from.
    """

    received: NodeRows
    messages: Tables
    offsets: PerClique
    sent: Tables


def sweep(
    schedule: Schedule,
    scores: NodeRows,
    pairs: PairScores,
    *,
    upward: bool,
    opposite: Tables | None = None,
    share: PerClique | None = None,
    soft: bool = False,
) -> Pass:
    """Pass a message along every live edge: that of `share` · the sender's belief - the `opposite` message.

    A belief is a node's scores and all messages to it. On a forest, one pass upward and one back are exact.

    Args:
        scores: [nodes, K], with the `opposite` messages already added.
        upward: Whether later nodes send to earlier ones.
        opposite: The messages of the last pass the other way. The default is zeros.
        share: For each slot. The default is 1.
        soft: That of `PairScores.message`.
    """
    backward = schedule.backward(upward)
    each_way = None if isinstance(backward, bool) else backward

    def send(beliefs: Tables, chunk: tuple) -> tuple[Tables, Kept]:
        pairs, opposite, share, way = chunk
        sent, taken = cavity(beliefs, opposite, share)
        message = pairs.message(sent, backward if way is None else way, soft=soft)
        peak = top(message)
        message = message - peak
        return message, (message, peak + taken, sent)

    slots = pairs, opposite, share, each_way
    received, kept = propagate(schedule, scores, send, slots, upward=upward)
    return Pass(received, *kept)


def cavity(beliefs: Tables, opposite: Tables | None, share: PerClique | None) -> tuple[Tables, PerClique]:
    """Return share · beliefs - opposite, less a constant for each edge, and those constants.

    Labels that a belief forbids stay forbidden, whatever message it had.
    """
    xp = namespace(beliefs, opposite, share)
    peak = top(beliefs)
    sent = beliefs - peak
    if share is not None:
        sent = share * sent
        peak = xp.where(peak > FORBIDDEN, share * peak, FORBIDDEN)
    if opposite is not None:
        sent = sent - opposite
    return xp.where(beliefs > FORBIDDEN / 2, sent, FORBIDDEN), peak


def assign(schedule: Schedule, scores: NodeRows, pairs: PairScores) -> NodeRows:
    """Give each node in turn its best label, given those of the nodes before it.

    Args:
        scores: [nodes, K], with the messages of an upward pass added.

    Returns:
        The scores with those of the pairs that each label would make. `labels_of` reads them.
    """

    def send(totals: Tables, chunk: tuple[PairScores, Mask | None]) -> tuple[Tables, Kept]:
        pairs, flipped = chunk
        xp = namespace(totals)
        labels = totals.argmax(0).astype(np.int32)
        to_first, to_second = pairs.given(xp.stack([labels, labels]))
        return to_second if flipped is None else xp.where(flipped, to_first, to_second), ()

    return scores + propagate(schedule, scores, send, (pairs, schedule.flipped), upward=False)[0]


def labels_of(totals: NodeRows) -> Labels:
    """Return each node's first best label."""
    if namespace(totals) is np:
        return totals.argmax(1).astype(np.int32)
    return first_largest(materialised(totals.T))


def best_labels(schedule: Schedule, scores: NodeRows, pairs: PairScores) -> Labels:
    """Return labels that are the best on every component with no loop. `pairs` is in the edges' order."""
    pairs = schedule.arrange(pairs)
    beliefs = scores + sweep(schedule, scores, pairs, upward=True).received
    return labels_of(assign(schedule, beliefs, pairs))
