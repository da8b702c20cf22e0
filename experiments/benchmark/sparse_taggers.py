"""Taggers with `l1`, beside sklearn-crfsuite at c1 = c2 = 0.1. Both start from feature dicts."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.model_selection import KFold

import dalcrf
from dalcrf.metrics import span_f1
from experiments.benchmark.clock import Row, figure, in_new_process, peak_bytes, repeated, row
from experiments.benchmark.defaults import chunked, crfsuite_until
from experiments.common import data, features

_OURS = {"l1": 0.1, "regularization": 0.2, "fit_intercept": False}


def same_objective(options: argparse.Namespace) -> Iterator[Row]:
    """Train both until they are within 1e-3 of the optimum. CRFsuite's reading of the dicts is not timed."""
    words = [data.wnut17(options.data, split) for split in ("train", "test")]
    limit = 30 if options.quick else None
    tasks = {
        "WNUT-17": [([*map(features.entities, own[:limit])], tags[:limit]) for own, tags in words],
        "CoNLL-2000": [chunked(options, split, None) for split in ("train", "test")],
    }
    for name, (train, (test, truth)) in tasks.items():
        crf, ours = repeated(partial(dalcrf.CRFClassifier(**_OURS).fit, *train), options.runs)
        trained, theirs = crfsuite_until(crf.certificate_.dual / (1 - 1e-3), *train, 1, c1=0.1, c2=0.1)
        tags, weights = trained.tags(test), len(crf.state_features_) + len(crf.transition_features_)
        note = (
            f"span F1 {span_f1(truth, crf.predict(test)):.4f} and {span_f1(truth, tags):.4f}; "
            f"{weights:,} and {trained.weights():,} weights"
        )
        yield row("CRFsuite", name, ours, theirs, note)


def usual_recipe(options: argparse.Namespace) -> Iterator[Row]:
    """CRFsuite keeps its defaults, and so weights for seen pairs alone, and stops after 100 iterations."""
    from sklearn_crfsuite import CRF

    test, truth = chunked(options, "test", None)
    for limit in (2000, None):
        train = chunked(options, "train", limit)
        peer, theirs = repeated(partial(CRF(c1=0.1, c2=0.1, max_iterations=100).fit, *train), options.runs)
        if limit:  # The loosest tolerance that is as accurate on 500 sentences that neither has seen.
            held, tags = (own[-500:] for own in chunked(options, "train", None))
            loose = next(
                own
                for own in (0.5, 0.3, 0.1, 0.03, 1e-3)
                if own == 1e-3
                or span_f1(tags, dalcrf.CRFClassifier(**_OURS, tolerance=own).fit(*train).predict(held))
                >= span_f1(tags, peer.predict(held))
            )
        for tolerance in (1e-3, loose):
            crf, ours = repeated(
                partial(dalcrf.CRFClassifier(**_OURS, tolerance=tolerance).fit, *train), options.runs
            )
            with tempfile.TemporaryDirectory() as folder:
                dalcrf.save(crf, path := Path(folder, "tagger.npz"))
                sizes = path.stat().st_size / 1e6, os.path.getsize(peer.modelfile.name) / 1e6
            scores = (span_f1(truth, own.predict(test)) for own in (crf, peer))
            note = "span F1 {:.4f} and {:.4f}; files of {:.2f} and {:.2f} MB".format(*scores, *sizes)
            yield row(
                "sklearn-crfsuite",
                f"{len(train[0]):,} sentences, tolerance {tolerance:g}",
                ours,
                theirs,
                note,
            )

    sentences, tags = (np.fromiter(own, object) for own in chunked(options, "train", 150))

    def search(make: Any) -> list[float]:
        return [
            span_f1(tags[held], make(c).fit(sentences[kept], tags[kept]).predict(sentences[held]))
            for c in (0.03, 0.1, 0.3)
            for kept, held in KFold(3).split(sentences)
        ]

    makers = (
        lambda c: dalcrf.CRFClassifier(l1=c, regularization=2 * c, fit_intercept=False),
        lambda c: CRF(
            c1=c, c2=c, max_iterations=100, all_possible_states=True, all_possible_transitions=True
        ),
    )
    (own, ours), (other, theirs) = (repeated(partial(search, make), options.runs) for make in makers)
    note = f"mean span F1 {np.mean(own):.3f} and {np.mean(other):.3f}"
    yield row("sklearn-crfsuite", "3 settings and 3 folds on 150 sentences", ours, theirs, note)


def _wide_fit(width: int) -> int:
    rng, tokens = np.random.default_rng(0), width // 10
    columns = rng.permutation(width).astype(np.int32)
    rows = scipy.sparse.csr_array((np.ones(width, np.float32), columns, np.arange(0, width + 1, 10)))
    edges = dalcrf.chain_edges(tokens)[np.arange(1, tokens) % 20 > 0]
    dalcrf.fit(
        dalcrf.Graph(rows, edges),
        rng.integers(50, size=tokens),
        entropy=dalcrf.Exact(),
        l1=0.1,
        tolerance=0.1,
    )
    return peak_bytes()


def memory(options: argparse.Namespace) -> Iterator[Row]:
    """Fit chains in which every feature occurs."""
    width = 10_000 if options.quick else 1_000_000
    yield figure("", f"{width:,} features and 50 labels", f"{in_new_process(_wide_fit, width) / 1e9:.2f} GB")


PARTS = {"l1": same_objective, "recipe": usual_recipe, "wide": memory}
