"""Scores for predictions on many examples of different sizes.

Each metric takes two lists with a label array per example, of any shape and label type, and pools all
their nodes. A node is left out when its true label is `ignore_label`, None, NaN, pandas' NA or a negative
number. Where the truth is a set of candidates, any of them is right. `sample_weight` has a number for each
example, or an array in the shape of its labels.

Labels that could be read two ways are refused: -1 with 1 and perhaps 0, two negative numbers other than -100,
the text "-100" or "nan", 255 after a few small numbers, predictions with fractions, and two that differ only
in the space around them. Those listed in `classes` are classes, whatever they look like.

The scorers are for scikit-learn, whose own cannot read such lists:
`GridSearchCV(crf, grid, scoring=dalcrf.metrics.span_f1_scorer)`. They take `ignore_label` and `classes` from
the estimator.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from dalcrf._estimators.comparison import Comparison, compare
from dalcrf._estimators.spans import span_counts

__all__ = [
    "mean_iou",
    "mean_iou_scorer",
    "span_f1",
    "span_f1_scorer",
    "span_report",
    "token_accuracy",
    "token_accuracy_scorer",
]


def token_accuracy(
    truth: Iterable[Any],
    predicted: Iterable[Any],
    *,
    ignore_label: Any = None,
    classes: Any = None,
    sample_weight: Any = None,
) -> float:
    """Return the share of nodes (tokens, pixels) whose label is right.

    Example:
        >>> token_accuracy([["a", "b", "c"], ["a"]], [["a", "b", "b"], ["a"]])
        0.75
    """
    nodes = compare(truth, predicted, ignore_label, classes, sample_weight)
    return float(np.average(nodes.true == nodes.guessed, weights=nodes.weight))


def mean_iou(
    truth: Iterable[Any],
    predicted: Iterable[Any],
    *,
    ignore_label: Any = None,
    classes: Any = None,
    sample_weight: Any = None,
) -> float:
    """Return the intersection over union, averaged over the classes that are present or predicted.

    Example:
        >>> mean_iou([[[0, 0], [1, 255]]], [[[0, 1], [1, 1]]], ignore_label=255)
        0.5
    """
    names, true, guessed, weight, _ = compare(truth, predicted, ignore_label, classes, sample_weight)
    hits, *sizes = (
        np.bincount(codes[kept], weight[kept], len(names))
        for codes, kept in ((true, true == guessed), (true, true >= 0), (guessed, guessed >= 0))
    )
    unions = sum(sizes) - hits
    return float(np.mean(hits[unions > 0] / unions[unions > 0]))


def span_f1(
    truth: Iterable[Any],
    predicted: Iterable[Any],
    *,
    ignore_label: Any = None,
    classes: Any = None,
    sample_weight: Any = None,
) -> float:
    """Return the F1 score of spans whose type and both ends are right, by the rules of conlleval.

    Tags are "O", or B, I, M, E, S, L or U with an optional type, as in "B-NP". So BIO, IOB1, IOBES, BILOU and
    BMES all work. An "I-NP" that continues no span starts one. With no spans on either side the score is 0.
    A span weighs the mean of its tokens' weights.

    Example:
        >>> span_f1([["B-PER", "I-PER", "O", "B-LOC"]], [["B-PER", "O", "O", "I-LOC"]])
        0.5
    """
    return _report(compare(truth, predicted, ignore_label, classes, sample_weight))["micro"]["f1"]


def span_report(
    truth: Iterable[Any],
    predicted: Iterable[Any],
    *,
    ignore_label: Any = None,
    classes: Any = None,
    sample_weight: Any = None,
) -> dict[str, dict[str, float]]:
    """Return the `precision`, `recall`, `f1` and `support` of each type of span, and "micro" and "macro".

    Spans are those of `span_f1`, and on BIO and IOBES the figures are seqeval's in its default mode, which
    misreads BILOU and BMES. The support is the number of true spans. "micro" pools all spans, and "macro"
    averages over the types that are present or predicted. Tags with no type have the type "_". A ratio of 0
    to 0 is 0.

    Example:
        >>> span_report([["B-PER", "O", "B-LOC", "B-LOC"]], [["B-PER", "O", "B-LOC", "O"]])["LOC"]
        {'precision': 1.0, 'recall': 0.5, 'f1': 0.6666666666666666, 'support': 2}
    """
    nodes = compare(truth, predicted, ignore_label, classes, sample_weight)
    return _report(nodes, int if sample_weight is None else float)


def _report(nodes: Comparison, count: type = float) -> dict[str, dict[str, float]]:
    def figures(right: float, true: float, guessed: float) -> dict[str, float]:
        ratios = (right / total if total else 0.0 for total in (guessed, true, (true + guessed) / 2))
        return dict(zip(("precision", "recall", "f1"), ratios, strict=True), support=count(true))

    types, counts = span_counts(nodes)
    report = {name: figures(*own) for name, own in zip(types, counts.tolist(), strict=True) if any(own)}
    micro = figures(*counts.sum(0).tolist())
    macro = {name: sum(own[name] for own in report.values()) / max(len(report), 1) for name in micro}
    return report | {"micro": micro, "macro": macro | {"support": micro["support"]}}


def _score(metric: Callable[..., float], estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Score an estimator. Pickled searches name this function, so it stays here."""
    final = estimator
    while hasattr(final, "steps") or hasattr(final, "best_estimator_"):  # A pipeline, or a search.
        final = final[-1] if hasattr(final, "steps") else final.best_estimator_
    own = {"ignore_label": getattr(final, "ignore_label", None), "classes": getattr(final, "classes_", None)}
    return metric(y, estimator.predict(X), sample_weight=sample_weight, **own)


def _request_sample_weight() -> Any:
    """Ask for the weights under metadata routing. Pickled searches name this function too."""
    from sklearn.metrics import accuracy_score, make_scorer

    return make_scorer(accuracy_score).set_score_request(sample_weight=True).get_metadata_routing()


def _scorer(metric: Callable[..., float]) -> Callable[..., float]:
    scorer = partial(_score, metric)
    # A search with several scorers and sample_weight calls this on each. Unlike a lambda, it can be pickled.
    vars(scorer)["_accept_sample_weight"] = partial(bool, True)
    vars(scorer)["get_metadata_routing"] = _request_sample_weight
    return scorer


token_accuracy_scorer = _scorer(token_accuracy)
mean_iou_scorer = _scorer(mean_iou)
span_f1_scorer = _scorer(span_f1)
