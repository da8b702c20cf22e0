"""A base class for immutable pytrees with named fields, and the public names by which pickles find them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar, dataclass_transform

import jax

Named = TypeVar("Named", bound=Callable[..., object])


def public(home: str = "dalcrf") -> Callable[[Named], Named]:
    """Make pickles name the decorated object by its public module, so that its own module is free to move."""

    def name(thing: Named) -> Named:
        thing.__module__ = home
        return thing

    return name


def static(*, default: Any = dataclasses.MISSING, kw_only: bool = False) -> Any:
    """Declare a field that JAX compiles in, instead of tracing it."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
class Pytree:
    """Subclasses are frozen dataclasses that JAX can trace.

    JAX rebuilds pytrees from tracers and placeholders, so rebuilding bypasses `__init__` and its checks.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        generated_init = "__init__" not in vars(cls)
        dataclasses.dataclass(cls, frozen=True, eq=False, init=generated_init)  # type: ignore[call-overload]
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]
        keys = [*map(jax.tree_util.GetAttrKey, traced)]

        def flatten(self: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            return [vars(self)[name] for name in traced], tuple(getattr(self, name) for name in fixed)

        def flatten_with_keys(self: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            leaves, constants = flatten(self)
            return [*zip(keys, leaves, strict=True)], constants

        def unflatten(constants: Any, leaves: Any) -> Pytree:
            return cls._assemble(**dict(zip(fixed + traced, (*constants, *leaves), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @classmethod
    def _assemble(cls, **fields: Any) -> Self:
        self = object.__new__(cls)
        vars(self).update(fields)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle, giving its default to any field that is newer than the pickle."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        vars(self).update({f.name: f.default for f in fields if f.default is not dataclasses.MISSING} | state)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. The new values are not checked."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}.")
        return self._assemble(**(vars(self) | changes))
