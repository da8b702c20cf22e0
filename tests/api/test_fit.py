import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression

import dalcrf
from dalcrf._runtime import driver
from dalcrf._runtime.placement import Placement
from tests import oracle
from tests.oracle import near

TRIANGLE = dalcrf.Graph([[1.0], [1.0], [-1.0]], [[0, 1], [1, 2], [2, 0]])
TRIANGLE_LABELS = np.array([0, 1, 0])


def weights_of(result):
    return np.asarray(result.model.node_weights, float), np.asarray(result.model.edge_weights, float)


@pytest.mark.parametrize(
    ("solver", "entropy"),
    [
        (dalcrf.IDAL(blocks=3), dalcrf.Gini(0.7)),
        (dalcrf.IDAL(), dalcrf.QuadraticTRW(0.3, epsilon=0.8)),
        (dalcrf.IDAL(), dalcrf.Shannon(0.6)),
        (dalcrf.ScalarIDAL(penalty=0.5), dalcrf.Gini(0.7)),
    ],
    ids=["blocks", "trw", "shannon", "scalar"],
)
def test_fit_reaches_the_optimum_and_every_certificate_brackets_it(float64, solver, entropy):
    for seed in range(3):
        graph, labels, options = oracle.learning_problem(seed)
        result = dalcrf.fit(
            graph, labels, solver=solver, entropy=entropy, tolerance=1e-7, max_epochs=20_000, **options
        )
        optimum, weights = oracle.learn(graph, labels, entropy=entropy, **options)

        assert result.status == "converged"
        assert result.primal == near(optimum, rel=1e-6)
        slack = 1e-7 * optimum  # Clarabel's own accuracy.
        assert np.all(result.history["dual"] <= optimum + slack)
        assert np.all(result.history["primal"] >= optimum - slack)
        np.testing.assert_allclose(
            result.history["gap"], result.history["primal"] - result.history["dual"], atol=1e-9
        )
        for found, expected in zip(weights_of(result), weights, strict=True):
            np.testing.assert_allclose(found, expected, atol=3e-3)  # ‖w - w*‖² ≤ 2 gap / λ.


def test_the_primal_bounds_the_objective_of_the_returned_model(float64):
    graph, labels, options = oracle.learning_problem(0)
    with pytest.warns(dalcrf.ConvergenceWarning):
        result = dalcrf.fit(graph, labels, solver=dalcrf.IDAL(blocks=3), max_epochs=3, **options)
    assert result.dual <= oracle.learn(graph, labels, at=weights_of(result), **options) <= result.primal


@pytest.mark.parametrize("epochs", [0, 1, 2, 5, 50])
def test_an_early_stop_keeps_true_bounds_and_says_so(epochs):
    optimum, _ = oracle.learn(TRIANGLE, TRIANGLE_LABELS, regularization=0.1)
    with pytest.warns(dalcrf.ConvergenceWarning, match=f"out of epochs after {epochs} epochs.*init=result"):
        result = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, regularization=0.1, max_epochs=epochs, tolerance=0)
    assert (result.converged, result.status, result.epochs) == (False, dalcrf.Status.OUT_OF_EPOCHS, epochs)
    assert result.dual - 1e-5 <= optimum <= result.primal + 1e-5


def test_float32_reaches_a_millionth_and_admits_what_it_cannot_reach():
    assert dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, tolerance=1e-6).primal.dtype == np.float32
    graph, labels, options = oracle.learning_problem(1)
    with pytest.warns(dalcrf.ConvergenceWarning, match="stalled.*float64"):
        result = dalcrf.fit(graph, labels, tolerance=1e-30, max_epochs=100_000, **options)
    assert result.status == "stalled"
    assert result.primal == near(oracle.learn(graph, labels, **options)[0], rel=1e-5)


def test_a_sweep_of_settings_compiles_once(caplog):
    dalcrf.fit(TRIANGLE, TRIANGLE_LABELS)
    sweep = [
        (1, {"tolerance": 1e-4}),
        (2.0, {"max_epochs": 300}),
        (np.float64(4), {"key": jax.random.key(1)}),
    ]
    with jax.log_compiles():
        primals = [
            float(dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, regularization=value, **options).primal)
            for value, options in sweep
        ]
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
    assert "Compiling" in caplog.text and primals == sorted(primals)


def test_a_warm_start_saves_epochs_and_stays_usable():
    first = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, tolerance=1e-5)
    assert dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, init=first).epochs == 0
    cold = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, regularization=1.02)
    for _ in range(2):
        warm = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, regularization=1.02, init=first)
        assert warm.epochs < cold.epochs
        assert warm.primal == near(cold.primal, rel=1e-3)


