"""What the estimators do when nothing is set: the entropy, missing labels and weights."""

import itertools

import numpy as np
import pytest
import scipy.optimize
import scipy.special

import dalcrf
from dalcrf import CRFClassifier, MultiLabelCRF
from tests.estimators.test_classifier import CHAINS, CODES, TAGS, TEXT, lists, words
from tests.estimators.test_multilabel import X, Y

RING = dalcrf.Graph([[-2.0], [-0.5], [0.5], [2.0]], [[0, 1], [1, 2], [2, 3], [3, 0]])


def enumerated(nodes, table, edges):
    """Return every labelling, and its score."""
    every = np.array([*itertools.product(range(nodes.shape[1]), repeat=len(nodes))])
    first, second = np.asarray(edges).T
    return every, nodes[range(len(nodes)), every].sum(1) + table[every[:, first], every[:, second]].sum(1)


@pytest.mark.parametrize("graph", [CHAINS[0], RING], ids=["chain", "ring"])
def test_the_default_gives_the_probabilities_of_the_crf(graph):
    crf = CRFClassifier().fit([graph], [[0, 0, 1, 1]])
    nodes = np.c_[graph.node_features, np.ones(4)] @ crf.model_.node_weights[0]
    every, scores = enumerated(nodes, crf.model_.edge_weights[0, 0], graph.edges)
    assert crf.entropy is None and isinstance(crf.entropy_, dalcrf.Exact)
    np.testing.assert_allclose(
        crf.predict_proba([graph])[0][:, 1], scipy.special.softmax(scores) @ every, atol=1e-5
    )


def test_missing_labels_and_candidates_are_summed_over_and_ignored_ones_dropped():
    labels = [["a", None, {"b", "c"}, "c"], ["b", np.nan, "a"], [-1, "a", "void"]]
    crf = CRFClassifier(ignore_label="void", fit_intercept=False, tolerance=1e-5).fit(CHAINS[:3], labels)

    def objective(weights):
        total = weights @ weights / 2
        for graph, own in zip(CHAINS, labels, strict=False):
            own = [label if isinstance(label, str | set) else "abc" for label in own if label != "void"]
            nodes = graph.node_features[: len(own)] * weights[:3]
            every, scores = enumerated(nodes, weights[3:].reshape(3, 3), dalcrf.chain_edges(len(own)))
            held = [all("abc"[k] in fits for k, fits in zip(row, own, strict=True)) for row in every]
            total += scipy.special.logsumexp(scores) - scipy.special.logsumexp(scores[held])
        return total

    found = objective(np.append(crf.model_.node_weights, crf.model_.edge_weights).astype(float))
    assert found == pytest.approx(scipy.optimize.minimize(objective, np.zeros(12)).fun, rel=1e-3)
    assert crf.certificate_.primal == pytest.approx(found, rel=1e-3)
    first = crf.predict(CHAINS[:1])[0].tolist()
    assert crf.score(CHAINS[:1], [[{first[0], "z"}, set("abc") - {first[1]}, None, None]]) == 0.5


def test_sets_name_the_classes_where_single_labels_do_not():
    crf = CRFClassifier().fit(words("in new york"), [["O", None, {"B-LOC", "B-ORG"}]])
    assert crf.classes_.tolist() == ["B-LOC", "B-ORG", "O"]
    chances = crf.predict_proba(words("in new york"))[0][2]
    assert chances[0] == pytest.approx(chances[1], abs=1e-4) and chances[0] > chances[2]


def test_few_labels_keep_their_edges_unless_latent_is_off():
    graphs, labels = [dalcrf.chain(np.c_[np.repeat([1.0, -1.0], 13)])], [["a", *[None] * 24, "b"]]
    assert not CRFClassifier(latent=False).fit(graphs, labels).model_.edge_weights.any()
    (table,) = CRFClassifier().fit(graphs, labels).model_.edge_weights[0]
    assert table.trace() > table[::-1].trace()


