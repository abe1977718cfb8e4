"""The data files that a path or glob stands for, and those that it passes over."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from trtbuild.errors import InputError

ARRAYS, TEST_SETS, PICTURES, LOGS = KINDS = "arrays", "test data sets", "pictures", "shape logs"
ACCEPTED = (
    "give .npz or .npy files, pictures, test_data_set folders, .csv or .jsonl shape logs, "
    "a folder or glob of those, or file.py[:function]"
)
PB_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
LOG_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_NO_PICTURES = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
"""Pillow knows these, but hands them to another program or cannot decode them."""


@functools.cache
def picture_formats() -> dict[str, str]:
    """Return the formats that Pillow decodes, by suffix."""
    from PIL import Image

    known = Image.registered_extensions().items()
    return {suffix: name for suffix, name in known if name in Image.OPEN.keys() - _NO_PICTURES}


def kind_of(path: str) -> str | None:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".npz", ".npy"):
        return ARRAYS
    if suffix in LOG_SUFFIXES:
        return LOGS
    if PB_INPUT.fullmatch(os.path.basename(path)):
        return TEST_SETS
    return PICTURES if suffix in picture_formats() else None


@dataclass
class Found:
    files: list[str] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    """Paths, by reason."""

    def skip(self, path: str, reason: str) -> None:
        self.skipped.setdefault(reason, []).append(path)

    def notes(self) -> list[str]:
        return [
            f"skipped {len(paths):,} file{'s, such as' if paths[1:] else ','} {min(paths)}: {why}"
            for why, paths in self.skipped.items()
        ]


def find(text: str) -> Found:
    """Return the files that a path or glob stands for, which are all of one kind."""
    matches = [text] if os.path.exists(text) else glob.glob(text, recursive=True)
    if not matches:
        raise InputError(f"no such data: {text}", hint=ACCEPTED)
    found = walk(matches)
    kinds = {file: kind_of(file) for file in found.files}
    present = set(kinds.values())
    chosen = next((kind for kind in KINDS if kind in present), None)
    found.files = [file for file, kind in kinds.items() if kind == chosen]
    for file, kind in kinds.items():
        if kind and kind != chosen:
            found.skip(file, f"of {text}, the {chosen} are read, and not the {kind}")
        elif not kind and not re.fullmatch(r"output_\d+\.pb", os.path.basename(file)):
            found.skip(file, "not a kind of data that trtbuild reads")
    if chosen is None and os.path.isfile(text):
        raise InputError(f"{text} is not a kind of data that trtbuild reads", hint=ACCEPTED)
    if chosen is None:
        raise InputError(f"{text} holds no samples", *found.notes(), hint=ACCEPTED)
    return found


def walk(paths: Iterable[str]) -> Found:
    """Return the files among and under `paths`, through links too, with 2 sorted before 10."""
    found, files, seen = Found(), set(), set()

    def unreadable(error: OSError) -> None:
        found.skip(error.filename, f"a folder that cannot be read ({error.strerror})")

    for path in paths:
        files.update([] if os.path.isdir(path) else [path])
        tree = os.walk(path, onerror=unreadable, followlinks=True) if os.path.isdir(path) else ()
        for folder, folders, names in tree:
            if (real := os.path.realpath(folder)) in seen:  # It is read once, under another name.
                folders.clear()
                continue
            seen.add(real)
            for name in (*folders, *names):
                if name.startswith((".", "__MACOSX")) and (name in folders or kind_of(name)):
                    found.skip(os.path.join(folder, name), "hidden")
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
            files.update(os.path.join(folder, name) for name in names if not name.startswith("."))
    for file in sorted(files, key=lambda x: (re.sub(r"\d+", lambda m: m[0].zfill(20), x), x)):
        if os.path.exists(file):
            found.files.append(file)
        else:
            found.skip(file, "a link to nothing")
    return found
