"""Shape logs in CSV and JSON Lines, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import functools
import json
import logging
import math
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from trtbuild import limits
from trtbuild.calibration.sample import Logged
from trtbuild.errors import InputError, did_you_mean, suggest
from trtbuild.files import read_text
from trtbuild.shapes.profiles import MissingShapesError, profile_from_shapes
from trtbuild.shapes.ranges import Point
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.syntax import parse_shape

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t"
_FORM = "write a header with the inputs' names and perhaps `count`, then rows such as 1x3x48x320"
Row = dict[str, str]


def read_log(
    path: Path, inputs: Sequence[TensorSpec], shape_inputs: Collection[str]
) -> Iterator[Logged]:
    """Yield a log's rows. An input may be left out if its shape is fixed, or follows."""
    names, ignored = [spec.name for spec in inputs], set[str]()

    @functools.lru_cache(1 << 16)
    def point(cells: tuple[tuple[str, str], ...]) -> Point:
        given = {name: parse_shape(cell) for name, cell in cells}
        found = Point.at(
            profile_from_shapes(inputs, shape_inputs, {"opt": given}, "the row"), "opt"
        )
        sizes = (math.prod(found.shapes[spec.name]) * _bytes(spec) for spec in inputs)
        limits.check_sample(sum(sizes), "the row")
        return found

    named = functools.cache(functools.partial(column, names=tuple(names)))
    for line, row in rows(path, names):
        source, cells = f"{path}, line {line}", dict[str | None, str]()
        try:
            for heading, cell in row.items():
                if (name := named(heading)) is None:
                    ignored.add(heading)
                elif cells.setdefault(name, cell) is not cell:
                    raise ValueError(f"two columns are for {name or 'count'}")
            count = _count(cells.pop("", "1"))
            found = point(tuple((name, cell) for name, cell in cells.items() if name and cell))
        except ValueError as error:
            raise InputError(f"{source}: {error}", hint=_FORM) from error
        except MissingShapesError as error:
            hint = f"for '{min(ignored)}', {suggest(min(ignored), names)}" if ignored else _FORM
            raise InputError(f"{source} has no shape for", *error.details, hint=hint) from error
        except InputError as error:
            raise InputError(
                f"{source}: {error.message}", *error.details, hint=error.hint
            ) from error
        if count:
            yield Logged(source, inputs, found, count)
    if ignored:
        log.warning(
            "%s: no input is named %s, so that is not read", path, " or ".join(sorted(ignored))
        )


def _bytes(spec: TensorSpec) -> int:
    return 1 if spec.dtype == "unknown" else np.dtype(spec.dtype).itemsize


def column(heading: str, names: Sequence[str]) -> str | None:
    """Return the input that a heading names, or "" for the count."""
    if heading in names:
        return heading
    alike = [name for name in names if name.casefold() == heading.strip().casefold()]
    if len(alike) > 1:
        raise ValueError(f"'{heading}' could be {' or '.join(alike)}")
    return alike[0] if alike else "" if heading.strip().casefold() == "count" else None


def _count(cell: str) -> int:
    if re.fullmatch(r"\d{1,3}([.,]\d{3})+", cell):
        raise ValueError(f"the count '{cell}' is ambiguous, as it may or may not be in thousands")
    if not (match := re.fullmatch(r"([0-9]{1,15})(\.0)?", cell or "1")):
        raise ValueError(f"the count '{cell[:40]}' is not a whole number")
    return int(match[1])


def rows(path: Path, names: Sequence[str]) -> Iterator[tuple[int, Row]]:
    lines = enumerate(read_text(path).split("\n"), 1)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return ((n, _record(path, n, line)) for n, line in lines if not _is_idle(line))
    return _table(path, lines, names)


def _is_idle(line: str) -> bool:
    return not line.strip(' \t,;"') or line.lstrip().startswith(("#", "//"))


def _record(path: Path, number: int, line: str) -> Row:
    try:
        record = json.loads(line)
        if not isinstance(record, dict):
            raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}, line {number} is not a JSON object",
            str(error),
            hint='write a line such as {"x": [1, 3, 48, 320], "count": 5} for each shape',
        ) from error
    return {key: v if isinstance(v, str) else json.dumps(v) for key, v in record.items()}


def _table(
    path: Path, lines: Iterator[tuple[int, str]], names: Sequence[str]
) -> Iterator[tuple[int, Row]]:
    known, seen = {name.casefold() for name in names}, list[str]()
    for number, line in lines:  # Titles come before the header.
        options = {mark: _cells(path, number, line, mark) for mark in _SEPARATORS}
        separator = max(options, key=lambda mark: sum(c.casefold() in known for c in options[mark]))
        if known.intersection(cell.casefold() for cell in options[separator]):
            header = options[separator]
            break
        seen += (
            [] if seen or _is_idle(line) else [cell for cells in options.values() for cell in cells]
        )
    else:
        nearest = next(filter(None, (did_you_mean(cell, names) for cell in seen)), None)
        raise InputError(
            f"{path} has no header that names an input",
            f"the inputs are {', '.join(names)}",
            hint=nearest or _FORM,
        )
    if len(set(filter(None, header))) < len([*filter(None, header)]):
        raise InputError(f"{path}, line {number}: two columns have one name", hint=_FORM)
    for number, line in lines:
        cells = [] if _is_idle(line) else _cells(path, number, line, separator)
        if any(cells[len(header) :]) or any(
            c and not h for h, c in zip(header, cells, strict=False)
        ):
            raise InputError(
                f"{path}, line {number} has more cells than the header has names",
                "where commas part the cells, it is ambiguous which of them belong to a shape",
                hint="write shapes as 1x3x48x320, or put them in brackets or quotes",
            )
        if cells and cells != header:  # Logs that were joined repeat it.
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _cells(path: Path, number: int, line: str, separator: str) -> list[str]:
    """Split a line into cells. A shape in brackets is one, even with no quotes around it."""
    try:
        parts = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: {error}", hint=_FORM) from error
    cells: list[list[str]] = []
    is_open = False
    for part in (part.strip() for part in parts):
        if is_open:
            cells[-1].append(part)
        else:
            cells.append([part])
        is_open = (is_open or bool(re.match(r"[\[(]\s*-?\d+$", part))) and not part.endswith(
            ("]", ")")
        )
    texts = [",".join(cell) for cell in cells]
    return [f"[{text}]" if re.fullmatch(r"\d+(, ?\d+){2,}", text) else text for text in texts]
