"""A model repository for Triton Inference Server."""

from __future__ import annotations

import io
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

import numpy as np

from trtbuild import ownership
from trtbuild.artifact.bundle import is_bundle
from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.storage import pack, read_engine
from trtbuild.errors import InputError, printable
from trtbuild.files import PathLike, file_digest, replacing, sidecar
from trtbuild.project.triton_libraries import libraries_for, place, server_flags
from trtbuild.project.triton_warmup import warmup_points
from trtbuild.shapes.ranges import Point, envelope, nearest_excesses
from trtbuild.shapes.signature import TensorSpec

log = logging.getLogger(__name__)

_TYPES = {
    "float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16", "bool": "BOOL",
    **{f"{u}int{bits}": f"{u}int{bits}".upper() for u in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_CONFIG, _ENGINES = "config.pbtxt", ("1/engine.trtb", "1/engine.plan", "1/engine.plan.json")
_OURS = re.compile(
    r"1/(engine\.(trtb|plan|plan\.json)|model\.(plan|py)|plugins/[\w+-][\w.+-]*)|warmup/\d+-\d+"
)
# Release 0.1.0 signed nothing, so its exports are known by their layout and their code's digest.
_FIRST_CONFIG = re.compile(
    r'name: ".*"\n(backend: "python"|platform: "tensorrt_plan")\nmax_batch_size: \d+\n'
    r'((in|out)put \{\n  name: ".*"\n  data_type: \w+\n  dims: \[.*\]\n'
    r"(  reshape \{ shape: \[\] \}\n)?(  is_shape_tensor: true\n)?\}\n)+"
    r"instance_group \{\n  kind: KIND_GPU\n(  profile: \[.*\]\n)?\}\n"
)
_FIRST_MODEL = "528f3ef26ff02317855fcc1e6db7dcecadef8a69e41ffd7bf078583e93699e7f"


def export_triton(
    engine: Path,
    repository: Path,
    name: str | None = None,
    *,
    python: bool = False,
    assume_batch: bool = False,
    plugin_libraries: Sequence[PathLike] = (),
    warmup: int = 0,
    ranges: Path | None = None,
    dynamic_batching: bool = False,
    max_queue_delay: int | None = None,
) -> Path:
    """Write and return a model's folder, for Python's back end if TensorRT's cannot load it.

    Args:
        assume_batch: The caller vouches that the first axis is a batch.
        plugin_libraries: The engine's, to be copied. By default they are looked for beside it.
        warmup: How many of the commonest shapes in `ranges` to warm up with.
        ranges: By default, the range file that the engine was built from.
        max_queue_delay: The microseconds that a request may wait to be batched.
    """
    if ranges and not warmup:
        raise InputError("--ranges is a setting of --warmup", hint="add --warmup N")
    if max_queue_delay is not None and not dynamic_batching:
        raise InputError(
            "--max-queue-delay is a setting of --dynamic-batching", hint="add --dynamic-batching"
        )
    manifest, contents = read_engine(engine)
    name = name or engine.stem
    if name in (".", "..") or "/" in name or "\\" in name:
        raise InputError(f"'{name}' cannot name a model", hint="give --name without a slash")
    python, folder = _needs_python(engine, manifest, python), repository / name
    files = {"1/model.plan": contents[0]}
    if python:
        code = resources.files(__package__).joinpath("triton_model.py.txt").read_bytes()
        files = {"1/model.py": code}
        if is_bundle(engine):
            pack(packed := io.BytesIO(), manifest, contents)
            files["1/engine.trtb"] = packed.getvalue()
        else:
            files["1/engine.plan"] = contents[0]
            files["1/engine.plan.json"] = manifest.to_json().encode()
    libraries = libraries_for(engine, manifest, plugin_libraries, python)
    files |= {place(name): path.read_bytes() for name, path in libraries.items()}
    flags = [] if python else server_flags(manifest, libraries, folder.absolute())
    batch, why_not = _batch(replace(manifest, batched=True) if assume_batch else manifest, python)
    if dynamic_batching and not batch:
        raise InputError(
            f"Triton cannot batch requests for {engine}",
            why_not or "its inputs and outputs do not all start with one axis that varies",
            hint="leave --dynamic-batching out",
        )
    if why_not:
        log.warning("max_batch_size is 0, as %s", why_not)
    lines = [*_config(manifest, name, python, batch)]
    if python and libraries:
        names = _quoted(" ".join(map(place, libraries)))
        lines.append(f'parameters {{ key: "plugin_libraries" value {{ string_value: {names} }} }}')
    if dynamic_batching:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {max_queue_delay or 0} }}")
    points = warmup_points(engine, manifest, warmup, ranges) if warmup else []
    for number, point in enumerate(points):
        sample, values = _warmup(manifest, python, batch, number, point)
        lines, files = lines + sample, files | values
    if flags:
        lines.append(f"# Start Triton with {printable(' '.join(flags))}")
    files[_CONFIG] = ownership.signed("\n".join(lines) + "\n", files).encode()
    # A second engine beside the model's code would stop it from loading.
    spare = [folder / file for file in _ENGINES if python and file not in files]
    paths, earlier = [folder / file for file in files], _earlier_export(folder)
    ownership.refuse_inputs([*paths, *spare], [engine, sidecar(engine), *libraries.values()])
    for path in (*paths[::-1], *spare):  # The configuration first, as it vouches for the others.
        ownership.require_ours(path, earlier.__contains__)
    with replacing(*paths) as staged_files:
        for staged, data in zip(staged_files, files.values(), strict=True):
            staged.write_bytes(data)
    for path in earlier.difference(paths):
        path.unlink()
        if path.parent.name in ("plugins", "warmup") and not any(path.parent.iterdir()):
            path.parent.rmdir()
    if flags:
        log.warning("start Triton with %s", " ".join(flags))
    return folder