def test_a_model_from_other_examples_is_a_start():
    twice, labels = dalcrf.batch([TRIANGLE] * 2), np.tile(TRIANGLE_LABELS, 2)
    model = dalcrf.fit(twice, labels, regularization=2.0, tolerance=1e-5).model
    cold, warm = (dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, init=init, tolerance=1e-5) for init in (None, model))
    assert warm.history["primal"][0] < cold.history["primal"][0]
    assert warm.primal == near(cold.primal, rel=2e-5)
    with pytest.raises(ValueError, match=r"shapes \(\(1, 1, 2\).*needs \(\(1, 1, 3\)"):
        dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, num_labels=3, init=model)


def test_padding_masks_and_unit_weights_change_nothing():
    plain = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, tolerance=1e-6)
    masked = dalcrf.Graph([[1.0], [1.0], [-1.0], [np.nan]], [*TRIANGLE.edges, [3, 0]], node_mask=[1, 1, 1, 0])
    empty = dalcrf.chain(np.zeros((0, 1)))
    for graph, labels, weight in [
        (dalcrf.pad(TRIANGLE, nodes=6, edges=9), [0, 1, 0, 1, 1, 1], None),
        (masked, [0, 1, 0, 99], None),
        (masked.replace(node_mask=np.ones(4, bool)), [0, 1, 0, -100], None),
        (masked.replace(node_mask=np.ones(4, bool)), [0, 1, 0, 1], [1, 1, 1, 0]),
        (dalcrf.batch([empty, TRIANGLE, empty]), TRIANGLE_LABELS.astype(np.int8), np.ones(3)),
    ]:
        result = dalcrf.fit(graph, labels, sample_weight=weight, tolerance=1e-6)
        assert result.primal == near(plain.primal, rel=1e-5)
        np.testing.assert_allclose(result.model.edge_weights, plain.model.edge_weights, atol=1e-3)


@pytest.mark.parametrize(
    ("nodes", "edges"), [(3, []), (3, [[0, 1]]), (3, [[0, 1], [0, 1]]), (3, [[1, 0], [-1, -1]])]
)
def test_lone_nodes_and_repeated_edges_match_the_oracle(nodes, edges):
    graph = dalcrf.Graph([[1.0], [0.5], [-1.0]][:nodes], edges)
    result = dalcrf.fit(graph, TRIANGLE_LABELS, tolerance=1e-5)
    assert result.primal == near(oracle.learn(graph, TRIANGLE_LABELS)[0], rel=1e-4)


def test_nothing_to_learn_gives_a_zero_model():
    for graph, labels in [(dalcrf.chain(np.zeros((0, 1))), []), (TRIANGLE, [-1, -1, -1])]:
        result = dalcrf.fit(graph, labels, num_labels=2)
        assert (result.converged, result.primal) == (True, 0)
        assert not result.model.node_weights.any()


def test_one_class_gives_a_constant_model():
    result = dalcrf.fit(TRIANGLE, [0, 0, 0])
    assert (result.converged, result.primal, result.model.num_labels) == (True, 0, 1)


def test_int8_labels_do_not_overflow():
    labels = np.array([25, 24, 25])
    graph = dalcrf.chain([[1.0], [-1.0], [1.0]])
    result = dalcrf.fit(graph, labels.astype(np.int8))
    table = np.asarray(result.model.edge_weights[0, 0])
    assert set(np.argsort(table.ravel())[-2:]) == {25 * 26 + 24, 24 * 26 + 25}


def test_class_weights_balance_rare_classes():
    graph, labels = dalcrf.Graph(np.ones((10, 1)), []), np.arange(10) // 9
    model = dalcrf.fit(graph, labels, sample_weight=1 + 8 * labels, tolerance=1e-5).model
    np.testing.assert_allclose(dalcrf.marginals(model, graph), 0.5, atol=0.01)


def test_shannon_without_edges_is_logistic_regression():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(60, 4))
    labels = (features[:, :3] + rng.normal(size=(60, 3))).argmax(1)
    result = dalcrf.fit(
        dalcrf.Graph(features, []), labels, entropy=dalcrf.Shannon(), regularization=0.5, tolerance=1e-6
    )
    reference = LogisticRegression(C=2, fit_intercept=False, tol=1e-10).fit(features, labels)
    np.testing.assert_allclose(result.model.node_weights[0], reference.coef_.T, atol=5e-3)


def test_wide_sparse_features_fit_like_their_dense_columns(optimised):
    rng = np.random.default_rng(0)
    columns, labels = rng.integers(5, size=1000), rng.integers(2, size=1000)
    wide = scipy.sparse.csr_array((np.ones(1000), (np.arange(1000), columns * 200_000)), (1000, 1_000_000))
    sparse = dalcrf.fit(dalcrf.chain(wide), labels, tolerance=1e-5)
    dense = dalcrf.fit(dalcrf.chain(np.eye(5)[columns]), labels, tolerance=1e-5)
    assert sparse.primal == near(dense.primal, rel=2e-5)
    np.testing.assert_allclose(sparse.model.node_weights[:, ::200_000], dense.model.node_weights, atol=0.05)


