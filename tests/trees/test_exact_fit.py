"""`fit` under `TreeReweighted`."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import dalcrf
from dalcrf._learning import sdca
from tests import forests, oracle

EXACT = dalcrf.TreeReweighted()
LOOPS = np.array([[0, 1], [1, 2], [2, 0], [3, 2], [1, 3], [3, 1]])


def fit(graph, labels, **options):
    return dalcrf.fit(graph, labels, **({"entropy": EXACT, "num_labels": 3} | options))


@pytest.fixture(params=[dalcrf.IDAL(), dalcrf.IDAL(blocks=3)], ids=["L-BFGS", "SDCA"])
def solver(request):
    """Small chains are learned by L-BFGS, unless the solver asks for blocks."""
    return request.param


def problem(seed, kind):
    """Six examples with types, ties, weights, a masked node, offsets with -inf, and a margin."""
    rng, graphs, weight = np.random.default_rng(seed), [], []
    for size in [4] * 6 if kind == "loops" else [5, 1, 3, 4, 2, 4]:
        edges = {"trees": forests.random_forest(rng, size, size), "loops": LOOPS}.get(
            kind, dalcrf.chain_edges(size)
        )
        own = kind != "chains"
        types = {
            "node_types": rng.integers(2, size=size),
            "edge_types": own * rng.integers(2, size=len(edges)),
        }
        on_edges = 1 + own * rng.normal(size=(len(edges), 4))
        graphs.append(
            dalcrf.Graph(
                rng.normal(size=(size, 3)), edges, on_edges, **types, num_node_types=2, num_edge_types=2
            )
        )
        weight += [rng.uniform(0.5, 2)] * size
    labels, offsets = rng.integers(3, size=len(weight)), rng.normal(size=(len(weight), 3))
    labels[2], offsets[0, labels[0] - 1] = -1, -np.inf
    options = {
        "entropy": dalcrf.TreeReweighted(0.7),
        "regularization": rng.uniform(0.5, 2),
        "pairwise": oracle.TIES,
        "sample_weight": np.array(weight),
        "margin": rng.uniform(size=(3, 3)) * (1 - np.eye(3)),
    }
    return dalcrf.batch(graphs).replace(node_offsets=offsets), labels, options


def sentences(seed, count=60):
    rng = np.random.default_rng(seed)
    labels = [np.cumsum(rng.random(size) < 0.3) % 3 for size in rng.integers(1, 9, count)]
    graphs = [
        dalcrf.chain((np.eye(3, 4)[own] + rng.normal(size=(len(own), 4))).astype("f4")) for own in labels
    ]
    return dalcrf.batch(graphs), np.concatenate(labels)


def check(result, optimum, weights):
    assert result.converged
    slack = 1e-7 * optimum  # Clarabel's own accuracy.
    valid = np.asarray(result.history["valid"])
    assert np.all(result.history["dual"][valid] <= optimum + slack)
    assert np.all(result.history["primal"][valid] >= optimum - slack)
    assert_allclose(result.primal, optimum, rtol=1e-6)
    assert_allclose(result.model.node_weights, weights[0], atol=3e-3)  # ‖w - w*‖² ≤ 2 gap / λ.
    assert_allclose(result.model.edge_weights, weights[1], atol=3e-3)


@pytest.mark.parametrize(
    ("kind", "blocks"),
    [("chains", None), ("chains", 3), ("typed chains", None), ("trees", None), ("loops", None)],
)
def test_fit_reaches_the_optimum_and_every_certificate_brackets_it(kind, blocks, float64):
    for seed in range(1 if kind == "loops" else 3):
        graph, labels, options = problem(seed, kind)
        result = fit(graph, labels, tolerance=1e-7, solver=dalcrf.IDAL(blocks=blocks), **options)
        check(result, *forests.learn(graph, labels, **options))


@pytest.mark.parametrize("kind", ["chains", "trees"])
@pytest.mark.parametrize("scale", [1.0, 40.0, 1e4])
@pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")
def test_the_primal_is_the_likelihood_by_enumeration_at_any_weights(kind, scale, solver):
    rng = np.random.default_rng(1)
    edges = dalcrf.chain_edges(7) if kind == "chains" else forests.random_forest(rng, 7, 7)
    graph, labels = dalcrf.Graph(rng.normal(size=(7, 2)), edges), rng.integers(3, size=7)
    weights = [(scale * rng.normal(size=shape)).astype("f4") for shape in [(1, 2, 3), (1, 1, 3, 3)]]
    result = fit(
        graph, labels, init=dalcrf.Model(*weights), regularization=1 / scale, max_epochs=0, solver=solver
    )
    scores = graph.node_features @ weights[0][0], weights[1][0, 0], edges, np.ones(7, bool)
    value = (
        forests.exact(*scores)[0]
        - forests.score(labels, *scores)
        + sum((w**2).sum() for w in weights) / 2 / scale
    )
    assert value <= result.primal <= value * (1 + 1e-5)
    assert result.dual <= fit(graph, labels, regularization=1 / scale).primal


def test_a_fit_on_chains_compiles_nothing_and_float32_reaches_a_millionth(caplog, solver):
    with jax.log_compiles():
        result = fit(*sentences(0), tolerance=1e-6, solver=solver)
    assert result.converged and "Compiling" not in caplog.text
    with jax.enable_x64(True):
        graph, labels = sentences(0)
        best = fit(
            graph.replace(node_features=graph.node_features.astype(float)),
            labels,
            tolerance=1e-12,
            solver=solver,
        )
    assert best.converged and float(result.dual) <= float(best.dual) <= float(best.primal) <= float(
        result.primal
    )


def test_a_long_chain_has_the_loss_that_inference_gives():
    rng = np.random.default_rng(2)
    labels = np.cumsum(rng.random(400) < 0.05) % 3
    graph = dalcrf.chain(30 * np.eye(3)[labels] + 20 * rng.normal(size=(400, 3)))
    result = fit(graph, labels)
    loss = dalcrf.loss(*dalcrf.scores(result.model, graph), graph.edges, labels, entropy=EXACT)
    assert result.converged
    assert_allclose(
        result.primal, loss + sum((w**2).sum() for w in jax.tree.leaves(result.model)[:2]) / 2, rtol=1e-4
    )


def test_a_solver_that_starts_out_wandering_recovers(monkeypatch):
    monkeypatch.setattr(sdca, "_BALANCE", 0.0)
    rng = np.random.default_rng(2)
    labels = np.cumsum(rng.random(400) < 0.05) % 3
    assert fit(dalcrf.chain(30 * np.eye(3)[labels] + 20 * rng.normal(size=(400, 3))), labels).converged


def test_sparse_rows_fit_like_their_dense_columns(solver):
    graph, labels = sentences(3)
    rows = np.where(np.abs(graph.node_features) > 0.7, graph.node_features, 0)
    types = {"node_types": np.arange(len(rows)) % 2}
    dense, sparse = (
        fit(dalcrf.Graph(own, graph.edges, **types), labels, tolerance=1e-6, solver=solver)
        for own in (rows, scipy.sparse.csr_array(rows))
    )
    assert_allclose(sparse.primal, dense.primal, rtol=1e-5)
    assert_allclose(sparse.model.node_weights, dense.model.node_weights, atol=0.03)


def test_without_edges_it_is_logistic_regression():
    graph, labels = sentences(4)
    result = fit(dalcrf.Graph(graph.node_features, []), labels, tolerance=1e-6)
    peer = LogisticRegression(fit_intercept=False, tol=1e-8).fit(graph.node_features, labels)
    assert_allclose(result.model.node_weights[0], peer.coef_.T, atol=0.01)


@pytest.mark.parametrize(("nodes", "labels"), [(0, []), (1, [1]), (3, [-1] * 3)])
def test_empty_one_node_and_unlabelled_examples(nodes, labels):
    result = fit(dalcrf.chain(np.ones((nodes, 2))), np.array(labels, int))
    assert result.converged and not result.model.edge_weights.any()
    assert bool(result.model.node_weights.any()) == (nodes == 1)


def test_a_fit_resumes_from_a_result_a_checkpoint_a_saved_model_and_another_entropy(tmp_path, solver):
    graph, labels = sentences(5)
    # Only the weights are kept, and the gap that they prove alone can be wider.
    first = fit(graph, labels, tolerance=1e-5, checkpoint=tmp_path / "state", solver=solver)
    dalcrf.save(first.model, tmp_path / "model.npz")
    model = dalcrf.load(tmp_path / "model.npz")
    assert isinstance(model.entropy, dalcrf.TreeReweighted) and first.epochs > 0
    for start in ({"init": first}, {"init": model}, {"checkpoint": tmp_path / "state"}):
        again = fit(graph, labels, solver=solver, **start)
        assert again.converged and again.epochs == 0
        assert_allclose(again.primal, first.primal, rtol=1e-5)
    other = fit(graph, labels, entropy=dalcrf.Gini(1.0), init=first)
    assert other.converged
    assert_allclose(fit(graph, labels, init=other).primal, first.primal, rtol=1e-3)


def test_jit_and_vmap_over_edges_and_labels_match_the_host_and_flag_bad_input():
    graph, labels, options = problem(0, "trees")
    looped, bad = graph.edges.copy(), labels.copy()
    looped[:3], bad[0] = [[0, 1], [1, 3], [3, 0]], 7
    cases = np.stack([graph.edges, looped, looped]), np.stack([labels, labels, bad])

    def run(edges, labels):
        return fit(graph.replace(edges=edges), labels, tolerance=1e-4, **options)

    results = jax.jit(jax.vmap(run))(*cases)
    assert results.converged.tolist() == [True, True, False] and np.isnan(results.primal[2])
    for index in range(2):
        optimum = forests.learn(graph.replace(edges=cases[0][index]), labels, **options)[0]
        assert results.dual[index] <= optimum <= results.primal[index]


@pytest.mark.parametrize(
    ("kind", "entropy"), [("chains", dalcrf.Exact), ("loops", dalcrf.TreeReweighted), ("loops", dalcrf.Exact)]
)
def test_derivatives_are_those_of_the_optimum(kind, entropy, float64):
    (graph, labels, options), rng = problem(0, kind), np.random.default_rng(0)
    probes = rng.normal(size=(2, 3, 3)), rng.normal(size=(2, 4, 3, 3))

    def probed(regularization, strength, features, offsets, power):
        given = {
            "regularization": regularization,
            "entropy": entropy(strength),
            "sample_weight": options["sample_weight"] ** power,
        }
        changed = graph.replace(node_features=features, node_offsets=offsets)
        result = fit(changed, labels, tolerance=1e-13, **options | given)
        weights = result.model.node_weights, result.model.edge_weights
        return result.primal + sum((own * probe).sum() for own, probe in zip(weights, probes, strict=True))

    point = [np.array(1.2), np.array(0.7), graph.node_features, graph.node_offsets, np.array(0.9)]
    for index, slope in enumerate(jax.jit(jax.grad(probed, range(5)))(*point)):
        # A gap of 1e-13 leaves an error near 1e-6 in the weights, which the step divides.
        step = 3e-3 * rng.choice([-1, 1], slope.shape)
        ahead, behind = (
            probed(*point[:index], point[index] + own, *point[index + 1 :]) for own in (step, -step)
        )
        assert_allclose(np.vdot(slope, step), (ahead - behind) / 2, rtol=2e-3, atol=3e-6)


def test_exact_with_loops_and_factors_fits_each_member_of_a_batch_as_the_host_does():
    rng = np.random.default_rng(0)
    triple = dalcrf.factors.Learned([[0, 1, 3]])
    graph = dalcrf.batch(dalcrf.Graph(rng.normal(size=(4, 2)), LOOPS, factors=triple) for _ in range(8))
    labels = rng.integers(3, size=(2, 32))
    labels[1, 4] = -1

    def learn(labels, tolerance=1e-4):
        return fit(graph, labels, entropy=dalcrf.Exact(), tolerance=tolerance)

    batch = jax.jit(jax.vmap(learn))(labels)
    assert batch.converged.all()
    for row, dual, primal in zip(labels, batch.dual, batch.primal, strict=True):
        best = learn(row, 1e-6)
        assert dual <= best.primal and best.dual <= primal <= 1.0002 * best.primal


def test_other_solvers_and_too_large_tables_are_refused():
    graph, labels = sentences(0)
    with pytest.raises(ValueError, match="Use solver=dalcrf.IDAL"):
        fit(graph, labels, solver=dalcrf.ScalarIDAL())
    edges = dalcrf.chain_edges(100_000)
    chain = dalcrf.Graph(np.ones((100_000, 1)), edges, edge_types=np.arange(len(edges)) % 2)
    with pytest.raises(MemoryError, match="2,000 labels"):
        fit(chain, np.zeros(100_000, int), num_labels=2000)


def test_one_long_sparse_row_among_the_edges_fits_like_a_dense_one():
    rows = np.zeros((2000, 201), np.float32)
    rows[:, 0] = rows[5] = 1
    edges, labels = dalcrf.chain_edges(4000)[::2], np.arange(4000) % 3
    sparse, dense = (
        fit(dalcrf.Graph(np.ones((4000, 1)), edges, own), labels)
        for own in (scipy.sparse.csr_array(rows), rows)
    )
    assert sparse.converged and max(sparse.dual, dense.dual) <= min(sparse.primal, dense.primal)


@pytest.mark.parametrize("entropy", [dalcrf.TreeReweighted(), dalcrf.Shannon()], ids=repr)
def test_a_fit_in_which_no_node_has_a_choice_converges(entropy):
    features, edges = np.linspace(-1, 1, 50)[:, None], dalcrf.chain_edges(50)
    held = dalcrf.Graph(features, edges, node_offsets=np.tile([0, -np.inf], (50, 1)))
    for graph in (dalcrf.Graph(features, edges), held):
        result = dalcrf.fit(graph, np.zeros(50, int), entropy=entropy)
        assert result.converged and result.dual <= 0 <= result.primal and result.gap <= 1e-3


def test_one_long_sentence_among_short_ones_stays_in_numpy(monkeypatch, solver):
    monkeypatch.setattr("dalcrf._runtime.placement.Placement.advance", None)
    graph = dalcrf.batch(dalcrf.chain(np.ones((length, 1))) for length in [20] * 300 + [400])
    assert fit(graph, np.arange(graph.num_nodes) % 3, tolerance=0.1, solver=solver).converged


def test_bounds_on_loops_hold_after_a_start_whose_scores_are_in_the_thousands():
    rng, labels = np.random.default_rng(0), [0, 1, 2]
    graph = dalcrf.Graph(np.ones((3, 1)), [[0, 1], [1, 2], [0, 2]], 4000 * rng.normal(size=(3, 4)))
    mesh = jax.sharding.Mesh(jax.devices()[:1], "examples")  # Which keeps such features from L-BFGS.
    options = {"entropy": EXACT, "max_epochs": 600, "mesh": mesh}
    starts = [dalcrf.Model(np.zeros((1, 1, 3)), 0.3 * rng.normal(size=(1, 4, 3, 3))) for _ in range(4)]
    with pytest.warns(dalcrf.ConvergenceWarning):  # The optimum is too near 0 for float32.
        fits = [dalcrf.fit(graph, labels, init=start, **options) for start in (None, *starts)]
    primals, duals = (np.concatenate([own.history[name] for own in fits]) for name in ("primal", "dual"))
    assert max(duals.max(), 0) <= primals.min()
    assert min(own.primal for own in fits[1:]) < 2 * fits[0].primal  # Such a start costs no precision.


def test_the_dual_holds_where_huge_scores_cancel():
    mesh = jax.sharding.Mesh(jax.devices()[:1], "examples")
    for rng in map(np.random.default_rng, range(20)):
        graph = dalcrf.chain(2e4 + rng.normal(size=(4, 2)), edge_features=2e4 + rng.normal(size=(3, 2)))
        start = dalcrf.Model(30 * rng.normal(size=(1, 2, 3)), 30 * rng.normal(size=(1, 2, 3, 3)))
        with pytest.warns(dalcrf.ConvergenceWarning):
            result = dalcrf.fit(graph, [0, 1, 2, 1], entropy=EXACT, init=start, mesh=mesh)
        assert result.history["dual"].max() <= 4 * np.log(3)  # The objective at w = 0.


@pytest.mark.parametrize("kind", ["chains", "trees"])
def test_a_traced_fit_reaches_the_same_optimum(float64, kind):
    graph, labels, options = problem(0, kind)
    result = jax.jit(lambda tolerance: fit(graph, labels, tolerance=tolerance, **options))(1e-7)
    check(result, *forests.learn(graph, labels, **options))


def test_the_bounds_hold_on_a_long_chain_whose_weights_add_up_inexactly():
    labels = np.arange(20_000) % 2
    graph, weight = dalcrf.chain(np.eye(2, dtype="f4")[labels]), np.full(len(labels), 0.1, "f4")
    start = dalcrf.Model(40 * np.eye(2)[None], 10 * np.eye(2)[None, None])  # The true pairs score -10.
    mesh = jax.sharding.Mesh(jax.devices()[:1], "examples")
    with pytest.warns(dalcrf.ConvergenceWarning):
        result = fit(graph, labels, num_labels=2, sample_weight=weight, init=start, max_epochs=0, mesh=mesh)
    assert 1700 <= result.primal <= 1700.5  # The loss is about 0, so this is ‖w‖² / 2.


def test_traced_bounds_on_chains_with_one_table_hold_at_any_weights():
    rng = np.random.default_rng(1)
    graph, labels = dalcrf.chain(rng.normal(size=(7, 2)).astype("f4")), rng.integers(3, size=7)
    traced = jax.jit(lambda start: fit(graph, labels, init=start, max_epochs=10).history)
    above_the_optimum = fit(graph, labels).primal
    for scale in np.geomspace(0.1, 1e4, 20):
        nodes, pairs = ((scale * rng.normal(size=shape)).astype("f4") for shape in [(2, 3), (3, 3)])
        history = traced(dalcrf.Model(nodes[None], pairs[None, None]))
        scores = graph.node_features @ nodes.astype(float), pairs.astype(float), graph.edges, np.ones(7, bool)
        penalty = sum((weights.astype(float) ** 2).sum() for weights in (nodes, pairs)) / 2
        value = forests.exact(*scores)[0] - forests.score(labels, *scores) + penalty
        assert value <= float(history["primal"][0]) <= value * (1 + 1e-5)
        assert history["dual"][history["valid"]].max() <= above_the_optimum
