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


def test_weights_for_classes_and_tokens_work_by_default():
    def chance(y=CODES, sample_weight=None, **options):
        crf = CRFClassifier(**options).fit(CHAINS, y, sample_weight=sample_weight)
        assert crf.certificate_.converged and isinstance(crf.entropy_, dalcrf.Shannon)
        return crf.predict_proba([dalcrf.chain([[0.0]])])[0][0, 1]

    heavy = chance(class_weight={1: 5})
    assert heavy == chance(sample_weight=[1 + 4 * codes for codes in CODES])
    assert 0 < chance(class_weight={0: 5}) < 0.5 < heavy < 1
    assert chance([[0, None, 1, 1], *CODES[1:]], class_weight={1: 5}) > 0.5
    by_sentence = CRFClassifier().fit(words(*TEXT), TAGS, sample_weight=[1, 2, 3, 4])
    assert isinstance(by_sentence.entropy_, dalcrf.Exact)


def test_an_exact_model_predicts_on_a_graph_that_is_too_wide():
    crf = CRFClassifier(fit_intercept=False, regularization=30).fit([RING], [[0, 0, 1, 1]])
    wide = dalcrf.Graph(np.c_[np.linspace(-1, 1, 40)], np.transpose(np.triu_indices(40, 1)))
    expected = dalcrf.marginals(crf.model_.replace(entropy=dalcrf.TreeReweighted()), wide)
    np.testing.assert_allclose(crf.predict_proba([wide])[0], expected, atol=1e-6)
    with pytest.warns(UserWarning, match="too wide.*TreeReweighted"):
        np.testing.assert_allclose(dalcrf.marginals(crf.model_, wide), expected, atol=1e-6)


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
