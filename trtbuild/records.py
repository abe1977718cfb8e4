"""Dataclasses to JSON and back, checked against their annotations."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from trtbuild.errors import InputError
from trtbuild.files import read_text

T = TypeVar("T")

UNSTORED = {"stored": False}
"""The metadata of a field that is left out."""
_hints = functools.cache(typing.get_type_hints)
_NUMBER_LIST = re.compile(r"\[\n[-\d,\s]*\]")


def encode(value: Any) -> Any:
    """Plain JSON data. Fields that are None by default are left out while they are None."""
    if dataclasses.is_dataclass(value):
        return {
            field.name: encode(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if not (field.default is None and getattr(value, field.name) is None)
            and field.metadata != UNSTORED
        }
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def dumps(value: Any) -> str:
    """Indented JSON, with each shape on one line."""
    text = json.dumps(encode(value), indent=2, ensure_ascii=False)
    return _NUMBER_LIST.sub(lambda match: json.dumps(json.loads(match[0])), text) + "\n"


def loads(kind: type[T], text: str | bytes, *, newest: int, source: str, hint: str) -> T:
    """Read a stored record whose `format` number is at most `newest`."""
    try:
        data = json.loads(text)
        version = decode(int, decode(dict[str, Any], data).get("format"), "format")
        if version > newest:
            raise InputError(
                f"{source} has format {version}, and this trtbuild reads up to {newest}",
                hint="upgrade trtbuild",
            )
        return typing.cast(T, decode(kind, data))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is damaged", str(error), hint=hint) from error


def read(kind: type[T], path: Path, *, hint: str) -> T:
    """A record that a command printed as JSON."""
    try:
        return typing.cast(T, decode(kind, json.loads(read_text(path))))
    except (ValueError, RecursionError) as error:
        what = kind.__name__.lower()
        raise InputError(f"{path} does not hold a {what}", str(error), hint=hint) from error


def decode(kind: Any, data: Any, where: str = "the top level") -> Any:
    """Build a `kind` from JSON data, or raise ValueError saying where they differ."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or type(data) is kind:
        return data
    if kind is float and (type(data) is int or data in ("inf", "-inf", "nan")):
        return float(data)
    if origin in (types.UnionType, typing.Union):
        if data is None and types.NoneType in arguments:
            return None
        options = [option for option in arguments if option is not types.NoneType]
        return decode(type(data) if type(data) in options else options[0], data, where)
    if origin is typing.Literal and data in arguments:
        return data
    if origin in (list, tuple) and isinstance(data, list):
        return origin(decode(arguments[0], item, where) for item in data)
    if origin is dict and isinstance(data, dict):
        return {key: decode(arguments[1], item, key) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        hints = _hints(kind)
        for field in dataclasses.fields(kind):
            required = field.default is field.default_factory is dataclasses.MISSING
            if required and field.name not in data:
                raise ValueError(f"{where} has no '{field.name}'")
        return kind(**{key: decode(hints[key], data[key], key) for key in hints if key in data})
    raise ValueError(f"{where} cannot be {json.dumps(data)[:60]}")
