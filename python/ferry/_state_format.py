"""How a nested state is kept in the metadata of a safetensors file.

The metadata's value is JSON. Text, booleans, null, finite floats and integers within 64 bits stand
for themselves, and a JSON array is a list. Any other value is an object with one key, its tag.
docs/checkpoints.md lists the tags.
"""

import base64
import collections
import enum
import json
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from ferry import _containers, _dtypes, _stored, _structure
from ferry._core import View
from ferry._sharing import Block
from ferry._stored import MAX_DEPTH, Contents, StoredArray

VERSION: Final = 1
_KEY_PATTERN: Final = re.compile(r"ferry\.state\.v([0-9]{1,9})")
KEY: Final = f"ferry.state.v{VERSION}"

# A scheduler keeps its milestones in a Counter, and relies on that class's methods.
_MAPPINGS: Final[dict[str, type[Any]]] = {
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
    "dict": dict,
}


def is_reserved(key: str) -> bool:
    """Whether a metadata key is that of some version of this format."""
    return _KEY_PATTERN.fullmatch(key) is not None


class Encoding:
    """A state, taken apart for saving. It keeps none of the state's containers.

    Attributes:
        arrays: Its arrays, in order.
        paths: The path of each, such as "x['model']['bias']".

    Raises:
        TypeError, ValueError: For a value that cannot be stored.
    """

    def __init__(self, state: Any) -> None:
        self.arrays: list[Any] = []
        self.paths: list[str] = []
        self._keys: list[tuple[Any, ...]] = []
        # The nodes of the arrays stay empty until it is known which of them share a block.
        self._array_nodes: list[dict[str, Any]] = []
        self._root = self._encode(state, (), "x")

    def finish(self, blocks: Sequence[Block]) -> tuple[list[str], str]:
        """The name of each block in the file, and the structure's text."""
        names: list[str] = []
        uses = collections.Counter(["__metadata__"])
        for block in blocks:
            first, first_window = next(iter(block.members.items()))
            name = ".".join(map(str, self._keys[first])) + (".storage" if first_window else "")
            name = name.encode(errors="backslashreplace").decode()
            while uses[name]:
                uses[name] += 1
                name = f"{name}#{uses[name]}"
            uses[name] = 1
            names.append(name)
            for position, window in block.members.items():
                node = {"array": name} if window is None else {"view": [name, *window]}
                self._array_nodes[position].update(node)
        return names, json.dumps(self._root, separators=(",", ":"))

    def _encode(self, value: Any, keys: tuple[Any, ...], path: str) -> Any:
        role = _structure.role_of(value)
        if role is _structure.Leaf.ARRAY:
            self.arrays.append(value)
            self.paths.append(path)
            self._keys.append(keys)
            self._array_nodes.append({})
            return self._array_nodes[-1]
        # A torch.Size is a tuple that the walk leaves closed.
        container = _containers.SEQUENCE if isinstance(value, tuple) else role
        if container is not _containers.SEQUENCE and container is not _containers.MAPPING:
            return _encode_plain(value, path)
        if len(keys) >= MAX_DEPTH:
            raise ValueError(
                f"ferry.save: x[{keys[0]!r}] holds itself, or is nested past the limit of "
                f"{MAX_DEPTH} levels; flatten it"
            )
        names, members = container.open(value)
        if names is not None:
            names = [_checked_key(name, path) for name in names]
        nodes = [
            self._encode(member, (*keys, key), path + container.step(key))
            for key, member in zip(names or range(len(members)), members, strict=True)
        ]
        if names is None:
            return {"tuple": nodes} if isinstance(value, tuple) else nodes
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        pairs = zip(names, nodes, strict=True)
        node = {tag: [[_encode_plain(name, path), each] for name, each in pairs]}
        # PyTorch's modules read their versions from this attribute of a state_dict.
        if tag == "ordered_dict" and (versions := getattr(value, "_metadata", None)) is not None:
            encoded = self._encode(versions, (*keys, "_metadata"), f"{path}._metadata")
            return {"state_dict": [node[tag], encoded]}
        return node


def _checked_key(key: Any, path: str) -> str | int:
    if isinstance(key, str | int | np.integer) and not isinstance(key, bool | enum.Enum):
        return str(key) if isinstance(key, str) else operator.index(key)
    raise TypeError(f"ferry.save: {path} has the key {key!r}; keys must be text or integers")


