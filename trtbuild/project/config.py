"""trtbuild.toml: a table for each engine, with `build`'s long options as keys."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtbuild import flags
from trtbuild.artifact.storage import ENGINE_SUFFIXES
from trtbuild.errors import InputError, suggest
from trtbuild.files import read_text
from trtbuild.options.build import BuildOptions

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

NAME = "trtbuild.toml"
_AXES = ("precision", "target")


@dataclass(frozen=True)
class Entry:
    name: str
    table: str
    """Its name less what the matrix added."""
    model: Path
    output: Path
    options: BuildOptions
    config: Path | None = None
    """The file that lists it."""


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


_FLAGS = {flag.name: (name, flag) for name, flag in flags.of(BuildOptions).items()}
_OPPOSITES = {
    key.removeprefix("no-") if key.startswith("no-") else f"no-{key}": key
    for key, (name, _) in _FLAGS.items()
    if key.startswith("no-") or getattr(BuildOptions, name) is True
}
_READERS: dict[str, flags.Reader] = {
    **{key: flag.read for key, (_, flag) in _FLAGS.items()},
    **dict.fromkeys(_OPPOSITES, flags.one(bool)),
    **dict.fromkeys(("model", "output"), flags.one(str)),
    **dict.fromkeys(_AXES, flags.words),
    "matrix": flags.one(dict),
}
_PATHS = {"model": "input", "output": "output"} | {k: f.path for k, (_, f) in _FLAGS.items()}


def _read_table(table: Any, readers: dict[str, flags.Reader], where: str) -> dict[str, Any]:
    """Read a table, whose keys may be in any letter case, with underscores for dashes."""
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
    for key, opposite in _OPPOSITES.items():
        if key in found:
            found[opposite] = not found.pop(key)
    return found


def read_project(path: Path) -> Project:
    if not path.is_file():
        raise InputError(f"there is no {path}", hint="write one (see docs/ci.md), or give --config")
    project = parse_project(read_text(path), path)
    if not project.entries:
        raise InputError(f"{path} lists no engines", hint="add a table such as [engines.minilm]")
    return project


def parse_project(text: str, path: Path) -> Project:
    """Read the text of the file at `path`, which may list no engines."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML", str(error)[:300], hint="mend that line"
        ) from error
    sections = dict.fromkeys(("defaults", "engines", "matrix"), flags.one(dict)) | {
        "cache": flags.one(str)
    }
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
            _read_table(
                t.get("matrix", {}), dict.fromkeys(_AXES, flags.words), f"the matrix of {where}"
            )
            for t in (defaults, own)
        ]
        matrix = {
            axis: values for axis, values in matrices[0].items() if axis not in own
        } | matrices[1]
        entries += _expand(name, shared | own, matrix, path, where)
    seen: dict[tuple[str, str], Entry] = {}
    for entry in entries:
        paths = {"output": entry.output, "dump-passes": entry.options.dump_passes}
        unique = {"name": entry.name} | {key: os.path.abspath(p) for key, p in paths.items() if p}
        for key, value in unique.items():
            if (other := seen.setdefault((key, value), entry)) is not entry:
                message = f"{path}: {other.name} and {entry.name} have one {key}"
                raise InputError(message, hint="give each its own")
    return Project(entries, path.parent / top["cache"] if "cache" in top else None)


def _expand(
    name: str, keys: dict[str, Any], matrix: dict[str, tuple[str, ...]], config: Path, where: str
) -> Iterator[Entry]:
    folder = config.parent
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
        (own["precision"],) = own.get("precision", (BuildOptions.precision,))
        words = {
            "name": name,
            "precision": own["precision"],
            "target": "-".join(own.get("target", ("any",))),
        }
        for key, value in own.items():
            if _PATHS[key] and isinstance(value, tuple):
                own[key] = tuple(str(folder / part) for part in value)
            elif _PATHS[key]:
                own[key] = folder / (
                    _filled(value, words, axes) if _PATHS[key] == "output" else value
                )
        model, output = own.pop("model"), own.pop("output")
        try:
            if output.suffix.lower() not in ENGINE_SUFFIXES:
                raise InputError(
                    f"cannot build {output.name!r}", hint="end it in .engine, .plan or .trtb"
                )
            options = BuildOptions(**{_FLAGS[k][0]: v for k, v in own.items()})
        except InputError as error:
            error.message = f"{where}: {error.message}"
            raise
        yield Entry("-".join([name, *choice]), name, model, output, options, config)


def _filled(path: str, words: dict[str, str], axes: Sequence[str]) -> str:
    """Fill a path in. An axis of the matrix that it does not place goes before its suffix."""
    stem, suffix = os.path.splitext(path)
    path = stem + "".join(f"-{{{axis}}}" for axis in axes if f"{{{axis}}}" not in path) + suffix
    for word, value in words.items():
        path = path.replace(f"{{{word}}}", value)
    return path
