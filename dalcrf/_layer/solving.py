"""Solving a batch: as one union or example by example, and on chains with a weight for each token."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks
from dalcrf._api.infer import Inference
from dalcrf._api.pair_arguments import as_pair_scores
from dalcrf._data.arrays import Tensor, as_array, finite, is_traced, max_normalised_rows, nan_unless, surely
from dalcrf._data.factors import Fixed, Table
from dalcrf._distributions.batches import edge_places, map_members
from dalcrf._distributions.graphs import Distribution
from dalcrf._forests.passes import sweep
from dalcrf._forests.schedule import in_lanes
from dalcrf._layer.padded import Batch, flat, permuted
from dalcrf._method.pair_scores import PairScores
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import TRACE, Backend, backend_for

LARGE = 1 << 20
"""With this many node scores, an example gains nothing from being solved beside others."""


def solve(function: Callable, batch: Batch, *, by_example: bool = False) -> tuple[Any, Any]:
    """Call a function that returns a loss and an `Inference`, either of which may be None.

    The results are the union's, or `by_example` have a first axis for the examples. In a trace, large
    examples take turns, so that only one holds a solver's memory, and each stops when it is done.
    """
    examples, nodes, labels = batch.arrays["node_scores"].shape
    large = nodes * labels >= LARGE
    backend = backend_for(vars(batch))
    if by_example:
        loss, result = _apart(function, batch, backend, large)
    elif large and len(batch.shape) > 2 and examples > 1 and backend is TRACE:
        losses, results = _apart(function, batch, backend, large)
        loss = jax.tree.map(jnp.sum, losses)
        result = None if results is None else _joined(results)
    else:
        loss, result = together(function, batch)
    if result is None or batch.source is None:
        return loss, result
    # With `skip_masked`, the nodes and the edges go back to their positions.
    tables = {
        "nodes": permuted(result.nodes, batch.source.argsort(axis=1)),
        "edges": permuted(vars(result)["edges"], edge_places(batch.source)),
    }
    return loss, result.replace(**jax.device_put(tables))


def as_distribution(batch: Batch) -> Distribution:
    """Return the examples as the members of a distribution, which answers in the shape of the logits."""
    arguments = batch.arguments(
        batch.arrays | {"node_mask": None if surely(batch.live.all()) else batch.live}
    )
    edges = batch.edges[0] if len(batch.edges) == 1 else batch.edges
    distribution = Distribution(edges=edges, approximation=arguments.pop("entropy"), **arguments)
    distribution = distribution.replace(_source=batch.source)
    if len(batch.shape) == 1:
        return jax.tree.map(itemgetter(0), distribution)
    return distribution.replace(_shape=batch.shape[1:])


def together(function: Callable, batch: Batch) -> Any:
    """Call `infer`, a loss or `decode` on the union."""

    def in_each_example(group: Fixed) -> Fixed:
        repeated = jax.tree.map(lambda rows: flat(rows[None].repeat(len(batch.live), 0)), group)
        if isinstance(group, Table) and group.scores.ndim == len(group.shape):  # One table serves all.
            repeated = repeated.replace(scores=group.scores)
        return repeated.replace(nodes=batch.in_union(group.nodes))

    arguments = batch.arguments(jax.tree.map(flat, batch.arrays))
    if "factors" in arguments:
        arguments["factors"] = [*map(in_each_example, arguments["factors"])]
    return function(edges=batch.in_union(batch.edges), **arguments)


def _apart(function: Callable, batch: Batch, backend: Backend, large: bool) -> Any:
    """Call the function on each example, and stack its results."""
    examples, _, labels = batch.arrays["node_scores"].shape
    arrays = batch.arrays | {"edges": batch.edges}
    init = batch.options.get("init")
    if isinstance(init, Inference):
        arrays["multipliers"] = as_array(init._multipliers).reshape(examples, batch.edges.shape[1], 2, labels)

    def solve_example(example: dict) -> Any:
        arguments = batch.arguments(example)
        if isinstance(init, Inference):
            arguments["init"] = init.replace(_multipliers=arguments.pop("multipliers"))
        loss, result = function(**arguments)
        if result is not None and "slots" not in arguments:
            # Each example may have chosen its own slots, so only whole tables can be stacked.
            result = result.replace(edges=result.edges)
        return loss, result

    arrays = jax.tree.map(_once_if_alike, arrays)
    results = map_members(solve_example, arrays, examples, backend, in_turn=large)
    # JAX cannot transpose a scan whose results pass through `device_put`, if only some are differentiated.
    return results if backend is TRACE else backend.put(results)


def _once_if_alike(array: Tensor) -> Tensor:
    """Keep only the first example's rows if all are known to be the same, so that they stay concrete."""
    return array if is_traced(array) or (array != array[:1]).any() else array[:1]


def _joined(results: Inference) -> Inference:
    """Return the union's result, given those of its examples. Its status is the first failure's."""
    tables = {name: vars(results)[name] for name in ("nodes", "edges", "factors", "_multipliers")}
    return results.replace(
        **jax.tree.map(flat, tables),
        value=results.value.sum(),
        gap=results.gap.sum(),
        residual=results.residual.max(),
        epochs=results.epochs.max(),
        _code=results._code[(results._code != int(Status.CONVERGED)).argmax()],
    )


def weighted_losses(batch: Batch, weight: Tensor) -> Array:
    """Return Σ weight · −log p(a token's label | the labels before it) for each chain, under the exact CRF.

    With weights of 1 the terms sum to the negative log-likelihood. The scores must be checked elsewhere.
    """
    checks = Checks()
    union = batch.arguments(jax.tree.map(flat, batch.arrays))
    logits = union["node_scores"]
    labels = logits.shape[1]
    pairs, dtype = as_pair_scores(union["edge_scores"], batch.live[:, 1:].size, labels, logits.dtype)
    weight = checks.weight(weight.ravel(), batch.live.ravel(), dtype)
    observed = union.get("allowed", np.True_)
    if "labels" in union:
        observed = observed & (union["labels"][:, None] == np.arange(labels))
    return _chain_rule(logits.astype(dtype), observed, pairs, batch.live, nan_unless(checks.valid, weight))


@jax.jit
def _chain_rule(logits: Array, observed: Array, pairs: PairScores, live: Array, weight: Array) -> Array:
    """Compare the mass of all labels at each token with that of its `observed` ones.

    Both take a message from the observed labels before the token, and one from all labels after it.
    `live` is [batch, length], and the other arrays are the union's.
    """
    padding = ~live.reshape(-1, 1)
    free = max_normalised_rows(finite(jnp.where(padding, 0, logits)))
    clamped = finite(jnp.where(observed | padding, free, -np.inf))
    joined = live[:, :-1] & live[:, 1:]
    context = jnp.zeros_like(free)
    if joined.size:
        chains = in_lanes(*live.shape).replace(live=joined.T.ravel())
        pairs = chains.arrange(pairs.only(joined.ravel()).finite())
        before = sweep(chains, clamped, pairs, upward=False, soft=True)
        after = sweep(chains, free, pairs, upward=True, soft=True)
        context = before.received + after.received
    losses = jax.nn.logsumexp(context + free, 1) - jax.nn.logsumexp(context + clamped, 1)
    return (weight * losses).reshape(live.shape).sum(1)
