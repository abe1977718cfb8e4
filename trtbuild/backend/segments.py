"""From the prepared graph to the files of an engine: one plan, or a bundle's segments."""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.artifact.manifest import KernelUse
from trtbuild.artifact.segments import KINDS, Kind, Segment
from trtbuild.backend.builder import Builder
from trtbuild.compiler.analysis.matching import explanation
from trtbuild.compiler.analysis.shapes import ShapeAnalysis, shapes_of
from trtbuild.compiler.partition.cut_ranges import CutRanges
from trtbuild.compiler.partition.cutting import Piece, cut
from trtbuild.compiler.partition.placement import Partition
from trtbuild.cpu.executor import Executor
from trtbuild.cpu.ort import UnrunnableError
from trtbuild.errors import InputError, MachineError
from trtbuild.files import file_digest, write_bytes
from trtbuild.model.dependence import shape_operands
from trtbuild.model.operators import data_inputs, is_ours, operator_of
from trtbuild.model.structure import constant, describe, name_of, signature
from trtbuild.progress import Progress
from trtbuild.shapes import symbolic
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec

Faults = Mapping[ir.Node | None, str]


@dataclass
class Built:
    segments: list[Segment] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    dtypes: dict[str, str] = field(default_factory=dict)
    """Of the plans' inputs and outputs, as TensorRT built them."""
    buffers: dict[str, int] | None = None

    def add(self, file: Path, kind: Kind, **details: Any) -> None:
        self.files.append(file)
        self.segments.append(
            KINDS[kind](digest=file_digest(file), size=file.stat().st_size, **details)
        )


def explained(node: ir.Node | None, reason: str) -> str:
    why = node and explanation(node)
    return f"{reason}; {why}" if why else reason


def build_bundle(
    model: ir.Model,
    profiles: Sequence[Ranges],
    collected: Ranges,
    faults: Faults,
    builder: Builder,
    progress: Progress,
) -> Built:
    sizes = shapes_of(model)
    partition = Partition(model, sizes, faults)
    pieces = cut(model, sizes, partition)
    ranges = [CutRanges(model, sizes, profile, collected) for profile in profiles]
    is_padded = any(getattr(operator_of(node), "padded", False) for node in model.graph)
    built = Built(buffers=_share_buffers(pieces, sizes, ranges[-1]))
    for piece in (piece for piece in pieces if piece.kind == "host"):
        _check_runs_on_the_host(piece, partition.reasons, builder)
    for number, piece in enumerate(pieces):
        progress("Building segments", number, len(pieces))
        details: dict[str, Any] = {
            "inputs": [*map(name_of, piece.inputs)],
            "outputs": _specs(piece.outputs),
            "carriers": {name: symbolic.encode(dim) for name, dim in piece.shape_only.items()}
            or None,
        }
        file = builder.folder / f"segment{number}"
        if piece.kind == "kernel":
            details |= _kernel(piece.nodes[0], sizes, file)
        elif piece.kind == "host":
            assert piece.model is not None
            write_bytes(file, ir.serde.serialize_model(piece.model).SerializeToString())
            details["reasons"] = {
                describe(n): explained(n, partition.reasons[n]) for n in piece.nodes
            }
        else:
            assert piece.model is not None
            is_checked = not is_padded and len(profiles) == 1  # The collected ranges span them all.
            own = [
                {name_of(v): r.cross_checked(v) if is_checked else r.of(v) for v in piece.inputs}
                | {name: r.of_dims([dim]) for name, dim in piece.shape_only.items()}
                for r in ranges
            ]
            file, dtypes = builder.build(piece.model, own)
            built.dtypes |= dtypes
            details["outputs"] = [replace(s, dtype=dtypes[s.name]) for s in details["outputs"]]
            details |= {"profiles": own, **_dependence(piece, sizes)}
        built.add(file, piece.kind, **details)
    return built


