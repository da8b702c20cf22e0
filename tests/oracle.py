"""Small seeded problems, and their answers from the soak's cvxpy models as plain numbers."""

import numpy as np
import pytest

import dalcrf
from experiments.soak import oracle
from experiments.soak.oracle import best_score as best_score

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


def learn(graph, labels, **options):
    """Return the optimum and its weights, or with `at` the objective of those weights."""
    solution, weights = oracle.learn(graph, np.asarray(labels), **options)
    return solution.value if "at" in options else (solution.value, weights)


def infer(node_scores, edge_scores, edges, entropy=None):
    """Return the maximum, and the node and edge tables. With no entropy, this is the linear relaxation."""
    solution = oracle.infer(node_scores, edge_scores, edges, entropy)
    return solution.value, solution.nodes, solution.edges


def score(node_scores, edge_scores, edges, labels):
    return float(oracle.scores_of(node_scores, edge_scores, edges, labels))
