"""fit_latent, on one small chain whose completions can be listed."""

import itertools

import jax
import numpy as np
import pytest
import scipy.sparse

import dalcrf
from dalcrf._api import latent

FEATURES = np.array([1, 1, 1, -0.1, 1, 1, 1, -1, -1, -1, 0.1, -1, -1, -1])
GRAPH = dalcrf.chain(np.c_[FEATURES, np.ones(14)])
TRUTH = np.repeat([0, 1], 7)
LATENT = [2, 3, 4, 9, 10, 11]
LABELS = np.where(np.isin(range(14), LATENT), -1, TRUTH)
BY_SIGN = (FEATURES < 0).astype(int)


@pytest.fixture(scope="module")
def result():
    return dalcrf.fit_latent(GRAPH, LABELS)


def test_neighbours_overrule_a_latent_nodes_weak_feature(result):
    assert result.labels.tolist() == TRUTH.tolist() != BY_SIGN.tolist()
    assert result.settled and result.converged and repr(result).startswith("LatentResult(converged")


def test_the_certificate_is_that_of_fit_on_the_completed_labels(result):
    convex = dalcrf.fit(GRAPH, result.labels, tolerance=1e-5)
    assert result.dual <= convex.primal and convex.dual <= result.primal


def test_the_completed_labels_are_the_best_under_the_weighted_model():
    weight = np.random.default_rng(0).uniform(0.1, 5, 14)
    result = dalcrf.fit_latent(GRAPH, LABELS, sample_weight=weight)
    nodes, edges = map(np.asarray, dalcrf.scores(result.model, GRAPH))

    def total(latent):
        y = LABELS.copy()
        y[LATENT] = latent
        return weight @ nodes[range(14), y] + (weight[1:] + weight[:-1]) / 2 @ edges[range(13), y[:-1], y[1:]]

    assert tuple(result.labels[LATENT]) == max(itertools.product((0, 1), repeat=6), key=total)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def test_weights_scale_each_cliques_scores_in_the_completion(form):
    rng = np.random.default_rng(0)
    graph = dalcrf.Graph(
        form(GRAPH.node_features), GRAPH.edges, form(rng.random((13, 1))), node_offsets=rng.random((14, 2))
    )
    model, weight = dalcrf.Model(rng.random((1, 2, 2)), rng.random((1, 1, 2, 2))), rng.uniform(0.1, 5, 14)
    nodes, edges = map(np.asarray, dalcrf.scores(model, graph))

    def total(y):
        return weight @ nodes[range(14), y] + (weight[1:] + weight[:-1]) / 2 @ edges[range(13), y[:-1], y[1:]]

    gain = latent._gain(model, latent._weighted(graph, weight), BY_SIGN, TRUTH)
    assert gain == pytest.approx(total(TRUTH) - total(BY_SIGN), abs=1e-4)


def test_rounds_lower_the_objective_and_running_out_of_them_warns():
    guess = np.where(np.arange(14) == 2, 1, TRUTH)
    with pytest.warns(dalcrf.ConvergenceWarning, match="1 latent labels would still change after 1 rounds"):
        first = dalcrf.fit_latent(GRAPH, LABELS, guess=guess, max_rounds=1)
    last = dalcrf.fit_latent(GRAPH, LABELS, guess=guess)
    assert not first.settled and first.labels.tolist() == guess.tolist()
    assert last.settled and last.rounds == 2 and last.primal < first.dual


def test_known_labels_beat_the_guess_and_the_features():
    labels = np.where(np.arange(14) == 0, 1, LABELS)
    assert dalcrf.fit_latent(GRAPH, labels, guess=TRUTH).labels[0] == 1


def test_with_every_label_known_it_is_fit():
    latent, plain = (solve(GRAPH, TRUTH, margin=1.0) for solve in (dalcrf.fit_latent, dalcrf.fit))
    assert latent.rounds == 1 and latent.primal == pytest.approx(float(plain.primal))


def test_the_margin_spares_the_latent_nodes():
    result = dalcrf.fit_latent(GRAPH, LABELS, margin=2.0)
    offsets = 2 * (1 - np.eye(2))[TRUTH] * (LABELS >= 0)[:, None]
    convex = dalcrf.fit(dalcrf.chain(GRAPH.node_features, node_offsets=offsets), result.labels)
    assert result.dual <= convex.primal and convex.dual <= result.primal


def test_padding_is_not_latent(result):
    padded = dalcrf.fit_latent(dalcrf.pad(GRAPH, nodes=16, edges=20), [*LABELS, -1, -1])
    assert padded.labels.tolist() == [*TRUTH, -1, -1]
    assert padded.primal == pytest.approx(float(result.primal), rel=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS[1:]}, r"\[13\], but there are 14"),
        ({"labels": [-1] * 14, "num_labels": 2}, "No node has a label"),
        ({"guess": TRUTH + 1}, "has 2 in guess"),
        ({"max_rounds": 0}, "max_rounds"),
        ({"margin": [1.0, 2.0]}, "margin"),
    ],
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        dalcrf.fit_latent(GRAPH, **{"labels": LABELS} | options)


def test_it_refuses_a_trace_and_a_checkpoint(tmp_path):
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda strength: dalcrf.fit_latent(GRAPH, LABELS, regularization=strength))(1.0)
    with pytest.raises(TypeError, match="no checkpoint"):
        dalcrf.fit_latent(GRAPH, LABELS, checkpoint=tmp_path / "state")
