"""The public path of a class or function, by which pickles name it."""

from collections.abc import Callable
from typing import TypeVar

Named = TypeVar("Named", bound=Callable[..., object])


def public(home: str = "dalcrf") -> Callable[[Named], Named]:
    """Make pickles name the decorated object by its public module, so that its own module is free to move."""

    def name(thing: Named) -> Named:
        thing.__module__ = home
        return thing

    return name
