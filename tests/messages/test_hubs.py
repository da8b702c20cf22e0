"""`Shearer` on a node with hundreds of neighbours, whose edges are nearly frozen."""

import jax
import numpy as np
import pytest

import dalcrf
from experiments.soak import oracle

SHEARER = dalcrf.Shearer()


def star(leaves):
    rng = np.random.default_rng(0)
    nodes = rng.normal(size=(1 + leaves, 3)).astype(np.float32)
    nodes[0, 2] = nodes[5, 0] = -np.inf
    edges = np.stack([np.zeros(leaves, int), 1 + np.arange(leaves)], 1)
    return nodes, rng.normal(0, 0.5, (3, 3)).astype(np.float32), edges


def test_the_bounds_hold_in_every_stage_and_its_epochs_count():
    nodes, table, edges = star(300)
    best = oracle.infer(nodes, np.broadcast_to(table, (len(edges), 3, 3)), edges, SHEARER)
    with pytest.warns(dalcrf.ConvergenceWarning):
        early = [dalcrf.infer(nodes, table, edges, entropy=SHEARER, max_epochs=most) for most in (0, 3, 12)]
    out = dalcrf.infer(nodes, table, edges, entropy=SHEARER)
    assert [int(own.epochs) for own in early] == [0, 3, 12]
    for own in (*early, out):
        assert own.value - own.gap - best.accuracy <= best.value <= own.value + best.accuracy
    np.testing.assert_allclose(out.nodes, best.nodes, atol=0.02)


def test_the_epochs_do_not_grow_with_the_degree_on_the_host_or_in_a_traced_batch():
    nodes, table, edges = star(1000)

    def solve(table):
        return dalcrf.infer(nodes, table, edges, entropy=SHEARER, max_epochs=150)

    tables = np.stack([table, table / 100])
    batch = jax.jit(jax.vmap(solve))(tables)
    for member, alone in enumerate(map(solve, tables)):
        assert alone.converged and batch.converged[member]
        assert abs(alone.value - batch.value[member]) <= alone.gap + batch.gap[member]
    assert batch.epochs[1] <= 10