def test_a_missing_entry_of_a_table_is_summed_over():
    y = np.where(np.eye(8, 3, dtype=bool), np.nan, Y)
    crf = MultiLabelCRF(regularization=1.0, tolerance=1e-4).fit(X, y)
    nodes, pairs, every = crf.model_.node_weights, crf.model_.edge_weights, np.array([*np.ndindex(2, 2, 2)])
    scores = np.einsum("rd,ldk->rlk", np.c_[X, np.ones(8)], nodes)[:, range(3), every].sum(-1)
    scores += pairs[range(3), 0, every[:, crf.edges_[:, 0]], every[:, crf.edges_[:, 1]]].sum(-1)
    held = ((every == y[:, None]) | np.isnan(y)[:, None]).all(-1)
    loss = -np.log((scipy.special.softmax(scores, 1) * held).sum(1)).sum()
    assert isinstance(crf.entropy_, dalcrf.Exact)
    assert crf.certificate_.primal == pytest.approx(
        loss + ((nodes**2).sum() + (pairs**2).sum()) / 2, rel=1e-3
    )


def test_class_weights_leave_the_fit_and_tilt_its_marginals(tmp_path):
    plain, weighted = (CRFClassifier(class_weight=own).fit(CHAINS, CODES) for own in (None, {0: 0.05}))
    dalcrf.save(weighted, tmp_path / "crf.npz")
    weighted = dalcrf.load(tmp_path / "crf.npz")
    assert isinstance(weighted.entropy_, dalcrf.Exact)
    np.testing.assert_array_equal(weighted.model_.node_weights, plain.model_.node_weights)
    products = plain.predict_proba(CHAINS)[0] * [0.05, 1]
    np.testing.assert_allclose(
        weighted.predict_proba(CHAINS)[0], products / products.sum(1)[:, None], rtol=1e-5
    )
    assert (
        weighted.predict(CHAINS)[0].tolist()
        == products.argmax(1).tolist()
        != plain.predict(CHAINS)[0].tolist()
    )
    assert weighted.predict_top_k(CHAINS, 1)[0][0][1] == plain.predict_top_k(CHAINS, 1)[0][0][1]
    never = CRFClassifier(class_weight={0: 0}).fit(CHAINS, CODES)
    assert never.predict(CHAINS[:1], known=[[0, None, None, None]])[0].tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("class_weight", ["balanced", {1: 9}, [{1: 9}, {0: 1 / 9}]])
def test_class_weights_of_several_labels(class_weight):
    X, y = np.zeros((100, 1)), np.c_[np.arange(100) < 10, np.arange(100) % 10 == 0]
    crf = dalcrf.MultiLabelCRF(class_weight=class_weight, regularization=0.01).fit(X, y)
    np.testing.assert_allclose(crf.predict_proba(X[:1]), 0.5, atol=0.03)
    assert crf.set_params(class_weight={1: 20}).fit(X, y).predict(X[:1]).all()


@pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")
@pytest.mark.parametrize(("labels", "kind"), [(12, dalcrf.Exact), (13, dalcrf.Shearer)])
def test_the_default_follows_the_shape_and_not_the_number_or_the_memory(labels, kind, monkeypatch):
    X, y = dalcrf.datasets.make_multilabel(1500, num_labels=labels)
    for rows, memory in ((3, "0.02"), (1500, "20")):
        monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", memory)
        assert type(dalcrf.MultiLabelCRF(max_epochs=0).fit(X[:rows], y[:rows]).entropy_) is kind


@pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")
@pytest.mark.parametrize(
    ("shape", "labels", "kind"),
    [
        ((5, 9), 4, "Exact"),
        ((6, 9), 4, "Shearer"),
        ((1, 9), 70, "Exact"),
        ((2, 700), 3, "Exact"),
        ((40, 40), 2, "Shearer"),
    ],
)
def test_a_picture_is_narrow_up_to_a_table_of_4096_entries(shape, labels, kind):
    crf = CRFClassifier(classes=range(labels), max_epochs=0)
    crf.fit([dalcrf.grid(np.zeros((*shape, 1)))], [np.zeros(shape, int)])
    assert type(crf.entropy_).__name__ == kind


def test_weights_that_differ_within_an_example_take_shearer():
    crf = CRFClassifier().fit(CHAINS, CODES, sample_weight=[1 + 4 * codes for codes in CODES])
    assert crf.certificate_.converged and isinstance(crf.entropy_, dalcrf.Shearer)
    assert crf.predict_proba([dalcrf.chain([[0.0]])])[0][0, 1] > 0.5
    by_sentence = CRFClassifier().fit(words(*TEXT), TAGS, sample_weight=[1, 2, 3, 4])
    assert isinstance(by_sentence.entropy_, dalcrf.Exact)


