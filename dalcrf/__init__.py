"""Learn conditional random fields on any graph, with a certificate of how close the fit came."""

import importlib
from typing import TYPE_CHECKING, Any

from dalcrf import ops
from dalcrf._data.graph import Graph, batch, pad
from dalcrf._maths.entropies import Gini, QuadraticTRW, Shannon
from dalcrf._maths.entropy import Entropy
from dalcrf._shell.builders import chain, chain_edges, grid, grid_edges
from dalcrf._shell.latent import LatentResult, fit_latent
from dalcrf._shell.storage import load, save
from dalcrf._solvers.idal import IDAL
from dalcrf._solvers.scalar import ScalarIDAL
from dalcrf._solvers.status import Status
from dalcrf._tasks.decode import Decoding, decode
from dalcrf._tasks.fit import fit
from dalcrf._tasks.infer import Inference, infer, loss, loss_with_info
from dalcrf._tasks.model import Model
from dalcrf._tasks.outcome import ConvergenceWarning
from dalcrf._tasks.predict import marginals, predict, scores
from dalcrf._tasks.results import FitResult, Interrupted

if TYPE_CHECKING:
    from dalcrf import datasets as datasets
    from dalcrf import image as image
    from dalcrf import io as io
    from dalcrf import metrics as metrics
    from dalcrf import nn as nn
    from dalcrf import plot as plot
    from dalcrf._shell.classifier import CRFClassifier
    from dalcrf._shell.multilabel import MultiLabelCRF

__version__ = "0.1.0"

# These load scikit-learn, scikit-image, matplotlib or flax, so they are imported on first use.
_LAZY_MODULES = ("datasets", "image", "io", "metrics", "nn", "plot")
_LAZY_CLASSES = {"CRFClassifier": "dalcrf._shell.classifier", "MultiLabelCRF": "dalcrf._shell.multilabel"}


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
    "ConvergenceWarning",
    "Decoding",
    "Entropy",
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
    "Shannon",
    "Status",
    "batch",
    "chain",
    "chain_edges",
    "decode",
    "fit",
    "fit_latent",
    "grid",
    "grid_edges",
    "infer",
    "load",
    "loss",
    "loss_with_info",
    "marginals",
    "ops",
    "pad",
    "predict",
    "save",
    "scores",
]
