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

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from dalcrf._estimators.labels import (
    as_labels,
    index_labels,
    is_ignored,
    is_void,
    members,
    plain,
    positions,
    refuse_doubtful,
    refuse_negative_classes,
    sample_weights,
)
from dalcrf._estimators.spans import SpanTags

__all__ = [
    "mean_iou",
    "mean_iou_scorer",
    "span_f1",
    "span_f1_scorer",
    "span_report",
    "token_accuracy",
    "token_accuracy_scorer",
]

_FEW_NODES = 1000
_FEW_LABELS = 512  # This spans the marks -100 and 255.


class _Comparison:
    """The nodes that have a true label, of all examples end to end.

    Attributes:
        names: The labels.
        true: The place of each node's true label among the names.
        guessed: The place of its predicted label. A prediction that is no label is wrong and is no class,
            and its place is past the end.
        weight: Its sample weight.
        examples: The number of its example.
    """

    def __init__(self, truth: Any, predicted: Any, ignore_label: Any, classes: Any, weights: Any) -> None:
        """Check the examples against each other, and pool their nodes."""
        truth, flat = _examples(truth)
        predicted, _ = _examples(predicted)
        if len(truth) != len(predicted):
            raise ValueError(f"truth has {len(truth)} examples, but predicted has {len(predicted)}.")
        if not truth:
            raise ValueError("There is nothing to score: there are no examples.")
        for number, labels in enumerate(truth):
            if labels.shape != predicted[number].shape:
                raise ValueError(
                    f"Example {number} has true labels of shape {list(labels.shape)}, "
                    f"but predictions of shape {list(predicted[number].shape)}."
                )
        if weights is None:
            weights = [None] * len(truth)
        else:
            weights = sample_weights([weights] if flat else weights, [[labels.shape] for labels in truth])
        truth, predicted, weights = zip(*map(_merged, truth, predicted, weights), strict=True)
        weight = np.concatenate(weights, None, dtype=float)
        names, places, _ = index_labels(truth, predicted)
        names += set(members(names)).difference(names)
        true, guessed = np.concatenate(places, None, dtype=np.intp).reshape(2, -1)
        classes = set(map(plain, () if classes is None else classes))
        if not classes:
            refuse_negative_classes(_in_use(names, true), ignore_label)

        void = np.array(
            [(is_ignored if name in classes else is_void)(name, ignore_label) for name in names], bool
        )
        if void.any():
            guessed[void[guessed]] = len(names)
        kept = ~void[true] if void.any() else np.s_[:]
        self.names = names
        self.true = true = true[kept]
        self.guessed = guessed = guessed[kept]
        self.weight = weight[kept]
        self.examples = np.arange(len(truth), dtype=np.int32).repeat([labels.size for labels in truth])[kept]
        if not self.weight.any():
            raise ValueError("There is nothing to score: no node has both a true label and a weight.")
        # A set of candidates gives way to a member, which is the predicted label if that is one.
        place_of = positions(names)
        for place, name in enumerate(names):
            if isinstance(name, frozenset):
                candidates = [place_of[member] for member in members([name])]
                at = true == place
                true[at] = np.where(np.isin(guessed[at], candidates), guessed[at], candidates[0])
        _refuse_mismatch(_in_use(names, true), _in_use(names, guessed), ignore_label, classes)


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
    nodes = _Comparison(truth, predicted, ignore_label, classes, sample_weight)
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
    nodes = _Comparison(truth, predicted, ignore_label, classes, sample_weight)
    count = len(nodes.names)
    hits = np.bincount(nodes.true, nodes.weight * (nodes.true == nodes.guessed), count)
    totals = (np.bincount(places, nodes.weight, count)[:count] for places in (nodes.true, nodes.guessed))
    unions = sum(totals) - hits
    return float(np.mean(hits[unions > 0] / unions[unions > 0]))


