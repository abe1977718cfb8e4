"""Open an ONNX file, or say what is wrong with it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from trtbuild import limits
from trtbuild.errors import InputError
from trtbuild.files import PathLike, file_digest, joint_digest, os_error
from trtbuild.model.bodies import name_apart
from trtbuild.model.spellings import standardise
from trtbuild.model.structure import all_nodes, describe, signature
from trtbuild.model.weights import attach_weights
from trtbuild.shapes.signature import TensorSpec

_LFS = b"version https://git-lfs"
_PROTOBUF_LIMIT = 2**31


@dataclass
class Model:
    """A graph in memory, and the files that it came from."""

    path: Path
    ir: ir.Model
    data_files: dict[str, Path]
    """External data, by the name that the model gives it."""

    @property
    def inputs(self) -> list[TensorSpec]:
        return signature(self.ir.graph.inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return signature(self.ir.graph.outputs)

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the file, or of the digests of it and any external data."""
        return joint_digest(list(self.digests.values()))

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """The digests of the file, under "", and then of its external data."""
        return {
            name: file_digest(path) for name, path in {"": self.path, **self.data_files}.items()
        }


def load_model(path: PathLike) -> Model:
    """Load with functions inlined, nodes sorted and input dims named. External data is mapped."""
    path = Path(path)
    proto = _parse(path)
    _check_limits(proto.graph, path)
    try:
        standardise(proto, path)
        model = ir.serde.deserialize_model(proto)
        data_files = attach_weights(model, path)
        if model.functions:
            common.InlinePass()(model)
        common.RemoveInitializersFromInputsPass()(model)
        model.graph.sort()
    except (ValueError, TypeError, RuntimeError, KeyError, IndexError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise _invalid(path, str(cause)[:300]) from error
    _check_graph(model, path)
    _name_dims(model.graph)
    name_apart(model.graph)
    return Model(path, model, data_files)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            data = file.read(1024 if size >= _PROTOBUF_LIMIT else -1)
    except OSError as error:
        raise os_error(f"read the model {path}", error) from error
    again = "download or export the model again"
    if not data:
        raise InputError(f"{path} is empty", hint=again)
    if data.startswith(_LFS):
        raise InputError(
            f"{path} is a Git LFS pointer, not the model itself", hint="run `git lfs pull`"
        )
    if data.startswith((b"PK\3\4", b"\x80")):
        raise InputError(
            f"{path} is a zip archive or a pickle, not an ONNX model",
            hint="if it is a PyTorch checkpoint, export it with torch.onnx.export",
        )
    if data[:256].lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise InputError(f"{path} is a web page, not an ONNX model", hint=again)
    if size >= _PROTOBUF_LIMIT:
        raise InputError(
            f"{path} is larger than the 2 GiB that an ONNX file can hold",
            hint="export it with its weights as external data",
        )
    try:
        proto = onnx.ModelProto.FromString(data)
        if proto.HasField("graph") and proto.opset_import:
            return proto
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise _too_deep(path) from error
    if data.startswith(b"\x08"):  # Every exporter writes the IR version first.
        raise InputError(
            f"{path} is truncated or damaged",
            f"it starts as an ONNX model, but its {size:,} bytes do not hold a whole one",
            hint=again,
        )
    raise InputError(f"{path} is not an ONNX model", hint="give a .onnx file")


def _too_deep(path: Path) -> InputError:
    return InputError(
        f"{path} nests its graphs more than {limits.NESTING} deep, which is the limit",
        hint="export it with fewer Ifs and Loops inside one another",
    )


def _check_limits(graph: onnx.GraphProto, path: Path, depth: int = 0) -> None:
    if depth > limits.NESTING:
        raise _too_deep(path)
    for tensor in graph.initializer:
        limits.check_shape(tensor.dims, f"the weight {tensor.name} of {path}")
    for value in graph.input:
        sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        limits.check_shape(sizes, f"the input {value.name} of {path}")
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _check_limits(attribute.g, path, depth + 1)


def _invalid(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is not a valid ONNX model", reason, hint="export the model again")


def _check_graph(model: ir.Model, path: Path) -> None:
    def is_defined(value: ir.Value) -> bool:
        return bool(value.producer()) or value.is_graph_input() or value.is_initializer()

    if not model.graph.outputs:
        raise _invalid(path, "it has no outputs")
    for node in all_nodes(model.graph):
        for value in node.inputs:
            if value is not None and not is_defined(value):
                raise _invalid(path, f"{describe(node)} reads '{value.name}', which nothing makes")
    for value in model.graph.outputs:
        if not is_defined(value):
            raise _invalid(path, f"nothing makes the output '{value.name}'")
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType) or not value.dtype:
            raise InputError(
                f"the input '{value.name}' of {path} is not a tensor",
                hint="export the model with plain tensors as its inputs",
            )


def _name_dims(graph: ir.Graph) -> None:
    """Give each anonymous axis its own name: TensorRT takes all axes named `?` to be equal."""

    def is_anonymous(dim: int | ir.SymbolicDim) -> bool:
        return dim < 0 if isinstance(dim, int) else dim.value in (None, "", "?", "-1", "None")

    for value in graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape(
                f"{value.name}[{axis}]" if is_anonymous(dim) else dim
                for axis, dim in enumerate(value.shape)
            )
    for node in all_nodes(graph):
        for value in node.outputs:
            if value.shape is not None and any(map(is_anonymous, value.shape)):
                value.shape = ir.Shape(None if is_anonymous(dim) else dim for dim in value.shape)
