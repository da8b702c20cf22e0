"""Solving a batch: as one union or example by example, and on chains with a weight for each token."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._api.checks import Checks
from dalcrf._api.infer import Inference
from dalcrf._api.pair_arguments import Pairs, as_pair_scores
from dalcrf._data.arrays import Tensor, as_array, finite, is_traced, max_normalised_rows, nan_unless, surely
from dalcrf._data.factors import Fixed, Table
from dalcrf._distributions.batches import edge_places
from dalcrf._distributions.graphs import Distribution
from dalcrf._layer.padded import Batch, flat, permuted
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import HOST, backend_for

LARGE = 1 << 20
"""With this many node scores, an example gains nothing from being solved beside others."""


def solve(function: Callable, batch: Batch, *, by_example: bool = False) -> tuple[Any, Any]:
    """Call a function that returns a loss and an `Inference`, either of which may be None.

    The results are the union's, or `by_example` have a first axis for the examples. In a trace, large
    examples take turns, so that only one holds a solver's memory, and each stops when it is done.
    """
    examples, nodes = batch.live.shape
    large = nodes * batch.logits.shape[1] >= LARGE
    on_host = backend_for(vars(batch)) is HOST
    if by_example:
        loss, result = _apart(function, batch, on_host, large)
    elif large and len(batch.shape) > 2 and examples > 1 and not on_host:
        losses, results = _apart(function, batch, on_host, large)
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
    examples, nodes = batch.live.shape
    leading = (examples,) if len(batch.shape) > 1 else ()

    def by_example(rows: Tensor, count: int) -> Tensor:
        return rows.reshape(*leading, count, *rows.shape[1:])

    pairs = batch.edge_scores
    edges = batch.edges.shape[1]
    if isinstance(pairs, Pairs) and np.ndim(pairs.weight):
        pairs = pairs.replace(weight=by_example(pairs.weight, edges))
    elif not isinstance(pairs, Pairs) and pairs.ndim == 3:
        pairs = by_example(pairs, edges)
    options = dict(batch.options)
    distribution = Distribution(
        by_example(batch.logits, nodes),
        pairs,
        batch.edges[0] if len(batch.edges) == 1 else batch.edges,
        node_mask=None if surely(batch.live.all()) else by_example(batch.live.ravel(), nodes),
        approximation=options.pop("entropy"),
        **options,
    )
    source = None if batch.source is None else by_example(batch.source.ravel(), nodes)
    return distribution.replace(_source=source, _shape=batch.shape[len(leading) :])


def together(function: Callable, batch: Batch) -> Any:
    """Call `infer`, a loss or `decode` on the union."""

    def in_each_example(group: Fixed) -> Fixed:
        repeated = jax.tree.map(lambda rows: flat(rows[None].repeat(len(batch.live), 0)), group)
        if isinstance(group, Table) and group.scores.ndim == len(group.shape):  # One table serves all.
            repeated = repeated.replace(scores=group.scores)
        return repeated.replace(nodes=batch.in_union(group.nodes))

    options = batch.per_node | batch.options
    if "factors" in options:
        options["factors"] = [*map(in_each_example, options["factors"])]
    return function(batch.logits, batch.edge_scores, batch.in_union(batch.edges), **options)


def _apart(function: Callable, batch: Batch, on_host: bool, large: bool) -> Any:
    """Call the function on each example, and stack its results.

    Each of the `arrays` below has a first axis for the examples, or one of length 1 if it serves them all.
    """
    examples, nodes = batch.live.shape
    edges = batch.edges.shape[1]
    pairs = batch.edge_scores
    init = batch.options.get("init")
    scores = as_array(pairs.weight if isinstance(pairs, Pairs) else pairs)
    differ_by_edge = scores.ndim in (1, 3)
    rows = batch.per_node | {"logits": batch.logits}
    arrays = {name: array.reshape(examples, nodes, *array.shape[1:]) for name, array in rows.items()}
    arrays["edges"] = batch.edges
    arrays["scores"] = scores.reshape(examples, edges, *scores.shape[1:]) if differ_by_edge else scores[None]
    if isinstance(init, Inference):
        arrays["init"] = as_array(init._multipliers).reshape(examples, edges, 2, batch.logits.shape[1])
    # What the examples share is not mapped over, so edges and masks that are concrete stay so. The logits
    # always are, since something has to be.
    shared = {name: array[0] for name, array in arrays.items() if name != "logits" and _is_shared(array)}
    varying = {name: arrays[name] for name in arrays if name not in shared}

    def solve_example(example: dict) -> Any:
        options = batch.options | shared | example
        scores = options.pop("scores")
        if isinstance(init, Inference):
            options["init"] = init.replace(_multipliers=options["init"])
        edge_scores = pairs.replace(weight=scores) if isinstance(pairs, Pairs) else scores
        return function(options.pop("logits"), edge_scores, **options)

    if examples and on_host:
        results = [solve_example(jax.tree.map(itemgetter(index), varying)) for index in range(examples)]
        if results[0][1] is not None and "slots" not in batch.options:
            # Each example may have chosen its own slots, so only whole tables can be stacked.
            results = [(loss, result.replace(edges=result.edges)) for loss, result in results]
        return jax.device_put(jax.tree.map(lambda *rows: np.stack(rows), *results))
    return lax.map(solve_example, varying) if large else jax.vmap(solve_example)(varying)


def _is_shared(array: Tensor) -> bool:
    """Say whether the examples along the first axis are known to be alike."""
    return len(array) == 1 or (len(array) > 1 and not is_traced(array) and (array == array[0]).all())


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
    labels = batch.logits.shape[1]
    pairs, dtype = as_pair_scores(batch.edge_scores, batch.live[:, 1:].size, labels, batch.logits.dtype)
    weight = checks.weight(weight, batch.live.ravel(), dtype)
    observed = batch.per_node.get("allowed", np.True_)
    if "labels" in batch.per_node:
        observed = observed & (batch.per_node["labels"][:, None] == np.arange(labels))
    weight = nan_unless(checks.valid, weight)
    return _chain_rule(batch.logits.astype(dtype), observed, pairs.tables(), batch.live, weight)


@jax.jit
def _chain_rule(logits: Array, observed: Array, tables: Array, live: Array, weight: Array) -> Array:
    """Compare the mass of all labels at each token with that of its `observed` ones.

    Both take a message from the observed labels before the token, and one from all labels after it.

    Args:
        tables: [K, K, edges of the union], or [K, K, 1] for all edges.
        live: [batch, length].
    """
    padding = ~live.reshape(-1, 1)
    free = max_normalised_rows(finite(jnp.where(padding, 0, logits)))
    clamped = finite(jnp.where(observed | padding, free, -np.inf))
    # The scans need the positions on the first axis, and the examples on the second.
    free, clamped = (
        scores.reshape(*live.shape, logits.shape[1]).swapaxes(0, 1) for scores in (free, clamped)
    )
    joined = (live[:, :-1] & live[:, 1:]).T
    tables = finite(tables)
    if tables.shape[2] == 1:
        tables = jnp.broadcast_to(tables.T, (len(joined), *tables.T.shape))
    else:
        tables = jnp.where(joined.T, tables.reshape(*tables.shape[:2], *joined.T.shape), 0).T
    after = _messages(free[::-1], tables[::-1], joined[::-1])[::-1]
    context = _messages(clamped, tables.mT, joined) + after
    losses = jax.nn.logsumexp(context + free, 2) - jax.nn.logsumexp(context + clamped, 2)
    return (weight.reshape(live.shape) * losses.T).sum(1)


def _messages(nodes: Array, tables: Array, joined: Array) -> Array:
    """Return the logarithm of the sum-product message into each position from the one before.

    The rows of the tables are the sender's labels. An edge that is not `joined` sends zeros.
    """

    def step(received: Array, edge: tuple) -> tuple[Array, Array]:
        scores, table, live = edge
        sums = jax.nn.logsumexp((received + scores)[..., None] + table, 1)
        sent = jnp.where(live[:, None], finite(max_normalised_rows(sums)), 0)
        return sent, sent

    first = jnp.zeros(nodes.shape[1:], nodes.dtype)
    return jnp.concatenate([first[None], lax.scan(step, first, (nodes[:-1], tables, joined))[1]])
