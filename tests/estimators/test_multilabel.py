"""MultiLabelCRF. Most cases have three labels, two features and at most ten rows, so as to compile once."""

import itertools
import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import mutual_info_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dalcrf
from dalcrf import MultiLabelCRF
from experiments.accuracy.sparse_labels import documents

X = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1], [2, 1], [2, -1], [-2, 1], [-1, -2]], float)
Y = np.c_[X > 0, X[:, 0] < 0].astype(int)


@pytest.fixture(scope="module")
def crf():
    return MultiLabelCRF().fit(X, Y)


def test_it_predicts_the_best_of_all_label_sets(crf):
    assert crf.edges_.tolist() == [[0, 1], [0, 2], [1, 2]] and crf.certificate_.converged
    assert crf.predict(X).tolist() == Y.tolist() and crf.score(X, Y) == 1
    rows, sets = (
        np.random.default_rng(0).normal(0, 0.3, (10, 2)),
        np.array([*itertools.product((0, 1), repeat=3)]),
    )
    nodes = np.einsum("rd,ldk->rlk", np.c_[rows, np.ones(10)], crf.model_.node_weights)
    pairs = crf.model_.edge_weights[range(3), 0, sets[:, crf.edges_[:, 0]], sets[:, crf.edges_[:, 1]]]
    totals = nodes[:, range(3), sets].sum(-1) + pairs.sum(-1)
    assert crf.predict(rows).tolist() == sets[totals.argmax(1)].tolist()


def test_many_rows_get_the_labels_that_decode_finds_and_keep_known_ones_at_any_scale(crf):
    rng = np.random.default_rng(0)
    shapes = crf.model_.node_weights.shape, crf.model_.edge_weights.shape
    node_weights, edge_weights = (rng.normal(size=shape).astype("f4") for shape in shapes)
    other = pickle.loads(pickle.dumps(crf))
    other.model_ = crf.model_.replace(node_weights=node_weights, edge_weights=edge_weights)
    rows, known = rng.normal(size=(50, 2)), rng.choice([-1, -1, 0, 1], (50, 3))
    nodes = np.einsum("rd,ldk->rlk", np.c_[rows, np.ones(50)], node_weights).reshape(-1, 2)
    edges = (crf.edges_ + 3 * np.arange(50)[:, None, None]).reshape(-1, 2)
    best = dalcrf.decode(nodes, np.tile(edge_weights[:, 0], (50, 1, 1)), edges, known=known.ravel())
    assert other.predict(rows, known=known).ravel().tolist() == best.labels.tolist()
    assert (other.predict(1e33 * rows, known=known) == known)[known >= 0].all()


def test_the_marginal_method_thresholds_the_probabilities(crf):
    marginal = pickle.loads(pickle.dumps(crf)).set_params(method="marginal")
    np.testing.assert_array_equal(marginal.predict(X / 3), crf.predict_proba(X / 3) > 0.5)


@pytest.mark.parametrize("dtype", [bool, np.uint8, float])
def test_labels_come_back_in_kind(dtype):
    predicted = MultiLabelCRF().fit(X.tolist(), Y.astype(dtype)).predict(X)
    assert predicted.dtype == dtype and (predicted == Y).all()


def test_a_known_label_informs_the_others(crf):
    known = [[1, -1, -1], [0, -1, -1]]
    assert crf.predict(np.zeros((2, 2)), known=known)[:, [0, 2]].tolist() == [[1, 0], [0, 1]]
    chances = crf.predict_proba(np.zeros((2, 2)), known=known)
    assert chances[:, 0].tolist() == pytest.approx([1, 0]) and chances[0, 2] < 0.5 < chances[1, 2]


def test_missing_labels_and_weights_of_zero_drop_a_row():
    shorter = MultiLabelCRF().fit(X[1:], Y[1:]).certificate_.primal
    missing = np.r_[[[-1, -1, -1]], Y[1:]]
    # Each fit stops within 1e-3 of the optimum.
    assert MultiLabelCRF().fit(X, missing).certificate_.primal == pytest.approx(shorter, rel=2e-3)
    weighted = MultiLabelCRF().fit(X, Y, sample_weight=[0] + [1] * 7)
    assert weighted.certificate_.primal == pytest.approx(shorter, rel=2e-3)


def test_a_label_that_never_occurs_is_never_predicted():
    assert not MultiLabelCRF().fit(X, Y * [1, 0, 1]).predict(X)[:, 1].any()


def test_sparse_tables_give_the_dense_fit(crf):
    sparse = MultiLabelCRF().fit(scipy.sparse.csr_matrix(X), scipy.sparse.csr_array(Y))
    assert sparse.certificate_.primal == pytest.approx(crf.certificate_.primal, rel=2e-3)
    assert sparse.predict(scipy.sparse.coo_array(X)).tolist() == Y.tolist()


