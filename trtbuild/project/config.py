"""trtbuild.toml: a table for each engine, with `build`'s long options as keys."""

from __future__ import annotations

import itertools
import os
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtbuild.artifact.manifest import ENGINE_SUFFIXES
from trtbuild.errors import InputError, suggest
from trtbuild.files import read_text
from trtbuild.options import BuildOptions
from trtbuild.shapes.syntax import parse_shape, parse_size

_AXES = ("precision", "target")
_FIELDS = {"target": "targets", "plugin-library": "plugin_libraries"}
_PATHS = ("model", "output", "ranges", "save-onnx", "timing-cache")
_PATH_LISTS = ("data", "verify-data", "plugin-library")


@dataclass(frozen=True)
class Entry:
    name: str
    table: str
    """Its name less what the matrix added."""
    model: Path
    output: Path
    options: BuildOptions


@dataclass(frozen=True)
class Project:
    entries: list[Entry]
    cache: Path | None

    def select(self, names: Sequence[str]) -> list[Entry]:
        known = dict.fromkeys(name for entry in self.entries for name in (entry.table, entry.name))
        for name in names:
            if name not in known:
                raise InputError(f"there is no engine '{name}'", hint=suggest(name, known))
        return [e for e in self.entries if not names or e.name in names or e.table in names]


def _of(*kinds: type) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if type(value) not in kinds:
            words = {
                str: "a string",
                bool: "true or false",
                int: "a whole number",
                float: "a number",
            }
            raise ValueError(f"it should be {' or '.join(words.get(k, 'a table') for k in kinds)}")
        if isinstance(value, str) and "\0" in value:
            raise ValueError("it holds a null character")
        return value

    return check


def _list(*kinds: type) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(map(_of(*kinds), value if isinstance(value, list) else [value]))


def _words(value: Any) -> tuple[str, ...]:
    return tuple(word.strip().lower() for text in _list(str)(value) for word in text.split(","))


def _numbers(value: Any) -> tuple[float, ...]:
    return tuple(map(float, _words(value) if isinstance(value, str) else _list(float, int)(value)))


def _shapes(value: Any) -> Any:
    if isinstance(_of(str, dict)(value), str):
        return value
    return {name: parse_shape(str(shape)) for name, shape in value.items()}


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((*_PATHS, "backend", "nms-head", "hardware-compatibility"), _of(str)),
    **dict.fromkeys((*_PATH_LISTS, "keep-fp32"), _list(str)),
    **dict.fromkeys(("precision", "target", "plugins"), _words),
    **dict.fromkeys(("min-shapes", "opt-shapes", "max-shapes"), _shapes),
    **dict.fromkeys(
        ("tf32", "tune", "verify", "append-nms", "version-compatible", "bgr", "check"), _of(bool)
    ),
    **dict.fromkeys(("device", "optimization-level", "max-detections", "nms-classes"), _of(int)),
    **dict.fromkeys(("pad-to-multiple", "images-per-sample"), _of(int)),
    **dict.fromkeys(
        ("score-threshold", "iou-threshold", "tolerance", "builder-timeout", "check-seconds"),
        _of(float, int),
    ),
    **dict.fromkeys(("profiles", "batch", "resize"), _of(int, str)),
    **dict.fromkeys(("mean", "std"), _numbers),
    "headroom": _of(str, float, int),
    "workspace": parse_size,
    **dict.fromkeys(("no-tf32", "no-check"), _of(bool)),
    "matrix": _of(dict),
}


def _read_table(table: Any, readers: dict[str, Callable[[Any], Any]], where: str) -> dict[str, Any]:
    """Keys may be in any letter case, and have underscores for dashes."""
    if not isinstance(table, dict):
        raise InputError(f"{where} is not a table", hint="see docs/ci.md")
    found = {}
    for given, value in table.items():
        key = given.lower().replace("_", "-")
        if key not in readers:
            raise InputError(f"{where} has an unknown key '{given}'", hint=suggest(key, readers))
        if key in found:
            raise InputError(f"{where} has '{key}' twice", hint="remove one")
        try:
            found[key] = readers[key](value)
        except ValueError as error:
            raise InputError(
                f"{where}: {given} cannot be {value!r}", str(error), hint="see docs/ci.md"
            ) from error
    for key, opposite in (("no-tf32", "tf32"), ("check", "no-check")):
        if key in found:
            found[opposite] = not found.pop(key)
    return found


