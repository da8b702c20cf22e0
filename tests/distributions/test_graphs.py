"""`Distribution`, against enumeration."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import dalcrf
from dalcrf.factors import Count, Table
from tests.distributions import enumeration
from tests.distributions.enumeration import assert_close

KEY = jax.random.key(0)
GRAPHS = {
    "chain": dalcrf.chain_edges(5),
    "forest": np.array([[1, 0], [1, 2], [3, 1]]),
    "loops": np.array([[0, 1], [1, 2], [2, 0], [3, 4]]),
}
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]], bool)
TRIPLES = np.array([[1, 2, 3]])
AT_MOST_TWO = Count([[0, 1, 2, 3, 4]], label=1, upper=2)


def draw(name, seed, scale=1.0):
    """Two members with a forbidden label and pair, and NaN in padding. A chain shares one table."""
    rng = np.random.default_rng(seed)
    shapes = (2, 5, 3), (3, 3) if name == "chain" else (2, len(GRAPHS[name]), 3, 3), (3, 3, 3)
    nodes, pairs, table = (scale * rng.normal(size=shape).astype("f4") for shape in shapes)
    nodes[:, 1, 2] = pairs[..., 0, 1] = table[0, 0, 0] = -np.inf
    nodes[1, 4] = np.nan
    return nodes, pairs, table


def ours(name, theta, mask=MASK):
    nodes, pairs, table = theta
    factors = [Table(TRIPLES, table), AT_MOST_TWO] if name == "loops" else None
    return dalcrf.Distribution(nodes, pairs, GRAPHS[name], factors=factors, node_mask=mask)


def listed(name, theta, member):
    nodes, pairs, table = theta
    factors = {"triples": (TRIPLES, table), "keep": lambda every: (every == 1).sum(1) <= 2}
    pairs = pairs if name == "chain" else pairs[member]
    return enumeration.graph_scores(
        nodes[member], pairs, GRAPHS[name], MASK[member], **factors if name == "loops" else {}
    )


PARTIAL = np.array([2, -1, 0, -1, 0])


def answers(p, q):
    return {
        "log_partition": p.log_partition(),
        "partial": p.log_prob(PARTIAL),
        "log_marginals": p.log_marginals(),
        "entropy": p.entropy(),
        "kl": p.kl_divergence(q),
    }


def truths(name, theta, other):
    def of(member):
        every, scores = listed(name, theta, member)
        others = listed(name, other, member)[1]
        entropy = enumeration.cross_entropy(scores, scores)
        agrees = ((every == PARTIAL) | (PARTIAL < 0) | (every < 0)).all(1)
        return {
            "log_partition": jax.nn.logsumexp(scores),
            "partial": enumeration.log_total(scores, agrees) - jax.nn.logsumexp(scores),
            "log_marginals": enumeration.log_marginals(every, scores, 3),
            "entropy": entropy,
            "kl": enumeration.cross_entropy(scores, others) - entropy,
        }

    return jax.tree.map(lambda *rows: jnp.stack(rows), of(0), of(1))


@pytest.mark.parametrize("name", GRAPHS)
def test_every_method_matches_enumeration(name):
    theta, other = draw(name, 0), draw(name, 1)
    p, q = ours(name, theta), ours(name, other)
    truth = truths(name, theta, other)
    assert_close(answers(p, q), truth)
    assert_close(p.cross_entropy(q), truth["kl"] + truth["entropy"])
    assert_close(p.marginals(), np.exp(truth["log_marginals"]))
    best, drawn = p.top_k(6), p.sample(KEY, 3000)
    assert_close(p.log_prob(best.labels), best.scores - truth["log_partition"])
    assert (p.argmax() == best.labels[0]).all()
    allowed = np.arange(3) != np.array([0, 0, 1, 3, 3])[:, None]
    given = p.given(allowed).log_partition()
    for member in range(2):
        every, scores = listed(name, theta, member)
        order = np.argsort(-scores)[:6]
        assert (best.labels[:, member] == every[order]).all()
        assert_close(best.scores[:, member], scores[order])
        assert_close(p.edge_marginals()[member], enumeration.edge_marginals(every, scores, GRAPHS[name], 3))
        assert_close(given[member], enumeration.log_total(scores, allowed[np.arange(5), every].all(1)))
        enumeration.assert_frequencies(drawn[:, member], every, scores)


@pytest.mark.parametrize("name", GRAPHS)
def test_gradients_are_right_with_forbidden_scores_padding_and_scores_in_the_thousands(name):
    weights = np.random.default_rng(2).normal(size=(2, 5, 3)).astype("f4")

    def total(values):
        logs = values.pop("log_marginals")
        mixed = sum((rank + 1) * values[key].sum() for rank, key in enumerate(sorted(values)))
        return mixed + (weights * jnp.where(logs > -np.inf, logs, 0)).sum()

    slopes = jax.jit(jax.value_and_grad(lambda a, b: total(answers(ours(name, a), ours(name, b))), (0, 1)))
    true_slopes = jax.jit(jax.value_and_grad(lambda a, b: total(truths(name, a, b)), (0, 1)))
    for scale in 1, 25, 3000:
        theta, other = draw(name, 0, scale), draw(name, 1, scale)
        with jax.enable_x64():
            truth = jax.device_get(true_slopes(*jax.tree.map(np.float64, (theta, other))))
        assert_close(slopes(theta, other), truth, 3e-3)


@pytest.mark.parametrize("argument", range(4))
def test_a_divergence_has_a_gradient_in_each_argument_alone(argument):
    arrays = [
        array[0] if array.shape[0] == 2 else array for seed in (0, 1) for array in draw("chain", seed)[:2]
    ]

    def divergence(*arrays):
        p, q = (dalcrf.Distribution(*arrays[at : at + 2], GRAPHS["chain"]) for at in (0, 2))
        return p.kl_divergence(q)

    def truth(*arrays):
        p, q = (enumeration.graph_scores(*arrays[at : at + 2], GRAPHS["chain"])[1] for at in (0, 2))
        return enumeration.cross_entropy(p, q) - enumeration.cross_entropy(p, p)

    assert_close(*(jax.jit(jax.grad(function, argument))(*arrays) for function in (divergence, truth)))


@pytest.mark.parametrize("name", ["chain", "loops"])
def test_one_member_on_the_host_is_right_where_its_marginals_underflow(name):
    theta = draw(name, 0, 3000)
    p = ours(name, [array[0] if len(array) == 2 else array for array in theta], None)
    truth = enumeration.log_marginals(*listed(name, theta, 0), 3)
    assert truth[truth > -np.inf].min() < -1000
    assert_close(p.log_marginals(), truth, 1e-3)
    assert p.sample(KEY).tolist() == p.argmax().tolist() and 0 <= p.entropy() < 0.01


def test_it_passes_through_jit_and_vmap_and_pickles():
    theta = draw("loops", 0)
    p = ours("loops", theta, MASK[1])
    truth = p.top_k(4), p.entropy()
    assert_close(jax.jit(lambda p: (p.top_k(4), p.entropy()))(p), truth)
    assert_close(pickle.loads(pickle.dumps(p)).entropy(), truth[1])
    nodes, pairs, _ = draw("chain", 0)
    stacked = jax.vmap(lambda nodes, mask: ours("chain", (nodes, pairs, None), mask))(nodes, MASK)
    assert stacked.batch_shape == (2,)
    assert_close(
        jax.vmap(dalcrf.Distribution.entropy)(stacked), ours("chain", (nodes, pairs, None)).entropy()
    )


def test_top_k_on_loops_lists_every_labelling_once_when_scores_tie():
    p = dalcrf.Distribution(np.zeros((4, 2)), np.eye(2), [[0, 1], [1, 2], [2, 0]])
    best = p.top_k(18)
    assert len(np.unique(best.labels[:16], axis=0)) == 16 and (best.labels[16:] == -1).all()
    assert best.scores.tolist() == [3] * 4 + [1] * 12 + [-np.inf] * 2


def test_a_divergence_is_infinite_only_if_an_allowed_labelling_is_lost():
    nodes = np.array([[0, -np.inf], [0, 0], [0, -500]])
    pairs = np.array([[[0, -np.inf], [0, 0]], [[0, 0], [0, 0]]])
    edges = dalcrf.chain_edges(3)
    p = dalcrf.Distribution(nodes, pairs, edges)
    never, rare = (p.given(np.arange(6).reshape(3, 2) != entry) for entry in (3, 5))
    assert p.kl_divergence(never) == pytest.approx(0, abs=1e-6)
    assert p.kl_divergence(rare) == p.cross_entropy(rare) == np.inf


def test_relaxed_samples_of_lone_nodes_are_the_gumbel_softmax():
    logits = np.log([[0.7, 0.2, 0.1]], dtype="f4").repeat(4000, 0)
    p = dalcrf.Distribution(logits)
    soft = p.relaxed_sample(KEY, 0.5)
    assert_close(soft, jax.nn.softmax((logits + jax.random.gumbel(KEY, logits.shape)) / 0.5))
    hard = p.relaxed_sample(KEY, 0.5, straight_through=True)
    assert (hard == np.eye(3)[soft.argmax(1)]).all()
    np.testing.assert_allclose(hard.mean(0), [0.7, 0.2, 0.1], atol=0.025)


def test_a_straight_through_sample_has_the_gradient_of_the_perturbed_marginals():
    nodes, pairs, _ = draw("chain", 0)
    weights = np.random.default_rng(2).normal(size=(5, 3)).astype("f4")

    def relaxed(nodes, pairs, temperature):
        p = dalcrf.Distribution(nodes, pairs, GRAPHS["chain"])
        return (weights * p.relaxed_sample(KEY, temperature, straight_through=True)).sum()

    def truth(nodes, pairs, temperature):
        every, scores = enumeration.graph_scores(
            nodes + jax.random.gumbel(KEY, (5, 3)), pairs, GRAPHS["chain"]
        )
        cooled = jnp.where(scores > -np.inf, jnp.where(scores > -np.inf, scores, 0) / temperature, -np.inf)
        return (weights * jnp.exp(enumeration.log_marginals(every, cooled, 3))).sum()

    assert_close(
        *(jax.jit(jax.grad(function, (0, 1, 2)))(nodes[0], pairs, 0.7) for function in (relaxed, truth))
    )


def test_pair_kinds_and_several_batch_axes():
    rng = np.random.default_rng(0)
    nodes, weight = rng.normal(size=(2, 3, 5, 3)), rng.normal(size=(3, 4))
    p = dalcrf.Distribution(nodes, dalcrf.pairs.Potts(weight), GRAPHS["chain"])
    scores = enumeration.graph_scores(nodes[1, 2], weight[2, :, None, None] * np.eye(3), GRAPHS["chain"])[1]
    assert_close(p.entropy()[1, 2], enumeration.cross_entropy(scores, scores))
    assert_close(p.log_partition()[1, 2], logsumexp(scores))


def test_an_approximation_answers_for_its_relaxation_or_refuses():
    nodes, pairs, _ = (np.nan_to_num(array[0], neginf=0) for array in draw("loops", 0))
    problem = nodes, pairs, GRAPHS["loops"]
    p = dalcrf.Distribution(*problem, approximation=dalcrf.Shannon())
    out = dalcrf.infer(*problem, entropy=dalcrf.Shannon())
    assert_close(
        (p.log_partition(), p.marginals(), np.exp(p.log_marginals())), (out.value, out.nodes, out.nodes)
    )
    assert_close(
        p.entropy(), -sum((tables * np.log(tables)).sum() for tables in (out.nodes, out.edges)), 1e-3
    )
    assert_close(p.log_prob(p.argmax()), -dalcrf.loss(*problem, p.argmax(), entropy=dalcrf.Shannon()))
    assert p.kl_divergence(p) == pytest.approx(0, abs=1e-5)
    assert p.kl_divergence(p.given(np.arange(15).reshape(5, 3) > 0)) == np.inf
    for call in lambda: p.sample(KEY), lambda: p.top_k(2):
        with pytest.raises(ValueError, match="An approximation has marginals but no distribution"):
            call()
    with pytest.warns(dalcrf.ConvergenceWarning):
        dalcrf.Distribution(*problem, approximation=dalcrf.Shannon(), max_epochs=0).marginals()


def test_bad_input_is_refused_with_its_cause():
    nodes, pairs, _ = draw("chain", 0)
    edges = GRAPHS["chain"]
    p = ours("chain", (nodes, pairs, None))
    for error, cause, call in [
        (
            MemoryError,
            "too wide.*approximation=dalcrf.Bethe",
            lambda: dalcrf.Distribution(np.zeros((1600, 5)), np.eye(5), dalcrf.grid_edges(40, 40)),
        ),
        (
            ValueError,
            r"member \[1\].*NaN or \+inf at node 4",
            lambda: dalcrf.Distribution(nodes, pairs, edges),
        ),
        (
            ValueError,
            "edge_scores has shape",
            lambda: dalcrf.Distribution(nodes[0], np.zeros((3, 3, 3)), edges),
        ),
        (
            ValueError,
            "node_mask has shape",
            lambda: ours("chain", (nodes, pairs, None), np.ones((3, 5), bool)),
        ),
        (
            ValueError,
            "differ in their edges",
            lambda: p.kl_divergence(dalcrf.Distribution(nodes, pairs, edges[:, ::-1], node_mask=MASK)),
        ),
        (
            ValueError,
            "differ in their mask",
            lambda: p.kl_divergence(ours("chain", (nodes, pairs, None), MASK[1])),
        ),
        (
            ValueError,
            "differ in their shape",
            lambda: p.cross_entropy(dalcrf.Distribution(nodes[0], pairs, edges)),
        ),
        (ValueError, "there are 3 labels", lambda: p.log_prob([0, 0, 3, 0, 0])),
        (ValueError, "labels has shape", lambda: p.log_prob([0, 0])),
        (ValueError, "temperature must be finite and positive", lambda: p.relaxed_sample(KEY, 0)),
        (MemoryError, "Lower num_samples", lambda: p.sample(KEY, 2_000_000_000)),
    ]:
        with pytest.raises(error, match=cause):
            call()
