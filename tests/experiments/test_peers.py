import os
from pathlib import Path

import numpy as np
import pytest

from experiments.common.data import ocr_split
from experiments.common.features import with_bias
from experiments.exactness import chain_likelihood
from experiments.peers import pystruct


@pytest.fixture
def crfsuite():
    pytest.importorskip("pycrfsuite")
    from experiments.peers import crfsuite

    return crfsuite


@pytest.fixture
def python() -> str:
    return os.environ.get("PYSTRUCT_PYTHON") or pytest.skip("Set PYSTRUCT_PYTHON to a Python with pystruct.")


def test_crfsuite_reaches_the_exact_likelihood(crfsuite, data: Path) -> None:
    (words, labels), _ = ocr_split(data, "small")
    classes = np.unique(np.concatenate(labels[:40]))
    examples = [with_bias(word) for word in words[:40]], [classes.searchsorted(y) for y in labels[:40]]
    _, loss = chain_likelihood.fit(*examples, len(classes), regularization=1.0)
    outcome = crfsuite.ocr(data, "small", c2=0.5, limit=40)
    assert outcome.metrics["loss"] == pytest.approx(loss, rel=1e-4)
    assert outcome.seconds > 0


def test_crfsuite_learns_to_chunk(crfsuite, data: Path) -> None:
    metrics = crfsuite.conll2000(data, limit=100).metrics
    assert 0.7 < metrics["f1"] < metrics["accuracy"]


def test_pystruct_learns_labels_that_follow_from_the_features(python: str) -> None:
    x = np.random.default_rng(0).choice([-1.0, 1.0], size=(60, 3))
    arrays = {"train_x": x[:40], "train_y": x[:40] > 0, "test_x": x[40:], "test_y": x[40:] > 0}
    assert pystruct.run(python, "multilabel", arrays, passes=5).metrics == {"accuracy": 1, "exact_match": 1}


@pytest.mark.parametrize("task", [pystruct.yeast, pystruct.snakes])
def test_pystruct_beats_chance_on_a_few_real_examples(task, python: str, data: Path) -> None:
    assert task(python, data, passes=2, limit=10).metrics["accuracy"] > 0.6
