"""Each kind of `dalcrf.pairs` against its dense table."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dalcrf
from dalcrf._api.pair_arguments import as_pair_scores
from dalcrf._data.arrays import FORBIDDEN
from dalcrf._kernels.sweeps import in_pieces
from dalcrf.pairs import Linear, Potts, Scaled

KINDS = "potts", "linear", "scaled"
EDGES = dalcrf.grid_edges(2, 3)


def draw(kind, rng, edges, labels, *, low=-2.0):
    weight = rng.uniform(low, 2, size=edges)
    if kind == "linear":
        return Linear(weight, rng.choice([0, 0.4, 1, 2, 2.5, 5, 17.5, np.inf]))
    return Potts(weight) if kind == "potts" else Scaled(weight, rng.normal(size=(labels, labels)))


def dense(pairs, labels, xp=np):
    weight, distance = xp.reshape(pairs.weight, (-1, 1, 1)), abs(np.subtract.outer(*[range(labels)] * 2))
    if isinstance(pairs, Linear):
        return -weight * xp.where(distance > pairs.limit, pairs.limit, distance)
    return weight * (pairs.table if isinstance(pairs, Scaled) else distance == 0)


def answers(pairs, ends):
    return (
        pairs.scaled(0.3).tables(),
        pairs.worst(),
        pairs.top_two_margins(),
        pairs.at(ends),
        pairs.given(ends),
    )


@jax.jit
def messages(pairs, sent, ways):
    best, peak = pairs.max_message(sent, ways)
    return pairs.message(sent, ways), pairs.message(sent, ways, soft=True), best + peak


@pytest.mark.parametrize("kind", KINDS)
def test_every_answer_of_a_kind_is_that_of_its_tables(kind, float64):
    for seed in range(80):
        rng = np.random.default_rng(seed)
        labels = [1, 2, 5, 8, 21][seed % 5]
        given = draw(kind, rng, 6 if seed % 4 else (), labels, low=rng.choice([-2, 0]))
        tables = np.broadcast_to(dense(given, labels), (6, labels, labels))
        (ours, best), (theirs, wanted) = (
            as_pair_scores(x, 6, labels, float)[0].max_normalised() for x in (given, tables)
        )
        ends = rng.integers(labels, size=(2, 6))
        for mine, other in zip(answers(ours, ends), answers(theirs, ends), strict=True):
            np.testing.assert_allclose(*np.broadcast_arrays(mine, other), rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(np.broadcast_to(best, 6), wanted, atol=1e-12)
        for _ in range(8 * (seed < 10)):  # Each of these seeds compiles a program.
            # Ties, forbidden labels, and leads at which the other terms of a sum underflow.
            sent = -rng.choice([0, 0, 0.3, 1, 4, 2000, -FORBIDDEN], size=(labels, 6))
            ways = rng.random(6) < 0.5
            totals = sent[:, None] + np.where(ways, theirs.tables().swapaxes(0, 1), theirs.tables())
            expected = totals.max(0), np.logaddexp.reduce(totals, 0), totals.max(0)
            for mine, other in zip(messages(ours, sent, ways), expected, strict=True):
                np.testing.assert_allclose(np.maximum(mine, FORBIDDEN), other, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_traced_messages_and_their_first_and_second_derivatives_are_those_of_the_tables(kind, float64):
    rng = np.random.default_rng(1)
    sent, pairs = -1.0 * rng.integers(3, size=(5, 8)), draw(kind, rng, 8, 5)
    pairs = pairs.replace(limit=np.array(2.5)) if kind == "linear" else pairs

    def derivatives(convert, *point):
        def message(sent, pairs, soft=True):
            return (
                as_pair_scores(convert(pairs), 8, 5, float)[0]
                .max_normalised()[0]
                .message(sent, True, soft=soft)
            )

        slopes = jax.grad(lambda *point: (message(*point) ** 2).sum(), (0, 1))
        return message(*point, False), jax.jvp(slopes, point, point)

    compiled = jax.jit(derivatives, static_argnums=0)
    ours, theirs = (compiled(f, sent, pairs) for f in (lambda p: p, lambda p: dense(p, 5, jnp)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-9), ours, theirs)


@pytest.mark.parametrize(
    ("kind", "entropy", "edges"),
    [
        ("potts", dalcrf.TreeReweighted(0.7), EDGES),
        ("linear", dalcrf.TreeReweighted(0.7), dalcrf.chain_edges(6)),
        ("scaled", dalcrf.Gini(0.7), EDGES),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_the_tables(kind, entropy, edges):
    rng, labels = np.random.default_rng(0), np.array([0, 2, 1, 1, 0, 2])
    nodes, pairs = rng.normal(size=(6, 3)), draw(kind, rng, len(edges), 3)
    pairs = pairs.replace(limit=np.float32(1.5)) if kind == "linear" else pairs
    settings = {"entropy": entropy, "tolerance": 1e-6}
    value, slopes = jax.jit(jax.value_and_grad(lambda p: dalcrf.loss(nodes, p, edges, labels, **settings)))(
        pairs
    )

    tables, pull_back = jax.vjp(lambda pairs: dense(pairs, 3, jnp), pairs)
    wanted, out = dalcrf.loss_with_info(nodes, tables, edges, labels, **settings)
    truth = np.eye(9, dtype=np.float32)[labels[edges] @ [3, 1]].reshape(-1, 3, 3)
    assert value == pytest.approx(float(wanted), abs=1e-4)
    # Marginals are good to about the root of the gap.
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=5e-3), slopes, *pull_back(out.edges - truth)
    )


def test_minus_infinity_forbids_whatever_the_weight():
    chain, nodes = dalcrf.chain_edges(3), np.array([[3.0, 0], [1, 0], [3, 0]])
    for pairs in (Potts(-np.inf), Scaled([-1.0, 0.0], [[-np.inf, 0], [0, -np.inf]])):
        assert dalcrf.decode(nodes, pairs, chain).labels.tolist() == [0, 1, 0]
        assert dalcrf.loss(nodes, pairs, chain, [0, 0, 1], entropy=dalcrf.TreeReweighted()) == np.inf
    with pytest.warns(dalcrf.ConvergenceWarning, match="infeasible"):
        dalcrf.decode(nodes, Scaled(1, np.full((2, 2), -np.inf)), chain)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (Potts([1.0, 2, 3]), r"shape \[3\], but must be one number, or \[2\]"),
        (Potts([1.0, np.nan]), "NaN or .inf at edge 1"),
        (Linear(-np.inf), "weight of Linear"),
        (Linear(1, limit=-1), "limit of Linear must be one number, 0 or more"),
        (Scaled(1, np.eye(3)), r"2 labels need \[2, 2\]"),
        (Scaled(1, [[0, np.inf], [0, 0]]), "NaN or .inf"),
    ],
)
def test_bad_pairs_are_named(pairs, message):
    with pytest.raises(ValueError, match=message):
        dalcrf.decode(np.zeros((3, 2)), pairs, dalcrf.chain_edges(3))


def test_masked_edges_may_hold_anything_and_pairs_pickle():
    pairs = pickle.loads(pickle.dumps(Linear([1.0, np.nan], 1)))
    assert dalcrf.decode(np.eye(3), pairs, dalcrf.chain_edges(3), node_mask=[1, 1, 0]).score == 1


@pytest.mark.parametrize("count", [32, 40])
def test_pieces_give_the_whole(count):
    rows, shared = np.arange(2.0 * count).reshape(2, count), np.ones(1)
    np.testing.assert_array_equal(in_pieces(lambda a, b: a + b, 1 << 20, rows, shared), rows + 1)


@pytest.mark.parametrize("potts", [True, False])
def test_predict_needs_no_room_for_tables(potts, monkeypatch):
    rng, size, labels = np.random.default_rng(0), 400, 64
    types = rng.integers(2, size=size - 1)
    graph = dalcrf.chain(
        rng.normal(size=(size, 2)), edge_features=rng.random((size - 1, 2)), edge_types=types
    )
    pairs = (
        rng.normal(size=(2, 2, 1, 1)) * np.eye(labels) if potts else rng.normal(size=(2, 2, labels, labels))
    )
    model = dalcrf.Model(rng.normal(size=(1, 2, labels)), pairs)
    wanted = dalcrf.decode(*dalcrf.scores(model, graph), graph.edges).labels
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "0.005")
    np.testing.assert_array_equal(dalcrf.predict(model, graph), wanted)


@pytest.mark.parametrize("entropy", [dalcrf.Gini(0.7), dalcrf.TreeReweighted(0.7)])
def test_a_constant_in_a_scaled_table_changes_no_marginal(entropy):
    rng = np.random.default_rng(0)
    nodes, table = rng.normal(size=(6, 3)), rng.integers(4, size=(3, 3)).astype(float)
    table[0, 1], weight = -np.inf, rng.uniform(-1, 1, len(EDGES))
    plain, shifted = (
        dalcrf.infer(nodes, Scaled(weight, table + constant), EDGES, entropy=entropy) for constant in (0, 6e6)
    )
    np.testing.assert_allclose(shifted.nodes, plain.nodes, atol=1e-3)
    np.testing.assert_allclose(shifted.value, plain.value + 6e6 * weight.sum(), rtol=1e-5)
