"""True labels beside predicted ones, as the metrics read them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dalcrf._estimators.labels import (
    VOID,
    Labels,
    as_labels,
    is_ignored,
    is_void,
    members,
    plain,
    refuse_doubtful,
    refuse_negative_classes,
)
from dalcrf._estimators.targets import as_weights


class Comparison(NamedTuple):
    """The nodes that have a true label, of all examples end to end.

    Attributes:
        names: The labels, in which `true` and `guessed` are places.
        guessed: It is `VOID` for a prediction that is no label, which is wrong and is no class.
        examples: The number of each node's example.
    """

    names: list[Any]
    true: np.ndarray
    guessed: np.ndarray
    weight: np.ndarray
    examples: np.ndarray


def compare(truth: Any, predicted: Any, ignore_label: Any, classes: Any, sample_weight: Any) -> Comparison:
    """Check the examples against each other, and pool their nodes."""
    truth, flat = _examples(truth)
    predicted, _ = _examples(predicted)
    if len(truth) != len(predicted):
        raise ValueError(f"truth has {len(truth)} examples, but predicted has {len(predicted)}.")
    for number, (true, guessed) in enumerate(zip(truth, predicted, strict=True)):
        if true.shape != guessed.shape:
            raise ValueError(
                f"Example {number} has true labels of shape {list(true.shape)}, "
                f"but predictions of shape {list(guessed.shape)}."
            )
    classes = set() if classes is None else {plain(label) for label in classes}

    def counts(label: Any) -> bool:
        return not (is_ignored if label in classes else is_void)(label, ignore_label)

    values, places, _ = Labels.of([*truth, *predicted])
    true, guessed = np.concatenate([np.zeros(0, np.int32), *(own.ravel() for own in places)]).reshape(2, -1)
    if not classes:
        refuse_negative_classes(_in_use(values, true), ignore_label)
    valid = np.array([*map(counts, values)], bool)
    kept = valid[true]
    weight = _weights([sample_weight] if flat and sample_weight is not None else sample_weight, truth)
    if not weight[kept].any():
        raise ValueError("There is nothing to score: no node has both a true label and a weight.")
    true = true[kept]
    guessed = np.where(valid[guessed], guessed, VOID)[kept]
    values = _choose_candidates(values, true, guessed)
    _refuse_mismatch(_in_use(values, true), _in_use(values, guessed), ignore_label, classes)
    examples = np.arange(len(truth), dtype=np.int32).repeat([own.size for own in truth])
    return Comparison(values, true, guessed, weight[kept], examples[kept])


def _in_use(values: list[Any], places: np.ndarray) -> list[Any]:
    return [values[place] for place in np.flatnonzero(np.bincount(places[places >= 0]))]


def _choose_candidates(values: list[Any], true: np.ndarray, guessed: np.ndarray) -> list[Any]:
    """Put a member in the place of each set in `true`, the predicted one if it is one. Return all values."""
    values = values.copy()
    for place in [place for place, label in enumerate(values) if isinstance(label, frozenset)]:
        names = members(values[place])
        values += set(names).difference(values)
        own = [*map({label: place for place, label in enumerate(values)}.__getitem__, names)]
        at = true == place
        true[at] = np.where(np.isin(guessed[at], own), guessed[at], own[0])
    return values


def _refuse_mismatch(true: list[Any], guessed: list[Any], ignore_label: Any, classes: set[Any]) -> None:
    def fractions(labels: list[Any]) -> list[float]:
        return [label for label in labels if isinstance(label, float) and label % 1]

    kinds = [
        {type(label) if isinstance(label, str | bytes) else None for label in own} for own in (true, guessed)
    ]
    if guessed and kinds[0].isdisjoint(kinds[1]):
        raise TypeError(
            f"The true labels are such as {true[0]!r}, but the predictions such as {guessed[0]!r}: text "
            "never equals a number, or bytes."
        )
    if (odd := set(fractions(guessed)) - classes) and not fractions(true):
        raise ValueError(
            f"The predictions hold fractions such as {min(odd)}, and the true labels none. If they are "
            "probabilities, threshold them. If they are classes, list all the classes in classes=."
        )
    refuse_doubtful([*true, *guessed], ignore_label, classes)


def _weights(sample_weight: Any, truth: list[np.ndarray]) -> np.ndarray:
    if sample_weight is None:
        return np.ones(sum(own.size for own in truth))
    if not np.iterable(sample_weight) or len(given := list(sample_weight)) != len(truth):
        raise ValueError(f"sample_weight must be a list with an entry for each of {len(truth)} examples.")
    weights = [as_weights(own, number) for number, own in enumerate(given)]
    for number, (weight, labels) in enumerate(zip(weights, truth, strict=True)):
        if weight.shape not in ((), labels.shape):
            raise ValueError(
                f"sample_weight[{number}] has shape {list(weight.shape)}, but that example needs one number "
                f"or {list(labels.shape)}."
            )
    spread = (
        np.broadcast_to(weight, labels.shape).ravel() for weight, labels in zip(weights, truth, strict=True)
    )
    return np.concatenate([np.zeros(0), *spread])


def _examples(labels: Any) -> tuple[list[np.ndarray], bool]:
    """Return an array per example, and whether the labels were a flat list, which is one example."""
    labels = list(labels) if np.iterable(labels) and not hasattr(labels, "__array__") else as_labels(labels)
    if len(labels) and not _is_example(labels[0]):
        return [as_labels(labels)], True
    return [as_labels(list(own) if isinstance(own, Iterator) else own) for own in labels], False


def _is_example(entry: Any) -> bool:
    if isinstance(entry, str | bytes | set | frozenset):
        return False
    return np.iterable(entry) or np.ndim(entry) > 0  # A PIL image is an array, but cannot be iterated.