def _encode_plain(value: Any, path: str) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind not in "SUMmO":
        try:
            return {"scalar": [_dtypes.name_of(value.dtype), value.tobytes().hex()]}
        except TypeError:
            raise _unstorable(value, path) from None
    if isinstance(value, enum.Enum):
        raise _unstorable(value, path)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return value if abs(value) < 2**63 else {"int": hex(value)}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real.hex(), value.imag.hex()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    raise _unstorable(value, path)


def _unstorable(value: Any, path: str) -> TypeError:
    if callable(getattr(value, "state_dict", None)):
        way_out = "pass its state_dict()"
    elif isinstance(value, np.ndarray):
        way_out = "pass its tolist()"
    elif _containers.is_record(value):
        way_out = "pass its fields as a dict"
    else:
        way_out = "turn it into dicts, lists, tuples, arrays, numbers, text, bytes or None"
    return TypeError(
        f"ferry.save: {path} is a {type(value).__name__}, which cannot be stored; {way_out}"
    )


def decode(path: str, views: dict[str, View], metadata: dict[str, str]) -> Contents:
    """The contents of a safetensors file: its nested state if it has one, or else its arrays."""
    versions = [int(found[1]) for key in metadata if (found := _KEY_PATTERN.fullmatch(key))]
    if not versions:
        return Contents({name: StoredArray(view) for name, view in views.items()}, metadata, False)
    if KEY not in metadata:
        raise _stored.unreadable(
            path,
            f"its structure has format version {max(versions)}, and this ferry reads version "
            f"{VERSION}; install a newer ferry",
        )
    decoder = _Decoder(views)
    try:
        state = decoder.decode(json.loads(metadata[KEY]), 0)
        if unused := views.keys() - decoder.used:
            raise ValueError(f"it has no place for the tensor {min(unused)!r}")
    except RecursionError:
        raise _stored.too_deep(path) from None
    except (ValueError, TypeError, OverflowError) as error:
        raise _stored.unreadable(path, f"its structure is damaged: {error!s:.200}") from None
    texts = {key: text for key, text in metadata.items() if not is_reserved(key)}
    return Contents(state, texts, True)


class _Decoder:
    def __init__(self, views: dict[str, View]) -> None:
        self._views = views
        self.used: set[str] = set()
        self._leaves: dict[str, Callable[[Any], Any]] = {
            "array": lambda name: StoredArray(self._tensor(name)),
            "view": lambda fields: self._window(*fields),
            "int": lambda digits: int(digits, 16),
            "float": float.fromhex,
            "complex": lambda parts: complex(*map(float.fromhex, parts)),
            "bytes": lambda text: base64.b64decode(text, validate=True),
            "scalar": lambda fields: _decode_scalar(*fields),
        }

    def decode(self, node: Any, depth: int) -> Any:
        if not isinstance(node, list | dict):
            return node
        [(tag, body)] = node.items() if isinstance(node, dict) else [("list", node)]
        if tag in self._leaves:
            return self._leaves[tag](body)
        if depth >= MAX_DEPTH:
            raise RecursionError
        if not isinstance(body, list):
            raise ValueError(f"{tag!r} is no known kind of value")
        if tag in ("list", "tuple"):
            members = [self.decode(each, depth + 1) for each in body]
            return members if tag == "list" else tuple(members)
        if tag == "state_dict":
            items, versions = body
            state_dict = self.decode({"ordered_dict": items}, depth)
            state_dict._metadata = self.decode(versions, depth + 1)
            return state_dict
        if tag not in _MAPPINGS:
            raise ValueError(f"{tag!r} is no known kind of value")
        mapping = _MAPPINGS[tag]()
        for key_node, member in body:
            key = self.decode(key_node, depth + 1)
            if type(key) not in (str, int) or key in mapping:
                raise ValueError(f"the key {key!r} is there twice, or is no text or integer")
            mapping[key] = self.decode(member, depth + 1)
        return mapping

    def _tensor(self, name: str) -> View:
        if name not in self._views:
            raise ValueError(f"it names the tensor {name!r}, which the file lacks")
        self.used.add(name)
        return self._views[name]

    def _window(
        self, name: str, dtype: str, offset: int, shape: list[int], strides: list[int]
    ) -> StoredArray:
        view = _stored.part_within(self._tensor(name), offset, dtype, shape, strides)
        if view is None:
            raise ValueError(f"a view of the tensor {name!r} runs outside it")
        return StoredArray(view)


def _decode_scalar(name: str, digits: str) -> Any:
    dtype = _dtypes.public(_dtypes.name_of(name))
    if isinstance(dtype, str):
        raise ValueError(f"NumPy lacks {name}, unless ml_dtypes is imported first")
    [scalar] = np.frombuffer(bytes.fromhex(digits), dtype)
    return scalar