def _earlier_export(folder: Path) -> set[Path]:
    """Return the files of an earlier export that have not been edited."""
    config = folder / _CONFIG
    text = config.read_text(errors="replace") if config.is_file() else ""
    digests: Mapping[str, str | None] | None = ownership.signed_digests(text)
    if digests is None and _FIRST_CONFIG.fullmatch(text):
        is_python = 'backend: "python"' in text
        digests = dict.fromkeys(_ENGINES if is_python else ["1/model.plan"])
        digests |= {"1/model.py": _FIRST_MODEL}
    if digests is None:
        return set()
    present = filter(_OURS.fullmatch, digests)
    return {config} | {
        path
        for file in present
        if (path := folder / file).is_file() and digests[file] in (None, file_digest(path))
    }


def _needs_python(engine: Path, manifest: Manifest, python: bool) -> bool:
    specs, kind = (*manifest.inputs, *manifest.outputs), None
    if is_bundle(engine) or manifest.has_plugins:
        kind = "a bundle" if is_bundle(engine) else "a plan with trtbuild's Python plugins"
    elif not python and (scalar := next((s for s in specs if s.shape == ()), None)):
        kind = f"a plan with a scalar, such as {scalar.name}"
    if kind:
        log.warning(
            "Triton's TensorRT back end cannot load %s, so this is a Python model, "
            "which needs trtbuild installed there",
            kind,
        )
    elif manifest.backend.is_rtx and not python:
        log.warning(
            "this plan loads only in %s, and Triton's own TensorRT back end has TensorRT; "
            "for that, build with --backend tensorrt, or else export with --python",
            manifest.backend,
        )
    python = python or bool(kind)
    if python and (reduced := [spec.name for spec in specs if spec.dtype == "bfloat16"]):
        log.warning("a Python model cannot pass BF16, so these are FP32: %s", ", ".join(reduced))
    return python


def max_batch_size(manifest: Manifest) -> int:
    """Return the largest batch, or 0 unless every first axis is proved to be the batch."""
    whole, specs = envelope(manifest.profiles), [*manifest.inputs, *manifest.outputs]
    firsts = {spec.shape[0] if spec.shape else None for spec in specs}
    if len(firsts) != 1 or not isinstance(firsts.pop(), str) or manifest.counts or not whole:
        return 0
    bounds = whole[manifest.inputs[0].name]
    has_shape_inputs = any(other.values for other in whole.values())
    varies = bounds.min[0] < bounds.max[0]
    return bounds.max[0] if varies and manifest.batched and not has_shape_inputs else 0


