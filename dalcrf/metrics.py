"""Scores for predictions on many examples of different sizes.

Each metric takes two lists with a label array per example, of any shape and label type, and pools all
their nodes. A node is left out when its true label is `ignore_label`, None, NaN, pandas' NA or a negative
number.

Each has a scorer for scikit-learn, whose own scorers cannot read such lists:
`GridSearchCV(crf, grid, scoring=dalcrf.metrics.span_f1_scorer)`. A scorer leaves out the estimator's own
`ignore_label`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dalcrf._data.notices import warn
from dalcrf._estimators.labels import VOID, as_labels, distinct, voids, warn_if_misread

__all__ = [
    "mean_iou",
    "mean_iou_scorer",
    "span_f1",
    "span_f1_scorer",
    "token_accuracy",
    "token_accuracy_scorer",
]

_TAG = re.compile(r"O|([BIESLU])(?:-(.+))?")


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
    hits = Counter(true[true == guessed].tolist())
    totals = Counter(true.tolist()) + Counter(guessed.tolist())
    del totals[VOID]
    return float(np.mean([hits[label] / (total - hits[label]) for label, total in totals.items()]))


def span_f1(truth: Iterable[Any], predicted: Iterable[Any], *, ignore_label: Any = None) -> float:
    """Return the F1 score of spans whose type and both ends are right, by the rules of conlleval.

    Tags are "O", or B, I, E, S, L or U with an optional type, as in "B-NP". So BIO, IOB1, IOBES and BILOU
    all work. An "I-NP" that continues no span starts one. With no spans on either side the score is 0.

    Example:
        >>> span_f1([["B-PER", "I-PER", "O", "B-LOC"]], [["B-PER", "O", "O", "I-LOC"]])
        0.5
    """
    true, guessed = map(_spans, _labelled(truth, predicted, ignore_label))
    return 2 * len(true & guessed) / max(len(true) + len(guessed), 1)


def _score(metric: Callable[..., float], estimator: Any, examples: Any, labels: Any) -> float:
    final = estimator
    while hasattr(final, "steps") or hasattr(final, "best_estimator_"):  # A pipeline, or a search.
        final = final[-1] if hasattr(final, "steps") else final.best_estimator_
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
            text = tag.decode() if isinstance(tag, bytes) else "O" if tag == VOID else str(tag)
            if not (match := _TAG.fullmatch(text)):
                raise ValueError(f"span_f1 needs tags such as 'O', 'B-NP' and 'I-NP', but got {tag!r}.")
            prefix, span_type = match.groups()
            if not (previous in ("B", "I") and prefix in ("I", "E", "L") and span_type == previous_type):
                if previous:
                    spans.add((number, start, position, previous_type))
                start = position
            previous, previous_type = prefix, span_type
    return spans


def _labelled(truth: Any, predicted: Any, ignore_label: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Check the examples against each other, and keep the nodes that have a true label.

    A prediction that is no label becomes `VOID`, which is wrong and is no class.
    """
    truth, predicted = _examples(truth), _examples(predicted)
    if len(truth) != len(predicted):
        raise ValueError(f"truth has {len(truth)} examples, but predicted has {len(predicted)}.")
    warn_if_misread(truth, ignore_label)
    kept_true, kept_guessed = [], []
    for number, (true, guessed) in enumerate(zip(truth, predicted, strict=True)):
        if true.shape != guessed.shape:
            raise ValueError(
                f"Example {number} has true labels of shape {list(true.shape)}, "
                f"but predictions of shape {list(guessed.shape)}."
            )
        keep = ~voids(true, ignore_label)
        true, guessed = true[keep], guessed[keep]
        absent = voids(guessed, ignore_label)
        if not absent.all() and isinstance(true[0], str) != isinstance(guessed[absent.argmin()], str):
            raise TypeError(
                f"Example {number} has true labels such as {true[0]!r}, but predictions such as "
                f"{guessed[absent.argmin()]!r}: text never equals a number."
            )
        if keep.any():
            kept_true.append(true)
            kept_guessed.append(np.where(absent, VOID, guessed.astype(object)) if absent.any() else guessed)
    if not kept_true:
        raise ValueError("There is nothing to score: no node has a true label.")
    if any(map(_has_fractions, kept_guessed)) and not any(map(_has_fractions, kept_true)):
        warn("The predictions hold fractions, and the true labels none. Threshold probabilities first.")
    return kept_true, kept_guessed


def _has_fractions(labels: np.ndarray) -> bool:
    return any(isinstance(label, float) and label % 1 for label in distinct(labels)[0])


def _examples(labels: Any) -> list[np.ndarray]:
    """Return an array per example. A flat list of labels is one example."""
    labels = list(labels) if np.iterable(labels) and not hasattr(labels, "__array__") else as_labels(labels)
    if len(labels) and (isinstance(labels[0], str | bytes) or not _is_example(labels[0])):
        return [as_labels(labels)]
    return [as_labels(list(example) if isinstance(example, Iterator) else example) for example in labels]


def _is_example(entry: Any) -> bool:
    return np.iterable(entry) or np.ndim(entry) > 0  # A PIL image is an array, but cannot be iterated.
