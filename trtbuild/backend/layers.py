"""What TensorRT says of the layers of a plan that it has built."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

_NODE = re.compile(r"\[ONNX Layer: ([^\x1e\x1f]*)\]")
_ATTENTION = re.compile(r"(?i)_f?mha|sdpa|flash")


def onnx_nodes(metadata: str) -> tuple[str, ...]:
    """Return the names of the nodes in a layer's metadata."""
    return tuple(_NODE.findall(metadata))


def from_log(listing: str) -> list[tuple[str, str]]:
    """Return each layer's tactic and metadata, from the list that TensorRT-RTX's builder logs."""
    return re.findall(r"(?m)^Name: .*, TacticName: (.*?), StreamId: .*? Metadata: (.*)$", listing)


def from_inspector(information: str) -> list[tuple[str, str]]:
    """Return each layer's tactic and metadata, from the engine inspector's JSON."""
    layers = json.loads(information)["Layers"]
    return [(layer.get("TacticName", ""), layer.get("Metadata", "")) for layer in layers]


def in_fused_attention(layers: Iterable[tuple[str, str]]) -> list[str]:
    """Return the ONNX nodes that run inside TensorRT's own attention kernels."""
    return [
        name for tactic, text in layers if _ATTENTION.search(tactic) for name in onnx_nodes(text)
    ]