def kernel_uses(model: ir.Model, profiles: Sequence[Ranges], collected: Ranges) -> list[KernelUse]:
    ours = [
        (node, operator)
        for node in model.graph
        if is_ours(node) and (operator := operator_of(node))
    ]
    if not ours:
        return []
    sizes, found = shapes_of(model), dict[str, KernelUse]()
    for ranges in (CutRanges(model, sizes, profile, collected) for profile in profiles):
        for node, operator in ours:
            with contextlib.suppress(InputError):  # Then it is made ready at its first call.
                inputs, outputs = (
                    [
                        TensorSpec("", spec.dtype, ranges.of(v).opt)
                        for v, spec in zip(side, signature(side), strict=True)
                    ]
                    for side in (data_inputs(node, operator), node.outputs)
                )
                use = KernelUse(operator.name(), operator.attributes(), inputs, outputs)
                found[repr(use)] = use
    return list(found.values())


def _specs(values: Sequence[ir.Value]) -> list[TensorSpec]:
    return [replace(spec, shape=None) for spec in signature(values)]


def _dependence(piece: Piece, sizes: ShapeAnalysis) -> dict[str, bool | None]:
    given, made = (
        sizes.inner_symbols(dim for value in values for dim in sizes.dims.get(value, ()))
        for values in (piece.inputs, piece.outputs)
    )
    waits = made - given or any(value not in sizes.dims for value in piece.outputs)
    return {
        "waits": bool(waits) or None,
        "sized_by_data": bool(given & sizes.limits.keys()) or None,
    }


def _kernel(node: ir.Node, sizes: ShapeAnalysis, file: Path) -> dict[str, Any]:
    operator = operator_of(node)
    assert operator is not None
    inputs, stored = data_inputs(node, operator), io.BytesIO()
    arrays = {str(n): constant(value) for n, value in enumerate(inputs) if value.is_initializer()}
    np.savez(stored, allow_pickle=False, **arrays)  # type: ignore[arg-type]
    write_bytes(file, stored.getvalue())
    contents = [sizes.contents[value].ravel().tolist() for value in shape_operands(node)]
    return {
        "operator": operator.name(),
        "attributes": operator.attributes(),
        "operands": _specs(inputs),
        "shape_values": [[*map(symbolic.encode, numbers)] for numbers in contents] or None,
        "waits": bool(operator.counted) or None,
    }


def _check_runs_on_the_host(piece: Piece, reasons: Mapping[ir.Node, str], builder: Builder) -> None:
    assert piece.model is not None
    try:
        Executor(piece.model)
    except UnrunnableError as error:
        raise MachineError(
            f"neither {builder.backend} nor ONNX Runtime can run part of the model",
            *(f"{describe(node)}: {reasons[node]}" for node in piece.nodes),
            *error.details,
            hint="load its TensorRT plugin with --plugin-library, or export the model without it",
        ) from error


def _share_buffers(
    pieces: Sequence[Piece], sizes: ShapeAnalysis, ranges: CutRanges
) -> dict[str, int]:
    """Return each cut tensor's buffer. Tensors that are never live together share one."""
    last_read = {value: index for index, piece in enumerate(pieces) for value in piece.inputs}
    homes: dict[str, int] = {}
    capacities: list[int] = []
    busy_until: list[int] = []
    for index, piece in enumerate(pieces):
        for value in piece.outputs:
            dims = sizes.dims.get(value)
            if value.is_graph_output() or dims is None or value.dtype in (None, ir.DataType.STRING):
                continue
            is_bounded = all(
                sizes.limits.get(s, (0, None))[1] is not None for s in sizes.inner_symbols(dims)
            )
            size = (
                math.prod(ranges.of_dims(dims).max) * value.dtype.bitwidth
                if is_bounded and value.dtype
                else 0
            )
            free = [home for home, until in enumerate(busy_until) if until < index]
            home = min(free, key=lambda home: abs(capacities[home] - size), default=len(capacities))
            if not free:
                capacities.append(0)
                busy_until.append(0)
            capacities[home], busy_until[home] = (
                max(capacities[home], size),
                last_read.get(value, index),
            )
            homes[name_of(value)] = home
    return homes
