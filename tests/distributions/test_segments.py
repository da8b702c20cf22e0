"""`SegmentDistribution`, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dalcrf
from tests.distributions import enumeration
from tests.distributions.enumeration import assert_close

KEY = jax.random.key(0)
LENGTHS = np.array([5, 3])
PARTIAL = np.array([0, -1, 1, -1, -1]), np.array([1, -1, 1, 0, -1])


def draw(seed, scale=1.0):
    """Two members, with a forbidden segment and transition, and NaN in what passes the end."""
    rng = np.random.default_rng(seed)
    segments, transitions = (scale * rng.normal(size=shape).astype("f4") for shape in [(2, 5, 3, 2), (2, 2)])
    segments[:, 1, 1, 0] = transitions[1, 1] = -np.inf
    segments[np.arange(5)[:, None] + np.arange(3) >= LENGTHS[:, None, None]] = np.nan
    return segments, transitions


def listed(theta, member):
    return enumeration.segment_scores(theta[0][member], theta[1], LENGTHS[member])


def answers(theta, other):
    p, q = (dalcrf.SegmentDistribution(*scores, lengths=LENGTHS) for scores in (theta, other))
    return p.log_marginals(), p.log_partition(), p.log_prob(PARTIAL), p.entropy(), p.kl_divergence(q)


def truths(theta, other):
    def of(member):
        every, scores = listed(theta, member)
        agrees = np.all(
            [
                ((ours == given) | (given < 0) | (every[0] < 0)).all(1)
                for ours, given in zip(every, PARTIAL, strict=True)
            ],
            0,
        )
        entropy = enumeration.cross_entropy(scores, scores)
        return (
            enumeration.log_marginals(every[0], scores, 2),
            jax.nn.logsumexp(scores),
            enumeration.log_total(scores, agrees) - jax.nn.logsumexp(scores),
            entropy,
            enumeration.cross_entropy(scores, listed(other, member)[1]) - entropy,
        )

    return jax.tree.map(lambda *rows: jnp.stack(rows), of(0), of(1))


def test_every_method_matches_enumeration():
    theta = draw(0)
    truth = truths(theta, draw(1))
    assert_close(answers(theta, draw(1)), truth)
    p = dalcrf.SegmentDistribution(*theta, lengths=LENGTHS)
    assert_close(p.marginals(), np.exp(truth[0]))
    best, drawn = p.top_k(20), p.sample(KEY, 3000)
    assert_close(p.argmax(), [rows[0] for rows in best.labels])
    assert_close(p.log_prob(p.argmax()), best.scores[0] - truth[1])
    given = p.given(np.arange(10).reshape(5, 2) != 4).log_partition()
    summed = p.log_prob((p.argmax()[0], None))
    for member in range(2):
        (labels, starts), scores = listed(theta, member)
        order = np.argsort(-scores)[: min(20, (scores > -np.inf).sum())]
        assert_close([rows[: len(order), member] for rows in best.labels], [labels[order], starts[order]])
        assert_close(
            best.scores[:, member], np.pad(scores[order], (0, 20 - len(order)), constant_values=-np.inf)
        )
        assert (best.labels[0][len(order) :, member] == -1).all()
        slopes = jax.jit(jax.grad(lambda theta, member=member: jax.nn.logsumexp(listed(theta, member)[1])))(
            theta
        )
        assert_close(p.segment_marginals()[member], slopes[0][member])
        assert_close(
            p.edge_marginals()[member], enumeration.edge_marginals(labels, scores, dalcrf.chain_edges(5), 2)
        )
        assert_close(given[member], enumeration.log_total(scores, labels[:, 2] != 0))
        assert_close(
            summed[member],
            enumeration.log_total(scores, (labels == labels[order[0]]).all(1)) - truth[1][member],
        )
        enumeration.assert_frequencies(
            np.hstack([rows[:, member] for rows in drawn]), np.hstack([labels, starts]), scores
        )
    hard = p.relaxed_sample(KEY, straight_through=True)
    assert (hard.sum(2) == (np.arange(5) < LENGTHS[:, None])).all()
    assert (p.log_prob((np.where(hard.any(2), hard.argmax(2), -1), None)) > -np.inf).all()


def test_gradients_are_right_with_forbidden_scores_padding_and_scores_in_the_thousands():
    weights = np.random.default_rng(2).normal(size=(2, 5, 2)).astype("f4")

    def total(function, *scores):
        logs, *values = function(*scores)
        mixed = sum((rank + 1) * rows.sum() for rank, rows in enumerate(values))
        return mixed + (weights * jnp.where(logs > -np.inf, logs, 0)).sum()

    slopes = jax.jit(jax.value_and_grad(total, (1, 2)), static_argnums=0)
    for scale in 1, 25, 3000:
        scores = draw(0, scale), draw(1, scale)
        with jax.enable_x64():
            truth = jax.device_get(slopes(truths, *jax.tree.map(np.float64, scores)))
        assert_close(slopes(answers, *scores), truth, 3e-3)


def test_segments_of_one_position_are_a_chain_even_when_it_is_long():
    rng = np.random.default_rng(0)
    nodes, pairs = 5 * rng.normal(size=(3000, 3)) + 100, rng.normal(size=(3, 3))
    p = dalcrf.SegmentDistribution(nodes[:, None], pairs)
    assert_close(
        p.marginals(), dalcrf.infer(nodes, pairs, dalcrf.chain_edges(3000), entropy=dalcrf.Exact()).nodes
    )


def test_labellings_that_no_segments_make_and_members_that_allow_none():
    segments = np.zeros((2, 5, 3, 2), "f4")
    segments[1, 0] = -np.inf
    p = dalcrf.SegmentDistribution(segments, np.zeros((2, 2), "f4"), lengths=LENGTHS)
    for labels, starts in ([0, 1, 1, 1, 1], [1, 0, 1, 1, 1]), ([0] * 5, [1, 0, 0, 0, 1]):
        assert p.log_prob((labels, starts))[0] == -np.inf
    assert (
        p.log_partition()[1] == -np.inf
        and np.isnan(p.marginals()[1]).all()
        and (p.argmax()[0][1] == -1).all()
    )
    empty = dalcrf.SegmentDistribution(segments, np.zeros((2, 2), "f4"), lengths=np.array([0, 0]))
    assert empty.log_partition().tolist() == [0, 0]


def test_bad_input_is_refused_with_its_cause():
    theta = draw(0)
    p = dalcrf.SegmentDistribution(*theta, lengths=LENGTHS)
    shorter = dalcrf.SegmentDistribution(theta[0][:, :, :2], theta[1], lengths=LENGTHS)
    for error, cause, call in [
        (ValueError, "segment_scores holds NaN", lambda: dalcrf.SegmentDistribution(*theta)),
        (ValueError, "between 0 and 5, but one is 6", lambda: dalcrf.SegmentDistribution(*theta, lengths=6)),
        (ValueError, "transition_scores has shape", lambda: dalcrf.SegmentDistribution(theta[0], np.eye(3))),
        (TypeError, r"tuple \(labels, starts\)", lambda: p.log_prob(PARTIAL[0])),
        (ValueError, "not indices", lambda: p.log_prob((PARTIAL[0], np.arange(5)))),
        (ValueError, "differ in their longest segment", lambda: p.kl_divergence(shorter)),
    ]:
        with pytest.raises(error, match=cause):
            call()
    traced = jax.jit(lambda lengths: dalcrf.SegmentDistribution(*theta, lengths=lengths).log_partition())
    assert np.isnan(traced(np.array([5, -1]))).tolist() == [False, True]
