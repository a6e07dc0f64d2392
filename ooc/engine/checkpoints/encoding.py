"""Serialization as JSON and raw arrays. Unlike with pickle, loading an untrusted file executes no code.

A value may consist of numbers, strings, numeric arrays, containers, and ooc's dataclasses and named tuples ("records").

A file is a sequence of .npy arrays. The first holds a JSON list of nodes, [type_name, children], in post-order. A child
is a JSON scalar, or [index] for a reference to an earlier node. Each "array" node takes the next array of the file.
"""

import dataclasses
import json
import sys
from collections.abc import Callable
from typing import IO, Any

import numpy as np

_JSON_SCALAR_TYPES = (type(None), bool, int, float, str)
_DECODERS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "list": list,
    "set": set,
    "dict": dict,
    "slice": lambda children: slice(*children),
    "bytes": lambda children: bytes.fromhex(*children),
    "scalar": lambda children: children[0][()],
}


def _resolve_record_class(type_name: str) -> Any:
    """Return the imported record class of ooc that `type_name`, "module:name", refers to, or raise TypeError."""
    module_name, _, class_name = type_name.partition(":")
    cls = getattr(sys.modules.get(module_name), class_name, None)
    is_record = isinstance(cls, type) and (dataclasses.is_dataclass(cls) or issubclass(cls, tuple))
    if not (is_record and cls.__module__.startswith("ooc.")):
        raise TypeError(f"it contains the unsupported type {type_name}")
    return cls


def _encode_node(value: Any) -> tuple[str, list[Any]]:
    """Return the type name and the children of `value`, or raise TypeError."""
    cls = type(value)
    if isinstance(value, np.generic):
        return "scalar", [np.asarray(value)]
    if cls is bytes:
        return "bytes", [value.hex()]
    if cls is slice:
        return "slice", [value.start, value.stop, value.step]
    if cls is dict:
        return "dict", list(value.items())
    if cls in (tuple, list, set):
        return cls.__name__, list(value)
    type_name = f"{cls.__module__}:{cls.__qualname__}"
    _resolve_record_class(type_name)  # reject now what could not be decoded later
    return type_name, list(value if isinstance(value, tuple) else vars(value).items())


def _decode_node(type_name: str, children: list[Any]) -> Any:
    """Invert `_encode_node`. The constructor of a record is not called."""
    if type_name in _DECODERS:
        return _DECODERS[type_name](children)
    cls = _resolve_record_class(type_name)
    if issubclass(cls, tuple):
        return tuple.__new__(cls, children)
    record = object.__new__(cls)
    vars(record).update(children)
    return record


class EncodedValue:
    """A value that is ready to be written. An object that occurs twice is stored once, and arrays are not copied."""

    def __init__(self, value: Any) -> None:
        self._nodes: list[tuple[str, list[Any]]] = []
        self._arrays: list[np.ndarray] = []
        # The object and its node index, by id(). Holding the object prevents the reuse of its id.
        self._memo: dict[int, tuple[Any, int]] = {}
        self._add_value([value])  # in a list, so that a scalar also has a root node
        self._arrays.insert(0, np.frombuffer(json.dumps(self._nodes).encode(), np.uint8))

    def _add_value(self, value: Any) -> Any:
        """Add the nodes of `value`, and return its form as a child: itself if it is a JSON scalar, or else [index]."""
        if type(value) in _JSON_SCALAR_TYPES:
            return value
        if id(value) not in self._memo:
            if type(value) is np.ndarray and not value.dtype.hasobject:
                self._arrays.append(value)
                self._nodes.append(("array", []))
            else:
                type_name, children = _encode_node(value)
                self._nodes.append((type_name, [self._add_value(child) for child in children]))
            self._memo[id(value)] = (value, len(self._nodes) - 1)
        _, node_index = self._memo[id(value)]
        return [node_index]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def dump(self, file: IO[bytes]) -> None:
        for array in self._arrays:
            np.lib.format.write_array(file, array, allow_pickle=False)


def load_value(file: IO[bytes]) -> Any:
    """Read what `EncodedValue.dump` wrote. Raise TypeError, ValueError or LookupError for any other content."""
    nodes = json.loads(np.lib.format.read_array(file, allow_pickle=False).tobytes())
    values: list[Any] = []
    for type_name, encoded_children in nodes:
        if type_name == "array":
            values.append(np.lib.format.read_array(file, allow_pickle=False))
        else:
            children = [values[child[0]] if type(child) is list else child for child in encoded_children]
            values.append(_decode_node(type_name, children))
    return values[-1][0]
