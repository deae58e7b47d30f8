"""Saved results: one safetensors file, holding arrays and a JSON document that refers to them.

The format is described in docs/saved-files.md. The stored names of classes and fields are part of it: to rename
one in Python, pass its stored name to `storable`. A class whose fields had another meaning in an earlier version
defines the static method `_migrate_fields(fields, version)`, which converts them, keyed by their Python names.
"""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, overload

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tlloc.core.errors import InputError
from tlloc.core.files import PathLike, replace_atomically

FORMAT_VERSION = 4

_CLASSES_BY_STORED_NAME: dict[str, type] = {}
_SCHEMAS: dict[type, _Schema] = {}
_Decoder = Callable[[dict[str, np.ndarray], int], Any]  # takes the arrays and the format version


class NewerFormatError(InputError):
    """Raised for an intact file that a later release wrote."""


@dataclasses.dataclass(frozen=True)
class _Schema:
    """The arguments of `storable` for one class."""

    stored_name: str
    field_names: Mapping[str, str]


@overload
def storable[T: type](cls: T, /) -> T: ...
@overload
def storable[T: type](*, stored_name: str = ..., field_names: Mapping[str, str] = ...) -> Callable[[T], T]: ...
def storable(cls: Any = None, /, *, stored_name: str = "", field_names: Mapping[str, str] | None = None) -> Any:
    """Register a dataclass for saving. A file can instantiate registered classes only.

    Args:
        stored_name: The name of the class in files. By default, its Python name.
        field_names: Maps the Python name of a field to its name in files, where they differ.
    """

    def register_class(cls: type) -> type:
        schema = _Schema(stored_name or cls.__name__, field_names or {})
        if unknown_names := schema.field_names.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise TypeError(f"field_names has keys that are not fields of {cls.__name__}: {sorted(unknown_names)}.")
        _CLASSES_BY_STORED_NAME[schema.stored_name] = cls
        _SCHEMAS[cls] = schema
        return cls

    return register_class if cls is None else register_class(cls)


def make_transient_field() -> Any:
    """Make a field that is not saved, such as a reference to a model. It is None in a loaded result."""
    return dataclasses.field(default=None, compare=False, repr=False, kw_only=True, metadata={"saved": False})


def write(value: object, path: PathLike, labels: Mapping[str, str]) -> None:
    """Save `value`. `labels` go in the header, where other tools can read them without tlloc."""
    arrays: dict[str, np.ndarray] = {}
    document = json.dumps(_encode(value, arrays))
    # Not in the header, which safetensors limits to 100 MB.
    arrays["document"] = np.frombuffer(document.encode(), dtype=np.uint8)
    schema = _SCHEMAS.get(type(value))
    header = {
        **labels,
        "tlloc_format": str(FORMAT_VERSION),
        "tlloc_version": version("tlloc"),
        "kind": schema.stored_name if schema else type(value).__name__,
        "sha256": _compute_checksum(arrays),
    }
    with replace_atomically(path) as temporary_path:
        try:
            save_file(arrays, temporary_path, metadata=header)
        except SafetensorError as error:
            raise OSError(str(error).partition(" at path")[0]) from error


def read(path: PathLike) -> Any:
    return _read_file(path, _decode_all)


def read_if_valid(path: PathLike) -> Any:
    """Read the file at `path`, or return None if it is missing or damaged."""
    return _read_file_if_valid(path, _decode_all)


def is_valid_file(path: PathLike) -> bool:
    """Whether `path` is an undamaged saved file. This is faster than reading it."""
    return bool(_read_file_if_valid(path, lambda arrays, version: True))


def _read_file_if_valid(path: PathLike, decoder: _Decoder) -> Any:
    try:
        return _read_file(path, decoder)
    except NewerFormatError:
        raise
    except FileNotFoundError, InputError:
        return None


def _read_file(path: PathLike, decoder: _Decoder) -> Any:
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}. Give the path that was passed to save().")
    try:
        with safe_open(file, framework="numpy") as archive:
            header = archive.metadata() or {}
            _check_version(file, header)
            arrays = {name: archive.get_tensor(name) for name in archive.keys()}  # noqa: SIM118
        if _compute_checksum(arrays) != header.get("sha256"):
            raise SafetensorError("its contents do not match their checksum")
        return decoder(arrays, int(header["tlloc_format"]))
    except InputError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} is damaged, or was not saved by tlloc ({error}). "
            "Copy the file again, or compute the result again and save it."
        ) from error


def _check_version(file: Path, header: Mapping[str, str]) -> None:
    if "tlloc_format" not in header:
        raise InputError(f"{file} was not saved by tlloc, or is damaged. Model weights open with load_model.")
    if int(header["tlloc_format"]) > FORMAT_VERSION:
        raise NewerFormatError(
            f"{file} has format version {header['tlloc_format']}, and this tlloc reads versions up to "
            f"{FORMAT_VERSION}. Upgrade tlloc."
        )


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if schema := _SCHEMAS.get(type(value)):
        fields = {
            schema.field_names.get(f.name, f.name): _encode(getattr(value, f.name), arrays)
            for f in dataclasses.fields(value)
            if f.metadata.get("saved", True)
        }
        return {"type": schema.stored_name, "fields": fields}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        name = f"array{len(arrays)}"
        arrays[name] = np.ascontiguousarray(value)
        return {"array": name}
    if isinstance(value, slice):
        return {"slice": _encode([value.start, value.stop, value.step], arrays)}
    if isinstance(value, tuple | list):
        return [item if type(item) in (str, int) else _encode(item, arrays) for item in value]
    if isinstance(value, Mapping):
        return {"mapping": {key: _encode(item, arrays) for key, item in value.items()}}
    return str(value)  # a date or the like, in a metadata column


def _resolve_stored_class(name: str) -> type:
    """Return the class stored as `name`. Public classes load lazily, so import it, with its fields' classes."""
    package = sys.modules[__name__.partition(".")[0]]
    if name not in _CLASSES_BY_STORED_NAME and name in package.__all__:
        getattr(package, name)
    return _CLASSES_BY_STORED_NAME[name]


def _decode_all(arrays: Mapping[str, np.ndarray], version: int) -> Any:
    def decode(node: Any) -> Any:
        match node:
            case list():
                return tuple(decode(item) if isinstance(item, list | dict) else item for item in node)
            case {"array": name}:
                return arrays[name]
            case {"slice": bounds}:
                return slice(*bounds)
            case {"mapping": items}:
                return {key: decode(item) for key, item in items.items()}
            case {"type": kind, "fields": fields}:
                cls = _resolve_stored_class(kind)
                python_names = {stored: name for name, stored in _SCHEMAS[cls].field_names.items()}
                decoded = {python_names.get(name, name): decode(item) for name, item in fields.items()}
                if version < FORMAT_VERSION and (migrate := getattr(cls, "_migrate_fields", None)):
                    decoded = migrate(decoded, version)
                return getattr(cls, "from_fields", cls)(**decoded)
        return node

    return decode(json.loads(arrays["document"].tobytes()))
