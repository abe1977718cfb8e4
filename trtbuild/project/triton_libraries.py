"""The plugin libraries that go into an exported model, and the flags that make Triton load them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from trtbuild.artifact.manifest import Manifest
from trtbuild.errors import InputError
from trtbuild.files import PathLike, file_digest
from trtbuild.options.builder import check_libraries
from trtbuild.plugins.native.library import is_native

FOLDER = "1/plugins"


def libraries_for(
    engine: Path, manifest: Manifest, given: Sequence[PathLike], python: bool
) -> dict[str, Path]:
    """Return the file to copy for each library of the engine's, by its name in the manifest."""
    check_libraries(given)
    needed: list[str] = manifest.options.get("plugin_libraries", [])
    found: dict[str, Path] = {}
    for path in map(Path, given):
        # Ours may have been compiled again for the server, under any name.
        name = (is_native(path) and manifest.native_library) or path.name
        if name not in needed or found.setdefault(name, path) != path:
            raise InputError(
                f"{path} is not one more of the libraries that {engine} was built with",
                f"those are: {', '.join(needed) or 'none'}",
                hint="leave it out of --plugin-library",
            )
    if python:  # Its code would load them unasked, so they must be named.
        if missing := [name for name in needed if name not in found]:
            raise InputError(
                f"an exported Python model would not load {', '.join(missing)}",
                hint="give each with --plugin-library",
            )
    elif manifest.options.get("embed_plugins"):
        if found:
            raise InputError(f"{engine} holds its libraries", hint="leave --plugin-library out")
    else:
        for name in needed:
            if name not in found and (path_nearby := _nearby(engine, manifest, name)):
                found[name] = path_nearby
        if manifest.native_library and manifest.native_library not in found:
            raise InputError(
                f"{engine} needs {manifest.native_library}, which is not beside it, or has changed",
                hint="give it with --plugin-library; `trtbuild plugins compile` makes one",
            )
    if len(set(map(place, found))) < len(found):
        raise InputError(f"the names {', '.join(found)} are too alike", hint="rename a library")
    return found


def _nearby(engine: Path, manifest: Manifest, name: str) -> Path | None:
    """Return the very file that the engine was built with, if it is beside that or here."""
    digest = manifest.fingerprint.get(f"plugin library {name}")
    paths = (folder / Path(name).name for folder in (engine.parent, Path()))
    return next((path for path in paths if path.is_file() and file_digest(path) == digest), None)


def place(name: str) -> str:
    """Return a library's path in the model's folder, with a name that is safe in a flag."""
    return f"{FOLDER}/{re.sub(r'^[.]|[^A-Za-z0-9_.+-]', '_', name)}"


def server_flags(manifest: Manifest, copied: Mapping[str, Path], folder: Path) -> list[str]:
    """Return what the TensorRT back end must be started with, quoted for a shell."""
    options, settings = manifest.options, []
    if options.get("plugin_libraries") and not options.get("embed_plugins"):
        paths = [str(folder / place(n)) if n in copied else n for n in options["plugin_libraries"]]
        if any(";" in path for path in paths):
            raise InputError(
                f"Triton cannot load {' and '.join(paths)}, as it splits such paths at a semicolon",
                hint="choose a repository and a --name without one",
            )
        settings.append(f"plugins={';'.join(paths)}")
    if options.get("version_compatible") or options.get("embed_plugins"):
        settings.append("version-compatible=true")  # It is Triton's switch for any code in a plan.
    return [shlex.quote(f"--backend-config=tensorrt,{setting}") for setting in settings]
