"""Python values as JSON and plain arrays.

None, booleans, numbers and text stand for themselves. Any other value becomes {kind: content}. The kinds
are a closed list, and part of the file format: add to them, but never rename one or its fields.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from dalcrf._data.importing import collector_paused
from dalcrf._estimators.certificate import FitCertificate
from dalcrf._method.entropies import Bethe, Exact, Gini, QuadraticTRW, Shannon, Shearer, TreeReweighted
from dalcrf._method.entropy import Entropy
from dalcrf._method.model import Model
from dalcrf._runtime.driver import Status

_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_ENTROPIES = (Bethe, Entropy, Exact, Gini, QuadraticTRW, Shannon, Shearer, TreeReweighted)
_RECORDS: dict[str, Any] = {cls.__name__: cls for cls in (Model, *_ENTROPIES)}
_RECORDS["Certificate"] = FitCertificate
_RECORD_KINDS = {cls: kind for kind, cls in _RECORDS.items()}


def pack(value: Any, arrays: dict[str, Any]) -> Any:
    """Describe a value in JSON's types, and add the arrays in it to `arrays`."""
    cls = type(value)
    kind = _RECORD_KINDS.get(cls, cls.__name__)

    def named(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: pack(field, arrays) for name, field in fields.items()}

    if value is None or cls in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return pack(value.item(), arrays)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": [value.shape, pack(list(value.flat), arrays)]}
    if isinstance(value, np.ndarray | jax.Array) and not np.asarray(value).dtype.hasobject:
        name = f"array_{len(arrays)}"
        arrays[name] = np.asarray(value)
        return {"array": name}
    if isinstance(value, dict):
        return {"dict": [pack(list(value), arrays), pack(list(value.values()), arrays)]}
    if cls is bytes:
        return {kind: value.hex()}
    if cls is range:
        return {kind: [value.start, value.stop, value.step]}
    if (
        cls is np.random.RandomState
        and (state := value.get_state(legacy=False))["bit_generator"] == "MT19937"
    ):
        return {kind: pack(state, arrays)}
    if cls is Status:
        return {kind: value.name}
    if cls is _COLLECTIONS.get(kind):
        return {kind: [pack(item, arrays) for item in value]}
    if cls is _RECORDS.get(kind):
        return {kind: named({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})}
    if hasattr(value, "get_params") and cls is _estimators().get(kind):
        fitted = {name: field for name, field in vars(value).items() if _is_fitted(name)}
        return {kind: {"parameters": named(value.get_params(deep=False)), "fitted": named(fitted)}}
    advice = (
        "Save model.replace(entropy=dalcrf.Gini()) and put yours back after loading, or use pickle."
        if isinstance(value, Entropy)
        else "Use numbers, text or tuples in its place, or use pickle."
    )
    raise TypeError(f"Cannot save a {kind}, because loading never runs code that a file names. {advice}")


def unpack(packed: Any, arrays: dict[str, Any]) -> Any:
    """Undo `pack`."""
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()

    def named(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: unpack(field, arrays) for name, field in fields.items()}

    if kind == "objects":
        return np.fromiter(unpack(content[1], arrays), object).reshape(content[0])
    if kind == "array":
        return arrays[content]
    if kind == "dict":
        return dict(zip(*(unpack(side, arrays) for side in content), strict=True))
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "range":
        return range(*content)
    if kind == "RandomState":
        generator = np.random.RandomState()
        generator.set_state(unpack(content, arrays))
        return generator
    if kind == "Status":
        return Status[content]
    if kind in _COLLECTIONS:
        # A vocabulary is a long list of plain values.
        return _COLLECTIONS[kind]([unpack(item, arrays) if type(item) is dict else item for item in content])
    if kind in _RECORDS:
        return _RECORDS[kind](**named(content))
    if kind not in _estimators():
        raise ValueError(f"{kind!r} is not a kind that this release reads")
    estimator = _estimators()[kind](**named(content["parameters"]))
    vars(estimator).update(
        {name: field for name, field in named(content["fitted"]).items() if _is_fitted(name)}
    )
    return estimator


@collector_paused()
def _estimators() -> dict[str, Any]:
    # These load scikit-learn, which a plain model does not need.
    from dalcrf._estimators.classifier import CRFClassifier
    from dalcrf._estimators.multilabel import MultiLabelCRF

    return {cls.__name__: cls for cls in (CRFClassifier, MultiLabelCRF)}


def _is_fitted(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")
