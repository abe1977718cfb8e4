"""We replace or delete only what was named as an output, or what we can show that we wrote.

An output that is also an input is refused. Every command and function asks here before it works.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from trtbuild.errors import InputError
from trtbuild.files import MAX_TEXT_BYTES, PathLike, check_writable, is_sealed, read_text, sidecar

MODEL, RANGES, ENGINE, REPORT = "a model", "a range file", "an engine", "a report"
TIMING_CACHE = "a timing cache"
DUMP_MARK, DUMP_WEIGHTS = "written by trtbuild build --dump-passes", "weights.data"
DUMP_GRAPHS = "[0-9][0-9]-*.onnx"
_KINDS = {
    ".onnx": MODEL,
    ".pbtxt": RANGES,
    **dict.fromkeys((".engine", ".plan", ".trt", ".trtb"), ENGINE),
    **dict.fromkeys((".npz", ".npy", ".csv", ".jsonl", ".png", ".jpg", ".jpeg"), "data"),
    **dict.fromkeys((".py", ".toml"), "source"),
}
_STAGED = re.compile(r"\.(.{1,48})\.[0-9a-f]{8}\.part")
_CACHED = {
    "engines": r"[0-9a-f]{64}\.trtb",
    "timing": r"\d+(\.\w+)+(-sm\d+)*-(own|ampere-plus|same-compute-capability)",
    "kernels": r"\w+-[0-9a-f]{32}-sm\d+\.cubin",
    "tiles": r"[0-9a-f]{32}",
    "runtime": r"[0-9a-f]{32}-sm\d+-\d.*",
}
_SIGNATURE = re.compile(
    r"(?s)(.*)# trtbuild wrote this, and replaces it unless it is edited: (\w+)\n"
)


def _identity(path: PathLike) -> object:
    """Return what is the same for each name of a file, through a symbolic or a hard link."""
    with suppress(OSError):
        stat = os.stat(path)
        return stat.st_dev, stat.st_ino
    return os.path.realpath(path)


def check_outputs(
    outputs: Iterable[tuple[PathLike | None, str]], inputs: Iterable[PathLike | None] = ()
) -> None:
    """Take each named output with its kind. `inputs` is gone through only if an output exists."""
    named = [(Path(path), kind) for path, kind in outputs if path is not None]
    for path, _ in named:
        check_writable(path)
    beside = [sidecar(path) for path, kind in named if _has_sidecar(path, kind)]
    for path in beside:
        check_writable(path)
    written: dict[object, Path] = {}
    for path in (*(path for path, _ in named), *beside):
        if written.setdefault(_identity(path), path) is not path:
            raise InputError(f"two outputs would overwrite {path}", hint="name another file")
    refuse_inputs(written.values(), inputs)
    for path, kind in named:
        is_ours = _has_sidecar(path, kind) and sidecar(path).exists()  # Which is checked below.
        if (
            (held := _KINDS.get(path.suffix.lower(), kind)) != kind
            and path.exists()
            and not is_ours
        ):
            raise InputError(
                f"{path} is {held} by its name, and {kind} would overwrite it",
                hint="name another file, or delete it first",
            )
        if _has_sidecar(path, kind):
            check_sidecar(path)


def _has_sidecar(path: Path, kind: str) -> bool:
    return kind == RANGES or (kind == ENGINE and path.suffix.lower() != ".trtb")


def refuse_inputs(outputs: Iterable[Path], inputs: Iterable[PathLike | None]) -> None:
    existing = {_identity(path): path for path in outputs if path.exists()}
    for path in filter(None, inputs if existing else ()):
        if output := existing.get(_identity(path)):
            raise InputError(
                f"{output} is also an input, and the output would overwrite it",
                *([f"it is {path}"] if Path(path) != output else []),
                hint="name another output",
            )


def require_ours(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """Refuse to go on if a file that nobody named is in the way, and is not shown to be ours."""
    if os.path.lexists(path) and not is_ours(path):
        raise InputError(
            f"{path} would be replaced, but trtbuild did not write it, or it was edited since",
            hint="move it away or delete it, or name another output",
        )


def check_sidecar(path: Path) -> None:
    require_ours(sidecar(path), lambda beside: _is_sidecar(beside, path))


def _is_sidecar(beside: Path, path: Path) -> bool:
    """Return whether it is statistics or a manifest, or is damaged and beside its file."""
    if not beside.is_file() or beside.stat().st_size > MAX_TEXT_BYTES:
        return False
    try:
        record = json.loads(read_text(beside))
    except (InputError, ValueError, RecursionError):
        return path.exists()
    keys = record.keys() if isinstance(record, dict) else set()
    return bool({"model_digest", "segments"} & keys)


def unused_name(path: Path, tag: str) -> Path:
    """Return a name beside `path`, with `tag` before its suffix, that nothing has yet."""
    tags = (f"{tag}-{number}" if number > 1 else tag for number in itertools.count(1))
    names = (path.with_name(f"{path.stem}.{each}{path.suffix}") for each in tags)
    return next(name for name in names if not any(map(os.path.lexists, (name, sidecar(name)))))


def result_mark(path: Path) -> bytes:
    """Return the zip comment of a result of `run`, by which a renamed copy is the user's."""
    return f"trtbuild run {path.name}".encode()


