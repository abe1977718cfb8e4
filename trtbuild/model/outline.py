"""A model's input names and its files' digests, read without importing ONNX, which is slow."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message, message_factory

EXTERNAL_KEY = b"\x0a\x08location"
"""How the key that names a tensor's external file is stored."""


@functools.cache
def _model_class() -> Any:
    """Return the few fields of onnx.proto that are needed, by their numbers."""
    file = descriptor_pb2.FileDescriptorProto(name="trtbuild_outline.proto", package="outline")
    for name, fields in {
        "Value": [("name", 1, "")],
        "Tensor": [("name", 8, "")],
        "Sparse": [],
        "Graph": [("initializer", 5, "Tensor"), ("input", 11, "Value"), ("sparse", 15, "Sparse")],
        "Model": [("graph", 7, "Graph")],
    }.items():
        kind = file.message_type.add(name=name)
        for field, number, of in fields:
            added = kind.field.add(
                name=field, number=number, type="TYPE_MESSAGE" if of else "TYPE_STRING"
            )
            added.label = added.LABEL_REPEATED if of else added.LABEL_OPTIONAL
            if of:
                added.type_name = f".outline.{of}"
    return message_factory.GetMessages([file])["outline.Model"]


def outline(path: Path) -> tuple[dict[str, str], list[str]]:
    """Return `Model.digests` and the inputs' names, using the full loader only if need be."""
    try:
        data = path.read_bytes() if path.stat().st_size < 2**31 else b""
        (graph,) = _model_class().FromString(data).graph
        if EXTERNAL_KEY not in data and not graph.sparse:
            weights = {tensor.name for tensor in graph.initializer}
            names = [value.name for value in graph.input if value.name not in weights]
            return {"": hashlib.sha256(data).hexdigest()}, names
    except (OSError, ValueError, message.DecodeError):
        pass
    from trtbuild.model.load import load_model

    model = load_model(path)
    return model.digests, [spec.name for spec in model.inputs]
