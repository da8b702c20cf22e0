"""What scikit-learn expects of an estimator: its own checks, its keywords, its scorers and its searches."""

import copy
import pickle

import numpy as np
import pytest
import sklearn
from packaging.version import Version
from sklearn import metrics
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.utils import estimator_checks

import dalcrf
from dalcrf import CRFClassifier, MultiLabelCRF
from tests.estimators.test_classifier import (
    CHAINS,
    CODES,
    TAGS,
    TEXT,
    assert_same_weights,
    lists,
    start_of,
    words,
)
from tests.estimators.test_multilabel import X, Y

CASES = [(CRFClassifier(), CHAINS, CODES), (MultiLabelCRF(), X, Y)]
both = pytest.mark.parametrize(("estimator", "examples", "labels"), CASES, ids=["classifier", "multilabel"])

# These checks label rows 1 and 2. They run on an estimator that recodes those first.
OTHER_VALUES = """classifier_data_not_an_array estimators_dtypes fit2d_1feature sample_weights_not_an_array
    sample_weights_not_overwritten sample_weights_pandas_series sample_weights_shape"""
CANNOT_APPLY = {
    "It passes a vector of classes, where Y is a table of 0 and 1.": """classifier_not_supporting_multiclass
        classifiers_classes classifiers_regression_target decision_proba_consistency
        class_weight_classifiers""",
    "It wants a column for each of two classes, where there is one for each label.": """classifiers_train
        estimator_sparse_array estimator_sparse_matrix""",
    "It wants each label to be its likeliest, which only method='marginal' gives.": "classifier_multioutput",
    "It wants two fits to agree to 1e-7, and each stops at a gap of 1e-3.": """
        sample_weight_equivalence_on_dense_data sample_weight_equivalence_on_sparse_data""",
}
REASONS = {f"check_{name}": reason for reason, names in CANNOT_APPLY.items() for name in names.split()}


class Recoded(MultiLabelCRF):
    def fit(self, X, y, sample_weight=None):
        return super().fit(X, np.asarray(y) % 2, sample_weight=sample_weight)

    def score(self, X, y):
        return super().score(X, np.asarray(y) % 2)


QUICK = {"regularization": 30.0}


@estimator_checks.parametrize_with_checks([MultiLabelCRF(**QUICK)], expected_failed_checks=lambda _: REASONS)
def test_scikit_learns_own_checks(estimator, check):
    recode = check.func.__name__.removeprefix("check_") in OTHER_VALUES.split()
    try:
        check(Recoded(**QUICK) if recode else estimator)
    except ValueError as error:
        assert "has 2 in column 0" in str(error)  # In scikit-learn 1.6, more checks use those labels.
        check(Recoded(**QUICK))


@pytest.mark.parametrize(
    "name",
    [
        "estimator_cloneable",
        "estimator_repr",
        "parameters_default_constructible",
        "no_attributes_set_in_init",
        "do_not_raise_errors_in_init_or_set_params",
        "get_params_invariance",
        "set_params",
        "mixin_order",
        "estimator_tags_renamed",
    ],
)
def test_the_checks_that_pass_no_table_hold_for_the_classifier(name):
    getattr(estimator_checks, f"check_{name}")("CRFClassifier", CRFClassifier())


def test_the_marginal_method_predicts_the_rounded_probabilities():
    estimator_checks.check_classifier_multioutput("MultiLabelCRF", MultiLabelCRF(**QUICK, method="marginal"))


def test_a_weight_of_two_repeats_a_row():
    weighted = MultiLabelCRF(**QUICK).fit(X, Y, sample_weight=[2, 0, 1, 1, 1, 1, 1, 1]).certificate_
    repeated = MultiLabelCRF(**QUICK).fit(X[[0, 0, *range(2, 8)]], Y[[0, 0, *range(2, 8)]]).certificate_
    assert weighted.dual <= repeated.primal and repeated.dual <= weighted.primal


@both
def test_the_arguments_are_x_and_y_and_no_metadata(estimator, examples, labels):
    crf = clone(estimator).fit(X=examples, y=labels)
    assert lists(crf.predict(X=examples)) == lists(labels) and crf.score(X=examples, y=labels) == 1
    assert crf.get_metadata_routing().fit.requests.keys() == {"sample_weight", "init"}


@pytest.mark.parametrize(("examples", "labels"), [(words(*TEXT), TAGS), (CHAINS, CODES)])
def test_cross_val_predict_takes_examples_of_any_sizes(examples, labels):
    first = CRFClassifier().fit(examples[1:], labels[1:]).predict(examples[:1])
    predicted = cross_val_predict(CRFClassifier(), examples, labels, cv=4)
    assert [*map(len, predicted)] == [*map(len, labels)] and lists(predicted[:1]) == lists(first)


@pytest.mark.filterwarnings("error")
@pytest.mark.skipif(Version(sklearn.__version__) < Version("1.7"), reason="Its searches weigh no scorer.")
def test_a_search_weighs_its_fits_and_each_of_our_scorers():
    sentences, weights = words(*TEXT, "is york", "in new"), np.arange(1.0, 7)
    tags = [*TAGS, ["O", "B-X"], ["B-X", "O"]]
    scoring = {"tokens": dalcrf.metrics.token_accuracy_scorer, "spans": dalcrf.metrics.span_f1_scorer}
    search = GridSearchCV(CRFClassifier(), {}, scoring=scoring, refit="spans", cv=[([0, 1, 2], [3, 4, 5])])
    search = pickle.loads(pickle.dumps(search)).fit(sentences, tags, sample_weight=weights)
    crf = CRFClassifier().fit(sentences[:3], tags[:3], sample_weight=weights[:3])
    expected = crf.score(sentences[3:], tags[3:], sample_weight=weights[3:])
    assert search.cv_results_["mean_test_tokens"] == pytest.approx([expected])
    assert expected != crf.score(sentences[3:], tags[3:])


