"""Learn conditional random fields on any graph, with a certificate of how close the fit came."""

import importlib
from typing import TYPE_CHECKING, Any

from dalcrf._data.importing import collector_paused as _collector_paused

with _collector_paused():
    from dalcrf import factors, ops, pairs
    from dalcrf._api.bounds import log_partition_bounds
    from dalcrf._api.decode import Decoding, decode
    from dalcrf._api.fit import fit, fit_latent
    from dalcrf._api.infer import Inference, infer, loss, loss_with_info
    from dalcrf._api.predict import marginals, predict, scores
    from dalcrf._api.results import ConvergenceWarning, FitResult, Interrupted, LatentResult
    from dalcrf._api.sampling import TopK, sample, top_k
    from dalcrf._data.edges import chain_edges, edges_from_adjacency
    from dalcrf._data.graph import Graph, batch, chain, pad
    from dalcrf._distributions.graphs import Distribution
    from dalcrf._distributions.segments import SegmentDistribution
    from dalcrf._idal.scalar import ScalarIDAL
    from dalcrf._idal.solver import IDAL
    from dalcrf._images.graphs import grid, grid_edges, volume, volume_edges
    from dalcrf._method.entropies import Bethe, Exact, Gini, QuadraticTRW, Shannon, Shearer, TreeReweighted
    from dalcrf._method.entropy import Entropy
    from dalcrf._method.model import Model
    from dalcrf._runtime.driver import Status
    from dalcrf._storage import pickles as _pickles
    from dalcrf._storage.files import load, save

if TYPE_CHECKING:
    from dalcrf import datasets as datasets
    from dalcrf import image as image
    from dalcrf import io as io
    from dalcrf import metrics as metrics
    from dalcrf import nn as nn
    from dalcrf import plot as plot
    from dalcrf._estimators.classifier import CRFClassifier
    from dalcrf._estimators.multilabel import MultiLabelCRF

__version__ = "0.4.0"

# These load scikit-learn, matplotlib or flax, so they are imported on first use.
_LAZY_MODULES = ("datasets", "image", "io", "metrics", "nn", "plot")
_LAZY_CLASSES = {
    "CRFClassifier": "dalcrf._estimators.classifier",
    "MultiLabelCRF": "dalcrf._estimators.multilabel",
    **_pickles.PARTS,
}

_pickles.answer_to_old_names()


@_collector_paused()
def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"dalcrf.{name}")
    if name in _LAZY_CLASSES:
        return getattr(importlib.import_module(_LAZY_CLASSES[name]), name)
    raise AttributeError(f"module 'dalcrf' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY_MODULES, "__version__"})


__all__ = [
    "IDAL",
    "CRFClassifier",
    "Bethe",
    "ConvergenceWarning",
    "Decoding",
    "Distribution",
    "Entropy",
    "Exact",
    "FitResult",
    "Gini",
    "Graph",
    "Inference",
    "Interrupted",
    "LatentResult",
    "Model",
    "MultiLabelCRF",
    "QuadraticTRW",
    "ScalarIDAL",
    "SegmentDistribution",
    "Shannon",
    "Shearer",
    "Status",
    "TopK",
    "TreeReweighted",
    "batch",
    "chain",
    "chain_edges",
    "decode",
    "edges_from_adjacency",
    "factors",
    "fit",
    "fit_latent",
    "grid",
    "grid_edges",
    "infer",
    "load",
    "log_partition_bounds",
    "loss",
    "loss_with_info",
    "marginals",
    "ops",
    "pad",
    "pairs",
    "predict",
    "sample",
    "save",
    "scores",
    "top_k",
    "volume",
    "volume_edges",
]
