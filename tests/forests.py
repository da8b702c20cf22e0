"""Small random graphs, and their answers by enumeration. Nothing here uses dalcrf."""

import itertools

import numpy as np
from scipy.special import logsumexp


def random_forest(rng, nodes, edges):
    """Return `edges` rows in any order and direction. A few are padding."""
    names = rng.permutation(nodes)
    rows = [
        rng.permutation(names[[rng.integers(node), node]]) for node in range(1, nodes) if rng.random() < 0.85
    ]
    rows = rows[:edges] + [[-1, -1]] * (edges - len(rows))
    return rng.permutation(np.array(rows, np.int32).reshape(-1, 2))


def random_graph(rng, nodes, edges):
    """Return edges that may form loops and repeat."""
    return np.array([rng.choice(nodes, 2, replace=False) for _ in range(edges)], np.int32)


def alive(edges, mask):
    return (edges[:, 0] >= 0) & mask[edges].all(1)


def score(labels, node_scores, edge_scores, edges, mask):
    """Score labellings [..., nodes]."""
    tables = np.broadcast_to(edge_scores, (len(edges), *np.shape(edge_scores)[-2:]))
    on_nodes = np.asarray(node_scores, float)[np.arange(len(mask)), labels]
    on_edges = tables[np.arange(len(edges)), labels[..., edges[:, 0]], labels[..., edges[:, 1]]].astype(float)
    return on_nodes[..., mask].sum(-1) + on_edges[..., alive(edges, mask)].sum(-1)


def labellings(node_scores, edge_scores, edges, mask):
    """Return every labelling, with -1 at masked nodes, and its score."""
    choices = [range(node_scores.shape[1]) if live else [-1] for live in mask]
    labels = np.array(list(itertools.product(*choices)), int)
    return labels, score(labels, node_scores, edge_scores, edges, mask)


def exact(node_scores, edge_scores, edges, mask):
    """Return log Z, and the marginals of the nodes and of the edges."""
    labels, scores = labellings(node_scores, edge_scores, edges, mask)
    value = logsumexp(scores)
    chances, hot = np.exp(scores - value), labels[..., None] == np.arange(node_scores.shape[1])
    pairs = np.einsum("y,yek,yel->ekl", chances, hot[:, edges[:, 0]], hot[:, edges[:, 1]])
    return value, np.einsum("y,ynk->nk", chances, hot), pairs * alive(edges, mask)[:, None, None]
