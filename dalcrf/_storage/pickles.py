"""The names that pickles hold, beyond the public ones."""

import importlib
import sys
from types import ModuleType

PARTS = {
    "Blocks": "dalcrf._planning.blocks",
    "FitCertificate": "dalcrf._estimators.certificate",
    "GridGraph": "dalcrf._images.graphs",
    "Layout": "dalcrf._planning.blocks",
    "Overflow": "dalcrf._data.sparse",
    "RegionGraph": "dalcrf._images.graphs",
    "SlotTables": "dalcrf._kernels.slots",
    "SparseRows": "dalcrf._data.sparse",
}
"""Classes that users never name, but that their objects hold. Pickles find each as `dalcrf.<name>`."""

# Format 1 named the module that defined each object. For those that are gone, this gives the public one.
_FORMAT_1 = {
    "dalcrf": """_maths _maths.assembly _maths.blocks _maths.entropies _maths.entropy _shell _shell.builders
        _shell.certificate _shell.classifier _shell.image_graphs _shell.latent _shell.multilabel
        _shell.storage _solvers _solvers.idal _solvers.scalar _solvers.status _tasks _tasks.decode _tasks.fit
        _tasks.infer _tasks.model _tasks.outcome _tasks.predict _tasks.results""",
    "dalcrf.ops": "_maths.certificate _maths.linear_maps _maths.objective _maths.problem",
}
_RENAMED = {("dalcrf", "Certificate"): "FitCertificate"}


class _Moved(ModuleType):
    """Stands for a module of format 1, and looks its names up in a public module."""

    def __init__(self, name: str, home: str) -> None:
        super().__init__(name)
        self._home = home

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self._home), _RENAMED.get((self._home, name), name))


def answer_to_old_names() -> None:
    """Let `pickle` import the modules of format 1."""
    for home, names in _FORMAT_1.items():
        sys.modules.update({f"dalcrf.{name}": _Moved(f"dalcrf.{name}", home) for name in names.split()})
