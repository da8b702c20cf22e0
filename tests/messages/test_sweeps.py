"""Inference by messages on graphs with loops, against cvxpy and finite differences."""

import re

import jax
import numpy as np
import pytest

import dalcrf
from dalcrf.pairs import Linear, Potts, Scaled
from experiments.soak import factor_oracle, oracle
from tests.oracle import inference_problem

CONVEX = [dalcrf.Shannon(0.7), dalcrf.Shearer(1.3), dalcrf.TreeReweighted(0.8)]
ALL = [*CONVEX, dalcrf.Bethe(1.2)]


def named(entropy):
    return type(entropy).__name__


@pytest.mark.parametrize("entropy", CONVEX, ids=named)
def test_the_bounds_hold_at_every_iterate_and_meet(entropy):
    for seed in range(4):
        nodes, pairs, edges = inference_problem(seed, scale=1 + seed)
        nodes[seed, 0] = -np.inf
        best = oracle.infer(nodes, pairs, edges, entropy)
        with pytest.warns(dalcrf.ConvergenceWarning):
            early = [
                dalcrf.infer(nodes, pairs, edges, entropy=entropy, max_epochs=epochs, tolerance=0)
                for epochs in (0, 1, 2, 3)
            ]
        out = dalcrf.infer(nodes, pairs, edges, entropy=entropy)
        for own in (*early, out):
            assert own.value - own.gap - best.accuracy <= best.value <= own.value + best.accuracy
        np.testing.assert_allclose(out.nodes, best.nodes, atol=0.01)
        np.testing.assert_allclose(out.edges.sum(2), out.nodes[edges[:, 0]], atol=1e-6)


def test_every_kind_of_pair_scores_gives_what_its_tables_do():
    entropy = dalcrf.Shearer(1.3)
    nodes, pairs, edges = inference_problem(1)
    weight, distance = pairs[:, 0, 0], np.abs(np.subtract.outer(range(3), range(3)))
    kinds = [
        (pairs[0], np.broadcast_to(pairs[0], pairs.shape)),
        (Potts(weight), weight[:, None, None] * np.eye(3)),
        (Linear(weight, 1.5), -weight[:, None, None] * np.minimum(distance, 1.5)),
        (Scaled(weight, pairs[1]), weight[:, None, None] * pairs[1]),
    ]
    for kind, tables in kinds:
        found, wanted = (dalcrf.infer(nodes, own, edges, entropy=entropy) for own in (kind, tables))
        np.testing.assert_allclose(found.edges, wanted.edges, atol=1e-3)
        assert float(found.value) == pytest.approx(float(wanted.value), abs=1e-3)


@pytest.mark.parametrize("entropy", ALL[1:], ids=named)
def test_traced_edges_and_masks_under_vmap_give_the_hosts_answers(entropy):
    problems = [(*inference_problem(seed), np.arange(7) != seed) for seed in range(3)]

    def solve(nodes, pairs, edges, mask):
        return dalcrf.infer(nodes, pairs, edges, node_mask=mask, entropy=entropy)

    batch = jax.jit(jax.vmap(solve))(*map(np.stack, zip(*problems, strict=True)))
    assert batch.converged.all()
    for index, problem in enumerate(problems):
        alone = solve(*problem)
        np.testing.assert_allclose(batch.nodes[index], alone.nodes, atol=5e-3)
        assert float(batch.value[index]) == pytest.approx(float(alone.value), abs=1e-3)


@pytest.mark.parametrize("entropy", ALL, ids=named)
def test_a_warm_start_ends_sooner(entropy):
    problem = inference_problem(0, scale=2)
    cold = dalcrf.infer(*problem, entropy=entropy)
    assert dalcrf.infer(*problem, entropy=entropy, init=cold).epochs < cold.epochs


@pytest.mark.parametrize("name", ["Shannon", "Shearer"])
def test_tables_over_several_nodes(name):
    for seed in range(3):
        nodes, factors = factor_oracle.random_problem(seed, constrained=False)
        value, marginals, tables = factor_oracle.relaxation(nodes, factors, **{name.lower(): True})
        out = dalcrf.infer(nodes, factors=factors, entropy=getattr(dalcrf, name)())
        assert out.value - out.gap - 1e-5 <= value <= out.value + 1e-5
        np.testing.assert_allclose(out.nodes, marginals, atol=0.01)
        np.testing.assert_allclose(out.factors[0].reshape(2, -1), tables[0], atol=0.01)


@pytest.mark.parametrize("entropy", ALL[1:3], ids=named)
def test_a_hub_of_thousands_keeps_the_softmax(entropy):
    nodes = np.random.default_rng(0).normal(size=(3001, 3)).astype(np.float32)
    spokes = np.stack([np.zeros(3000, int), np.arange(1, 3001)], 1)
    edges = np.concatenate([spokes, [[1, 2]]])
    out = dalcrf.infer(nodes, np.zeros((3, 3)), edges, entropy=entropy)
    np.testing.assert_allclose(out.nodes, jax.nn.softmax(nodes / entropy.strength), atol=2e-3)


@pytest.mark.parametrize("name", ["Shearer", "Bethe"])
def test_derivatives_of_factors_and_their_weights(float64, name):
    nodes, (triples, *others) = factor_oracle.random_problem(0, constrained=False)

    def outputs(nodes, scores, weight):
        factors = [triples.replace(scores=scores), *others]
        options = {"entropy": getattr(dalcrf, name)(), "tolerance": 1e-13, "sample_weight": weight}
        loss, out = dalcrf.loss_with_info(nodes, labels=np.zeros(6, int), factors=factors, **options)
        return jax.numpy.concatenate([loss[None], out.nodes.ravel(), out.factors[0].ravel()])

    rng = np.random.default_rng(0)
    point = nodes, triples.scores, np.full(6, 1.5)
    weight_change = rng.normal(size=6) if name == "Shearer" else np.ones(6)
    change = rng.normal(size=nodes.shape), rng.normal(size=triples.scores.shape), weight_change
    along = jax.jit(lambda *point: jax.jvp(outputs, point, change))
    after, before = (
        along(*(x + t * d for x, d in zip(point, change, strict=True)))[0] for t in (1e-3, -1e-3)
    )
    np.testing.assert_allclose(along(*point)[1], np.subtract(after, before) / 2e-3, atol=1e-3)


def test_many_labels_need_no_room_for_tables(monkeypatch):
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "0.05")
    nodes, edges = np.random.default_rng(0).normal(size=(400, 128)), dalcrf.grid_edges(20, 20)
    with pytest.raises(MemoryError, match=re.escape("128 labels")):
        dalcrf.infer(nodes, Potts(0.0), edges, entropy=dalcrf.Shearer())
    loss = dalcrf.loss(nodes, Potts(0.0), edges, np.zeros(400, int), entropy=dalcrf.Shearer())
    assert float(loss) == pytest.approx(-float(jax.nn.log_softmax(nodes)[:, 0].sum()), rel=1e-4)
