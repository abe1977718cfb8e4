"""Dataclasses as JSON. msgspec reads and checks them."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trtbuild.errors import InputError
from trtbuild.files import read_text

T = TypeVar("T")

UNSTORED = {"stored": False}
"""The metadata of a field that is left out."""
_NUMBER_LIST = re.compile(r"\[\n[-\d,\s]*\]")


def plain(value: Any) -> Any:
    """Return JSON data as format 1 spells it, which fingerprints depend on.

    An optional field is left out while it is None, and infinity is a string.
    """
    if dataclasses.is_dataclass(value):
        return {
            field.name: plain(item)
            for field in dataclasses.fields(value)
            if (item := getattr(value, field.name)) is not None or field.default is not None
            if field.metadata != UNSTORED
        }
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def dumps(value: Any) -> str:
    """Return indented JSON, with each shape on one line."""
    text = json.dumps(plain(value), indent=2, ensure_ascii=False)
    return _NUMBER_LIST.sub(lambda match: json.dumps(json.loads(match[0])), text) + "\n"


def convert(data: object, kind: type[T]) -> T:
    """Build a `kind` from JSON data, or raise ValueError saying where they differ."""
    return msgspec.convert(data, kind, strict=False)  # Or it would not take "inf".


@contextmanager
def parsed(text: str | bytes, *, newest: int, source: str, hint: str) -> Iterator[dict[str, Any]]:
    """Yield a stored record whose `format` is at most `newest`, and report any damage in it."""
    try:
        data = convert(json.loads(text), dict[str, Any])
        if (version := msgspec.convert(data.get("format"), int)) > newest:
            raise InputError(
                f"{source} has format {version}, and this trtbuild reads up to {newest}",
                hint="upgrade trtbuild",
            )
        yield data
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is damaged", str(error), hint=hint) from error


def read(kind: type[T], path: Path, *, hint: str) -> T:
    """Read what a command printed with --json."""
    try:
        return convert(json.loads(read_text(path)), kind)
    except (ValueError, RecursionError) as error:
        what = kind.__name__.lower()
        raise InputError(f"{path} does not hold a {what}", str(error), hint=hint) from error
