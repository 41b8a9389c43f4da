"""A tree of values in a safetensors file: arrays as tensors, and the rest as JSON in its header.

The JSON is a list of entries, each a pair of a tag and its content, with the root last. An entry
refers to earlier ones by number, so nothing nests and what was shared stays shared. Reading runs no
code that the file names: a record's class is looked up among the kinds that the caller offers.
"""

import dataclasses
import hashlib
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
lazy import safetensors
lazy import safetensors.numpy

from tractax.core.errors import FormatError, ModelError, TractaxError, listing
from tractax.core.files.atomic import write_atomically
from tractax.core.frozen import Frozen

VERSION = 1
_CONTAINERS = {"tuple": tuple, "list": list, "frozenset": frozenset}
_SCALARS = (type(None), bool, int, str)


def write(path: Path, tree: Any, name_of: Callable[[Any], str]) -> None:
    """`name_of` names a class or a function."""
    (packer := _Packer(name_of)).entry(tree)
    header = json.dumps(packer.entries, separators=(",", ":"))
    checksum = _checksum(header, packer.tensors)
    metadata = {"format": "tractax", "version": str(VERSION), "entries": header, "crc32": checksum}
    write_atomically(path, safetensors.numpy.save(packer.tensors, metadata))


def read(path: Path, named: Callable[[str], Any]) -> Any:
    """`named` is the inverse of `name_of`."""
    path.open("rb").close()  # for the usual errors
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "tractax":
                raise FormatError("it holds tensors, but was not written by tx.save")
            if (version := metadata.get("version")) != str(VERSION):
                raise FormatError(f"it is in version {version} of the format; upgrade Tractax")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["entries"], tensors) != metadata["crc32"]:
            raise FormatError("it is damaged: its checksum does not match")
        values: list[Any] = []
        for tag, content in json.loads(metadata["entries"]):
            values.append(_unpacked(tag, content, values, tensors, named))
        return values[-1]
    except TractaxError as error:
        raise FormatError(f"{path}: {error}") from None
    except (
        safetensors.SafetensorError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
    ) as error:
        raise FormatError(f"{path}: it is no whole Tractax file: {error}") from None


def digest(tree: Any) -> str:
    """Of the leaves of a pytree, but for any that are code."""
    (packer := _Packer(repr)).entry([x for x in jax.tree.leaves(tree) if not callable(x)])
    hasher = hashlib.sha256(json.dumps(packer.entries).encode())
    for tensor in packer.tensors.values():
        hasher.update(tensor)
    return hasher.hexdigest()


def _checksum(header: str, tensors: dict[str, np.ndarray]) -> str:
    total = zlib.crc32(header.encode())
    for _, tensor in sorted(tensors.items()):
        total = zlib.crc32(tensor, total)
    return f"{total:08x}"


class _Packer:
    """A value becomes a scalar of JSON, or a list that holds the number of its entry."""

    def __init__(self, name_of: Callable[[Any], str]) -> None:
        self.name_of, self.entries = name_of, []
        self.tensors: dict[str, np.ndarray] = {}
        self._seen: dict[int, tuple[int, Any]] = {}

    def entry(self, value: Any) -> int:
        if id(value) not in self._seen:
            self.entries.append(self._tagged(value))
            self._seen[id(value)] = (
                len(self.entries) - 1,
                value,
            )  # kept, so that its id stays its own
        return self._seen[id(value)][0]

    def _item(self, value: Any) -> Any:
        return value if type(value) in _SCALARS else [self.entry(value)]

    def _tagged(self, value: Any) -> tuple[str, Any]:
        kind = type(value)
        if isinstance(value, Tracer):
            raise ModelError("a model can be saved only outside jit, vmap and grad")
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return "key", [str(jax.random.key_impl(value)), self._item(jax.random.key_data(value))]
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            home = "jax" if isinstance(value, jax.Array) else "numpy"
            return "scalar" if isinstance(value, np.generic) else home, self._tensor(value)
        if isinstance(value, float):
            return "float", value.hex()
        if kind in _CONTAINERS.values():
            return kind.__name__, list(map(self._item, value))
        if kind is dict:
            return "dict", [[self._item(key), self._item(own)] for key, own in value.items()]
        if isinstance(value, type) or not (dataclasses.is_dataclass(kind) or _is_named(kind)):
            return "code", self.name_of(value)
        fields = {name: self._item(getattr(value, name)) for name in _fields(kind)}
        return "record", [self.name_of(kind), fields]

    def _tensor(self, value: Any) -> list:
        if isinstance(value, np.ma.MaskedArray):
            raise ModelError("a masked array cannot be saved; fill it with NaN")
        array = np.asarray(value)
        if array.dtype.kind in "OUSMm" or array.dtype.names:
            raise ModelError(f"an array of {array.dtype} cannot be saved")
        stored = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
        if stored.dtype.kind not in "biuf":  # such as bfloat16
            stored = stored.view(np.uint8)
        self.tensors[name := str(len(self.tensors))] = stored
        return [name, array.dtype.name, array.shape]


def _unpacked(
    tag: str, content: Any, values: list, tensors: dict, named: Callable[[str], Any]
) -> Any:
    def item(own: Any) -> Any:
        return values[own[0]] if type(own) is list else own

    match tag:
        case "record":
            name, fields = content
            return _record(named(name), name, {key: item(own) for key, own in fields.items()})
        case "numpy" | "jax" | "scalar":
            name, dtype, shape = content
            array = tensors[name].view(jnp.dtype(dtype)).reshape(shape)
            # Without x64 a device would round doubles, so they wait on the host.
            if tag == "jax" and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
                return jax.device_put(array)
            return array[()] if tag == "scalar" else array
        case "key":
            return jax.random.wrap_key_data(item(content[1]), impl=content[0])
        case "float":
            return float.fromhex(content)
        case "dict":
            return {item(key): item(own) for key, own in content}
        case "code":
            return named(content)
    return _CONTAINERS[tag](map(item, content))


def _record(kind: Any, name: str, fields: dict[str, Any]) -> Any:
    """Made without its constructor, which may take other arguments and would round."""
    if fields.keys() != set(wanted := _fields(kind)):
        raise FormatError(f"{name} has the fields {listing(wanted)}, not {listing(fields)}")
    if _is_named(kind):
        return kind._make(map(fields.get, wanted))
    vars(record := object.__new__(kind)).update(fields)
    if isinstance(record, Frozen):
        Frozen.__post_init__(record)
    return record


def _is_named(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _fields(kind: Any) -> list[str]:
    return list(kind._fields) if _is_named(kind) else [x.name for x in dataclasses.fields(kind)]
