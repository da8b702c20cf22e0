"""Solving the examples of a batch together, or each by itself."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from dalcrf._api.infer import Inference
from dalcrf._data.factors import Fixed, Table
from dalcrf._data.shapes import Tensor, as_array, is_traced, namespace
from dalcrf._layer.padded import Batch, flat
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import HOST, backend_for

LARGE = 1 << 20
"""With this many node scores, an example gains nothing from being solved beside others."""


def together(function: Callable[..., Any], batch: Batch, **options: Any) -> Any:
    """Call `infer`, a loss or `decode` on the disjoint union."""
    per_node = jax.tree.map(flat, batch.per_node)
    if "factors" in options:
        options["factors"] = [_in_each_example(group, *batch.mask.shape) for group in options["factors"]]
    return function(flat(batch.logits), batch.pairs(flat), batch.union_edges(), **per_node, **options)


def _in_each_example(group: Fixed, examples: int, nodes: int) -> Fixed:
    """Repeat a group of factors, whose nodes are numbered within one example, for the union."""
    xp = namespace(group.nodes)
    repeated = jax.tree.map(
        lambda rows: flat(namespace(rows).broadcast_to(rows, (examples, *rows.shape))), group
    )
    if isinstance(group, Table) and group.scores.ndim == len(group.shape):
        repeated = repeated.replace(scores=group.scores)
    starts = nodes * np.arange(examples, dtype=np.int32)[:, None, None]
    # A traced node that is out of range must stay invalid, and not reach into the next example.
    moved = xp.where(group.nodes >= nodes, -2, xp.where(group.nodes < 0, group.nodes, group.nodes + starts))
    return repeated.replace(nodes=flat(moved))


def apart(function: Callable[..., Any], batch: Batch, **options: Any) -> Any:
    """Call a function that returns a loss and an `Inference`, or None for either, on each example.

    Large examples take turns, so that only one holds a solver's memory, and each stops when it is done.
    """
    count, nodes, labels = batch.logits.shape
    init = options.pop("init", None)
    multipliers = None
    if isinstance(init, Inference):
        multipliers = as_array(init._multipliers).reshape(count, batch.edges.shape[1], 2, labels)
    arrays, form = jax.tree.flatten((batch._replace(shared=None), multipliers))
    # What the examples share is not mapped over, so edges and masks that are concrete stay so.
    varying = {at: array for at, array in enumerate(arrays) if not _is_shared(array)}

    def solve(rows: dict[int, Tensor]) -> Any:
        leaves = [rows[at] if at in rows else array[0] for at, array in enumerate(arrays)]
        own, multipliers = jax.tree.unflatten(form, leaves)
        start = init if multipliers is None else init.replace(_multipliers=multipliers)
        pairs = own._replace(shared=batch.shared).pairs(as_array)
        return function(own.logits, pairs, own.edges, init=start, **own.per_node, **options)

    if count and backend_for(batch, options, init) is HOST:
        results = [solve({at: array[index] for at, array in varying.items()}) for index in range(count)]
        if options.get("slots") is None:  # Each example may have chosen its own.
            results = [(value, out and out.replace(edges=out.edges)) for value, out in results]
        return HOST.put(jax.tree.map(lambda *parts: np.stack(parts), *results))
    varying[-1] = np.arange(count)  # The examples may share everything.
    return lax.map(solve, varying) if nodes * labels >= LARGE else jax.vmap(solve)(varying)


def joined(stacked: Inference) -> Inference:
    """Return the union's result, given those of its examples. Its status is the first failure's."""
    parts = {name: vars(stacked)[name] for name in ("nodes", "edges", "factors", "_multipliers")}
    return stacked.replace(
        **jax.tree.map(flat, parts),
        value=stacked.value.sum(),
        gap=stacked.gap.sum(),
        residual=stacked.residual.max(),
        epochs=stacked.epochs.max(),
        _code=stacked._code[(stacked._code != int(Status.CONVERGED)).argmax()],
    )


def _is_shared(array: Tensor) -> bool:
    return len(array) == 1 or (len(array) > 1 and not is_traced(array) and bool((array == array[:1]).all()))
