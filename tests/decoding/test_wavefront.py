"""Ordered messages on images, against linear programming and against the passes of any graph."""

import jax
import numpy as np
import pytest

import dalcrf
from dalcrf._decoding.wavefront import diagonals
from dalcrf.pairs import Linear, Potts, Scaled
from experiments.exactness import exact
from experiments.soak.oracle import scores_of

LABELS = 3
DISTANCE = abs(np.subtract.outer(range(LABELS), range(LABELS)))


def pairs_and_tables(kind, rng, edges):
    weight, table = rng.uniform(-0.1, 1, edges), np.eye(LABELS) + 0.3 * rng.normal(size=(LABELS, LABELS))
    if kind == "potts":
        return Potts(weight), weight[:, None, None] * np.eye(LABELS)
    if kind == "linear":
        return Linear(abs(weight), 1.5), -abs(weight)[:, None, None] * np.minimum(DISTANCE, 1.5)
    tables = weight[:, None, None] * table
    return Scaled(weight, table) if kind == "scaled" else tables, tables


@pytest.mark.parametrize(
    ("kind", "shape", "connectivity"),
    [("potts", (16, 19), 4), ("linear", (19, 16), 4), ("scaled", (16, 17), 8), ("tables", (17, 16), 8)],
)
def test_messages_alone_reach_the_best_labelling_of_an_image(kind, shape, connectivity, optimised):
    rng = np.random.default_rng(0)
    edges = rng.permutation(dalcrf.grid_edges(*shape, connectivity=connectivity))[:-20]
    nodes = connectivity / 2 * rng.normal(size=(np.prod(shape), LABELS))
    nodes[::7, 0], nodes[3::7, 1] = -np.inf, -1e6
    pairs, tables = pairs_and_tables(kind, rng, len(edges))
    assert diagonals(edges, len(nodes), LABELS) is not None

    best, optimum = (
        dalcrf.decode(nodes, pairs, edges, time_limit=0),
        exact.best_labelling(nodes, tables, edges)[1],
    )
    assert best.score == pytest.approx(scores_of(nodes, tables, edges, np.asarray(best.labels)), rel=1e-5)
    assert best.score == pytest.approx(optimum, rel=1e-5) and optimum <= best.bound <= optimum + 0.2
    with pytest.warns(dalcrf.ConvergenceWarning):
        assert all(
            dalcrf.decode(nodes, pairs, edges, max_epochs=n, tolerance=1e-9, time_limit=0).bound >= optimum
            for n in (1, 2)
        )


def test_a_mask_may_leave_trees_in_an_image_on_the_host_and_under_jit():
    rng, edges, mask = np.random.default_rng(1), dalcrf.grid_edges(16, 19), np.ones((16, 19), bool)
    mask[1], mask[5, 5] = False, False
    nodes, mask = 2 * rng.normal(size=(mask.size, LABELS)), mask.ravel()
    pairs, tables = Potts(0.7), np.tile(0.7 * np.eye(LABELS), (len(edges), 1, 1))
    live = mask[edges].all(1)
    optimum = exact.best_labelling(nodes * mask[:, None], tables[live], edges[live])[1]

    def solve(nodes, mask):
        return dalcrf.decode(nodes, pairs, edges, node_mask=mask)

    for best in (solve(nodes, mask), jax.jit(solve)(nodes, mask)):
        assert best.converged and best.score == pytest.approx(optimum, rel=1e-5) and best.bound >= optimum


def test_only_the_edges_of_a_grid_are_taken_for_one():
    edges = dalcrf.grid_edges(16, 16)
    for extra in ([15, 16], [0, 1], [1, 0], [0, 32]):
        assert diagonals(np.vstack([edges, extra]), 256, LABELS) is None
    assert diagonals(np.vstack([edges, edges + 256, [-1, -1]]), 520, LABELS) is not None