def span_f1(
    truth: Iterable[Any],
    predicted: Iterable[Any],
    *,
    strict: bool = False,
    ignore_label: Any = None,
    classes: Any = None,
    sample_weight: Any = None,
) -> float:
    """Return the F1 score of spans whose type and both ends are right, by the rules of conlleval.

    Tags are "O", or B, I, M, E, S, L or U with an optional type, as in "B-NP". So BIO, IOB1, IOBES, BILOU and
    BMES all work. An "I-NP" that continues no span starts one. With no spans on either side the score is 0.
    A span weighs the mean of its tokens' weights.

    Args:
        strict: Whether to leave out the spans that are ill-formed, on both sides, as seqeval's strict mode
            does. A span must then start with B, S or U. If the true tags mark ends, it must also end with E,
            L, S or U. True tags that mark no starts, as in IOB1, are refused.

    Example:
        >>> truth, predicted = [["B-PER", "I-PER", "O", "B-LOC"]], [["B-PER", "O", "O", "I-LOC"]]
        >>> span_f1(truth, predicted), span_f1(truth, predicted, strict=True)
        (0.5, 0.0)
    """
    nodes = _Comparison(truth, predicted, ignore_label, classes, sample_weight)
    return _report(nodes, strict)["micro"]["f1"]


def span_report(
    truth: Iterable[Any],
    predicted: Iterable[Any],
    *,
    strict: bool = False,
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
    nodes = _Comparison(truth, predicted, ignore_label, classes, sample_weight)
    return _report(nodes, strict, int if sample_weight is None else float)


def _examples(labels: Any) -> tuple[list[np.ndarray], bool]:
    """Return an array per example, and whether the labels were a flat list, which is one example."""
    labels = list(labels) if np.iterable(labels) and not hasattr(labels, "__array__") else as_labels(labels)
    flat = len(labels) > 0 and _is_label(labels[0])
    return [*map(as_labels, [labels] if flat else labels)], flat


def _merged(true: np.ndarray, guessed: np.ndarray, weight: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """Make one node of all a mask's pixels that have the same two labels. Integers mark no spans to lose."""
    if true.size > _FEW_NODES and true.dtype.kind in "iu" and guessed.dtype.kind in "iu":
        low = int(min(true.min(), guessed.min(), 0))
        width = int(max(true.max(), guessed.max())) - low + 1
        if width <= _FEW_LABELS:
            pairs = (true.astype(np.intp) * width + guessed.astype(np.intp) - low * (width + 1)).ravel()
            counts = np.bincount(pairs)
            totals = counts if weight is None else np.bincount(pairs, weight.ravel())
            rows, columns = np.divmod(np.flatnonzero(counts), width)
            return rows + low, columns + low, totals[counts > 0]
    return true, guessed, np.ones(true.size) if weight is None else weight


def _is_label(entry: Any) -> bool:
    """Tell a node's label from an example's labels. A PIL image has axes, but cannot be iterated."""
    return isinstance(entry, str | bytes | set | frozenset) or not (np.iterable(entry) or np.ndim(entry))


def _in_use(names: list[Any], places: np.ndarray) -> list[Any]:
    """List the names at these places, each once."""
    used = np.zeros(len(names) + 1, bool)
    used[places] = True
    return [*itertools.compress(names, used)]


def _refuse_mismatch(true: list[Any], guessed: list[Any], ignore_label: Any, classes: set[Any]) -> None:
    """Refuse predictions of another kind than the true labels, and labels that could be read two ways."""

    def kinds(labels: list[Any]) -> set[Any]:
        return {type(label) if isinstance(label, str | bytes) else None for label in labels}

    def fractions(labels: list[Any]) -> set[float]:
        return {label for label in labels if isinstance(label, float) and label % 1}

    if guessed and not kinds(true) & kinds(guessed):
        raise TypeError(
            f"The true labels are such as {true[0]!r}, but the predictions such as {guessed[0]!r}: text "
            "never equals a number, or bytes."
        )
    unlisted = fractions(guessed) - classes
    if unlisted and not fractions(true):
        raise ValueError(
            f"The predictions hold fractions such as {min(unlisted)}, and the true labels none. If they are "
            "probabilities, threshold them. If they are classes, list all the classes in classes=."
        )
    refuse_doubtful(true + guessed, ignore_label, classes)


def _report(nodes: _Comparison, strict: bool, support_type: type = float) -> dict[str, dict[str, float]]:
    """Find the spans by the rules of conlleval, and return the figures of `span_report`."""
    used = set(_in_use(nodes.names, np.append(nodes.true, nodes.guessed)))
    # The last tag stands for a missing prediction.
    tags = SpanTags([name if name in used else "O" for name in nodes.names] + ["O"])
    types = tags.names
    follows = np.diff(nodes.examples, prepend=-1) == 0
    may_start = may_end = ~tags.among("O")
    if strict:
        _require_marked_starts(tags, nodes.true, follows)
        may_start = tags.among("BSU")
        if tags.among("ELSU")[nodes.true].any():
            may_end = tags.among("ELSU")
    totals = np.append(0, nodes.weight.cumsum())

    def spans(codes: np.ndarray) -> np.ndarray:
        """Give the first node of each span the number end · types + type, and every other node 0."""
        first, last = tags.spans(codes, follows)
        well_formed = may_start[codes[first]] & may_end[codes[last]]
        numbers = np.zeros(len(codes), int)
        numbers[first] = well_formed * ((last + 1) * len(types) + tags.types[codes[last]])
        return numbers

    def weight_by_type(numbers: np.ndarray) -> np.ndarray:
        starts = np.flatnonzero(numbers)
        ends, span_types = np.divmod(numbers[starts], len(types))
        return np.bincount(span_types, (totals[ends] - totals[starts]) / (ends - starts), len(types))

    def figures(right: float, true: float, guessed: float) -> dict[str, float]:
        divisors = {"precision": guessed, "recall": true, "f1": (true + guessed) / 2}
        ratios = {name: right / total if total else 0.0 for name, total in divisors.items()}
        return ratios | {"support": support_type(true)}

    true = spans(nodes.true)
    guessed = spans(nodes.guessed)
    right = true * (true == guessed)
    counts = np.transpose([*map(weight_by_type, (right, true, guessed))])
    report = {str(name): figures(*row) for name, row in zip(types, counts.tolist(), strict=True) if any(row)}
    micro = figures(*counts.sum(0).tolist())
    macro = {name: sum(row[name] for row in report.values()) / max(len(report), 1) for name in micro}
    return report | {"micro": micro, "macro": macro | {"support": micro["support"]}}


def _require_marked_starts(tags: SpanTags, codes: np.ndarray, follows: np.ndarray) -> None:
    """Refuse true tags whose spans all start unmarked, but for those that touch another of their type."""
    types = tags.types[codes]
    apart = ~tags.among("O")[codes] & ~(follows & (types == np.roll(types, 1)))
    if apart.any() and not tags.among("BSU")[codes[apart]].any():
        raise ValueError(
            "strict=True counts only spans that start with B, S or U, but the true tags start them "
            "otherwise, as IOB1 does. Leave out strict, or convert the tags to BIO."
        )


def _score(metric: Callable[..., float], estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Score an estimator. Pickled searches name this function, so it stays here."""
    final = estimator
    while hasattr(final, "steps") or hasattr(final, "best_estimator_"):  # A pipeline, or a search.
        final = final[-1] if hasattr(final, "steps") else final.best_estimator_
    return metric(
        y,
        estimator.predict(X),
        ignore_label=getattr(final, "ignore_label", None),
        classes=getattr(final, "classes_", None),
        sample_weight=sample_weight,
    )


def _request_sample_weight() -> Any:
    """Ask for the weights under metadata routing. Pickled searches name this function too."""
    from sklearn.metrics import accuracy_score, make_scorer

    return make_scorer(accuracy_score).set_score_request(sample_weight=True).get_metadata_routing()


def _scorer(metric: Callable[..., float]) -> Callable[..., float]:
    scorer = partial(_score, metric)
    # A search with several scorers and sample_weight calls this on each. Unlike a lambda, it can be pickled.
    vars(scorer).update(
        _accept_sample_weight=partial(bool, True), get_metadata_routing=_request_sample_weight
    )
    return scorer


token_accuracy_scorer = _scorer(token_accuracy)
"""`token_accuracy`, for `scoring=`."""
mean_iou_scorer = _scorer(mean_iou)
"""`mean_iou`, for `scoring=`."""
span_f1_scorer = _scorer(span_f1)
"""`span_f1`, for `scoring=`."""
