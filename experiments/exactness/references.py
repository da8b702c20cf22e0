"""Approximate inference to compare with: belief propagation, its tree-reweighted form, and Gibbs sampling.

All take node scores [nodes, K], edge scores [edges, K, K] or [K, K], and edges [edges, 2] without padding.
A score of −inf forbids a label or a pair. They work in NumPy, in float64, and share no code with dalcrf.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.special import softmax

_FORBIDDEN = -1e9


class Beliefs(NamedTuple):
    """Approximate node marginals and log Z, and whether the messages settled."""

    nodes: np.ndarray
    log_partition: float
    converged: bool


class _Network(NamedTuple):
    node_scores: np.ndarray
    edge_scores: np.ndarray
    edges: np.ndarray


def belief_propagation(
    node_scores: np.ndarray, edge_scores: np.ndarray, edges: np.ndarray, *, max_sweeps: int = 2000
) -> Beliefs:
    """Run damped loopy belief propagation. Its log Z is Bethe's, which is exact on forests."""
    return _propagate(_prune(node_scores, edge_scores, edges), np.ones(len(edges)), max_sweeps)[0]


def tree_reweighted(
    node_scores: np.ndarray, edge_scores: np.ndarray, edges: np.ndarray, *, max_sweeps: int = 20_000
) -> Beliefs:
    """Run tree-reweighted propagation over uniform spanning trees. Its log Z is always an upper bound."""
    network = _prune(node_scores, edge_scores, edges)
    beliefs, slack = _propagate(network, edge_appearances(network.edges, len(node_scores)), max_sweeps)
    return beliefs._replace(log_partition=beliefs.log_partition + slack)


def edge_appearances(edges: np.ndarray, nodes: int) -> np.ndarray:
    """Return the chance that a uniform spanning forest holds each edge: its effective resistance."""
    incidence = np.eye(nodes)[edges[:, 0]] - np.eye(nodes)[edges[:, 1]]
    inverse = np.linalg.pinv(incidence.T @ incidence, rtol=1e-10, hermitian=True)
    return (incidence @ inverse * incidence).sum(axis=1)


def gibbs(
    node_scores: np.ndarray,
    edge_scores: np.ndarray,
    edges: np.ndarray,
    *,
    sweeps: int = 2000,
    chains: int = 32,
    seed: int = 0,
) -> np.ndarray:
    """Estimate the node marginals, by averaging each node's conditional over the second half of the sweeps.

    The first half anneals from uniform labels. Nodes that share no edge are redrawn together.
    """
    node_scores, edge_scores, edges = _prune(node_scores, edge_scores, edges)
    (nodes, labels), rng = node_scores.shape, np.random.default_rng(seed)
    slots = np.arange(nodes * labels).reshape(nodes, labels)
    rows, columns = np.broadcast_arrays(slots[edges[:, 0], :, None], slots[edges[:, 1], None, :])
    # A finite floor lets a chain that starts on forbidden pairs walk off them.
    entries = np.maximum(edge_scores, _FORBIDDEN).ravel(), (rows.ravel(), columns.ravel())
    couplings = scipy.sparse.csr_array(entries, (slots.size, slots.size))
    groups = [(group, (couplings + couplings.T)[slots[group].ravel()]) for group in _colour(edges, nodes)]

    state = np.eye(labels)[rng.integers(labels, size=(nodes, chains))].swapaxes(1, 2).copy()
    totals = np.zeros((nodes, labels))
    for sweep, (group, coupling) in itertools.product(range(1, sweeps + 1), groups):
        pull = (coupling @ state.reshape(-1, chains)).reshape(len(group), labels, chains)
        conditional = softmax(min(1, 2 * sweep / sweeps) * (node_scores[group, :, None] + pull), axis=1)
        below = conditional.cumsum(axis=1) > rng.random((len(group), 1, chains))
        state[group] = below.argmax(axis=1, keepdims=True) == np.arange(labels)[:, None]
        totals[group] += conditional.sum(axis=2) * (2 * sweep > sweeps)

    ends = state.argmax(axis=1)[edges]
    if np.isneginf(edge_scores[np.arange(len(edges))[:, None], ends[:, 0], ends[:, 1]]).any():
        raise RuntimeError("A Gibbs chain is stuck on a forbidden pair of labels.")
    return totals / totals.sum(axis=1, keepdims=True)


