"""Warnings that point at the user's own line."""

import sys
import warnings


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's own line, however deep in the package or in JAX the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("dalcrf", "jax"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
