"""Warnings that point at the user's own line, and advice that the user can take."""

import contextlib
import contextvars
import sys
import warnings
from collections.abc import Iterator

_caller = contextvars.ContextVar("caller", default="")


@contextlib.contextmanager
def called_by(caller: str) -> Iterator[None]:
    """Note which wrapper the user called, since it lacks some options of the functions behind it."""
    token = _caller.set(_caller.get() or caller)
    try:
        yield
    finally:
        _caller.reset(token)


def for_caller(advice: str, **by_caller: str) -> str:
    """Return the advice, or that for the wrapper which the user called."""
    return by_caller.get(_caller.get(), advice)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's own line, however deep in the package or in JAX the cause was found."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "dalcrf",
        "jax",
        "contextlib",
    ):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, category, stacklevel=level)
