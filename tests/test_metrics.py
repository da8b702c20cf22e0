import numpy as np
import pytest
import seqeval.metrics
import seqeval.scheme
from PIL import Image
from sklearn.base import BaseEstimator
from sklearn.metrics import accuracy_score, jaccard_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import dalcrf
from dalcrf import metrics


@pytest.mark.parametrize(
    "classes", [np.array([7, 9, 200, 255], np.uint8), np.array(["a", "bb", "c", "void"])]
)
def test_accuracy_and_iou_match_scikit_learn_on_ragged_labels(classes):
    rng, shapes, void = np.random.default_rng(0), [(4, 5), (0,), (9,), (2, 3)], classes[-1]
    truth, predicted = ([rng.choice(classes, shape) for shape in shapes] for _ in range(2))
    true, guessed = (np.concatenate([example.ravel() for example in side]) for side in (truth, predicted))
    true, guessed = true[true != void], guessed[true != void]
    accuracy, iou = (
        accuracy_score(true, guessed),
        jaccard_score(true, guessed, labels=classes[:3], average="macro"),
    )
    assert metrics.token_accuracy(truth, predicted, ignore_label=void) == pytest.approx(accuracy)
    assert metrics.mean_iou(truth, predicted, ignore_label=void) == pytest.approx(iou)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("void", "dtype"), [(255, np.uint8), (-100, np.int8), (65535, np.uint64)])
def test_large_masks_match_scikit_learn(void, dtype, weighted):
    rng = np.random.default_rng(0)
    truth = rng.choice(np.array([0, 1, 5, void], dtype), (2, 40, 50))
    predicted = rng.choice([-1, 0, 1, 2, 5], truth.shape)
    weight = rng.random(truth.shape) if weighted else None
    kept = truth != void
    pooled = truth[kept].astype(int), predicted[kept]
    theirs = {"sample_weight": weight[kept] if weighted else None}
    ours = {"sample_weight": weight, "ignore_label": void}
    assert metrics.token_accuracy(truth, predicted, **ours) == pytest.approx(
        accuracy_score(*pooled, **theirs)
    )
    iou = jaccard_score(*pooled, labels=[0, 1, 2, 5], average="macro", **theirs)
    assert metrics.mean_iou(truth, predicted, **ours) == pytest.approx(iou)


def test_void_labels_are_left_out():
    assert metrics.token_accuracy([0, -1, 1, -100], [0, 1, 0, 0], classes=[0, 1]) == 0.5
    assert metrics.span_f1([["B-A", -100, "I-A"], []], [["B-A", "O", "I-A"], []], ignore_label=-100) == 1


@pytest.mark.parametrize(
    ("truth", "predicted", "expected"),
    [
        ("B-A I-A O", "I-A I-A O", 1),
        ("B-A I-A B-A", "I-A I-A I-A", 0),
        ("B-A B-B I-B", "B-A I-B I-B", 1),
        ("B-A I-A O B-B", "B-A I-A O O", 2 / 3),
        ("B-A E-A S-A", "B-A I-A B-A", 1),
        ("B-A L-A U-A U-A", "B-A I-A B-A I-A", 2 / 5),
        ("B-A M-A E-A S-A", "B-A I-A I-A B-A", 1),
        ("B M E S B E", "B E S S B E", 4 / 7),
        ("B-A-X I-A-X", "B-A-X I-A-Y", 0),
        ("B I O B", "B I B I", 1 / 2),
        ("O O", "O O", 0),
        ("B-A | I-A", "B-A | O", 2 / 3),
    ],
)
def test_spans_follow_conlleval(truth, predicted, expected):
    truth, predicted = ([sentence.split() for sentence in side.split("|")] for side in (truth, predicted))
    assert metrics.span_f1(truth, predicted) == pytest.approx(expected)


class Constant(BaseEstimator):
    def __init__(self, tag="O", ignore_label="?"):
        self.tag, self.ignore_label = tag, ignore_label

    def fit(self, examples, labels):
        self.fitted_ = True
        return self

    def predict(self, examples):
        return [[self.tag] * len(example) for example in examples]