@both
@pytest.mark.parametrize("entropy", [None, dalcrf.Exact()], ids=repr)
def test_a_grid_over_the_entropys_strength(estimator, examples, labels, entropy, tmp_path):
    estimator = clone(estimator).set_params(entropy=entropy)
    search = GridSearchCV(estimator, {"entropy__strength": [0.5, 2]}, cv=2, error_score="raise")
    dalcrf.save(search.fit(examples, labels).best_estimator_, tmp_path / "crf")
    best = dalcrf.load(tmp_path / "crf")
    assert isinstance(best.entropy_, dalcrf.Exact) and estimator.entropy is entropy
    assert (
        best.entropy_.strength
        == best.get_params()["entropy__strength"]
        == search.best_params_["entropy__strength"]
    )
    with pytest.raises(ValueError, match="no field 'power'"):
        best.set_params(entropy__power=2)


@both
def test_random_state_may_be_none_or_a_generator(estimator, examples, labels, tmp_path):
    generator = np.random.RandomState(5)
    drawn, seeded, _ = (
        clone(estimator).set_params(random_state=state).fit(examples, labels)
        for state in (generator, np.random.RandomState(5).randint(2**31 - 1), None)
    )
    assert_same_weights(drawn.model_, seeded.model_, atol=0)
    np.testing.assert_equal([*drawn.predict_proba(examples)], [*drawn.predict_proba(examples)])
    dalcrf.save(drawn, tmp_path / "crf")
    assert dalcrf.load(tmp_path / "crf").random_state.randint(2**31 - 1) == generator.randint(2**31 - 1)
    with pytest.raises((TypeError, ValueError), match="random_state"):
        clone(estimator).set_params(random_state="0").fit(examples, labels)


@both
def test_fitting_repeats_and_changes_no_parameter_and_a_failed_fit_loses_nothing(estimator, examples, labels):
    crf = clone(estimator)
    parameters, given = pickle.dumps(crf.get_params()), pickle.dumps((examples, labels))
    first = crf.fit(examples, labels).model_
    assert_same_weights(crf.fit(examples, labels).model_, first, atol=0)
    assert pickle.dumps(crf.get_params()) == parameters and pickle.dumps((examples, labels)) == given
    assert all(name.endswith("_") for name in vars(crf).keys() - crf.get_params().keys())
    before = pickle.dumps(crf)
    crf.predict(examples), crf.predict_proba(examples), crf.score(examples, labels)
    wider = np.c_[X, X] if examples is X else [dalcrf.chain(np.ones((len(y), 3))) for y in labels]
    with pytest.raises(ValueError, match="regularization"):
        crf.set_params(regularization=-1).fit(wider, labels)
    assert pickle.dumps(crf.set_params(regularization=estimator.regularization)) == before


@both
def test_a_search_in_two_processes_finds_what_one_does(estimator, examples, labels):
    scoring = "roc_auc" if examples is X else dalcrf.metrics.token_accuracy_scorer
    options = {"scoring": scoring, "cv": 2, "error_score": "raise"}
    one, two = (
        GridSearchCV(estimator, {"regularization": [0.5, 2]}, n_jobs=jobs, **options).fit(examples, labels)
        for jobs in (1, 2)
    )
    assert two.best_score_ > 0.9 and two.best_params_ == one.best_params_
    np.testing.assert_allclose(two.cv_results_["mean_test_score"], one.cv_results_["mean_test_score"])


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_stock_scorers_work_for_any_number_of_labels(columns):
    rows = np.random.default_rng(0).normal(0, 0.5, (10, 2))
    crf, truth = MultiLabelCRF().fit(X, Y[:, :columns]), np.r_[Y, Y[:2]][:, :columns]
    labels, chances = crf.predict(rows), crf.predict_proba(rows)
    expected = {
        "accuracy": metrics.accuracy_score(truth, labels),
        "f1_micro": metrics.f1_score(truth, labels, average="micro"),
        "jaccard_macro": metrics.jaccard_score(truth, labels, average="macro"),
        "roc_auc": metrics.roc_auc_score(truth, chances),
        "average_precision": metrics.average_precision_score(truth, chances),
    }
    if columns > 1:  # This one reads probabilities, and takes no scores in their place.
        expected["roc_auc_ovr"] = expected["roc_auc"]
    assert {name: metrics.get_scorer(name)(crf, rows, truth) for name in expected} == pytest.approx(expected)
    assert expected["roc_auc"] != 0.5 and crf.score(rows, truth) == expected["accuracy"]


def test_a_warm_start_keeps_the_weights_of_the_pairs_that_stay():
    crf = MultiLabelCRF(warm_start=True).fit(X, Y)
    earlier = crf.model_
    start = start_of(copy.copy(crf).set_params(structure=[[1, 2], [2, 0]], fit_intercept=False), X, Y)
    assert_same_weights(
        start, dalcrf.Model(earlier.node_weights[:, :2], [earlier.edge_weights[2], [np.zeros((2, 2))]])
    )
    cold = MultiLabelCRF(structure="none").fit(X, Y).certificate_
    for _ in range(2):
        warm = crf.set_params(structure="none").fit(X, Y).certificate_
        assert warm.dual <= cold.primal and cold.dual <= warm.primal
