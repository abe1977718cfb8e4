"""Judge, by content alone, whether an engine is what its entry would build."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from trtbuild.artifact import backends, fingerprint
from trtbuild.artifact.backends import Backend
from trtbuild.artifact.bundle import MANIFEST, is_bundle, opened, read_member
from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.storage import is_whole, pack, read_engine, read_manifest
from trtbuild.errors import InputError
from trtbuild.files import file_digest, steady
from trtbuild.gpu.devices import find_gpu
from trtbuild.options.build import is_estimable
from trtbuild.options.builder import targets
from trtbuild.project.config import Entry
from trtbuild.shapes.statistics import Collection, stored_digest


@dataclass(frozen=True)
class Wanted:
    parts: dict[str, str]
    """The fingerprint, less the operators, which are known only once it is built."""
    backend: Backend
    targets: tuple[str, ...]

    @classmethod
    def of(cls, manifest: Manifest) -> Wanted:
        parts = {
            n: d for n, d in manifest.fingerprint.items() if not n.startswith(fingerprint.OPERATOR)
        }
        return cls(parts, manifest.backend, manifest.targets)

    @property
    def key(self) -> str:
        return fingerprint.digest_of([self.parts, self.backend, sorted(self.targets)])


@dataclass(frozen=True)
class Assessment:
    wanted: Wanted
    changes: list[str]
    """Empty if the engine is up to date."""


def assess(entry: Entry, *, to_build: bool) -> Assessment:
    """Return what changed. Unless `to_build`, an open back end or target is the manifest's."""
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(file_digest, entry.model) if entry.output.exists() else None
        try:
            manifest, damage = _read(entry.output), []
        except InputError as error:
            manifest = None
            damage = [" ".join([error.message, *(f"({why})" for why in error.details)])]
            damage = damage if hashing else ["it is not built yet"]
    own = hashing.result() if hashing and not hashing.exception() else ""
    digests, inputs = _model(entry.model, own, manifest)
    parts, options = fingerprint.of_model(digests), entry.options
    parts |= options.fingerprint(entry.output) | _estimates(entry, manifest, to_build)
    if options.ranges:
        path, old = Path(options.ranges), manifest.fingerprint if manifest else {}
        is_same = manifest and manifest.ranges_digest == stored_digest(path)
        if is_same and parts.items() <= old.items():
            parts |= {name: old.get(name, "") for name in ("ranges", "statistics")}
        else:
            asked = parts["model"], inputs, entry.output, options.recorded()
            parts |= fingerprint.of_ranges(Collection.read(path), *asked)
    wanted = Wanted(parts, *_platform(entry, None if to_build else manifest, to_build))
    if options.save_onnx and manifest and not Path(options.save_onnx).exists():
        damage.append(f"{options.save_onnx} is missing")
    return Assessment(wanted, damage + (changes(manifest, wanted, entry) if manifest else []))


def _read(engine: Path) -> Manifest:
    if not is_bundle(engine):
        with steady(engine):  # Hashed as a stream, which is faster than reading it whole.
            if (manifest := read_manifest(engine)).segments[0].digest == file_digest(engine):
                return manifest
    manifest, contents = read_engine(engine)
    if is_bundle(engine):  # The digests cover its members, and this the bytes between them.
        with opened(engine) as archive:
            text, again = read_member(archive, MANIFEST).decode(), io.BytesIO()
        pack(again, manifest, contents, text)
        if not is_whole(manifest, contents) or again.getbuffer() != engine.read_bytes():
            raise InputError(f"{engine} has been altered")
    return manifest


def _model(path: Path, own: str, manifest: Manifest | None) -> tuple[dict[str, str], list[str]]:
    """Return its digests and inputs, parsing it only if the manifest is of another model."""
    if manifest and manifest.fingerprint.get("model file") == own:
        prefix = fingerprint.EXTERNAL
        names = [
            name.removeprefix(prefix) for name in manifest.fingerprint if name.startswith(prefix)
        ]
        if all((path.parent / name).is_file() for name in names):
            digests = {"": own} | {name: file_digest(path.parent / name) for name in sorted(names)}
            return digests, [spec.name for spec in manifest.inputs]
    from trtbuild.model.outline import outline

    return outline(path)


def _estimates(entry: Entry, manifest: Manifest | None, to_build: bool) -> dict[str, str]:
    """Return what this GPU would give. Without one, or unless `to_build`, the manifest's stands."""
    if not is_bundle(entry.output):
        return {}
    gpu = find_gpu(entry.options.device) if to_build or not manifest else None
    if manifest and not gpu:
        return fingerprint.of_estimates(fingerprint.ESTIMATES in manifest.fingerprint)
    return fingerprint.of_estimates(is_estimable(entry.options, gpu))


def _platform(
    entry: Entry, manifest: Manifest | None, to_build: bool
) -> tuple[Backend, tuple[str, ...]]:
    options = entry.options
    named = {"rtx": backends.RTX, "tensorrt": backends.TENSORRT}.get(options.backend)
    if manifest and named in (None, manifest.backend.name):
        backend = backends.installed(manifest.backend.name) or manifest.backend
        return backend, tuple(options.targets) if backend.is_rtx else manifest.targets
    gpu = find_gpu(options.device)
    if to_build:
        backend = backends.choose(options.backend, gpu)
    else:
        name = named or (
            backends.TENSORRT if gpu and backends.installed(backends.TENSORRT) else backends.RTX
        )
        backend = backends.installed(name) or Backend(name, "(not installed)")
    return backend, targets(backend, options, gpu)


def changes(manifest: Manifest, wanted: Wanted, entry: Entry) -> list[str]:
    built, found = manifest.fingerprint, []
    used = [
        name.removeprefix(fingerprint.OPERATOR)
        for name in built
        if name.startswith(fingerprint.OPERATOR)
    ]
    now = wanted.parts | fingerprint.of_operators(used)
    changed = [name for name in {**built, **now} if built.get(name) != now.get(name)]
    for name in changed:
        if name == "options":
            found += _option_changes(manifest.options, entry.options.recorded()) or [
                "the options changed"
            ]
        elif name == "trtbuild":
            found.append(f"trtbuild changed from {built.get(name)} to {now[name]}")
        elif name == fingerprint.ESTIMATES:
            were = "were" if name in built else "were not"
            found += [] if "options" in changed else [f"its kernels {were} chosen for Hopper"]
        elif name.startswith(fingerprint.OPERATOR):
            found.append(f"the source of the {name} changed")
        elif name.startswith(fingerprint.EXTERNAL):
            found.append(f"the model's {name} changed")
        elif name != "model" and not (name == "statistics" and "model" in changed):
            found.append(f"the {name.removesuffix(' file')} changed")
    if changed and not found:
        found.append("the model changed")
    if manifest.backend != wanted.backend:
        found.append(f"the back end changed from {manifest.backend} to {wanted.backend}")
    if sorted(manifest.targets) != sorted(wanted.targets) and not wanted.backend.is_rtx:
        found.append(
            f"the target changed from {', '.join(manifest.targets)} to {', '.join(wanted.targets)}"
        )
    return found


def _option_changes(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    def shown(value: object) -> str:
        return "its default" if value is None else json.dumps(value, ensure_ascii=False).strip('"')

    return [
        f"the option {name.replace('_', '-')} changed "
        f"from {shown(before.get(name))} to {shown(after.get(name))}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]
