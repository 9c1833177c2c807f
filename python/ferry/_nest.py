"""Lists, tuples, dicts and dataclasses of arrays."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

ARRAY_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__")


def _is_record(value: Any) -> bool:
    """Whether it is a dataclass that is no array itself."""
    kind = type(value)
    return (
        hasattr(kind, "__dataclass_fields__")
        and not isinstance(value, list | tuple | Mapping)
        and not any(hasattr(value, name) for name in ARRAY_PROTOCOLS)
    )


def _container_of(nest: Any) -> Any:
    """A dataclass's fields as a dict, and anything else as it is."""
    if not _is_record(nest):
        return nest
    names = (field.name for field in dataclasses.fields(nest))
    return {name: getattr(nest, name) for name in names if hasattr(nest, name)}


def is_nest(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or _is_record(value)


def leaves(nest: Any) -> Iterator[Any]:
    if not is_nest(nest):
        yield nest
        return
    nest = _container_of(nest)
    for member in nest.values() if isinstance(nest, Mapping) else nest:
        yield from leaves(member)


def rebuild(nest: Any, change: Callable[[Any], Any]) -> Any:
    """The same structure with `change(leaf)` for each leaf, in the order of `leaves`."""
    if _is_record(nest):
        record = copy.copy(nest)
        record = dataclasses.replace(nest) if record is nest else record
        for name, member in _container_of(nest).items():
            # Past a frozen class's guard.
            object.__setattr__(record, name, rebuild(member, change))
        return record
    if isinstance(nest, Mapping):
        # A shallow copy keeps what a subclass adds, such as a state_dict's versions.
        rebuilt = copy.copy(nest) if isinstance(nest, dict | UserDict) else {}
        for key, member in nest.items():
            rebuilt[key] = rebuild(member, change)
        return rebuilt
    if not is_nest(nest):
        return change(nest)
    members = [rebuild(member, change) for member in nest]
    return type(nest)(*members) if hasattr(nest, "_fields") else type(nest)(members)


def paired(src: Any, dst: Any, where: str = "") -> Iterator[tuple[Any, Any, str]]:
    """The leaves of two equal structures, each pair with its place, such as "['w'][0]"."""
    if not is_nest(src) and not is_nest(dst):
        yield src, dst, where
        return
    names = type(src).__name__, type(dst).__name__
    src, dst = _container_of(src), _container_of(dst)
    if not is_nest(src) or not is_nest(dst) or isinstance(src, Mapping) != isinstance(dst, Mapping):
        raise TypeError(
            f"ferry.copy: src{where} is a {names[0]} and dst{where} a "
            f"{names[1]}; both must be arrays, or have the same structure"
        )
    if isinstance(src, Mapping):
        for name, has, lacks in (("dst", src, dst), ("src", dst, src)):
            if missing := [key for key in has if key not in lacks]:
                raise ValueError(
                    f"ferry.copy: {name}{where} lacks {len(missing)} keys, such as {missing[0]!r}; "
                    "both sides must have the same keys"
                )
    elif len(src) != len(dst):
        raise ValueError(
            f"ferry.copy: src{where} has {len(src)} members and dst{where} has {len(dst)}; "
            "they must match"
        )
    for key in src if isinstance(src, Mapping) else range(len(src)):
        yield from paired(src[key], dst[key], f"{where}[{key!r}]")
