"""Saving and loading models and estimators, as JSON and plain arrays.

None, booleans, numbers and text stand for themselves. Any other value becomes {kind: content}. The kinds
are a closed list, and part of the file format: add to them, but never rename one or its fields.
"""

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from dalcrf._api.results import FitResult
from dalcrf._data.pytree import public
from dalcrf._method.entropy import Entropy
from dalcrf._method.model import Model
from dalcrf._runtime.archive import damage_reported, read_archive, write_archive
from dalcrf._runtime.driver import Status
from dalcrf._storage.pickles import public_object
from dalcrf._storage.text import FilePath

_COLLECTIONS: dict = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_RECORDS = (
    "Model",
    "Certificate",
    "Bethe",
    "Entropy",
    "Exact",
    "Gini",
    "QuadraticTRW",
    "Shannon",
    "Shearer",
    "TreeReweighted",
)
_ESTIMATORS = ("CRFClassifier", "MultiLabelCRF")  # These load scikit-learn, so they are looked up on use.


@public()
def save(model: Any, path: FilePath) -> None:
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
    learned = getattr(model, "model_", model)
    if not isinstance(learned, Model):
        raise TypeError(
            "save takes a dalcrf.Model, or a CRFClassifier or MultiLabelCRF that has been fitted, "
            f"but got this {type(model).__name__}."
        )
    arrays: dict = {}
    # Other weights would shrink by a tenth, and take many times as long to write and to read.
    weights = np.asarray(learned.node_weights)
    sparse = int(np.count_nonzero(weights)) < 0.75 * weights.size
    write_archive(path, {"model": _pack(model, arrays)}, arrays, compress=sparse)


@public()
def load(path: FilePath) -> Any:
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
        model = _unpack(header["model"], arrays)
        if not isinstance(getattr(model, "model_", model), Model):
            raise ValueError("it holds no weights")
    return model


def _pack(value: Any, arrays: dict) -> Any:
    """Describe a value in JSON's types, and add the arrays in it to `arrays`."""
    cls = type(value)
    kind = "Certificate" if cls.__name__ == "FitCertificate" else cls.__name__

    def named(fields: dict) -> dict:
        return {name: _pack(field, arrays) for name, field in fields.items()}

    if value is None or cls in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return _pack(value.item(), arrays)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": [value.shape, _pack(list(value.flat), arrays)]}
    if isinstance(value, np.ndarray | jax.Array) and not np.asarray(value).dtype.hasobject:
        name = f"array_{len(arrays)}"
        arrays[name] = np.asarray(value)
        return {"array": name}
    if isinstance(value, dict):
        return {"dict": [_pack(list(side), arrays) for side in (value, value.values())]}
    if cls is bytes:
        return {kind: value.hex()}
    if cls is range:
        return {kind: [value.start, value.stop, value.step]}
    if cls is np.random.RandomState:
        state = value.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            return {kind: _pack(state, arrays)}
    if cls is Status:
        return {kind: value.name}
    if cls is _COLLECTIONS.get(kind):
        return {kind: [_pack(item, arrays) for item in value]}
    if kind in _RECORDS and cls is public_object(kind):
        return {kind: named({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})}
    if kind in _ESTIMATORS and cls is public_object(kind):
        parameters = value.get_params(deep=False)
        if parameters.get("n_jobs") is None:  # The first readers of format 4 do not know it.
            parameters.pop("n_jobs", None)
        return {kind: {"parameters": named(parameters), "fitted": named(_fitted(vars(value)))}}
    advice = (
        "Save model.replace(entropy=dalcrf.Gini()) and put yours back after loading, or use pickle."
        if isinstance(value, Entropy)
        else "Use numbers, text or tuples in its place, or use pickle."
    )
    raise TypeError(f"Cannot save a {kind}, because loading never runs code that a file names. {advice}")


def _unpack(packed: Any, arrays: dict) -> Any:
    """Undo `_pack`."""
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()

    def named(fields: dict) -> dict:
        return {name: _unpack(field, arrays) for name, field in fields.items()}

    if kind == "objects":
        return np.fromiter(_unpack(content[1], arrays), object).reshape(content[0])
    if kind == "array":
        return arrays[content]
    if kind == "dict":
        return dict(zip(*(_unpack(side, arrays) for side in content), strict=True))
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "range":
        return range(*content)
    if kind == "RandomState":
        generator = np.random.RandomState()
        generator.set_state(_unpack(content, arrays))
        return generator
    if kind == "Status":
        return Status[content]
    if kind in _COLLECTIONS:
        # A vocabulary is a long list of plain values.
        return _COLLECTIONS[kind]([_unpack(item, arrays) if type(item) is dict else item for item in content])
    if kind in _RECORDS:
        return public_object(kind)(**named(content))
    if kind not in _ESTIMATORS:
        raise ValueError(f"{kind!r} is not a kind that this release reads")
    estimator = public_object(kind)(**named(content["parameters"]))
    vars(estimator).update(_fitted(named(content["fitted"])))
    return estimator


def _fitted(attributes: dict) -> dict:
    """Keep the attributes that scikit-learn counts as learned."""
    return {name: value for name, value in attributes.items() if name.endswith("_") and name[0] != "_"}
