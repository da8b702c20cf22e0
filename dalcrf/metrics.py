"""Scores for predictions on many examples of different sizes.

Each metric takes two lists with a label array per example, of any shape and label type, and pools all
their nodes. A node is left out when its true label is `ignore_label` or a negative number.

Each has a scorer for scikit-learn, whose own scorers cannot read such lists:
`GridSearchCV(crf, grid, scoring=dalcrf.metrics.span_f1_scorer)`. A scorer leaves out the estimator's own
`ignore_label`.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from dalcrf._estimators.labels import is_void

__all__ = [
    "mean_iou",
    "mean_iou_scorer",
    "span_f1",
    "span_f1_scorer",
    "token_accuracy",
    "token_accuracy_scorer",
]

_TAG = re.compile(r"O|([BIES])(?:-(.+))?")


def token_accuracy(truth: Iterable[Any], predicted: Iterable[Any], *, ignore_label: Any = None) -> float:
    """Return the share of nodes (tokens, pixels) whose label is right.

    Example:
        >>> token_accuracy([["a", "b", "c"], ["a"]], [["a", "b", "b"], ["a"]])
        0.75
    """
    true, guessed = map(np.concatenate, _labelled(truth, predicted, ignore_label))
    return float(np.mean(true == guessed))


def mean_iou(truth: Iterable[Any], predicted: Iterable[Any], *, ignore_label: Any = None) -> float:
    """Return the intersection over union, averaged over the classes that are present or predicted.

    Example:
        >>> mean_iou([[[0, 0], [1, 255]]], [[[0, 1], [1, 1]]], ignore_label=255)
        0.5
    """
    true, guessed = map(np.concatenate, _labelled(truth, predicted, ignore_label))
    classes, totals = np.unique(np.concatenate([true, guessed]), return_counts=True)
    hits = np.bincount(np.searchsorted(classes, true[true == guessed]), minlength=len(classes))
    return float(np.mean((hits / (totals - hits))[~_ignored(classes, ignore_label)]))


def span_f1(truth: Iterable[Any], predicted: Iterable[Any], *, ignore_label: Any = None) -> float:
    """Return the F1 score of spans whose type and both ends are right, by the rules of conlleval.

    Tags are "O", or B, I, E or S with an optional type, as in "B-NP". So BIO, IOB1 and BIOES all work. An
    "I-NP" that continues no span starts one. With no spans on either side the score is 0.

    Example:
        >>> span_f1([["B-PER", "I-PER", "O", "B-LOC"]], [["B-PER", "O", "O", "I-LOC"]])
        0.5
    """
    true, guessed = map(_spans, _labelled(truth, predicted, ignore_label))
    return 2 * len(true & guessed) / max(len(true) + len(guessed), 1)


def _score(metric: Callable[..., float], estimator: Any, examples: Any, labels: Any) -> float:
    final = estimator[-1] if hasattr(estimator, "steps") else estimator
    return metric(labels, estimator.predict(examples), ignore_label=getattr(final, "ignore_label", None))


token_accuracy_scorer = partial(_score, token_accuracy)
mean_iou_scorer = partial(_score, mean_iou)
span_f1_scorer = partial(_score, span_f1)


def _spans(sequences: list[np.ndarray]) -> set[tuple[int, int, int, str | None]]:
    """Return each span as (sequence, start, stop, type)."""
    spans = set()
    for number, tags in enumerate(sequences):
        start, previous, previous_type = 0, None, None
        for position, tag in enumerate([*tags.tolist(), "O"]):
            if not (match := _TAG.fullmatch(str(tag))):
                raise ValueError(f"span_f1 needs tags such as 'O', 'B-NP' and 'I-NP', but got {tag!r}.")
            prefix, span_type = match.groups()
            if not (previous in ("B", "I") and prefix in ("I", "E") and span_type == previous_type):
                if previous:
                    spans.add((number, start, position, previous_type))
                start = position
            previous, previous_type = prefix, span_type
    return spans


def _labelled(truth: Any, predicted: Any, ignore_label: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Check the examples against each other, and keep the nodes that have a true label."""
    truth, predicted = _examples(truth), _examples(predicted)
    if len(truth) != len(predicted):
        raise ValueError(f"truth has {len(truth)} examples, but predicted has {len(predicted)}.")
    kept_true, kept_guessed = [], []
    for number, (true, guessed) in enumerate(zip(truth, predicted, strict=True)):
        if true.shape != guessed.shape:
            raise ValueError(
                f"Example {number} has true labels of shape {list(true.shape)}, "
                f"but predictions of shape {list(guessed.shape)}."
            )
        if (keep := ~_ignored(true, ignore_label)).any():
            if isinstance(true[keep][0], str) != isinstance(guessed[keep][0], str):
                raise TypeError(
                    f"Example {number} has true labels of dtype {true.dtype}, but predictions of dtype "
                    f"{guessed.dtype}: text never equals a number."
                )
            kept_true.append(true[keep])
            kept_guessed.append(guessed[keep])
    if not kept_true:
        raise ValueError("There is nothing to score: no node has a true label.")
    return kept_true, kept_guessed


def _examples(labels: Any) -> list[np.ndarray]:
    """Return an array per example. A flat list of labels is one example."""
    labels = np.asarray(labels) if hasattr(labels, "__array__") else list(labels)
    if len(labels) and np.ndim(labels[0]) == 0:
        return [np.asarray(labels)]
    return [np.asarray(example) for example in labels]


def _ignored(labels: np.ndarray, ignore_label: Any) -> np.ndarray:
    values = labels.ravel().tolist()
    void = {value for value in set(values) if is_void(value, ignore_label)}
    return np.fromiter((value in void for value in values), bool, len(values)).reshape(labels.shape)
