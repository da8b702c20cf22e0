"""Fits of nearly equal size share a compiled program."""

import jax
import numpy as np
import scipy.sparse

import dalcrf
from dalcrf._runtime.placement import Placement


def test_folds_with_their_own_vocabularies_give_the_solver_the_same_shapes(monkeypatch):
    shapes, advance = [], Placement.advance

    def watched(self, *arguments):
        placed = arguments[0], arguments[3].state
        shapes.append((jax.tree.structure(placed), list(map(np.shape, jax.tree.leaves(placed)))))
        return advance(self, *arguments)

    monkeypatch.setattr(Placement, "advance", watched)
    for nodes, words in [(1950, 310), (1990, 325)]:
        rows = scipy.sparse.eye_array(words, format="csr")[np.arange(nodes) % words]
        graph = dalcrf.Graph(rows, dalcrf.chain(np.zeros((nodes, 1))).edges)
        result = dalcrf.fit(graph, np.arange(nodes) % words % 3, tolerance=0.1)
        assert result.model.node_weights.shape == (1, words, 3)
        assert dalcrf.fit(graph, np.arange(nodes) % words % 3, tolerance=0.1, init=result).epochs == 0
    assert shapes[0] == shapes[2]


def test_a_result_warms_a_fit_that_is_cut_into_other_blocks():
    graph, labels = dalcrf.chain(np.linspace(-1, 1, 12)[:, None]), np.arange(12) // 4
    earlier = dalcrf.fit(graph, labels, tolerance=1e-4)
    result = dalcrf.fit(graph, labels, init=earlier, solver=dalcrf.IDAL(blocks=3))
    assert result.converged and result.epochs == 0