def read_project(path: Path) -> Project:
    if not path.is_file():
        raise InputError(f"there is no {path}", hint="write one (see docs/ci.md), or give --config")
    try:
        document = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML", str(error)[:300], hint="mend that line"
        ) from error
    sections = dict.fromkeys(("defaults", "engines", "matrix"), _of(dict)) | {"cache": _of(str)}
    top = _read_table(document, sections, str(path))
    defaults = _read_table(top.get("defaults", {}), _READERS, f"{path}: [defaults]")
    defaults.setdefault("matrix", top.get("matrix", {}))
    entries: list[Entry] = []
    for name, table in top.get("engines", {}).items():
        where = f"{path}: [engines.{name}]"
        own = _read_table(table, _READERS, where)
        # An engine's own shapes, precision or target take the place of the shared ones.
        sources = {"ranges", "data", "min-shapes", "opt-shapes", "max-shapes"}
        shared = {k: v for k, v in defaults.items() if k not in sources or not sources & own.keys()}
        matrices = [
            _read_table(t.get("matrix", {}), dict.fromkeys(_AXES, _words), f"the matrix of {where}")
            for t in (defaults, own)
        ]
        matrix = {
            axis: values for axis, values in matrices[0].items() if axis not in own
        } | matrices[1]
        entries += _expand(name, shared | own, matrix, path.parent, where)
    if not entries:
        raise InputError(f"{path} lists no engines", hint="add a table such as [engines.minilm]")
    for field, key in (("name", str), ("output", os.path.abspath)):
        seen: dict[str, Entry] = {}
        for entry in entries:
            if (other := seen.setdefault(key(getattr(entry, field)), entry)) is not entry:
                raise InputError(
                    f"{path}: {other.name} and {entry.name} have one {field}",
                    hint="give each its own",
                )
    return Project(entries, path.parent / top["cache"] if "cache" in top else None)


def _expand(
    name: str, keys: dict[str, Any], matrix: dict[str, tuple[str, ...]], folder: Path, where: str
) -> Iterator[Entry]:
    for required in ("model", "output"):
        if required not in keys:
            raise InputError(f"{where} has no {required}", hint=f'add {required} = "..."')
    if len(keys.get("precision", ())) > 1:
        matrix.setdefault("precision", keys["precision"])
    axes = [axis for axis in _AXES if axis in matrix]
    if not all(matrix.values()) or keys.get("precision") == ():
        raise InputError(f"{where} has an empty list in its matrix", hint="fill it, or remove it")
    for choice in itertools.product(*(matrix[axis] for axis in axes)):
        own = {key: value for key, value in keys.items() if key != "matrix"}
        own |= {axis: (value,) for axis, value in zip(axes, choice, strict=True)}
        (own["precision"],) = own.get("precision", ("fp32",))
        words = {
            "name": name,
            "precision": own["precision"],
            "target": "-".join(own.get("target", ("any",))),
        }
        for key in ("output", "save-onnx"):
            if key in own:
                own[key] = _filled(own[key], words, axes)
        own |= {key: folder / own[key] for key in _PATHS if key in own}
        own |= {
            key: tuple(str(folder / part) for part in own[key]) for key in _PATH_LISTS if key in own
        }
        model, output = own.pop("model"), own.pop("output")
        try:
            if output.suffix.lower() not in ENGINE_SUFFIXES:
                raise InputError(
                    f"cannot build {output.name!r}", hint="end it in .engine, .plan or .trtb"
                )
            options = BuildOptions(
                **{_FIELDS.get(k, k.replace("-", "_")): v for k, v in own.items()}
            )
        except InputError as error:
            error.message = f"{where}: {error.message}"
            raise
        yield Entry("-".join([name, *choice]), name, model, output, options)


def _filled(path: str, words: dict[str, str], axes: Sequence[str]) -> str:
    """An axis of the matrix that the path does not place goes before its suffix."""
    stem, suffix = os.path.splitext(path)
    path = stem + "".join(f"-{{{axis}}}" for axis in axes if f"{{{axis}}}" not in path) + suffix
    for word, value in words.items():
        path = path.replace(f"{{{word}}}", value)
    return path
