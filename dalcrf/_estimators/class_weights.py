"""Class weights, which leave a fit alone and tilt its marginals.

As weights on cliques they would show training where the rare labels are, which prediction cannot see. The
label of greatest weighted marginal is the best decision under the weighted error.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dalcrf._estimators.classes import require_classes


def class_weights(
    class_weight: Any, classes: np.ndarray, codes: np.ndarray, repeats: np.ndarray
) -> np.ndarray:
    """Return each class's weight, given the training codes and their sample weights."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        counts = np.bincount(codes[codes >= 0], repeats[codes >= 0], len(classes))
        seen = counts > 0
        return np.divide(counts.sum(), seen.sum() * counts, np.ones(len(classes)), where=seen)
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict by label, not {class_weight!r}.")
    require_classes(class_weight, classes, "class_weight")
    weights = np.array([class_weight.get(name, 1) for name in classes.tolist()], float)
    if not ((weights >= 0) & (weights < np.inf)).all() or not weights.any():
        raise ValueError(f"class_weight must be finite and 0 or more, and not all 0, not {class_weight}.")
    return weights


def tilted(marginals: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Multiply marginals by their classes' weights, and normalise. A row that would be left empty stays."""
    if weights is None:
        return marginals
    products = marginals * (weights / weights.max(-1, keepdims=True)).astype(marginals.dtype)
    totals = products.sum(-1, keepdims=True)
    return np.divide(products, totals, marginals.copy(), where=totals > 0)