@pytest.mark.parametrize("name", ["token_accuracy", "span_f1", "mean_iou"])
def test_scorers_drive_a_grid_search_and_use_the_estimators_ignore_label(name):
    labels = [["B-A"] * length + ["?"] for length in range(1, 5)]
    scorer = getattr(metrics, f"{name}_scorer")
    search = GridSearchCV(make_pipeline(Constant()), {"constant__tag": ["O", "B-A"]}, scoring=scorer, cv=2)
    assert search.fit(labels, labels).cv_results_["mean_test_score"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("truth", "predicted", "error", "message"),
    [
        ([["O"], ["O"]], [["O"]], ValueError, "2 examples, but predicted has 1"),
        ([["O"], ["O"]], [["O"], ["O", "O"]], ValueError, r"Example 1 .* \[1\].* \[2\]"),
        ([["O"], ["O"]], [["O"], [set()]], ValueError, "Example 1 has an empty set"),
        ([["1"]], [[1]], TypeError, "text never equals a number"),
        ([[-1]], [[0]], ValueError, "nothing to score"),
        ([["I-ORG "]], [["I-ORG"]], ValueError, "'I-ORG ' and 'I-ORG'"),
        ([["B-ORG", "I-ORG "]], [["B-ORG", "O"]], ValueError, "'I-ORG '.*'I-ORG'"),
        ([["NOUN"]], [["NOUN"]], ValueError, "but got 'NOUN'"),
    ],
)
def test_bad_input_names_its_cause(truth, predicted, error, message):
    with pytest.raises(error, match=message):
        metrics.span_f1(truth, predicted)


def test_what_the_estimators_take_for_no_label_is_not_scored():
    assert metrics.token_accuracy([["a", None, "b"]], [["a", "a", "a"]]) == 0.5
    assert metrics.token_accuracy([[1.0, np.nan, 0.0]], [[1, 1, 1]]) == 0.5
    for void in (np.nan, -100):
        assert metrics.token_accuracy([["a", void, "b"]], [["a", "a", "a"]]) == 0.5
        assert metrics.mean_iou(["a", void, "b"], ["a", "c", "a"]) == 0.25
        assert metrics.span_f1([[void, "B-A"]], [["B-B", "B-A"]]) == 1


def test_missing_labels_of_pandas_are_not_scored():
    pd = pytest.importorskip("pandas")
    assert metrics.token_accuracy([["a", pd.NA, "b"]], [["a", "a", "a"]]) == 0.5
    assert metrics.span_f1([pd.Series([None, "B-A"], dtype="string")], [["B-B", "B-A"]]) == 1
    assert metrics.mean_iou(pd.Series([1, None, 0], dtype="Int64"), [1, 2, 1]) == 0.25
    assert (
        metrics.token_accuracy(pd.Series([["a"], ["a", "b"]], index=[5, 0]), map(iter, ["a", "aa"])) == 2 / 3
    )


def test_a_missing_prediction_is_wrong_and_is_no_class():
    truth, predicted = [["B-A", "B-A"]], [[None, "B-A"]]
    assert metrics.token_accuracy(truth, predicted) == metrics.mean_iou(truth, predicted) == 0.5
    assert metrics.span_f1(truth, predicted) == 2 / 3


@pytest.mark.parametrize("metric", [metrics.token_accuracy, metrics.mean_iou])
@pytest.mark.parametrize(("truth", "odd"), [([1, 1, -1], -1), ([0, 1, 255], 255), (["a", "b", "nan"], "nan")])
def test_a_label_with_two_readings_is_refused_until_an_argument_chooses(metric, truth, odd):
    predicted = [*truth[:2], truth[0]]
    with pytest.raises(ValueError, match=f"(?=.*ignore_label={odd!r})(?=.*classes=)"):
        metric(truth, predicted)
    assert metric(truth, predicted, ignore_label=odd) == 1 > metric(truth, predicted, classes=truth)
    assert metric(truth, truth, classes=truth) == 1


@pytest.mark.parametrize("metric", [metrics.token_accuracy, metrics.mean_iou, metrics.span_f1])
def test_a_weight_repeats_an_example_and_any_candidate_is_right(metric):
    truth, predicted = [["B-A", "I-A"], ["O", "B-B", "B-A"]], [["B-A", "I-A"], ["B-A", "B-B", "O"]]
    expected = pytest.approx(metric([*truth, truth[1]], [*predicted, predicted[1]]))
    assert metric(truth, predicted, sample_weight=[1, 2]) == expected
    assert metric(truth, predicted, sample_weight=[[1, 1], [2, 2, 2]]) == expected
    assert metric([["B-A", {"I-A", "B-C"}], ["O", "B-B", {"B-A", "B-C"}]], predicted) == metric(
        truth, predicted
    )
    with pytest.raises(ValueError, match=r"sample_weight\[1\] has shape \[2\]"):
        metric(truth, predicted, sample_weight=[1, [1, 1]])


