"""Tagging CoNLL-2000 with a trained model, beside sklearn-crfsuite. Both read the same feature dicts."""

import argparse
import compileall
import copy
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import joblib

import dalcrf
from dalcrf.metrics import span_f1
from experiments.benchmark.clock import Job, Row, Timing, row, timed
from experiments.common import data, features

_OURS = "import dalcrf, json, sys; dalcrf.load(sys.argv[1]).predict([json.loads(sys.argv[2])])"
_THEIRS = "import joblib, json, sys; joblib.load(sys.argv[1]).predict_single(json.loads(sys.argv[2]))"


def tagging(options: argparse.Namespace) -> Iterator[Row]:
    """Time one sentence at a time, the whole test set, and a new process that tags one sentence."""
    from sklearn_crfsuite import CRF

    limit = 100 if options.quick else None
    (train, tags), (test, truth) = (
        ([features.chunking(sentence) for sentence in sentences[:limit]], labels[:limit])
        for sentences, labels in (data.conll2000(options.data, split) for split in ("train", "test"))
    )
    # The time to tag depends on a model's size, and hardly on how well it was fitted. CRFsuite keeps its
    # default of weights for the seen pairs of feature and tag alone, which is its quickest.
    ours = dalcrf.CRFClassifier(entropy=dalcrf.TreeReweighted(), regularization=2, fit_intercept=False)
    ours.set_params(tolerance=0.3).fit(train, tags)
    theirs = CRF(c2=1, max_iterations=20, all_possible_transitions=True).fit(train, tags)
    del train, tags

    def compare(
        work: str, jobs: tuple[Job, Job], scale: float = 1, note: str = "", against: str = "sklearn-crfsuite"
    ) -> Row:
        turns = [[timed(job)[1] for job in jobs] for _ in range(options.runs)]
        own, other = (Timing(times).scaled(scale) for times in zip(*turns, strict=True))
        return row(against, work, own, other, note)

    def one_by_one(tag: Job) -> None:
        for sentence in test:
            tag(sentence)

    scores = (f"{100 * span_f1(truth, tagger.predict(test)):.1f}" for tagger in (ours, theirs))
    yield compare(
        "tag one sentence, in ms",
        (lambda: one_by_one(lambda own: ours.predict([own])), lambda: one_by_one(theirs.predict_single)),
        1e3 / len(test),
        "span F1 of these short fits: {} and {}".format(*scores),
    )
    yield compare(
        f"tag {len(test):,} sentences",
        (lambda: len(ours.predict(test)), lambda: len(theirs.predict(test))),
    )
    yield compare(
        "one sentence's marginals, in ms",
        (
            lambda: one_by_one(lambda own: ours.predict_proba([own])),
            lambda: one_by_one(theirs.predict_marginals_single),
        ),
        1e3 / len(test),
    )
    constrained = copy.copy(ours).set_params(constraints="BIO")
    yield compare(
        f"the marginals of {len(test):,} sentences, with constraints=BIO",
        (lambda: len(constrained.predict_proba(test)), lambda: len(ours.predict_proba(test))),
        against="no constraints",
    )
    for tagger in ours, constrained:
        yield compare(
            f"the spans of {len(test):,} sentences, with constraints={tagger.constraints}",
            (
                lambda crf=tagger: len(crf.predict_spans(test)),
                lambda crf=tagger: len(crf.predict_proba(test)),
            ),
            against="predict_proba",
        )
    compileall.compile_dir(Path(dalcrf.__file__).parent, quiet=1)  # As pip does, and did for the peer.
    with tempfile.TemporaryDirectory() as folder:
        dalcrf.save(ours, Path(folder, "ours"))
        joblib.dump(theirs, Path(folder, "theirs"))

        def start(program: str, name: str) -> Job:
            command = [sys.executable, "-c", program, Path(folder, name), json.dumps(test[0])]
            environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
            return lambda: subprocess.check_call(command, cwd=Path(__file__).parents[2], env=environment)

        yield compare(
            "start Python, load, tag a sentence",
            (start(_OURS, "ours"), start(_THEIRS, "theirs")),
            note=f"ml-dtypes {importlib.metadata.version('ml-dtypes')}",
        )


PARTS = {"tagging": tagging}