def _batch(manifest: Manifest, python: bool) -> tuple[int, str | None]:
    """Return the largest batch, and why it is 0 if there seemed to be one."""
    batch = max_batch_size(replace(manifest, batched=True))
    if batch and not manifest.batched:
        why = manifest.unbatched_because or "the engine is from an earlier trtbuild"
        advice = "if it is one, give --assume-batch"
        return 0, f"the first axis is not proved to be a batch: {why}; {advice}"
    # The TensorRT back end joins requests by itself, and the whole must fit one profile.
    for profile in manifest.profiles if batch and not python else ():
        ends = [
            Point({name: (batch, *bounds.at(corner)[1:]) for name, bounds in profile.items()})
            for corner in ("max", "min")
        ]
        if not any(
            not any(nearest_excesses([own], end) for end in ends) for own in manifest.profiles
        ):
            return 0, f"no profile holds {ends[0]}, which Triton could join"
    return batch, None


def _quoted(text: str) -> str:
    escaped = re.sub(r'["\\\x00-\x1f\x7f]', lambda match: f"\\{ord(match[0]):03o}", text)
    return f'"{escaped}"'


def _config(manifest: Manifest, name: str, python: bool, batch: int) -> Iterator[str]:
    whole = envelope(manifest.profiles)
    yield f"name: {_quoted(name)}"
    yield 'backend: "python"' if python else 'platform: "tensorrt_plan"'
    yield f"max_batch_size: {batch}"
    for side, specs in (("input", manifest.inputs), ("output", manifest.outputs)):
        for spec in specs:
            dims = _dims(spec, manifest)[bool(batch) :]
            yield f"{side} {{\n  name: {_quoted(spec.name)}\n  data_type: {_type(spec, python)}"
            yield f"  dims: {[dim or -1 for dim in dims] or [1]}"
            if batch and not dims:  # Without a batch, Triton refuses an empty shape.
                yield "  reshape { shape: [] }"
            if side == "input" and whole[spec.name].values and not python:
                yield "  is_shape_tensor: true"
            yield "}"
    yield "instance_group {\n  kind: KIND_GPU"
    if not python:
        yield f"  profile: [{', '.join(_quoted(str(n)) for n in range(len(manifest.profiles)))}]"
    yield "}"


def _type(spec: TensorSpec, python: bool) -> str:
    return f"TYPE_{'FP32' if python and spec.dtype == 'bfloat16' else _TYPES[spec.dtype]}"


def _warmup(
    manifest: Manifest, python: bool, batch: int, number: int, point: Point
) -> tuple[list[str], dict[str, bytes]]:
    """Return a sample's lines and files. It is zeros: Triton's random bytes make wild indices."""
    rows = point.shapes[manifest.inputs[0].name][0] if batch else 1
    lines, files = [f"model_warmup {{\n  name: {_quoted(str(point))}\n  batch_size: {rows}"], {}
    for index, spec in enumerate(manifest.inputs):
        dims, data = [*point.shapes[spec.name][bool(batch) :]] or [1], "zero_data: true"
        if spec.name in point.values:
            data = f'input_data_file: "{number}-{index}"'
            values = np.array(point.values[spec.name], spec.dtype)
            files[f"warmup/{number}-{index}"] = values.tobytes()
        value = f"data_type: {_type(spec, python)} dims: {dims} {data}"
        lines.append(f"  inputs {{ key: {_quoted(spec.name)} value {{ {value} }} }}")
    return [*lines, "}"], files


def _dims(spec: TensorSpec, manifest: Manifest) -> list[int]:
    if spec.shape is None or spec.dtype not in _TYPES:
        raise InputError(
            f"Triton cannot describe {spec}",
            hint="it needs a fixed rank, and a type among " + ", ".join(_TYPES),
        )
    if bounds := envelope(manifest.profiles).get(spec.name):
        return [
            low if low == high else -1 for low, high in zip(bounds.min, bounds.max, strict=True)
        ]
    return [dim if isinstance(dim, int) else -1 for dim in spec.shape]