def test_the_report_counts_each_type():
    truth, predicted = "B-A I-A O B-A B-B", "B-A I-A B-C B-B B-B"
    report = metrics.span_report([truth.split()], [predicted.split()])
    assert {name: [*own.values()] for name, own in report.items()} == {
        "A": [1, 0.5, 2 / 3, 2],
        "B": [0.5, 1, 2 / 3, 1],
        "C": [0, 0, 0, 0],
        "micro": [0.5, 2 / 3, 4 / 7, 3],
        "macro": pytest.approx([0.5, 0.5, 4 / 9, 3]),
    }


@pytest.mark.parametrize("tags", ["O B-A I-A B-B I-B", "O B-A I-A E-A S-A B-B-C E-B-C", "O B I"])
def test_the_report_is_seqevals(tags):
    theirs, rng = seqeval.metrics.classification_report, np.random.default_rng(0)
    truth, predicted = ([rng.choice(tags.split(), n % 9).tolist() for n in range(99)] for _ in range(2))
    expected, report = theirs(truth, predicted, output_dict=True), metrics.span_report(truth, predicted)
    assert [name.removesuffix(" avg") for name in expected] == [*report, "weighted"]
    for ours, other in zip(report.values(), expected.values(), strict=False):
        assert [*ours.values()] == pytest.approx([*other.values()])


@pytest.mark.parametrize(
    ("scheme", "tags"),
    [("IOB2", "O B-A I-A B-B I-B"), ("IOBES", "O B-A I-A E-A S-A B-B E-B"), ("BILOU", "O B I L U")],
)
def test_the_strict_report_is_seqevals(scheme, tags):
    rng = np.random.default_rng(0)
    truth = [rng.choice(tags.split(), n % 9).tolist() for n in range(300)]
    predicted = [
        [tag if rng.random() < 0.7 else str(rng.choice(tags.split())) for tag in row] for row in truth
    ]
    options = {"mode": "strict", "scheme": getattr(seqeval.scheme, scheme), "output_dict": True}
    expected = seqeval.metrics.classification_report(truth, predicted, **options)
    report = metrics.span_report(truth, predicted, strict=True)
    assert [name.removesuffix(" avg") for name in expected] == [*report, "weighted"]
    for ours, other in zip(report.values(), expected.values(), strict=False):
        assert [*ours.values()] == pytest.approx([*other.values()])
    assert metrics.span_f1(truth, predicted, strict=True) == report["micro"]["f1"]
    assert report != metrics.span_report(truth, predicted)


def test_strict_scores_read_bmes_and_refuse_iob1():
    assert metrics.span_f1([[*"BMESBE"]], [[*"BMESBM"]], strict=True) == 0.8
    assert metrics.span_f1([["O"]], [["I-A"]], strict=True) == 0
    with pytest.raises(ValueError, match="IOB1"):
        metrics.span_f1([["I-A", "B-A", "O", "I-B"]], [["O"] * 4], strict=True)


def test_a_scorer_finds_the_ignored_label_inside_a_search():
    sentences, tags = [[{"word": word} for word in "aba"]] * 2, [["A", "B", "void"]] * 2
    crf = dalcrf.CRFClassifier(entropy=dalcrf.TreeReweighted(), ignore_label="void")
    search = GridSearchCV(make_pipeline(crf), {}, cv=2).fit(sentences, tags)
    assert metrics.token_accuracy_scorer(search, sentences, tags) == 1


def test_tags_may_be_bytes_and_one_mask_a_picture():
    assert metrics.span_f1([[b"B-X", b"I-X", b"B-X"]], [[b"B-X", b"I-X", b"O"]]) == 2 / 3
    assert metrics.mean_iou(Image.fromarray(np.uint8([[0, 1], [1, 1]])), np.ones((2, 2))) == 0.375


def test_probabilities_in_place_of_labels_are_refused():
    with pytest.raises(ValueError, match="threshold.*classes="):
        metrics.mean_iou([[0, 1]], [[0.2, 0.9]])
    assert metrics.token_accuracy([[0, 1]], [np.array([np.nan, 1.0])]) == 0.5
    assert metrics.token_accuracy([[0], [0.5]], [[0.5], [0.5]]) == 0.5
