"""Learn conditional random fields on any graph, with a certificate of how close the fit came."""

from dalcrf._data.graph import Graph, batch, pad


class ConvergenceWarning(UserWarning):
    """A solve stopped before it met its tolerance."""


__all__ = ["ConvergenceWarning", "Graph", "batch", "pad"]
