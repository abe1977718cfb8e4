"""A folder for each model, which holds it as it was when its session opened."""

from __future__ import annotations

import glob
import hashlib
import json
import mmap
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from .ledger import exclusive

ABOUT, COPY = "model.json", "model.onnx"
FOLDER = re.compile(r"([\w-]+)-[0-9a-f]{16}", re.ASCII)
_EXTERNAL = b"\x0a\x08location"
"""How the key that names a tensor's external file is stored."""

Source = Any
"""A model's path, or its bytes."""


def register(
    root: str, source: Source, find_shape_inputs: Callable[[str], Sequence[str]]
) -> tuple[str, Sequence[str]]:
    """Return the model's folder in `root`, and the inputs whose contents decide shapes."""
    if isinstance(source, bytes):
        return _register(root, source, None, find_shape_inputs)
    path = os.path.abspath(source)
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _register(root, data, path, find_shape_inputs)


def _register(
    root: str, data: Any, path: str | None, find_shape_inputs: Callable[[str], Sequence[str]]
) -> tuple[str, Sequence[str]]:
    digest = key = hashlib.sha256(data).hexdigest()
    whole = path if path and data.find(_EXTERNAL, 0) >= 0 else None
    if whole:  # Models that differ only in their external weights have one digest.
        key = hashlib.sha256(digest.encode() + os.fsencode(whole)).hexdigest()
    stem = os.path.splitext(os.path.basename(path or ""))[0]
    stem = re.sub(r"[^\w-]+", "_", stem, flags=re.ASCII).strip("_-")[:64] or "model"
    with exclusive(root):
        known = glob.glob(os.path.join(glob.escape(root), f"*-{key[:16]}"))
        folder = known[0] if known else os.path.join(root, f"{stem}-{key[:16]}")
        os.makedirs(folder, exist_ok=True)
        copy, about = os.path.join(folder, COPY), os.path.join(folder, ABOUT)
        if not os.path.exists(copy):
            _replace(copy, data)
        if os.path.exists(about):
            with open(about, "rb") as file:
                shape_inputs: Sequence[str] = json.load(file)["shape_inputs"]
        else:
            shape_inputs = find_shape_inputs(whole or copy)
        facts = {"format": 1, "path": path, "digest": digest, "shape_inputs": shape_inputs}
        _replace(about, json.dumps(facts).encode())
    return folder, shape_inputs


def _replace(path: str, data: Any) -> None:
    with open(f"{path}.part", "wb") as file:
        file.write(data)
    os.replace(file.name, path)