def test_the_tree_has_the_most_mutual_information():
    labels = np.random.default_rng(0).random((60, 5)).cumsum(1) % 2 > 1
    labels[:, 4] = False
    information = {
        pair: mutual_info_score(*labels.T[list(pair)]) for pair in itertools.combinations(range(5), 2)
    }

    def spans(pairs):
        adjacency = scipy.sparse.coo_array((np.ones(4), np.transpose(pairs)), (5, 5))
        return scipy.sparse.csgraph.connected_components(adjacency, directed=False)[0] == 1

    best = max(
        sum(map(information.get, pairs)) for pairs in itertools.combinations(information, 4) if spans(pairs)
    )
    tree = [*map(tuple, MultiLabelCRF(structure="tree").fit(np.ones((60, 1)), labels).edges_.tolist())]
    assert len(tree) == 4 and spans(tree) and sum(map(information.get, tree)) == pytest.approx(best)


@pytest.mark.parametrize(("structure", "pairs"), [("tree", 2), ("none", 0), ([[2, 0], [1, 2]], 2)])
def test_other_structures_learn(structure, pairs):
    crf = MultiLabelCRF(structure=structure).fit(X, Y)
    assert len(crf.edges_) == pairs and crf.score(X, Y) == 1


def test_it_works_in_a_pipeline_under_a_search(crf):
    with pytest.raises(NotFittedError):
        clone(crf).predict(X)
    pipeline = make_pipeline(StandardScaler(), MultiLabelCRF())
    search = GridSearchCV(pipeline, {"multilabelcrf__regularization": [0.5, 2]}, cv=2, scoring="f1_micro")
    search.fit(X + 1e4, Y)
    assert search.best_score_ > 0.9 and search.predict(X + 1e4).tolist() == Y.tolist()
    assert repr(MultiLabelCRF(structure="tree")) == "MultiLabelCRF(structure='tree')"


def test_large_tables_are_predicted_in_chunks_but_refused_in_training(crf, monkeypatch):
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "5e-5")
    rows, labels = np.tile(X, (30, 1)), np.tile(Y, (30, 1))
    assert crf.predict(rows).tolist() == labels.tolist()
    with pytest.raises(MemoryError, match="240 rows.*limit.*structure='tree'"):
        MultiLabelCRF().fit(rows, labels)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda crf: clone(crf).fit(X, Y[1:]), r"\[7, 3\], but there are 8 rows"),
        (lambda crf: clone(crf).fit(X, Y[:, 0]), r"y has shape \[8\]"),
        (lambda crf: clone(crf).fit(X, 2 * Y), "row 0 has 2 in column 0"),
        (lambda crf: clone(crf).fit(X, Y - 2), "no labels"),
        (lambda crf: clone(crf).fit(X, 2 * Y - 1), "±1.*y > 0.*None"),
        (lambda crf: crf.score(X, 2 * Y - 1), "±1.*y > 0.*None"),
        (lambda crf: clone(crf).fit(X, Y, sample_weight=[1]), r"\[1\], but there are 8 rows"),
        (lambda crf: clone(crf).fit([[1, 1], [1, np.nan]], Y[:2]), "row 1 has NaN"),
        (lambda crf: crf.predict(scipy.sparse.csr_array([[0, 0], [np.inf, 1]])), "row 1 has NaN"),
        (lambda crf: crf.predict(np.ones((2, 5))), "5 features.*2 features"),
        (lambda crf: crf.predict(X, known=Y[:, :2]), "2 columns, but there are 3"),
        (lambda crf: MultiLabelCRF(structure="star").fit(X, Y), "'complete', 'tree'"),
        (lambda crf: MultiLabelCRF(structure=[[0, 3]]).fit(X, Y), r"Edge 0, \(0, 3\)"),
    ],
)
def test_errors_name_the_cause(crf, call, message):
    with pytest.raises(ValueError, match=message):
        call(crf)


def test_the_certificate_can_be_plotted(crf):
    (gap, _) = dalcrf.plot.convergence(crf.certificate_).axes[0].lines
    assert gap.get_ydata()[-1] == pytest.approx(crf.certificate_.gap / crf.certificate_.primal)


def test_many_rare_labels_take_few_epochs_at_any_strength(optimised):
    X, y, *_ = documents(20, 500, 10, related=True)
    for strength, most_epochs in (1.0, 60), (0.01, 200):
        assert MultiLabelCRF(regularization=strength, max_epochs=most_epochs).fit(X, y).certificate_.converged