@pytest.mark.parametrize(("scale", "mean"), [(1, 0), (1e4, 0), (1, 1e4)])
@pytest.mark.parametrize("regularization", [1e-3, 1, 1e3])
def test_badly_scaled_and_nearly_separable_data_converges_or_says_what_to_try(scale, mean, regularization):
    rng = np.random.default_rng(0)
    labels = np.repeat(rng.integers(3, size=60), 4)
    features = np.c_[np.eye(3)[labels] + 0.35 * rng.normal(size=(240, 3)), np.ones(240)]
    features[:, 0] = scale * features[:, 0] + mean
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = dalcrf.fit(dalcrf.chain(features), labels, regularization=regularization)
    # At the smallest λ, the dual squares float32's rounding of such features and divides it by λ.
    if regularization == 1e-3 and (scale, mean) != (1, 0) and not result.converged:
        assert "standardise the features" in str(caught[0].message)
    else:
        assert result.converged and not caught


def test_a_forbidden_label_gets_no_mass_and_no_nan():
    offsets = np.array([[0, -np.inf], [0, 0], [0, 0]])
    result = dalcrf.fit(TRIANGLE.replace(node_offsets=offsets), TRIANGLE_LABELS, tolerance=1e-5)
    optimum, _ = oracle.learn(TRIANGLE.replace(node_offsets=offsets.clip(-100)), TRIANGLE_LABELS)
    assert result.primal == near(optimum, rel=1e-4)


def test_fit_under_jit_and_vmap_matches_the_host_and_flags_bad_input():
    def fit(regularization, labels):
        return dalcrf.fit(TRIANGLE, labels, num_labels=2, regularization=regularization, max_epochs=200)

    values = jnp.array([0.05, 3.0, -1.0, 1.0])
    batched = jax.jit(jax.vmap(fit))(values, jnp.array([TRIANGLE_LABELS] * 3 + [[0, 2, 0]]))
    assert batched.status.tolist() == [dalcrf.Status.CONVERGED] * 2 + [dalcrf.Status.INVALID] * 2
    assert np.isnan(batched.primal[2:]).all() and np.isnan(batched.model.node_weights[2:]).all()
    for index in range(2):
        single = fit(values[index], TRIANGLE_LABELS)
        assert (
            batched.epochs[index] == -(-single.epochs // 10) * 10
        )  # A batch certifies only every 10 epochs.
        primals = batched.history["primal"][index][batched.history["valid"][index]]
        np.testing.assert_allclose(primals, single.history["primal"], rtol=1e-3)


def test_a_fit_stops_between_certificates_and_its_path_does_not_depend_on_the_tolerance():
    longest = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, regularization=0.1, tolerance=1e-6)
    ends = []
    for tolerance in np.geomspace(1e-1, 1e-5, 13):
        result = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, regularization=0.1, tolerance=tolerance)
        *earlier, last = result.history["epoch"].tolist()
        assert result.gap <= tolerance * result.primal
        assert earlier == list(range(0, last, 10)) and last == result.epochs
        rows = slice(len(earlier))
        np.testing.assert_allclose(result.history["primal"][rows], longest.history["primal"][rows], rtol=1e-5)
        ends.append(last)
    assert any(last % 10 for last in ends)


@pytest.mark.parametrize("solver", [dalcrf.IDAL(blocks=32), dalcrf.ScalarIDAL()], ids=["blocks", "scalar"])
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It reads the programs that XLA makes for a CPU.")
def test_no_inner_step_copies_all_the_tables(solver, monkeypatch):
    programs = []

    def advance(*arguments):
        lowered = jax.jit(driver.advance).lower(*arguments)
        programs.append(lowered.compile({"xla_disable_hlo_passes": "none"}).as_text())  # As users have it.
        raise StopIteration

    monkeypatch.setattr(Placement, "advance", staticmethod(advance))
    with pytest.raises(StopIteration):
        dalcrf.fit(dalcrf.chain(np.ones((2000, 1))), np.arange(2000) % 7, solver=solver)
    # The inner loop's body is the computation that writes one block, or one clique, into the tables.
    tables = r"f32\[(?:32,7,7,\d+|1999,7,7)\]\S*"
    bodies = [
        part for part in programs[0].split("\n\n") if re.search(rf"update.slice\S* = {tables} fusion", part)
    ]
    assert bodies and not any(re.search(rf"= {tables} copy\(", body) for body in bodies)
    # XLA moves a loop that it takes for a small one into a `call`, which it compiles as one slow kernel.
    small = jax.jit(lambda x: jax.lax.while_loop(lambda x: x < 9, lambda x: x + 1, x)).lower(0.0)
    assert " call(" in small.compile().as_text()
    assert not re.search(r"\[32,7,7,\d+\].* call\(", programs[0])


