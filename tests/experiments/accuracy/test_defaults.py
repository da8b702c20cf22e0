import itertools

from experiments.accuracy import class_weights, span_calibration, sparse_labels


def test_the_default_on_a_wide_graph_of_labels_is_as_good_as_logistic_regression(optimised):
    row = sparse_labels.compare(13, 500, 300)
    ours, theirs = ([*map(float, row[name].split(","))] for name in ("default", "C = 1"))
    assert row["entropy"] == "Shearer" and ours[0] >= theirs[0] and ours[1] <= theirs[1]


def test_a_light_outside_finds_more_entities(data):
    plain, weighted = itertools.islice(class_weights.entities(data, quick=False), 2)
    assert weighted["span F1"] >= 0.18 and weighted["recall"] >= 2 * plain["recall"]


def test_spans_are_right_about_as_often_as_their_probabilities_say(data):
    *bins, total = span_calibration.reliability(*span_calibration.outcomes(data, quick=True))
    assert sum(row["spans"] for row in bins) == total["spans"] > 1000 and total["calibration error"] < 0.1
