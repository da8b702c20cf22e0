"""Solving each example of a batch by itself."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._api.infer import Inference
from dalcrf._api.pair_arguments import as_pair_scores
from dalcrf._data.arrays import namespace
from dalcrf._data.shapes import EdgeList, NodeRows, Tensor
from dalcrf._runtime.status import Status

LARGE = 1 << 20
"""With this many node scores, an example gains nothing from being solved beside others."""

_PER_NODE = "labels", "node_mask", "sample_weight"


def each(
    function: Callable[..., Any], scores: tuple[NodeRows, Any, EdgeList], batch: int, **options: Any
) -> Any:
    """Call `infer` or a loss on each example of a union, and stack the results.

    Large examples take turns, so that only one holds a solver's memory, and each stops when it is done.
    """
    nodes, pairs, edges = scores
    size, count = len(nodes) // max(batch, 1), len(edges) // max(batch, 1)
    pairs, init = as_pair_scores(pairs, len(edges), nodes.shape[1], nodes.dtype)[0], options.pop("init", None)
    edges, starts = edges.reshape(batch, count, 2), size * np.arange(batch, dtype=np.int32)[:, None, None]
    edges = namespace(edges).where(edges >= starts, edges - starts, edges)
    rows = nodes, {name: options.pop(name) for name in _PER_NODE if name in options}
    rows = jax.tree.map(lambda array: array.reshape(batch, size, *array.shape[1:]), rows)

    def one(example: tuple[NodeRows, dict[str, Tensor], EdgeList, Tensor]) -> Any:
        nodes, given, edges, index = example

        def own(array: Tensor, axis: int = -1) -> Tensor:
            return lax.dynamic_slice_in_dim(jnp.asarray(array), index * count, count, axis)

        start = init.replace(_multipliers=own(init._multipliers, 0)) if isinstance(init, Inference) else init
        return function(nodes, pairs.map_edges(own), edges, init=start, **given, **options)

    examples: Any = *rows, edges, np.arange(batch, dtype=np.int32)
    return lax.map(one, examples) if size * nodes.shape[1] >= LARGE else jax.vmap(one)(examples)


def joined(stacked: Inference) -> Inference:
    """Return the union's result, given those of its examples. Its status is the first failure's."""
    parts = {name: vars(stacked)[name] for name in ("nodes", "edges", "_multipliers")}
    return stacked.replace(
        **jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), parts),
        value=stacked.value.sum(),
        gap=stacked.gap.sum(),
        residual=stacked.residual.max(),
        epochs=stacked.epochs.max(),
        _code=stacked._code[(stacked._code != int(Status.CONVERGED)).argmax()],
    )
