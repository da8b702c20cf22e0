"""Slow, readable models of the problems, which share no code with the package."""

import itertools

import cvxpy as cp
import numpy as np
import pytest

import dalcrf

TIES = ("full", "symmetric", "antisymmetric", "potts")


def near(expected, **tolerances):
    """`pytest.approx` for a JAX scalar."""
    return pytest.approx(float(expected), **{name: float(value) for name, value in tolerances.items()})


def loopy_edges(rng, nodes, count):
    """A ring, so that there is a loop, with random chords in random directions."""
    ring = [(s, (s + 1) % nodes) for s in range(nodes)]
    return np.array(ring + [rng.choice(nodes, 2, replace=False) for _ in range(count - nodes)])


def learning_problem(seed):
    """A loopy graph with everything that touches the core: types, weights, masks, ties, offsets, a margin."""
    rng = np.random.default_rng(seed)
    graph = dalcrf.Graph(
        rng.normal(size=(9, 3)),
        loopy_edges(rng, 9, 14),
        rng.normal(size=(14, 4)),
        node_types=rng.integers(2, size=9),
        edge_types=rng.integers(2, size=14),
        num_node_types=2,
        num_edge_types=2,
        node_offsets=rng.normal(size=(9, 3)) / 2,
    )
    labels = np.append(rng.integers(3, size=8), -1)
    options = {
        "regularization": rng.uniform(0.5, 3),
        "pairwise": TIES,
        "sample_weight": rng.uniform(0.5, 2, size=9),
        "margin": rng.uniform(size=(3, 3)) * (1 - np.eye(3)),
    }
    return graph, labels, options


def inference_problem(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return scale * rng.normal(size=(7, 3)), scale * rng.normal(size=(11, 3, 3)), loopy_edges(rng, 7, 11)


def learn(
    graph, labels, *, regularization=1.0, entropy=None, pairwise=None, sample_weight=None, margin=0, at=None
):
    """Return the optimum and its weights, or with `at` the objective of those weights."""
    count = labels.max() + 1 if graph.node_offsets is None else graph.node_offsets.shape[1]
    weight = np.where(labels < 0, 0, 1 if sample_weight is None else sample_weight)
    polytope = _Polytope(count, graph.edges, weight, entropy or dalcrf.Gini(1.0))
    costs = margin if np.ndim(margin) else margin * (1 - np.eye(count))
    eye, objective = np.eye(count), polytope.entropy

    node_errors, edge_errors = {}, {}
    for s, table in polytope.nodes.items():
        error = weight[s] * (table - eye[labels[s]])
        objective += error @ (costs[labels[s]] + (0 if graph.node_offsets is None else graph.node_offsets[s]))
        for j, x in enumerate(graph.node_features[s]):
            node_errors[graph.node_types[s], j] = (
                node_errors.get((graph.node_types[s], j), 0) + float(x) * error
            )
    for e, table in polytope.edges.items():
        s, t = graph.edges[e]
        error = (weight[s] + weight[t]) / 2 * (table - np.outer(eye[labels[s]], eye[labels[t]]))
        for j, x in enumerate(graph.edge_features[e]):
            tied = _tie(error, pairwise[j] if pairwise else "full", count)
            edge_errors[graph.edge_types[e], j] = (
                edge_errors.get((graph.edge_types[e], j), 0) + float(x) * tied
            )

    sides = node_errors, edge_errors
    if at is not None:
        linear = sum(
            cp.sum(cp.multiply(w[i], x)) for w, side in zip(at, sides, strict=True) for i, x in side.items()
        )
        return polytope.maximise(objective + linear) + regularization / 2 * sum((w**2).sum() for w in at)
    squares = sum(cp.sum_squares(x) for side in sides for x in side.values())
    optimum = polytope.maximise(objective - squares / (2 * regularization))
    return optimum, [{index: -x.value / regularization for index, x in side.items()} for side in sides]


def infer(node_scores, edge_scores, edges, entropy=None):
    """Return the maximum, and the node and edge tables. With no entropy, this is the linear relaxation."""
    polytope = _Polytope(node_scores.shape[1], edges, np.ones(len(node_scores)), entropy)
    objective = polytope.entropy
    for scores, tables in ((node_scores, polytope.nodes), (edge_scores, polytope.edges)):
        for index, table in tables.items():
            forbidden = scores[index] < -1e9
            objective += cp.sum(cp.multiply(np.where(forbidden, 0, scores[index]), table))
            polytope.constraints.append(cp.sum(cp.multiply(forbidden, table)) == 0)
    value = polytope.maximise(objective)
    return value, *(
        np.array([t.value for t in tables.values()]) for tables in (polytope.nodes, polytope.edges)
    )


def score(node_scores, edge_scores, edges, labels):
    on_edges = sum(table[labels[s], labels[t]] for table, (s, t) in zip(edge_scores, edges, strict=True))
    return sum(row[label] for row, label in zip(node_scores, labels, strict=True)) + on_edges


def best_score(node_scores, edge_scores, edges):
    labellings = itertools.product(range(node_scores.shape[1]), repeat=len(node_scores))
    return max(score(node_scores, edge_scores, edges, labels) for labels in labellings)


class _Polytope:
    def __init__(self, count, edges, weight, entropy):
        live = {e: (s, t) for e, (s, t) in enumerate(edges) if s >= 0 and weight[s] > 0 and weight[t] > 0}
        self.nodes = {s: cp.Variable(count, nonneg=True) for s in np.flatnonzero(weight)}
        self.edges = {e: cp.Variable((count, count), nonneg=True) for e in live}
        self.constraints = [cp.sum(table) == 1 for table in self.nodes.values()]
        chance = 1 / (1 + np.bincount(np.ravel(list(live.values())).astype(int), minlength=len(weight)))
        self.entropy = sum(
            weight[s] * _node_entropy(entropy, table, chance[s]) for s, table in self.nodes.items()
        )
        for e, (s, t) in live.items():
            table = self.edges[e]
            self.constraints += [
                cp.sum(table, axis=1) == self.nodes[s],
                cp.sum(table, axis=0) == self.nodes[t],
            ]
            self.entropy += (weight[s] + weight[t]) / 2 * _edge_entropy(entropy, table, chance[s], chance[t])

    def maximise(self, objective):
        return cp.Problem(cp.Maximize(objective), self.constraints).solve(solver="CLARABEL")


def _node_entropy(entropy, table, root):
    if entropy is None:
        return 0
    if isinstance(entropy, dalcrf.Shannon):
        return entropy.strength * cp.sum(cp.entr(table))
    factor = table.shape[0] * root if isinstance(entropy, dalcrf.QuadraticTRW) else 1
    return entropy.strength * factor * (1 - cp.sum_squares(table))


def _edge_entropy(entropy, table, s_given_t, t_given_s):
    if not isinstance(entropy, dalcrf.QuadraticTRW):
        return _node_entropy(entropy, table, None)
    count, both, epsilon = table.shape[0], s_given_t + t_given_s, entropy.epsilon
    rows, columns = np.kron(np.eye(count), np.ones(count)), np.kron(np.ones(count), np.eye(count))
    given = t_given_s * rows.T @ rows + s_given_t * columns.T @ columns
    form = count**2 * both * np.eye(count**2) - epsilon * count * given
    return entropy.strength * (
        (count**2 - epsilon * count) * both - cp.quad_form(cp.vec(table, order="C"), form)
    )


def _tie(table, name, count):
    return {
        "full": table,
        "symmetric": (table + table.T) / 2,
        "antisymmetric": (table - table.T) / 2,
        "potts": cp.trace(table) / count * np.eye(count),
    }[name]