def test_fit_lowers_for_cuda_and_tpu():
    graph, labels, options = oracle.learning_problem(0)
    fit = jax.jit(lambda graph, labels: dalcrf.fit(graph, labels, **options).primal)
    exported = jax.export.export(fit, platforms=["cuda", "tpu"])(graph, labels)
    assert exported.platforms == ("cuda", "tpu")
    products = [line for line in exported.mlir_module().splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_progress_shows_the_gap(capsys):
    dalcrf.fit(TRIANGLE, TRIANGLE_LABELS)
    assert not capsys.readouterr().err
    dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, progress=True)
    assert "relative gap" in capsys.readouterr().err


def test_few_labels_are_refused_unless_the_other_nodes_are_masked():
    labels = np.full(30, -1)
    labels[[0, 1, 20]] = 0, 1, 0
    with pytest.raises(ValueError, match="leaves 1 of 29 edges.*fit_latent"):
        dalcrf.fit(dalcrf.chain(np.ones((30, 1))), labels)
    assert dalcrf.fit(dalcrf.chain(np.ones((30, 1)), node_mask=labels >= 0), labels).converged


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": [0, 1]}, ValueError, r"\[2\].*3 nodes"),
        ({"labels": [0, 0.5, 1]}, ValueError, "integers.*0.5"),
        ({"labels": ["a", "b", "a"]}, TypeError, "integers"),
        ({"labels": np.array([0, 10, 255], np.uint8)}, ValueError, "255.*void"),
        ({"labels": [-1, -1, -1]}, ValueError, "No node has a label"),
        ({"labels": [0, 2, 1], "num_labels": 2}, ValueError, "Node 1 has 2"),
        ({"graph": dalcrf.chain([[1.0], [np.nan], [1.0]])}, ValueError, "node 1 has NaN"),
        ({"graph": dalcrf.chain(np.ones((3, 1)), edge_features=[[1], [np.inf]])}, ValueError, "edge 1"),
        (
            {"graph": dalcrf.chain(np.ones((3, 1)), node_offsets=[[0, 0], [0, -np.inf], [0, 0]])},
            ValueError,
            "node 1.*infeasible",
        ),
        ({"graph": [TRIANGLE]}, TypeError, "dalcrf.batch"),
        ({"regularization": 0}, ValueError, "regularization.*positive"),
        ({"entropy": dalcrf.Gini(-1)}, ValueError, "strength"),
        ({"entropy": dalcrf.Gini}, TypeError, "instance"),
        ({"entropy": dalcrf.QuadraticTRW(1.0, epsilon=1.0)}, ValueError, "epsilon"),
        ({"pairwise": "ising"}, ValueError, "'potts'.*'ising'"),
        ({"pairwise": ["full", "potts"]}, ValueError, "2 entries.*1 edge features"),
        ({"sample_weight": [1, -1, 1]}, ValueError, "node 1 has -1"),
        ({"margin": np.ones(3)}, ValueError, r"margin.*\[2, 2\]"),
        ({"solver": dalcrf.ScalarIDAL(penalty=0)}, ValueError, "penalty"),
        ({"solver": "idal"}, TypeError, "init and step"),
        ({"max_epochs": 1.5}, ValueError, "max_epochs"),
        ({"tolerance": np.nan}, ValueError, "tolerance"),
        ({"key": 0}, TypeError, "jax.random.key"),
        ({"init": "earlier"}, TypeError, "earlier fit"),
    ],
)
def test_bad_input_names_its_cause(change, error, message):
    with pytest.raises(error, match=message):
        dalcrf.fit(**({"graph": TRIANGLE, "labels": TRIANGLE_LABELS} | change))


def test_a_warm_start_from_another_graph_is_refused():
    with pytest.raises(ValueError, match=r"same graph.*\(3, 3.*\(3, 2"):
        dalcrf.fit(dalcrf.chain(np.ones((3, 1))), TRIANGLE_LABELS, init=dalcrf.fit(TRIANGLE, TRIANGLE_LABELS))


def test_what_cannot_fit_in_memory_is_refused():
    graph = dalcrf.Graph([[0.0], [1.0]], np.broadcast_to(np.int32([0, 1]), (10_000_000, 2)))
    with pytest.raises(MemoryError, match=r"needs about \d{3}\.\d+ GB.*limit is.*DALCRF_MEMORY_LIMIT_GB"):
        dalcrf.fit(graph, [0, 1], num_labels=1000)
