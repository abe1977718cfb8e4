"""What a manifest and a bundle hold for each kind of segment."""

from __future__ import annotations

import contextlib
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.artifact.manifest import HostCost, KernelUse
from trtbuild.artifact.segments import KINDS, Body, Kind, Segment
from trtbuild.compiler.analysis.matching import explanation
from trtbuild.compiler.analysis.shapes import ShapeAnalysis, shapes_of
from trtbuild.compiler.analysis.value_rules import boxed
from trtbuild.compiler.partition.cut_ranges import CutRanges
from trtbuild.compiler.partition.cutting import Piece
from trtbuild.errors import InputError
from trtbuild.files import file_digest, write_bytes
from trtbuild.model.dependence import shape_operands
from trtbuild.model.operators import data_inputs, is_ours, operator_of
from trtbuild.model.structure import constant, parsed_name, signature
from trtbuild.shapes import symbolic
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.symbolic import symbols

Faults = Mapping[ir.Node | None, str]


@dataclass
class Built:
    segments: list[Segment] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    dtypes: dict[str, str] = field(default_factory=dict)
    """Of the plans' inputs and outputs, as TensorRT built them."""
    buffers: dict[str, int] = field(default_factory=dict)
    learnt: Ranges = field(default_factory=dict)
    fetches: bool = False
    """Whether the host reads sizes or conditions from the device."""
    work: Counter[str] = field(default_factory=Counter)
    """At opt: the multiply-adds on the `host` and in `all`, and the bytes `copied` for the host."""

    def extend(self, body: Built) -> None:
        self.segments += body.segments
        self.files += body.files
        self.dtypes |= body.dtypes
        self.learnt |= body.learnt
        self.work += body.work
        first = max(self.buffers.values(), default=-1) + 1
        self.buffers |= {name: first + home for name, home in body.buffers.items()}

    @property
    def host_cost(self) -> HostCost | None:
        waits = sum(segment.kind == "host" for segment in self.segments)
        share = self.work["host"] / max(self.work["all"], 1)
        return HostCost(share, self.work["copied"], waits) if waits else None

    def add(self, file: Path, kind: Kind, **details: Any) -> None:
        self.files.append(file)
        self.segments.append(
            KINDS[kind](digest=file_digest(file), size=file.stat().st_size, **details)
        )


def explained(node: ir.Node | None, reason: str) -> str:
    why = node and explanation(node)
    return f"{reason}; {why}" if why else reason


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


def specs(values: Sequence[ir.Value]) -> list[TensorSpec]:
    return [replace(spec, shape=None) for spec in signature(values)]


def dependence(piece: Piece, sizes: ShapeAnalysis) -> dict[str, bool | None]:
    given, made = (
        sizes.inner_symbols(dim for value in values for dim in sizes.dims.get(value, ()))
        for values in (piece.inputs, piece.outputs)
    )
    given |= symbols(n for v in piece.inputs if v in sizes.fetched for n in sizes.contents[v].flat)
    waits = made - given or any(value not in sizes.dims for value in piece.outputs)
    return {
        "waits": bool(waits) or None,
        "sized_by_data": bool(
            given & sizes.limits.keys() or sizes.fetched.intersection(piece.inputs)
        )
        or None,
    }


def kernel_details(node: ir.Node, sizes: ShapeAnalysis, file: Path) -> dict[str, Any]:
    operator = operator_of(node)
    assert operator is not None
    _store_constants(inputs := data_inputs(node, operator), file)
    contents = [sizes.contents[value].ravel().tolist() for value in shape_operands(node)]
    return {
        "operator": operator.name(),
        "attributes": operator.attributes(),
        "operands": specs(inputs),
        "shape_values": [[*map(symbolic.encode, numbers)] for numbers in contents] or None,
        "waits": bool(operator.counted) or None,
        "node": parsed_name(node),
    }


def control_details(
    node: ir.Node, sizes: ShapeAnalysis, bodies: list[Body], file: Path
) -> dict[str, Any]:
    _store_constants(node.inputs, file)
    steering = (sizes.contents.get(value) if value else None for value in node.inputs[:2])
    rows = [sizes.dims.get(value, ())[1:] for value in node.outputs[len(node.inputs) - 2 :]]
    return {
        "operands": [
            specs([value])[0] if value else TensorSpec("", "bool") for value in node.inputs
        ],
        "shape_values": [[] if x is None else [symbolic.encode(boxed(x).item())] for x in steering],
        "bodies": bodies,
        "empty_rows": [
            [0 if sizes.inner_symbols([dim]) else symbolic.encode(dim) for dim in dims]
            for dims in rows
        ]
        if node.op_type == "Loop"
        else None,
    }


def _store_constants(inputs: Sequence[ir.Value | None], file: Path) -> None:
    arrays = {str(n): constant(v) for n, v in enumerate(inputs) if v and v.is_initializer()}
    np.savez(stored := io.BytesIO(), allow_pickle=False, **arrays)  # type: ignore[arg-type]
    write_bytes(file, stored.getvalue())
