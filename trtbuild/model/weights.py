"""Weights as NumPy views: external data is mapped, never read whole."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtbuild.errors import InputError
from trtbuild.files import os_error
from trtbuild.model.structure import all_nodes
from trtbuild.shapes.feeds import Array


def attach_weights(model: ir.Model, path: Path) -> dict[str, Path]:
    """Back every tensor with an array of its own, and return the external files in use."""
    files: dict[str, Path] = {}
    maps: dict[str, Array] = {}

    def attach(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            # A copy, so that the parsed file, which holds all weights at once, can be freed.
            if tensor.dtype == ir.DataType.STRING:
                return tensor
            return _from_bytes(np.frombuffer(tensor.tobytes(), np.uint8), tensor)
        location = os.fspath(tensor.location)
        if location not in files:
            files[location] = _locate(path, location)
            maps[location] = _map(files[location])
        start = tensor.offset or 0
        if start < 0 or start + tensor.nbytes > len(maps[location]):
            raise InputError(
                f"the external data {files[location]} is truncated",
                f"{tensor.name} ends at byte {start + tensor.nbytes:,} of {len(maps[location]):,}",
                hint="download or export the model again; if it is in Git LFS, run `git lfs pull`",
            )
        return _from_bytes(maps[location][start : start + tensor.nbytes], tensor)

    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = attach(value.const_value)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in all_nodes(graph):
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, attach(attribute.as_tensor()))
    return dict(sorted(files.items()))


def _from_bytes(data: Array, like: ir.TensorProtocol) -> ir.TensorProtocol:
    shape = ir.Shape(like.shape.numpy())
    if like.dtype.bitwidth < 8:
        return ir.PackedTensor(data, like.dtype, shape=shape, name=like.name)
    array = data.view(like.dtype.numpy()).reshape(shape.numpy())
    return ir.Tensor(array, like.dtype, name=like.name)


def _locate(model: Path, location: str) -> Path:
    """Return a data file, which must be in the model's folder or the one that it links into.

    The second is how a model hub's cache keeps a model and its data.
    """
    path = model.parent / location
    real = Path(os.path.realpath(path))
    folders = (model.parent.resolve(), model.resolve().parent)
    if os.path.isabs(location) or not any(real.is_relative_to(folder) for folder in folders):
        raise InputError(
            f"{model} keeps weights outside its own folder: {location}",
            hint="put the external data beside the model, and name it by a relative path",
        )
    if not real.is_file():
        raise InputError(
            f"the external data of {model} is missing: {path}",
            hint="copy it along with the model, under that name",
        )
    return path


def _map(path: Path) -> Array:
    try:
        if path.stat().st_size == 0:
            return np.empty(0, np.uint8)
        return np.asarray(np.memmap(path, np.uint8, mode="r"))
    except OSError as error:
        raise os_error(f"read {path}", error) from error
