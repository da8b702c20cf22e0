"""`MultiLabelCRF` at its defaults on sparse rows, beside one logistic regression for each label."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss
from sklearn.multiclass import OneVsRestClassifier

import dalcrf
from experiments.common import cli

LABELS = (6, 12, 13, 30, 100)


def documents(labels: int, train: int, test: int, *, related: bool) -> tuple[Any, ...]:
    """Draw documents of 100 words from 1,000, as tf-idf rows. Each topic has its own frequencies of words.

    A document has about three topics. `related` ones are those of one of as many themes as there are labels,
    each kept with a chance of 0.9. Otherwise they are drawn independently.
    """
    rng, count = np.random.default_rng(0), train + test
    y = rng.random((count, labels)) < 3 / labels
    if related:
        themes = rng.random((labels, labels)).argsort(1) < 3
        y = themes[rng.integers(labels, size=count)] & (rng.random(y.shape) < 0.9)
    frequencies = y @ rng.random((labels, 1000)) + 1e-3
    counts = scipy.sparse.csr_array(rng.multinomial(100, frequencies / frequencies.sum(1, keepdims=True)))
    X = TfidfTransformer().fit(counts[:train]).transform(counts).astype(np.float32)
    return X[:train], y[:train], X[train:], y[train:]


def figures(truth: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray) -> str:
    """Give the micro-F1, and the log loss of a label."""
    f1 = f1_score(truth, predicted, average="micro")
    return f"{f1:.3f}, {log_loss(truth.ravel(), probabilities.ravel()):.4f}"


def compare(labels: int, train: int = 2000, test: int = 1000, *, related: bool = False) -> dict[str, Any]:
    """A label has two columns of weights, so λ = 1 with no edges is C = 2. The peer's default is C = 1."""
    X, y, held_out, truth = documents(labels, train, test, related=related)
    began = time.perf_counter()
    crf = dalcrf.MultiLabelCRF().fit(X, y)
    row = {
        "related": related,
        "labels": labels,
        "entropy": type(crf.entropy_).__name__,
        "s to fit": time.perf_counter() - began,
    }
    probabilities = crf.predict_proba(held_out)
    row["default"] = figures(truth, crf.predict(held_out), probabilities)
    row["marginal"] = figures(truth, probabilities > 0.5, probabilities)
    for strength in (1, 2):
        peer = OneVsRestClassifier(LogisticRegression(C=strength)).fit(X, y)
        row[f"C = {strength}"] = figures(truth, peer.predict(held_out), peer.predict_proba(held_out))
    return row


def rows(quick: bool) -> Iterator[dict[str, Any]]:
    for related, labels in itertools.product((True, False), LABELS[: 1 if quick else None]):
        yield compare(labels, *(100, 50) * quick, related=related)


if __name__ == "__main__":
    cli.print_table(rows(cli.parser(__doc__).parse_args().quick))
