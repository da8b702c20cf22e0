"""Saving and loading models and estimators."""

import os
from typing import Any

import numpy as np

from dalcrf._api.results import FitResult
from dalcrf._data.shapes import public
from dalcrf._method.model import Model
from dalcrf._runtime.archive import damage_reported, read_archive, write_archive
from dalcrf._storage.serialise import pack, unpack


@public()
def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a `Model`, or a fitted `CRFClassifier` or `MultiLabelCRF`, to exactly `path`.

    The file is one npz with a versioned JSON header and no pickle. It is written atomically: after a crash,
    `path` holds the earlier file or the whole new one, and it keeps its mode. An estimator is saved whole,
    with its parameters, classes, vocabulary and certificate. A sparse model is compressed.

    Raises:
        TypeError: If it holds an instance of a class of yours, such as an entropy or an enum of labels.
            Restoring that would mean running code that a file names.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(Model([[[1.0, -1.0]]], [[[[1.0, 0.0], [0.0, 1.0]]]]), f"{folder}/model.npz")
        ...     load(f"{folder}/model.npz").node_weights.tolist()
        [[[1.0, -1.0]]]
    """
    if isinstance(model, FitResult):
        raise TypeError("save takes a model, not the whole result of a fit. Pass its .model.")
    if isinstance(model, str | os.PathLike):
        raise TypeError("save takes the model first, and then the path.")
    if not isinstance(getattr(model, "model_", model), Model):
        raise TypeError(
            "save takes a dalcrf.Model, or a CRFClassifier or MultiLabelCRF that has been fitted, "
            f"but got this {type(model).__name__}."
        )
    arrays: dict[str, Any] = {}
    # Other weights would shrink by a tenth, and take many times as long to write and to read.
    weights = np.asarray(getattr(model, "model_", model).node_weights)
    sparse = int(np.count_nonzero(weights)) < 0.75 * weights.size
    write_archive(path, {"model": pack(model, arrays)}, arrays, compress=sparse)


@public()
def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote, in this release or an earlier one. Nothing in the file is imported or run.

    Raises:
        ValueError: If the file is cut off, damaged, not a saved model, or in a newer format.
        MemoryError: If its arrays would not fit.
    """
    header, arrays = read_archive(path)
    if "model" not in header:
        raise ValueError(
            f"{path} holds no saved model. If it is a checkpoint, pass it to fit as checkpoint=."
        )
    with damage_reported(f"{path} is damaged, or a newer dalcrf wrote it"):
        model = unpack(header["model"], arrays)
        if not isinstance(getattr(model, "model_", model), Model):
            raise ValueError("it holds no weights")
    return model