def _prune(node_scores: np.ndarray, edge_scores: np.ndarray, edges: np.ndarray) -> _Network:
    """Forbid the labels that some neighbour cannot match, so that messages to the others are finite."""
    node_scores, edges = np.array(node_scores, float), np.asarray(edges, int).reshape(-1, 2)
    edge_scores = np.broadcast_to(np.asarray(edge_scores, float), (len(edges), *2 * node_scores.shape[1:]))
    while True:
        allowed = np.isfinite(node_scores)[edges]
        pairs = np.isfinite(edge_scores) & allowed[:, 0, :, None] & allowed[:, 1, None, :]
        edge, end, label = np.nonzero(allowed & ~np.stack([pairs.any(axis=2), pairs.any(axis=1)], axis=1))
        if not edge.size:
            break
        node_scores[edges[edge, end], label] = -np.inf
    if np.isneginf(node_scores).all(axis=1).any():
        raise ValueError("Every labelling is forbidden.")
    return _Network(node_scores, edge_scores, edges)


def _propagate(network: _Network, appearances: np.ndarray, max_sweeps: int) -> tuple[Beliefs, float]:
    """Pass log messages [edges, 2, K] in parallel, damped by a half.

    Also return the slack that makes the reweighted log Z a bound away from a fixed point. The beliefs
    split the scores exactly into a mixture of trees. Summing out a tree's leaves one by one shows that its
    log Z exceeds that of consistent beliefs by at most each edge's largest log disagreement with an end.
    """
    node_scores, edge_scores, edges = network
    scaled, allowed = edge_scores / appearances[:, None, None], np.isfinite(node_scores)[edges]
    towards = np.stack([scaled, scaled.swapaxes(1, 2)], axis=1)
    entries = appearances.repeat(2), (edges.ravel(), np.arange(edges.size))
    gather = scipy.sparse.csr_array(entries, (len(node_scores), edges.size))

    messages = np.zeros(allowed.shape)
    for _ in range(max_sweeps):
        beliefs = node_scores + gather @ messages.reshape(edges.size, node_scores.shape[1])
        node_logs = np.logaddexp.reduce(beliefs, axis=1)
        cavities = beliefs[edges] - messages
        fresh = np.logaddexp.reduce(towards + cavities[:, ::-1, None, :], axis=3)
        edge_logs = np.logaddexp.reduce(fresh[:, 0] + cavities[:, 0], axis=1)
        shift = node_logs[edges] - edge_logs[:, None]
        disagreement = np.where(allowed, fresh - messages + shift[..., None], 0)
        if converged := np.abs(disagreement).max(initial=0) < 1e-7:
            break
        messages += disagreement / 2
    log_partition = node_logs.sum() + appearances @ (edge_logs - node_logs[edges].sum(axis=1))
    slack = appearances @ disagreement.max(axis=(1, 2))
    return Beliefs(softmax(beliefs, axis=1), float(log_partition), bool(converged)), float(slack)


def _colour(edges: np.ndarray, nodes: int) -> list[np.ndarray]:
    """Split the nodes greedily into groups with no edge inside."""
    colours = np.full(nodes, -1)
    for node in range(nodes):
        taken = set(colours[edges[(edges == node).any(axis=1)]].ravel())
        colours[node] = next(colour for colour in itertools.count() if colour not in taken)
    return [np.flatnonzero(colours == colour) for colour in range(colours.max() + 1)]
