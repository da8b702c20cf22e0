"""Small random graphs, and their answers by enumeration. Nothing here uses dalcrf."""

import itertools

import cvxpy as cp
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


def parents(edges, nodes):
    """Direct each edge as `TreeReweighted` documents. Return whether its first node is the earlier, and ρ."""
    depth = np.full(nodes, np.inf)
    for root in range(nodes):
        depth[root] = depth[root] if np.isfinite(depth[root]) else 0
        for first, second in [*edges, *edges[:, ::-1]] * nodes:
            depth[second] = min(depth[second], depth[first] + 1)
    forward = np.array([(depth[first], first) < (depth[second], second) for first, second in edges], bool)
    later = np.where(forward, edges[:, 1], edges[:, 0])
    return forward, 1 / np.bincount(later, minlength=nodes)[later]


def reweighted_entropy(nodes, labels, edges, weight=None):
    """Return cvxpy's entropy, the constraints of the local polytope, the node tables and the edge tables."""
    on_nodes, on_edges = cp.Variable((nodes, labels)), [cp.Variable((labels, labels)) for _ in edges]
    weight, entropy, roots = np.ones(nodes) if weight is None else weight, 0, set(range(nodes))
    constraints = [on_nodes >= 0, cp.sum(on_nodes, 1) == 1]
    for ends, table, forward, share in zip(edges, on_edges, *parents(edges, nodes), strict=True):
        constraints += [
            table >= 0,
            cp.sum(table, 1) == on_nodes[ends[0]],
            cp.sum(table, 0) == on_nodes[ends[1]],
        ]
        (earlier, later), joint = (ends, table) if forward else (ends[::-1], table.T)
        entropy -= (
            weight[later] * share * cp.sum(cp.rel_entr(joint, cp.vstack([on_nodes[earlier]] * labels).T))
        )
        roots.discard(later)
    return (
        entropy + sum(weight[r] * cp.sum(cp.entr(on_nodes[r])) for r in roots),
        constraints,
        on_nodes,
        on_edges,
    )


def reweighted(node_scores, edge_scores, edges):
    """Return the maximum that `infer` seeks, and the node tables there."""
    entropy, constraints, on_nodes, on_edges = reweighted_entropy(*node_scores.shape, edges)
    linear = sum(
        cp.sum(cp.multiply(a, b))
        for a, b in zip([node_scores, *edge_scores], [on_nodes, *on_edges], strict=True)
    )
    program = cp.Problem(cp.Maximize(entropy + linear), constraints)
    program.solve(cp.CLARABEL)
    return program.solution.opt_val, on_nodes.value


def learn(graph, labels, *, entropy, regularization, pairwise, sample_weight, margin):
    """Return the optimum that `fit` seeks, and its weights, from the dual."""
    kept, count = np.flatnonzero(labels >= 0), graph.node_offsets.shape[1]
    live = np.flatnonzero(alive(graph.edges, labels >= 0))
    edges, weight, truth = (
        np.searchsorted(kept, graph.edges[live]),
        sample_weight[kept],
        np.eye(count)[labels[kept]],
    )
    value, constraints, on_nodes, on_edges = reweighted_entropy(len(kept), count, edges, weight)
    offsets, errors = (
        graph.node_offsets[kept] + margin[labels[kept]],
        cp.multiply(weight[:, None], on_nodes - truth),
    )
    constraints.append(cp.multiply(np.isinf(offsets), on_nodes) == 0)
    value = entropy.strength * value + cp.sum(cp.multiply(np.where(np.isinf(offsets), 0, offsets), errors))
    pair_errors = cp.vstack(
        [
            weight[s] * cp.vec(table - np.outer(truth[s], truth[t]), order="C")
            for (s, t), table in zip(edges, on_edges, strict=True)
        ]
    )
    eye = np.eye(count**2)
    swap, diagonal = eye.reshape(count, count, -1).swapaxes(0, 1).reshape(eye.shape), np.eye(count).ravel()
    ties = {
        "full": eye,
        "symmetric": (eye + swap) / 2,
        "antisymmetric": (eye - swap) / 2,
        "potts": np.outer(diagonal, diagonal) / count,
    }
    moments = (
        [
            (graph.node_features[kept].T * (graph.node_types[kept] == kind)) @ errors
            for kind in range(graph.num_node_types)
        ],
        [
            column * (graph.edge_types[live] == kind) @ pair_errors @ ties[name]
            for kind in range(graph.num_edge_types)
            for column, name in zip(graph.edge_features[live].T, pairwise, strict=True)
        ],
    )
    squares = sum(cp.sum_squares(part) for side in moments for part in side)
    program = cp.Problem(cp.Maximize(value - squares / (2 * regularization)), constraints)
    program.solve(cp.CLARABEL)
    nodes, pairs = (-np.array([part.value for part in side]) / regularization for side in moments)
    return program.solution.opt_val, (nodes, pairs.reshape(graph.num_edge_types, -1, count, count))
