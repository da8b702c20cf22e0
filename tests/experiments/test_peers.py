import os
from pathlib import Path

import numpy as np
import pytest

from experiments.benchmark import svm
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
    model, loss = chain_likelihood.fit(*examples, len(classes), regularization=1.0)
    sentences, tags = (
        [*map(crfsuite.as_dicts, examples[0])],
        [own.astype(str).tolist() for own in examples[1]],
    )
    trained = crfsuite.train(sentences, tags, c2=0.5)
    assert trained.iterations[-1].objective == pytest.approx(loss, rel=1e-4)
    assert 0 < trained.iterations[0].seconds < trained.iterations[-1].seconds
    marginals = trained.answers(sentences, [*map(str, range(len(classes)))])[1]
    assert marginals == pytest.approx(
        np.concatenate(chain_likelihood.marginals(model, examples[0])), abs=0.01
    )


def test_pystruct_learns_labels_that_follow_from_the_features(python: str) -> None:
    x = np.random.default_rng(0).choice([-1.0, 1.0], size=(60, 3))
    passes = pystruct.passes(python, x[:40], x[:40] > 0, x[40:], C=0.1, first=5)
    fifth, sixth = next(passes), next(passes)
    assert fifth.predicted == (x[40:] > 0).tolist()
    assert 0 < fifth.cpu_seconds < sixth.cpu_seconds


@pytest.mark.parametrize("task", [svm.yeast, svm.snakes])
def test_pystruct_beats_chance_on_a_few_real_examples(task, python: str, data: Path) -> None:
    split = task(data, 10)
    assert split.accuracy(next(pystruct.passes(python, *split[:3], C=0.1, first=2)).predicted) > 0.6
