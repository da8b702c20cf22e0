"""`infer` and `loss` under `TreeReweighted`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import dalcrf
from tests import forests

EXACT = dalcrf.TreeReweighted()
LOOPS = np.array([[0, 1], [1, 2], [2, 0], [3, 2], [1, 3], [3, 1], [5, 4]])


def infer(nodes, tables, edges, mask=None, **options):
    return dalcrf.infer(nodes, tables, edges, node_mask=mask, **({"entropy": EXACT} | options))


def problem(rng, scale=1.0, shared=False, edges=None):
    edges = forests.random_forest(rng, 6, 7) if edges is None else edges
    nodes, tables = (scale * rng.normal(size=shape) for shape in [(6, 3), (7, 3, 3)[shared:]])
    return nodes, tables, edges


traced_infer = jax.jit(infer)


@pytest.mark.parametrize("run", [infer, traced_infer], ids=["host", "traced"])
def test_forests_give_log_z_and_the_true_marginals(run):
    rng = np.random.default_rng(0)
    for scale in [1.0, 30.0, 1e4] * 6:
        nodes, tables, edges = problem(rng, scale, shared=run is infer and rng.random() < 0.5)
        nodes, tables, mask = nodes.astype("f4"), tables.astype("f4"), rng.random(6) < 0.9
        tables[..., rng.integers(3), 1] = nodes[0, 2] = -np.inf
        out, (value, on_nodes, on_edges) = (
            run(nodes, tables, edges, mask),
            forests.exact(nodes, tables, edges, mask),
        )
        assert out.converged and out.gap <= (run is traced_infer) * 1e-4 * scale
        assert_allclose(out.value - out.gap / 2, value, atol=3e-6 * scale)  # A bound is rounded upwards.
        assert_allclose(out.nodes, on_nodes, atol=1e-5)
        assert_allclose(out.edges, on_edges, atol=1e-5)


def test_strength_is_a_temperature():
    nodes, tables, edges = problem(np.random.default_rng(1))
    value, marginals, _ = forests.exact(nodes / 0.3, tables / 0.3, edges, np.ones(6, bool))
    out = infer(nodes, tables, edges, entropy=dalcrf.TreeReweighted(0.3))
    assert_allclose(out.value, 0.3 * value, rtol=1e-6)
    assert_allclose(out.nodes, marginals, atol=1e-6)


@pytest.mark.parametrize("run", [infer, traced_infer], ids=["host", "traced"])
@pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")
def test_pairs_that_leave_no_labelling_are_infeasible(run):
    nodes, tables = np.zeros((6, 3), "f4"), np.tile(np.where(np.eye(3), 0, -np.inf).astype("f4"), (7, 1, 1))
    nodes[0, 1:] = nodes[3, 0] = -np.inf
    for edges in (LOOPS, np.where(np.isin(np.arange(7), [0, 1, 3])[:, None], LOOPS, -1)):
        out = run(nodes, tables, edges, np.ones(6, bool))
        assert out.status == dalcrf.Status.INFEASIBLE and out.value == -np.inf


@pytest.mark.parametrize("nodes", [0, 1])
def test_empty_and_one_node_examples(nodes):
    scores = np.arange(3.0 * nodes).reshape(nodes, 3)
    for run in (infer, jax.jit(lambda *scores: infer(*scores, []))):
        out = run(scores, np.eye(3), *[[]] * (run is infer))
        assert_allclose(out.value, logsumexp(scores, 1).sum(), rtol=1e-6)
        assert_allclose(out.nodes, softmax(scores, 1) if nodes else scores, rtol=1e-6)


def test_a_chain_of_a_million_nodes(optimised):
    count, table = 1_000_000, np.array([[0.3, -1.0], [0.5, 0.1]])
    out = infer(np.zeros((count, 2)), table, dalcrf.chain_edges(count))
    (values, right), (_, left) = np.linalg.eig(np.exp(table)), np.linalg.eig(np.exp(table.T))
    middle = right[:, values.argmax()] * left[:, values.argmax()]
    assert_allclose(out.value, count * np.log(values.max()), rtol=5e-6)
    assert_allclose(out.nodes[count // 2], middle / middle.sum(), rtol=1e-5)


def test_a_star_of_100_000_leaves():
    rng, count = np.random.default_rng(2), 100_000
    nodes, table = rng.normal(size=(count + 1, 2)).astype("f4"), np.array([[0.5, -0.5], [-0.5, 0.5]])
    messages = logsumexp(table + nodes[:-1, None].astype(float), 2)
    nodes[-1] = messages.sum(0).mean() - messages.sum(0)  # So that the hub is in doubt.
    hub = nodes[-1] + messages.sum(0)
    out = infer(nodes, table, np.stack([np.full(count, count), np.arange(count)], 1))
    assert_allclose(out.value, logsumexp(hub), rtol=1e-5)
    # The hub's scores are near 50,000, where float32 numbers lie 0.004 apart.
    assert_allclose(out.nodes[-1], softmax(hub), atol=0.005)


@pytest.mark.parametrize("shared", [False, True])
def test_first_and_second_derivatives_are_those_of_enumeration(shared, float64):
    rng = np.random.default_rng(3)
    edges = (
        dalcrf.batch([dalcrf.chain(np.zeros((3, 0)))] * 2).edges
        if shared
        else forests.random_forest(rng, 6, 7)
    )
    nodes, tables, _ = problem(rng, shared=shared)
    tables[..., 0, 1] = -np.inf
    every, labels = (
        forests.labellings(nodes, tables, edges, np.ones(6, bool))[0],
        np.array([1, 2, 2, 0, 0, 0]) * shared,
    )
    live = edges[:, 0] >= 0

    def enumerated(nodes, tables, strength, weight):
        def score(labels):
            on_edges = jnp.broadcast_to(tables, (len(edges), 3, 3))[
                np.flatnonzero(live), *labels[edges[live]].T
            ]
            return nodes[np.arange(6), labels].sum() + on_edges.sum()

        scores = jax.vmap(score)(
            every[np.isfinite(forests.score(every, *point[:2], edges, np.ones(6, bool)))]
        )
        return weight * (strength * jax.nn.logsumexp(scores / strength) - score(labels))

    def ours(nodes, tables, strength, weight):
        options = {"entropy": dalcrf.TreeReweighted(strength), "sample_weight": jnp.full(6, weight)}
        return dalcrf.loss(nodes, tables, edges, labels, **options)

    point = nodes, tables, 0.7, 1.5
    change = tuple(rng.normal(size=np.shape(part)) * np.isfinite(part) for part in point)

    def derivatives(function):
        return jax.jit(lambda *at: jax.jvp(jax.value_and_grad(function, (0, 1, 2, 3)), at, change))(*point)

    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), derivatives(ours), derivatives(enumerated))


@pytest.mark.parametrize("argument", [0, 1])
def test_each_argument_alone_has_the_derivatives_of_enumeration(argument):
    rng, edges = np.random.default_rng(8), dalcrf.chain_edges(3)
    point = [rng.normal(size=shape).astype("f4") for shape in [(3, 2), (2, 2)]]
    every = forests.labellings(*point, edges, np.ones(3, bool))[0]

    def log_z(nodes, table):
        return jax.nn.logsumexp(nodes[np.arange(3), every].sum(1) + table[every[:, :-1], every[:, 1:]].sum(1))

    def slope(marginal):
        return jax.jit(jax.grad(lambda *at: marginal(*at)[0, 1], argument))(*point)

    def by_loss(*at):
        return jax.grad(dalcrf.loss)(*at, edges, np.zeros(3, int), entropy=EXACT)

    for marginal in (lambda *at: infer(*at, edges).nodes, by_loss):
        assert_allclose(slope(marginal), slope(jax.grad(log_z)), atol=1e-6)


@pytest.mark.parametrize("loops", [False, True])
def test_the_marginals_have_reverse_derivatives(loops, float64):
    rng = np.random.default_rng(4)
    nodes, tables, edges = problem(rng, edges=LOOPS if loops else None)
    probes, change = ([rng.normal(size=part.shape) for part in (nodes, tables)] for _ in range(2))

    def probed(nodes, tables):
        out = infer(nodes, tables, edges, tolerance=1e-15)
        return (out.nodes * probes[0]).sum() + (out.edges * probes[1]).sum() + out.value

    run = jax.jit(jax.value_and_grad(probed, (0, 1)))
    slope = sum((part * step).sum() for part, step in zip(run(nodes, tables)[1], change, strict=True))
    ahead, behind = (run(nodes + h * change[0], tables + h * change[1])[0] for h in (1e-3, -1e-3))
    assert_allclose(slope, (ahead - behind) / 2e-3, rtol=1e-3)


@pytest.mark.parametrize("run", [infer, traced_infer], ids=["host", "traced"])
def test_with_loops_the_value_and_gap_enclose_the_maximum(run):
    rng, mask = np.random.default_rng(5), np.ones(6, bool)
    for scale in (0.5, 2.0, 5.0):
        nodes, tables, _ = (part.astype("f4") for part in problem(rng, scale))
        best, marginals = forests.reweighted(nodes, tables, LOOPS)
        out = run(nodes, tables, LOOPS, mask)
        assert out.converged and out.value - out.gap - 1e-4 <= best <= out.value + 1e-6
        assert out.value > forests.exact(nodes, tables, LOOPS, mask)[0]
        assert_allclose(out.nodes, marginals, atol=0.01)
        assert_allclose(out.edges.sum(2), out.nodes[LOOPS[:, 0]], atol=1e-6)
        if run is infer:
            with pytest.warns(dalcrf.ConvergenceWarning):
                early = infer(nodes, tables, LOOPS, max_epochs=1, tolerance=0)
            assert early.value - early.gap - 1e-4 <= best <= early.value + 1e-6
            assert infer(nodes, tables, LOOPS, init=out).epochs == 1


def test_a_small_component_meets_the_tolerance_beside_many_others():
    nodes, tables, _ = problem(np.random.default_rng(6), 3.0)
    alone, beside = (infer(np.pad(nodes, [(0, more), (0, 0)]), tables, LOOPS) for more in (0, 20_000))
    assert_allclose(beside.nodes[:6], alone.nodes, atol=1e-4)


def test_pair_scores_of_zero_leave_the_softmax_at_any_degree():
    nodes = np.random.default_rng(7).normal(size=(6, 3))
    assert_allclose(infer(nodes, np.zeros((7, 3, 3)), LOOPS).nodes, softmax(nodes, 1), atol=1e-6)


def test_weights_must_be_constant_within_a_component():
    star, options = [[0, 1], [0, 2], [0, 3]], {"entropy": EXACT, "sample_weight": [9.0, 1, 1, 1]}
    with pytest.raises(ValueError, match="one weight for each component.*Shearer.., or a margin"):
        dalcrf.loss(np.zeros((4, 2)), np.eye(2), star, [0] * 4, **options)
    with pytest.raises(ValueError, match="one weight for each component"):
        dalcrf.fit(dalcrf.Graph(np.eye(4), star), [0, 1, 0, 1], **options)
    with pytest.raises(TypeError, match="not a sum of concave terms"):
        EXACT.conjugate([1.0, 0.0])
