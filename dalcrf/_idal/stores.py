"""Whether edge tables are held whole or in slots, and in how many."""

import math

import jax
import numpy as np

from dalcrf._data.memory import memory_limit
from dalcrf._data.shapes import NodeRows
from dalcrf._idal.cliques import CliqueSolver
from dalcrf._idal.plain import PlainSolver
from dalcrf._idal.slots import SlotIDAL, grown
from dalcrf._idal.solver import BlockIDAL
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy
from dalcrf._method.layout import TABLE_COPIES, Sizes
from dalcrf._method.problem import State
from dalcrf._method.roundoff import forbidden_below
from dalcrf._method.task import Task

_FEWEST_LABELS = 20
_FEWEST_ENTRIES = 1e7  # In all the tables. Below this, slots cost more to compile than they save.
_LOOKUP_COST = 1  # Of one weight for one slot, in whole steps on one entry.
_COPIES = 2  # Growing holds the old state beside the new one.


def given_store(solver: CliqueSolver, entropy: Entropy, slots: int, labels: int) -> CliqueSolver:
    """Return the solver that keeps at most `slots` entries of each edge's table."""
    kept = math.isqrt(slots)
    if kept >= labels:
        return solver
    if not _has_slots(solver, entropy):
        name = type(solver.inner).__name__ if isinstance(solver, PlainSolver) else "IDAL"
        raise ValueError(
            f"slots needs the entropy Gini, whose tables are mostly zeros, and the solver IDAL. Leave slots "
            f"out to use {type(entropy).__name__} with {name}."
        )
    return _in_slots(solver, kept, 0)


def best_store(
    solver: CliqueSolver,
    entropy: Entropy,
    sizes: Sizes,
    copies: int,
    warm: State | None = None,
    seen: float = math.inf,
) -> CliqueSolver:
    """Use slots where they save time or must save memory. They may grow, as far as whole tables.

    Args:
        copies: Of the state, that a solve holds.
        warm: The state to start from, in blocks. Its store is kept where that can be.
        seen: How many labels occur in training. The others are alike, so a node gives mass to all or none.
    """
    labels = sizes.labels
    limit = memory_limit()
    if not _has_slots(solver, entropy) or labels < _FEWEST_LABELS:
        return solver
    kept = math.ceil(min(2 * math.sqrt(labels), 0.3 * labels))
    lookups = _LOOKUP_COST * sizes.features[1] * kept**2
    quicker = sizes.edges * labels**2 >= _FEWEST_ENTRIES and lookups <= labels**2 and seen > kept
    if warm is not None and warm.kept is not None:
        kept = max(kept, warm.kept.shape[1])
    elif warm is not None and warm.nodes is not None:
        quicker = False
    if not quicker and sizes.memory(copies) <= limit:
        return solver
    growths = 0
    larger = grown(kept, labels)
    while sizes.memory(max(copies, _COPIES), larger) <= limit:
        growths += 1
        if larger is None:
            break
        larger = grown(larger, labels)
    return _in_slots(solver, kept, growths)


def inference_store(solver: CliqueSolver, task: Task) -> CliqueSolver:
    """Return `best_store` for concrete scores. Forbidden pairs could leave slots with no allowed one."""
    best = best_store(solver, task.entropy, task.sizes(), TABLE_COPIES)
    limit = -forbidden_below(task.entropy.strength) / 2
    moderate = (max(-part.min(), part.max()) < limit for part in jax.tree.leaves(task.offsets))
    return best if best.active and all(moderate) else solver


def slots_advice(nodes: NodeRows, kept: int) -> str:
    """Say so if some of these nodes give mass to every label that they keep."""
    full = np.count_nonzero(np.count_nonzero(nodes, axis=1) >= kept)
    return f"The {kept**2:,} slots are full at {full:,} nodes, so raise slots. " if full else ""


def _in_slots(solver: CliqueSolver, kept: int, growths: int) -> SlotIDAL:
    assert isinstance(solver, BlockIDAL)
    return SlotIDAL(solver.settings, kept=kept, growths=growths)


def _has_slots(solver: CliqueSolver, entropy: Entropy) -> bool:
    return type(solver) is BlockIDAL and type(entropy) is Gini
