"""Exact maximum likelihood for linear chains, in float64: what the relaxation is measured against."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

Arrays = Sequence[np.ndarray]


class Chain(NamedTuple):
    """Node weights [features, K], and transition scores [K, K] whose rows are the earlier label."""

    node_weights: np.ndarray
    transitions: np.ndarray


def fit(features: Arrays, labels: Arrays, num_labels: int, *, regularization: float) -> tuple[Chain, float]:
    """Minimise the summed negative log-likelihood + λ/2 ‖w‖² by L-BFGS. CRFsuite's c2 is λ/2.

    Args:
        features: One [length, features] array per sequence.
        labels: One [length] array per sequence.

    Returns:
        The model, and the minimum.
    """
    with jax.enable_x64():
        shapes = (features[0].shape[1], num_labels), (num_labels, num_labels)
        zeros, unravel = ravel_pytree(Chain(*map(np.zeros, shapes)))
        examples = jax.device_put((*_pad(features), _pad(labels)[0]))

        @jax.jit
        @jax.value_and_grad
        def loss(weights: Array, examples: tuple[Array, Array, Array]) -> Array:
            return _log_losses(unravel(weights), *examples).sum() + regularization / 2 * weights @ weights

        options = {"ftol": 1e-12, "maxcor": 20}
        result = scipy.optimize.minimize(loss, zeros, (examples,), "L-BFGS-B", jac=True, options=options)
        if not result.success:
            raise RuntimeError(f"L-BFGS did not converge: {result.message}")
        return jax.device_get(unravel(result.x)), float(result.fun)


def log_losses(model: Chain, features: Arrays, labels: Arrays) -> np.ndarray:
    """Return each sequence's negative log-likelihood."""
    with jax.enable_x64():
        return np.asarray(jax.jit(_log_losses)(model, *_pad(features), _pad(labels)[0]))


def marginals(model: Chain, features: Arrays) -> list[np.ndarray]:
    """Return each sequence's marginals [length, K]: the gradient of log Z in the node scores."""
    scores, mask = _pad([sequence @ model.node_weights for sequence in features])
    with jax.enable_x64():
        tables = jax.grad(lambda scores: _log_partitions(scores, model.transitions, mask).sum())(scores)
    return [table[keep] for table, keep in zip(np.asarray(tables), mask, strict=True)]


def viterbi(model: Chain, features: np.ndarray) -> np.ndarray:
    """Return the most probable labels of one sequence."""
    best = features @ model.node_weights
    for t in range(1, len(best)):
        best[t] += (best[t - 1, :, None] + model.transitions).max(axis=0)
    path = [best[-1].argmax()]
    for scores in best[-2::-1]:
        path.append((scores + model.transitions[:, path[-1]]).argmax())
    return np.array(path[::-1])


def _pad(sequences: Arrays) -> tuple[np.ndarray, np.ndarray]:
    lengths, rows = np.array([len(sequence) for sequence in sequences]), np.concatenate(sequences)
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(mask.shape + rows.shape[1:], rows.dtype)
    padded[mask] = rows
    return padded, mask


def _log_losses(model: Chain, features: Array, mask: Array, labels: Array) -> Float[Array, " chains"]:
    scores = features @ model.node_weights
    nodes = jnp.take_along_axis(scores, labels[..., None], axis=2)[..., 0] * mask
    pairs = model.transitions[labels[:, :-1], labels[:, 1:]] * mask[:, 1:]
    return _log_partitions(scores, model.transitions, mask) - nodes.sum(axis=1) - pairs.sum(axis=1)


def _log_partitions(
    scores: Float[Array, "chains length labels"],
    transitions: Float[Array, "labels labels"],
    mask: Bool[Array, "chains length"],
) -> Float[Array, " chains"]:
    """Run the forward algorithm, rescaled so that each step is a matrix product."""
    peak = jax.lax.stop_gradient(transitions.max())
    factors = jnp.exp(transitions - peak)

    def step(forward: Array, position: tuple[Array, Array]) -> tuple[Array, None]:
        scores, live = position
        top = jax.lax.stop_gradient(forward.max(axis=1, keepdims=True))
        advanced = jnp.log(jnp.exp(forward - top) @ factors) + top + peak + scores
        return jnp.where(live[:, None], advanced, forward), None

    forward, _ = jax.lax.scan(step, scores[:, 0], (scores[:, 1:].swapaxes(0, 1), mask[:, 1:].T))
    return jax.nn.logsumexp(forward, axis=1)
