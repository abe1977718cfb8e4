"""What a manifest and a bundle hold for each kind of segment."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.artifact.manifest import HostCost
from trtbuild.artifact.segments import KINDS, Body, KernelSegment, Kind, Segment
from trtbuild.compiler.analysis.matching import explanation
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.analysis.value_rules import boxed
from trtbuild.compiler.partition.cutting import Piece
from trtbuild.files import file_digest, os_error
from trtbuild.model.dependence import shape_operands
from trtbuild.model.operators import data_inputs, operator_of
from trtbuild.model.structure import constant, parsed_name, signature
from trtbuild.shapes import symbolic
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.symbolic import symbols

Faults = Mapping[ir.Node | None, str]
_WORTH_SHARING = 16 << 10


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
    def format(self) -> int:
        is_sharing = any(isinstance(each, KernelSegment) and each.shared for each in self.segments)
        return 3 if is_sharing else 2 if self.fetches else 1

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


def kernel_details(
    node: ir.Node, sizes: ShapeAnalysis, file: Path, weights: Weights
) -> dict[str, Any]:
    operator = operator_of(node)
    assert operator is not None
    shared = weights.store(inputs := data_inputs(node, operator), file)
    contents = [sizes.contents[value].ravel().tolist() for value in shape_operands(node)]
    return {
        "operator": operator.name(),
        "attributes": operator.attributes(),
        "operands": specs(inputs),
        "shape_values": [[*map(symbolic.encode, numbers)] for numbers in contents] or None,
        "waits": bool(operator.counted) or None,
        "node": parsed_name(node),
        "shared": shared or None,
    }


def control_details(
    node: ir.Node, sizes: ShapeAnalysis, bodies: list[Body], file: Path
) -> dict[str, Any]:
    _store_constants(_constants(node.inputs), file)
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


def _store_constants(arrays: Mapping[str, Array], file: Path) -> None:
    try:  # It is a temporary file, so it need not be synchronised.
        with file.open("wb") as opened:
            np.savez(opened, allow_pickle=False, **arrays)
    except OSError as error:
        raise os_error(f"write {file}", error) from error


def _constants(inputs: Sequence[ir.Value | None]) -> dict[str, Array]:
    found = {str(n): constant(v) for n, v in enumerate(inputs) if v and v.is_initializer()}
    return {n: np.asarray(array, order="C") for n, array in found.items() if array is not None}


class Weights:
    """Stores each large constant once, in the file of the first kernel that reads it."""

    def __init__(self) -> None:
        self._held: dict[object, list[tuple[Array, Path, str]]] = {}
        self._digest = functools.cache(file_digest)

    def store(self, inputs: Sequence[ir.Value], file: Path) -> dict[str, tuple[str, str]]:
        """Write those that are new, and return where the others are."""
        own, shared, new = {}, {}, []
        for position, array in _constants(inputs).items():
            raw = array.reshape(-1).view(np.uint8)
            key = array.dtype, array.shape, raw[:: raw.size // 251 + 1].tobytes()
            same = (held for held in self._held.get(key, ()) if np.array_equal(held[0], raw))
            if found := next(same, None):
                shared[position] = self._digest(found[1]), found[2]
                continue
            new += [(key, (raw, file, position))] if raw.size >= _WORTH_SHARING else []
            # NumPy's format has no names for the types of ml_dtypes.
            own[position] = (
                array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == 2 else array
            )
        _store_constants(own, file)
        for key, held in new:
            self._held.setdefault(key, []).append(held)
        return shared
