"""A manifest for a plan that has none, from what TensorRT says of it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtbuild.artifact.backends import choose
from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.segments import PlanSegment
from trtbuild.backend.libraries import load_libraries
from trtbuild.errors import InputError, MachineError
from trtbuild.files import PathLike, os_error
from trtbuild.gpu.devices import require_gpu
from trtbuild.gpu.driver import Context
from trtbuild.plugins.dtypes import numpy_name
from trtbuild.precisions import FP32
from trtbuild.runtime.plan import Plan
from trtbuild.shapes.ranges import Range
from trtbuild.shapes.signature import TensorSpec


def read_foreign(path: Path, device: int, libraries: Sequence[PathLike]) -> tuple[Manifest, bytes]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise os_error(f"read {path}", error) from error
    gpu = require_gpu(device)
    backend = choose("auto", gpu)
    segment = PlanSegment(digest=hashlib.sha256(data).hexdigest(), size=len(data))
    with Context(device):
        load_libraries(backend.module(), libraries)
        try:
            plan = Plan(data, segment, [], backend=backend, gpu=gpu, specialization="none")
        except MachineError as error:
            raise InputError(
                f"{path} has no manifest beside it, and is no plan that {backend} can load",
                *error.details,
                hint=f"copy {path.name}.json along with it, or build it again",
            ) from error
        engine = plan.engine
        specs = [_spec(engine, engine.get_tensor_name(n)) for n in range(engine.num_io_tensors)]
        profiles = [
            {name: _range(plan, name, number) for name in plan.fed}
            for number in range(engine.num_optimization_profiles)
        ]
        del engine
    inputs = [spec for spec in specs if spec.name in plan.fed]
    outputs = [spec for spec in specs if spec.name not in plan.fed]
    return Manifest(
        1, backend, FP32.name, inputs, outputs, profiles, [segment], targets=(gpu.target,)
    ), data


def _spec(engine: Any, name: str) -> TensorSpec:
    layout, dtype = engine.get_tensor_format(name).name, engine.get_tensor_dtype(name)
    if layout != "LINEAR" or dtype.name in ("INT4", "FP4"):
        raise InputError(
            f"the plan has {name} as {dtype.name} in the format {layout}, which is no plain array",
            hint="build it without --inputIOFormats and --outputIOFormats",
        )
    dims = enumerate(engine.get_tensor_shape(name))
    return TensorSpec(
        name, numpy_name(dtype), tuple(n if n >= 0 else f"{name}[{i}]" for i, n in dims)
    )


def _range(plan: Plan, name: str, profile: int) -> Range:
    engine = plan.engine
    shape = tuple(engine.get_tensor_shape(name))
    bounds = Range.exactly(shape)
    if -1 in shape:
        low, opt, high = map(tuple, engine.get_tensor_profile_shape(name, profile))
        bounds = Range(low, opt, high)
    if name in plan.fed_on_host:
        low, opt, high = map(tuple, engine.get_tensor_profile_values(profile, name))
        bounds = replace(bounds, values=Range(low, opt, high))
    return bounds
