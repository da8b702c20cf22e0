"""What comes before and after a model: reading files, saving, and scoring predictions."""

import pickle
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import dalcrf
from dalcrf import metrics
from experiments.benchmark.matrix.cells import Work
from experiments.benchmark.matrix.inputs import picture, sentences, strip
from experiments.benchmark.matrix.learning import tagger


@cache
def _folder() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def _written(name: str, lines: list[str]) -> Path:
    path = Path(_folder().name, name)
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def _conll(size: str) -> Path:
    lines = []
    for tokens, tags in zip(*sentences(size), strict=True):
        lines += [
            f"{token['word']} {token['previous']} {tag}" for token, tag in zip(tokens, tags, strict=True)
        ]
        lines.append("")
    return _written("tags.conll", lines)


def _uai(size: str) -> Path:
    given = strip(size)
    count, labels = given.nodes.shape
    scopes = [*np.arange(count)[:, None], *given.edges]
    tables = [*np.exp(given.nodes), *[np.exp(given.table).ravel()] * len(given.edges)]
    rows = [f"{len(row)} {' '.join(map(str, row))}" for row in scopes + tables]
    return _written("strip.uai", ["MARKOV", str(count), f"{labels} " * count, str(len(scopes)), *rows])


def _saved(size: str) -> tuple[Any, Path]:
    """Save a tagger, and pickle it beside that file."""
    estimator = tagger(size).estimator
    path = Path(_folder().name, "tagger.npz")
    dalcrf.save(estimator, path)
    path.with_suffix(".pickle").write_bytes(pickle.dumps(estimator))
    return estimator, path


def _tags(size: str) -> tuple[list, list]:
    """Return true tags, and the same with each sentence's last one wrong."""
    truth = sentences(size)[1]
    return truth, [[*tags[:-1], "O"] for tags in truth]


def _masks(size: str) -> tuple[list, list]:
    given = picture(size)
    return [given.labels] * 20, [given.probabilities.argmax(-1)] * 20


def _compare(metric: Any, labels: tuple[list, list]) -> Any:
    return metric(*labels)


def works() -> Iterator[Work]:
    yield Work("io.read_conll", _conll, dalcrf.io.read_conll, ("plain columns",))
    yield Work("io.read_uai", _uai, dalcrf.io.read_uai, ("plain numbers",))
    yield Work("io.read_factors", _uai, dalcrf.io.read_factors, ("plain numbers",))
    yield Work("save", _saved, lambda saved: dalcrf.save(*saved), ("pickle.dump",))
    yield Work("load", _saved, lambda saved: dalcrf.load(saved[1]), ("pickle.load",))
    for name, inputs, against in [
        ("token_accuracy tags", _tags, "plain accuracy of tags"),
        ("token_accuracy masks", _masks, "plain confusion matrix"),
        ("mean_iou", _masks, "plain confusion matrix"),
        ("span_f1", _tags, "seqeval"),
        ("span_report", _tags, "seqeval"),
    ]:
        yield Work(
            f"metrics.{name}", inputs, partial(_compare, getattr(metrics, name.split()[0])), (against,)
        )


def _columns(path: Path) -> list:
    blocks = path.read_text(encoding="utf-8").split("\n\n")
    return [[tuple(line.split()) for line in block.splitlines()] for block in blocks]


def _confusion(truth: list, predicted: list) -> np.ndarray:
    truth = np.concatenate(truth, None)
    return np.bincount(truth * (truth.max() + 1) + np.concatenate(predicted, None))


def _seqeval(truth: list, predicted: list) -> float:
    from seqeval.metrics import f1_score

    return f1_score(truth, predicted)


def yardsticks() -> Iterator[Work]:
    yield Work("plain columns", _conll, _columns)
    yield Work("plain numbers", _uai, lambda path: np.array(path.read_bytes().split()[1:], float))
    yield Work(
        "pickle.dump",
        _saved,
        lambda saved: saved[1].with_suffix(".pickle").write_bytes(pickle.dumps(saved[0])),
    )
    yield Work(
        "pickle.load", _saved, lambda saved: pickle.loads(saved[1].with_suffix(".pickle").read_bytes())
    )
    yield Work("plain accuracy of tags", _tags, lambda tags: np.equal(*map(np.concatenate, tags)).mean())
    yield Work("plain confusion matrix", _masks, partial(_compare, _confusion))
    yield Work("seqeval", _tags, partial(_compare, _seqeval))
