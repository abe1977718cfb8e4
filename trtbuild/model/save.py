"""Serialise a graph of any size, by keeping its large weights out of the protobuf."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from trtbuild.files import replacing

LARGE = 1024
"""Bytes from which a weight is kept out of the protobuf. Shape inference reads the smaller ones."""

_ONE_FILE_LIMIT = 1800 << 20
_ALIGNMENT = 64

Placement = Callable[[ir.Value, ir.TensorProtocol], tuple[str, int] | None]
"""The file and offset at which a weight is said to lie, or None to embed it."""


def skeleton(model: ir.Model, place: Placement = lambda value, tensor: ("-", 0)) -> onnx.ModelProto:
    """Return the model with the main graph's large weights as references to external data."""
    originals = {}
    try:
        for name, value in model.graph.initializers.items():
            tensor = value.const_value
            if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.nbytes < LARGE:
                continue
            if where := place(value, tensor):
                originals[value] = tensor
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    *where, tensor.nbytes, tensor.dtype, shape=shape, name=name
                )
        return ir.serde.serialize_model(model)
    finally:
        for value, tensor in originals.items():
            value.const_value = tensor


class WeightFile:
    """A placement that appends each weight to one file, once however many graphs use it."""

    def __init__(self, file: BinaryIO, location: str) -> None:
        self._file = file
        self._location = location
        self._offsets: dict[int, tuple[ir.TensorProtocol, int]] = {}

    def __call__(self, value: ir.Value, tensor: ir.TensorProtocol) -> tuple[str, int]:
        if id(tensor) not in self._offsets:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            self._offsets[id(tensor)] = tensor, self._file.tell()
            self._file.write(_bytes_of(tensor))
            self._file.flush()
        return self._location, self._offsets[id(tensor)][1]


def weight_bytes(model: ir.Model) -> int:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(t.nbytes for t in tensors if t is not None and t.dtype != ir.DataType.STRING)


def save_model(model: ir.Model, path: Path) -> None:
    """Write one file, or `path` and `path.data` when the weights would not fit in one."""
    if weight_bytes(model) < _ONE_FILE_LIMIT:
        with replacing(path) as (staged,):
            staged.write_bytes(ir.serde.serialize_model(model).SerializeToString())
        return
    data = path.with_name(path.name + ".data")
    with replacing(data, path) as (staged_data, staged), staged_data.open("wb") as file:
        staged.write_bytes(skeleton(model, WeightFile(file, data.name)).SerializeToString())


def _bytes_of(tensor: ir.TensorProtocol) -> bytes | memoryview:
    if tensor.dtype.bitwidth < 8:
        return tensor.tobytes()
    return np.ravel(tensor.numpy()).view(np.uint8).data  # No copy.
