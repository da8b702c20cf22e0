"""`MultiLabelCRF` at its defaults on sparse rows, beside one logistic regression for each label."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.datasets import make_multilabel_classification
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss
from sklearn.multiclass import OneVsRestClassifier

import dalcrf
from experiments.common import cli

LABELS = (6, 11, 12, 13, 30, 100)


def documents(labels: int, train: int, test: int) -> tuple[Any, ...]:
    """Draw scikit-learn's documents, of 100 words from 1,000 and about 3 topics, as tf-idf rows."""
    counts, y = make_multilabel_classification(
        train + test,
        1000,
        n_classes=labels,
        n_labels=3,
        length=100,
        allow_unlabeled=False,
        sparse=True,
        random_state=0,
    )
    X = TfidfTransformer().fit(counts[:train]).transform(counts).astype(np.float32)
    return X[:train], y[:train], X[train:], y[train:]


def figures(truth: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray) -> str:
    """Give the micro-F1, and the log loss of a label."""
    f1 = f1_score(truth, predicted, average="micro")
    return f"{f1:.3f}, {log_loss(truth.ravel(), probabilities.ravel()):.4f}"


def compare(labels: int, train: int = 2000, test: int = 1000) -> dict[str, Any]:
    """A label has two columns of weights, so λ = 1 with no edges is C = 2. The peer's default is C = 1."""
    X, y, held_out, truth = documents(labels, train, test)
    began = time.perf_counter()
    crf = dalcrf.MultiLabelCRF().fit(X, y)
    row = {"labels": labels, "entropy": type(crf.entropy_).__name__, "s to fit": time.perf_counter() - began}
    probabilities = crf.predict_proba(held_out)
    row["default"] = figures(truth, crf.predict(held_out), probabilities)
    row["marginal"] = figures(truth, probabilities > 0.5, probabilities)
    for strength in (1, 2):
        peer = OneVsRestClassifier(LogisticRegression(C=strength)).fit(X, y)
        row[f"C = {strength}"] = figures(truth, peer.predict(held_out), peer.predict_proba(held_out))
    return row


def rows(quick: bool) -> Iterator[dict[str, Any]]:
    for labels in LABELS[: 1 if quick else None]:
        yield compare(labels, 100, 50) if quick else compare(labels)


if __name__ == "__main__":
    cli.print_table(rows(cli.parser(__doc__).parse_args().quick))
