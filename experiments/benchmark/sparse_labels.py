"""`MultiLabelCRF` with many labels on sparse rows, beside one logistic regression for each label."""

import argparse
from collections.abc import Iterator
from functools import partial

from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

import dalcrf
from experiments.accuracy.sparse_labels import documents, figures
from experiments.benchmark.clock import Job, Row, measure, row, with_baseline

_CASES = (30, 2000, 0.1), (100, 500, 0.3)  # Labels, rows and λ.


def job(labels: int, rows: int, strength: float, peer: bool) -> Job:
    """Prepare a fit. It is scored on a fifth as many further rows, which is timed too."""
    X, y, held_out, truth = documents(labels, rows, rows // 5, related=True)
    if peer:
        model = OneVsRestClassifier(LogisticRegression(C=2 / strength))
    elif hasattr(dalcrf, "Shearer"):
        model = dalcrf.MultiLabelCRF(regularization=strength)
    else:  # On a complete graph, an older default of `Shannon` is the same model at this λ.
        model = dalcrf.MultiLabelCRF(regularization=strength / labels)

    def fit_and_score() -> str:
        probabilities = model.fit(X, y).predict_proba(held_out)
        return figures(truth, probabilities > 0.5, probabilities)

    return fit_and_score


def many_labels(options: argparse.Namespace) -> Iterator[Row]:
    """The note has each side's micro-F1 and log loss."""
    for labels, rows, strength in [(4, 100, 1.0)] if options.quick else _CASES:
        work = f"{labels} labels, {rows:,} rows, λ = {strength:g}"
        ours, against_baseline = with_baseline(work, partial(job, labels, rows, strength, False), options)
        theirs = measure(partial(job, labels, rows, strength, True), options.runs)
        yield row("scikit-learn", work, ours, theirs, f"{ours.result} and {theirs.result}")
        yield from against_baseline


PARTS = {"multilabel": many_labels}
