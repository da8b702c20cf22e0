"""The marginal likelihood, against enumeration."""

import jax
import numpy as np
import pytest
import scipy.optimize
from scipy.special import logsumexp

import dalcrf
from tests import forests

FEATURES = np.array([1, 1, 1, -0.1, 1, 1, 1, -1, -1, -1, 0.1, -1, -1, -1])
GRAPH = dalcrf.chain(np.c_[FEATURES, np.ones(14)])
TRUTH = np.repeat([0, 1], 7)
LABELS = np.where(np.isin(range(14), [2, 3, 4, 9, 10, 11]), -1, TRUTH)
EDGES = {
    "chains": [[0, 1], [1, 2], [3, 4], [4, 5]],
    "a tree": [[0, 1], [2, 1], [1, 3], [4, 3], [3, 5]],
    "loops": [[0, 1], [1, 2], [2, 0], [2, 3], [3, 4], [4, 5], [5, 2], [1, 0]],
}


def problem(kind, seed=0):
    rng, edges = np.random.default_rng(seed), np.array(EDGES[kind])
    varied = None if kind == "chains" else rng.normal(size=(len(edges), 2))
    allowed = np.ones((6, 3), bool)
    allowed[1, 0] = allowed[4, 2] = False
    return dalcrf.Graph(rng.normal(size=(6, 2)), edges, varied), np.array([0, -1, -1, 2, -1, 1]), allowed


def objective(flat, graph, labels, allowed, strength):
    nodes = np.asarray(graph.node_features, float) @ flat[:6].reshape(2, 3)
    pairs = np.tensordot(np.asarray(graph.edge_features, float), flat[6:].reshape(-1, 3, 3), 1)
    every, scores = forests.labellings(nodes, pairs, graph.edges, np.ones(6, bool))
    held = (allowed[range(6), every] & ((every == labels) | (labels < 0))).all(1)
    return logsumexp(scores) - logsumexp(scores[held]) + strength / 2 * flat @ flat


@pytest.mark.parametrize("kind", EDGES)
def test_it_ends_where_the_enumerated_likelihood_is_flat(kind):
    graph, labels, allowed = problem(kind)
    result = dalcrf.fit_latent(graph, labels, allowed=allowed, regularization=0.5, tolerance=1e-6)
    flat = np.concatenate(
        [np.ravel(own) for own in (result.model.node_weights, result.model.edge_weights)], dtype=float
    )
    arguments = graph, labels, allowed, 0.5
    value, slopes = (
        objective(flat, *arguments),
        scipy.optimize.approx_fprime(flat, objective, 1e-7, *arguments),
    )
    assert result.converged and isinstance(result.model.entropy, dalcrf.Exact)
    assert value <= float(result.primal) < value + 1e-5
    assert slopes @ slopes / (2 * 0.5) <= float(result.gap) + 1e-8
    assert allowed[range(6), result.labels].all() and (result.labels == labels)[labels >= 0].all()


@pytest.mark.parametrize("entropy", [dalcrf.TreeReweighted(), dalcrf.Shannon(), dalcrf.Gini()], ids=repr)
def test_with_a_relaxation_it_minimises_loss_with_allowed(entropy):
    graph, labels, allowed = problem("loops")
    result = dalcrf.fit_latent(graph, labels, allowed=allowed, entropy=entropy, tolerance=1e-4)
    nodes, pairs = dalcrf.scores(result.model, graph)
    held = allowed & ((labels[:, None] < 0) | (labels[:, None] == range(3)))
    value = dalcrf.loss(nodes, pairs, graph.edges, None, allowed=held, entropy=entropy)
    value += sum((own**2).sum() for own in (result.model.node_weights, result.model.edge_weights)) / 2
    assert result.converged and float(result.primal) == pytest.approx(float(value), rel=1e-3)


def test_neighbours_overrule_a_latent_nodes_weak_feature_and_padding_is_not_latent():
    result = dalcrf.fit_latent(GRAPH, LABELS, regularization=0.1)
    assert result.labels.tolist() == TRUTH.tolist() != (FEATURES < 0).tolist()
    assert repr(result).startswith("LatentResult(converged") and "dual" not in repr(result)
    padded = dalcrf.fit_latent(dalcrf.pad(GRAPH, nodes=16, edges=20), [*LABELS, -1, -1], regularization=0.1)
    assert padded.labels.tolist() == [*TRUTH, -1, -1]
    assert padded.primal == pytest.approx(float(result.primal), rel=2e-3)


def test_with_every_label_known_it_is_fit():
    plain = dalcrf.fit(GRAPH, TRUTH, margin=1.0, entropy=dalcrf.Exact())
    for labels, allowed in ((TRUTH, None), (None, np.eye(2, dtype=bool)[TRUTH])):
        latent = dalcrf.fit_latent(GRAPH, labels, allowed=allowed, margin=1.0)
        assert (latent.primal, latent.dual) == (plain.primal, plain.dual)


def test_a_weight_of_two_is_an_example_given_twice():
    twice = dalcrf.fit_latent(dalcrf.batch([GRAPH, GRAPH]), [*LABELS, *LABELS], tolerance=1e-6)
    weighted = dalcrf.fit_latent(GRAPH, LABELS, sample_weight=np.full(14, 2.0), tolerance=1e-6)
    assert weighted.primal == pytest.approx(float(twice.primal), rel=1e-5)


def test_a_guess_tells_apart_the_hidden_parts_of_a_class():
    place = np.tile([-2.0, 0.0, 2.0], 10)
    graph, inner = dalcrf.Graph(np.c_[place, np.ones(30)], []), place == 0
    allowed = np.c_[inner, ~inner, ~inner]
    alike, apart = (
        dalcrf.fit_latent(graph, None, allowed=allowed, guess=guess, regularization=0.1)
        for guess in (None, np.where(place < 0, 1, 2))
    )
    assert apart.labels[:3].tolist() == [1, 0, 2] and apart.primal < alike.primal / 2


def test_a_checkpoint_resumes(tmp_path):
    first, second = (dalcrf.fit_latent(GRAPH, LABELS, checkpoint=tmp_path / "state") for _ in range(2))
    assert first.epochs > 0 == second.epochs and second.converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS[1:]}, r"\[13\], but there are 14"),
        ({"labels": [-1] * 14, "num_labels": 2}, "No node has a label"),
        ({"guess": TRUTH + 1}, "has 2 in guess"),
        ({"allowed": np.eye(14, 2, dtype=bool)}, "leaves node 2 no label"),
        ({"allowed": np.eye(2, dtype=bool)[1 - TRUTH]}, "leave node 0 no label"),
        ({"margin": [1.0, 2.0]}, "margin"),
        ({"solver": dalcrf.ScalarIDAL(), "entropy": dalcrf.Gini()}, "missing labels"),
    ],
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        dalcrf.fit_latent(GRAPH, **{"labels": LABELS} | options)


def test_it_refuses_a_trace():
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda strength: dalcrf.fit_latent(GRAPH, LABELS, regularization=strength))(1.0)


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="fit_latent takes no max_rounds"):
        dalcrf.fit_latent(dalcrf.chain(np.eye(3)), [0, -1, 1], max_rounds=3)