def test_an_exact_model_predicts_on_a_graph_that_is_too_wide():
    crf = CRFClassifier(fit_intercept=False, regularization=30).fit([RING], [[0, 0, 1, 1]])
    wide = dalcrf.Graph(np.c_[np.linspace(-1, 1, 40)], np.transpose(np.triu_indices(40, 1)))
    expected = dalcrf.marginals(crf.model_.replace(entropy=dalcrf.TreeReweighted()), wide)
    with pytest.warns(UserWarning, match="too wide.*TreeReweighted"):
        np.testing.assert_allclose(dalcrf.marginals(crf.model_, wide), expected, atol=1e-6)
    with pytest.warns(UserWarning, match="too wide.*TreeReweighted"):
        together = crf.predict_proba([RING, wide, CHAINS[0]])
    for found, alone in zip(
        together, (crf.predict_proba([RING])[0], expected, crf.predict_proba(CHAINS)[0]), strict=True
    ):
        np.testing.assert_allclose(found, alone, atol=1e-5)


def test_neither_many_examples_nor_anothers_factors_change_an_examples_entropy():
    rng, exact = np.random.default_rng(0), dalcrf.Exact()
    model = dalcrf.Model([[[1.0, -1.0]]], [[0.3 * np.eye(2)]], exact)
    narrow, wide = (
        dalcrf.Graph(rng.normal(size=(n, 1)), np.transpose(np.triu_indices(n, 1))) for n in (16, 40)
    )
    alone = dalcrf.marginals(model, narrow)
    np.testing.assert_allclose(dalcrf.marginals(model, dalcrf.batch([narrow] * 300))[:16], alone, atol=1e-5)
    factors = [dalcrf.factors.Count([[56, 57]], 1)]
    with pytest.warns(UserWarning, match="too wide"):
        found = dalcrf.marginals(model, dalcrf.batch([narrow, wide, wide]), factors=factors)
        np.testing.assert_allclose(found[16:56], dalcrf.marginals(model, wide), atol=5e-3)
    np.testing.assert_allclose(found[:16], alone, atol=1e-5)
    assert found[56:58, 1].sum() <= 1 + 1e-4


@pytest.mark.parametrize("constraints", [None, [(0, 0), (1, 1), (0, 1)]])
def test_a_potts_model_keeps_no_table_for_each_edge(constraints, monkeypatch):
    rng, labels = np.random.default_rng(0), 200
    graph = dalcrf.chain(rng.normal(size=(100, 1)), edge_features=rng.random((99, 1)))
    crf = CRFClassifier(constraints=constraints).fit(CHAINS, [np.sort(codes) for codes in CODES])
    crf.classes_ = np.arange(labels)
    crf.model_ = dalcrf.Model(rng.normal(size=(1, 1, labels)), 3 * np.eye(labels)[None, None])
    nodes, tables = map(np.array, dalcrf.scores(crf.model_, graph))
    if constraints:
        tables[:, 2:] = tables[:, :, 2:] = tables[:, 1, 0] = -np.inf
    expected = dalcrf.decode(nodes, tables, graph.edges).labels
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", str(tables.nbytes / 2e9))
    assert lists(crf.predict([graph])) == [expected.tolist()]


def test_probabilities_that_are_slow_to_settle_stop_near_the_answer():
    rng, graph = np.random.default_rng(0), dalcrf.grid(np.random.default_rng(1).normal(size=(20, 20, 4)))
    crf = dalcrf.CRFClassifier(fit_intercept=False).fit([graph], [rng.integers(4, size=(20, 20))])
    weights = np.broadcast_to(4 * np.eye(4, dtype=np.float32), crf.model_.edge_weights.shape)
    crf.model_ = crf.model_.replace(node_weights=4 * np.eye(4, dtype=np.float32)[None], edge_weights=weights)
    wanted = dalcrf.marginals(crf.model_, graph, max_epochs=5000)
    assert np.abs(crf.predict_proba([graph])[0].reshape(-1, 4) - wanted).mean() < 2e-3
