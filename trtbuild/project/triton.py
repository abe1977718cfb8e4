"""A model repository for Triton Inference Server."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from trtbuild.engine.bundle import is_bundle
from trtbuild.engine.manifest import Manifest, read_engine, write_engine
from trtbuild.errors import InputError
from trtbuild.files import replacing
from trtbuild.shapes.ranges import envelope
from trtbuild.shapes.signature import TensorSpec

log = logging.getLogger(__name__)

_TYPES = {
    "float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16", "bool": "BOOL",
    **{f"{u}int{bits}": f"{u}int{bits}".upper() for u in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip


def export_triton(
    engine: Path, repository: Path, name: str | None = None, *, python: bool = False
) -> Path:
    """Returns the model's folder. What Triton's TensorRT back end cannot load goes to Python's."""
    manifest, contents = read_engine(engine)
    name = name or engine.stem
    if name in (".", "..") or "/" in name or "\\" in name:
        raise InputError(f"'{name}' cannot name a model", hint="give --name without a slash")
    if libraries := manifest.options.get("plugin_libraries"):
        if python or is_bundle(engine) or manifest.has_plugins:
            raise InputError(
                f"an exported Python model would not load {', '.join(libraries)}",
                hint="write a Python model that calls trtbuild.load with plugin_libraries",
            )
        log.warning("start Triton with --backend-config=tensorrt,plugins=%s", ";".join(libraries))
    if is_bundle(engine) or manifest.has_plugins:
        kind = "a bundle" if is_bundle(engine) else "a plan with trtbuild's plugins"
        log.warning(
            "Triton's TensorRT back end cannot load %s, so this is a Python model, "
            "which needs trtbuild installed there",
            kind,
        )
        python = True
    elif manifest.backend.is_rtx and not python:
        log.warning(
            "this plan loads only in %s, and Triton's own TensorRT back end has TensorRT; "
            "for that, build with --backend tensorrt, or else export with --python",
            manifest.backend,
        )
    folder, text = repository / name, "\n".join(_config(manifest, name, python)) + "\n"
    files = {folder / "config.pbtxt": text.encode()}
    if python:
        files[folder / "1" / "model.py"] = (
            resources.files(__package__).joinpath("triton_model.py.txt").read_bytes()
        )
        kept, other = ("engine.trtb", "engine.plan")[:: 1 if is_bundle(engine) else -1]
        write_engine(folder / "1" / kept, manifest, contents)
        (folder / "1" / other).unlink(missing_ok=True)
    else:
        files[folder / "1" / "model.plan"] = contents[0]
    with replacing(*files) as drafts:
        for draft, data in zip(drafts, files.values(), strict=True):
            draft.write_bytes(data)
    return folder


def max_batch_size(manifest: Manifest) -> int:
    """Triton batches only if every tensor's first axis is the batch."""
    whole, specs = envelope(manifest.profiles), [*manifest.inputs, *manifest.outputs]
    firsts = {spec.shape[0] if spec.shape else None for spec in specs}
    if len(firsts) != 1 or not isinstance(firsts.pop(), str) or manifest.counts or not whole:
        return 0
    bounds = whole[manifest.inputs[0].name]
    has_shape_inputs = any(other.values for other in whole.values())
    return bounds.max[0] if bounds.min[0] < bounds.max[0] and not has_shape_inputs else 0


def _quoted(text: str) -> str:
    escaped = re.sub(r'["\\\x00-\x1f\x7f]', lambda match: f"\\{ord(match[0]):03o}", text)
    return f'"{escaped}"'


def _config(manifest: Manifest, name: str, python: bool) -> Iterator[str]:
    batch, whole = max_batch_size(manifest), envelope(manifest.profiles)
    yield f"name: {_quoted(name)}"
    yield 'backend: "python"' if python else 'platform: "tensorrt_plan"'
    yield f"max_batch_size: {batch}"
    for side, specs in (("input", manifest.inputs), ("output", manifest.outputs)):
        for spec in specs:
            dims = _dims(spec, manifest)[bool(batch) :]
            yield f"{side} {{\n  name: {_quoted(spec.name)}\n  data_type: TYPE_{_TYPES[spec.dtype]}"
            yield f"  dims: {dims or [1]}" + ("" if dims else "\n  reshape { shape: [] }")
            if side == "input" and whole[spec.name].values and not python:
                yield "  is_shape_tensor: true"
            yield "}"
    yield "instance_group {\n  kind: KIND_GPU"
    if not python:
        yield f"  profile: [{', '.join(_quoted(str(n)) for n in range(len(manifest.profiles)))}]"
    yield "}"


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