def is_result(path: Path, outputs: Iterable[str] = ()) -> bool:
    """Return whether `run` wrote it: it is marked, or as in 0.1.0 holds just the `outputs`."""
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = {f"{name}.npy" for name in outputs}
        holds_outputs = bool(members) and members == set(archive.namelist())
        return archive.comment == result_mark(path) or holds_outputs
    return False


def check_dump(
    folder: Path, outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]
) -> None:
    """Refuse a `--dump-passes` folder whose files would take the place of an input or an output."""
    folder = folder.resolve()
    refuse_inputs(earlier_dump(folder), inputs)
    for path in (Path(path).resolve() for path in outputs if path):
        if path == folder or (path.parent == folder and path.match(DUMP_GRAPHS)):
            raise InputError(f"two outputs would overwrite {path}", hint="name another folder")


def earlier_dump(folder: Path) -> list[Path]:
    """Return the files of an earlier `--dump-passes`, and refuse any others with such names."""

    def is_marked(path: Path) -> bool:
        with suppress(OSError), path.open("rb") as file:
            return DUMP_MARK.encode() in file.read(1024)
        return False

    check_writable(folder / DUMP_WEIGHTS)
    paths = [*folder.glob(DUMP_GRAPHS), *folder.glob(DUMP_WEIGHTS)]
    for path in paths:
        require_ours(path, is_marked)
    return paths


def staged_for(path: Path) -> str | None:
    """Return the start of its target's name, if it is a file that `replacing` staged."""
    match = _STAGED.fullmatch(path.name)
    return match[1] if match else None


def is_cached(path: Path) -> bool:
    """Return whether a file in the cache's folders has a name, or else a seal, of ours."""
    kind = path.parent.name
    if staged_for(path):
        return True
    return bool(re.fullmatch(_CACHED[kind], path.name)) and (kind != "tiles" or is_sealed(path))


def signed(text: str, companions: Mapping[str, bytes]) -> str:
    """Add comments that show later that we wrote a text file, and the files that go with it."""
    for name, data in companions.items():
        text += f"# {name} {hashlib.sha256(data).hexdigest()}\n"
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f"{text}# trtbuild wrote this, and replaces it unless it is edited: {digest}\n"


def signed_digests(text: str) -> dict[str, str] | None:
    """Return the digests of the files that go with a text from `signed`, unless it was edited."""
    match = _SIGNATURE.fullmatch(text)
    if not match or hashlib.sha256(match[1].encode()).hexdigest() != match[2]:
        return None
    return dict(re.findall(r"(?m)^# (\S+) ([0-9a-f]{64})$", match[1]))
