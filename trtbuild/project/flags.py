"""Profiles as other tools' flags."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from trtbuild.artifact.manifest import Manifest
from trtbuild.errors import InputError
from trtbuild.shapes.ranges import CORNERS, Ranges, format_shape
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.statistics import Collection


def flags_for(tool: str, path: Path, record: object, model: Path | None) -> str:
    """Return a tool's flags, quoted for a shell. A shape tensor gives its contents."""
    words, (profiles, is_static) = [], _profiles(path, record, model)
    if is_static and tool == "trtexec":  # It refuses shapes for such a model.
        return ""
    for number, profile in enumerate(profiles):
        words += [f"--profile={number}"] if tool == "trtexec" and profiles[1:] else []
        for corner in CORNERS:
            shapes = {name: (r.values or r).at(corner) for name, r in profile.items()}
            if tool == "trtexec":
                names = {name: f"'{name}'" if ":" in name else name for name in shapes}
                listing = ",".join(
                    f"{names[n]}:{format_shape(shape)}" for n, shape in shapes.items()
                )
                words.append(f"--{corner}Shapes={listing}")
            else:
                words.append(f"--trt-{corner}-shapes")
                words += [f"{name}:[{','.join(map(str, shape))}]" for name, shape in shapes.items()]
    return shlex.join(words)


def _profiles(path: Path, record: object, model: Path | None) -> tuple[list[Ranges], bool]:
    """Return the profiles, and whether the model is known to be static."""
    if isinstance(record, Manifest):
        return record.profiles, _is_static(record.inputs, record.profiles[0])
    if not isinstance(record, Collection):
        raise InputError(f"{path} has no profiles", hint="give a range file or an engine")
    if model:
        from trtbuild.api.covers import models_profile

        inputs, profile = models_profile(model, record, path)
        return [profile], _is_static(inputs, profile)
    names = record.inputs or (list(record.ranges) if len(record.ranges) == 1 else [])
    if not names or not record.ranges.keys() >= set(names):
        raise InputError(f"cannot tell which records of {path} are the inputs", hint="give --model")
    return [{name: record.ranges[name] for name in names}], bool(
        record.statistics and record.statistics.is_static
    )


def _is_static(inputs: Sequence[TensorSpec], profile: Ranges) -> bool:
    return all(s.static_shape() is not None and not profile[s.name].values for s in inputs)
