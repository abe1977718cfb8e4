"""What each segment of a loaded engine is made of, under the names of the model's nodes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trtbuild.artifact.segments import HostSegment, KernelSegment, PlanSegment, Segment
from trtbuild.backend.layers import onnx_nodes
from trtbuild.runtime import marks
from trtbuild.runtime.gpu_session import GpuSession

_PRECISIONS = {
    "fp4": r"fp4|float4",
    "int4": r"int4",
    "fp8": r"fp8|float8",
    "int8": r"(?<!u)int8",
    "bf16": r"bf16|bfloat",
    "fp16": r"fp16|float16|half",
    "fp64": r"float64",
    "fp32": r"fp32|float",
}


@dataclass(frozen=True)
class LayerInfo:
    """One of TensorRT's layers, or a whole segment of another kind."""

    name: str
    kind: str
    tactic: str
    precision: str
    nodes: list[str]
    details: dict[str, Any]
    """As TensorRT's engine inspector gives them, or would."""


def _leading(types: Sequence[str]) -> str:
    """Return the first type of real numbers among them, or else the first of all."""
    real = (n for text in types for n, form in _PRECISIONS.items() if re.search(form, text, re.I))
    return next(real, types[0].split()[-1].lower() if types and types[0].strip() else "")


def precision(details: dict[str, Any]) -> str:
    """Return what a layer reads, and also what it writes if that is another type."""
    read, written = (
        _leading([t.get("Datatype") or t.get("Format/Datatype", "") for t in details.get(side, ())])
        for side in ("Inputs", "Outputs")
    )
    return "->".join(dict.fromkeys(filter(None, (read, written))))


def _described(segment: Segment) -> dict[str, Any]:
    def tensors(specs: Iterable[Any]) -> list[dict[str, str]]:
        return [{"Name": spec.name, "Datatype": spec.dtype} for spec in specs]

    is_ours = isinstance(segment, KernelSegment)
    return {
        "Name": marks.title(segment),
        "LayerType": segment.operator if isinstance(segment, KernelSegment) else segment.kind,
        "Inputs": tensors(getattr(segment, "operands", ()) if is_ours else ()),
        "Outputs": tensors(segment.outputs or ()),
    }


def layers_of(session: GpuSession, segment: Segment) -> list[LayerInfo]:
    origins = session.manifest.origins or {}

    def layer(details: dict[str, Any], nodes: Iterable[str]) -> LayerInfo:
        own = dict.fromkeys(old for name in nodes for old in origins.get(name, [name]))
        name, kind, tactic = (details.get(key, "") for key in ("Name", "LayerType", "TacticName"))
        return LayerInfo(name, kind, tactic, precision(details), [*own], details)

    if isinstance(segment, HostSegment):
        return [layer(_described(segment), (n.rpartition(" (")[0] for n in segment.reasons))]
    if not isinstance(segment, PlanSegment):
        node = segment.node if isinstance(segment, KernelSegment) else None
        return [layer(_described(segment), [node] if node else [])]
    plan = session._plans[segment.digest]
    with session.context:
        inspector = plan.engine.create_engine_inspector()
        text = inspector.get_engine_information(plan.trt.LayerInformationFormat.JSON)
    entries = ({"Name": e} if isinstance(e, str) else e for e in json.loads(text)["Layers"])
    return _named([layer(entry, onnx_nodes(entry.get("Metadata", ""))) for entry in entries])


def _named(layers: list[LayerInfo]) -> list[LayerInfo]:
    """Let TensorRT's own transposes and unrolled steps go by the node that follows them."""
    near = next((each.nodes for each in reversed(layers) if each.nodes), [])
    for index in reversed(range(len(layers))):
        if not (own := layers[index].nodes):
            layers[index] = replace(layers[index], nodes=near[:1])
        near = own or near
    return layers
