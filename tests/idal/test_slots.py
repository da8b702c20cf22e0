"""Edge tables in slots give the answers of whole ones, with a certificate for all K² entries."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dalcrf
from dalcrf._idal import slots
from tests import oracle

LABELS, SLOTS = 12, 49


def problem(seed, spread=8):
    """Each node has a few plausible labels, and with a `spread` of 0 all are."""
    rng = np.random.default_rng(seed)
    offsets = spread * rng.normal(size=(12, LABELS))
    labels = (offsets + 4 * rng.normal(size=offsets.shape)).argmax(1)
    edges, on_edges = oracle.loopy_edges(rng, 12, 16), rng.uniform(size=(16, 2))
    return dalcrf.Graph(rng.normal(size=(12, 2)), edges, on_edges, node_offsets=offsets), labels


def fit(graph, labels, **options):
    return dalcrf.fit(graph, labels, **{"num_labels": LABELS, "slots": SLOTS, "tolerance": 1e-4} | options)


def scores(seed):
    rng = np.random.default_rng(seed)
    nodes, pairs = 8 * rng.normal(size=(7, LABELS)), rng.normal(size=(11, LABELS, LABELS))
    return nodes.astype(np.float32), pairs.astype(np.float32), oracle.loopy_edges(rng, 7, 11)


@pytest.fixture
def slots_for_all(monkeypatch):
    """Make small problems choose slots, as large ones do."""
    monkeypatch.setattr(slots, "_FEWEST_LABELS", 0)
    monkeypatch.setattr(slots, "_FEWEST_ENTRIES", 0)


@pytest.mark.parametrize("pairwise", ["full", "potts"])
@pytest.mark.parametrize("seed", range(3))
def test_fit_brackets_the_optimum_over_all_entries_at_any_epoch(seed, pairwise):
    graph, labels = problem(seed)
    options = {"pairwise": pairwise, "regularization": 0.5}
    best, _ = oracle.learn(graph, labels, **options)
    with pytest.warns(dalcrf.ConvergenceWarning):
        early = fit(graph, labels, max_epochs=3, **options)
    result = fit(graph, labels, **options)
    assert result.converged and result._state.edges.shape[1:3] == (7, 7)
    for found in (early, result):
        weights = found.model.node_weights, found.model.edge_weights
        reached = oracle.learn(graph, labels, at=weights, **options)
        assert found.dual <= best + 1e-6 and reached <= found.primal + 1e-6


def test_full_slots_say_so_and_keep_true_bounds():
    graph, labels = problem(0, spread=0)
    with pytest.warns(dalcrf.ConvergenceWarning, match=r"49 slots are full at \d+ nodes, so raise slots"):
        result = fit(graph, labels, regularization=300.0)
    assert result.dual < oracle.learn(graph, labels, regularization=300.0)[0] < result.primal


def test_the_default_slots_grow_when_they_fill(slots_for_all):
    for spread in (16, 0):
        graph, labels = problem(0, spread)
        result = fit(graph, labels, regularization=300.0, slots=None)
        assert result.converged and (result._state.kept is None) == (spread == 0)
        assert result.primal == oracle.near(oracle.learn(graph, labels, regularization=300.0)[0], rel=2e-4)


def on_two_devices():
    slots._FEWEST_LABELS = slots._FEWEST_ENTRIES = 0
    graphs, labels = zip(problem(0), problem(1), strict=True)
    graph, labels = dalcrf.batch(graphs), np.concatenate(labels)
    result = fit(graph, labels, regularization=300.0, slots=None, mesh=jax.make_mesh((2,), ("data",)))
    assert result.converged and result._state.edges.shape[1] > 4  # They start with 4 labels.
    assert result.dual - 1e-6 <= oracle.learn(graph, labels, regularization=300.0)[0] <= result.primal + 1e-6


def test_slots_grow_on_a_mesh():
    """JAX fixes its devices at start-up, so this needs a new process."""
    command = [sys.executable, "-c", "from tests.idal.test_slots import on_two_devices; on_two_devices()"]
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run(command, env=os.environ | settings, cwd=Path(__file__).parents[2], check=True)


def test_warm_starts_and_checkpoints_move_between_the_stores(tmp_path):
    graph, labels = problem(1)
    options = {"regularization": 0.5, "checkpoint": tmp_path / "state"}
    cold = fit(graph, labels, **options)
    resumed = [fit(graph, labels, **options), fit(graph, labels, **options, slots=None)]
    resumed += [fit(graph, labels, regularization=0.5, init=pickle.loads(pickle.dumps(r))) for r in resumed]
    assert [r._state.kept is None for r in resumed] == [False, True, False, False]
    assert all(r.converged and r.epochs <= cold.epochs / 3 for r in resumed)
    assert fit(graph, labels, regularization=0.5, init=cold.model).primal == oracle.near(
        cold.primal, rel=2e-4
    )


def test_the_derivative_of_a_fit_is_that_of_finite_differences():
    graph, labels = problem(2)

    def size(regularization):
        result = fit(graph, labels, regularization=regularization, tolerance=1e-6)
        return (result.model.edge_weights**2).sum() + result.primal

    assert jax.jvp(size, (0.5,), (1.0,))[1] == oracle.near((size(0.51) - size(0.49)) / 0.02, rel=0.03)


@pytest.mark.parametrize("seed", [0, 2, 3])
def test_infer_gives_the_whole_tables(seed):
    nodes, pairs, edges = scores(seed)
    value, on_nodes, on_edges = oracle.infer(nodes, pairs, edges, dalcrf.Gini(1.0))
    out = pickle.loads(pickle.dumps(dalcrf.infer(nodes, pairs, edges, slots=SLOTS, tolerance=1e-6)))
    assert out.converged and out.value - out.gap <= value + 1e-6 <= out.value + 2e-6
    np.testing.assert_allclose(out.nodes, on_nodes, atol=4e-3)
    np.testing.assert_allclose(out.edges, on_edges, atol=4e-3)
    assert max(leaf.size for leaf in jax.tree.leaves(out)) < on_edges.size


def test_infer_chooses_slots_unless_a_pair_is_forbidden(slots_for_all):
    nodes, pairs, edges = scores(0)
    barred = np.where(np.eye(LABELS, k=1), -np.inf, pairs)
    held = [vars(dalcrf.infer(nodes, given, edges))["edges"] for given in (pairs, barred)]
    assert [type(tables).__name__ == "SlotTables" for tables in held] == [True, False]


def test_the_loss_has_the_gradient_and_the_hessian_of_finite_differences():
    nodes, _, edges = scores(3)

    def loss(weight):
        return dalcrf.loss(
            nodes, dalcrf.pairs.Potts(weight), edges, np.arange(7), slots=SLOTS, tolerance=1e-8
        )

    both = jax.jit(lambda weight: jax.jvp(jax.value_and_grad(loss), (weight,), (1.0,)))
    (below, _), (above, _), (_, slopes) = map(both, (2.95, 3.05, 3.0))
    np.testing.assert_allclose(slopes, np.subtract(above, below) / 0.1, rtol=0.05)
    assert slopes[1] > 0.01


def test_slots_lower_for_cuda_and_tpu():
    graph, labels = problem(0)
    function = jax.jit(lambda graph, labels: fit(graph, labels).model)
    exported = jax.export.export(function, platforms=["cuda", "tpu"])(graph, jnp.asarray(labels))
    assert "x7x7x" in exported.mlir_module()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entropy": dalcrf.Shannon(1.0)}, "Leave slots out to use Shannon"),
        ({"solver": dalcrf.ScalarIDAL()}, "with ScalarIDAL"),
        ({"slots": 3}, "slots must be an integer of at least 4"),
    ],
)
def test_slots_that_cannot_be_used_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(*problem(0), **options)


def test_labels_that_never_occur_keep_tables_whole():
    graph = dalcrf.grid(np.random.default_rng(0).normal(size=(23, 23, 2)))
    with pytest.warns(dalcrf.ConvergenceWarning):
        few, many = (dalcrf.fit(graph, np.arange(529) % n, num_labels=100, max_epochs=0) for n in (1, 100))
    assert few._state.kept is None and many._state.kept is not None
