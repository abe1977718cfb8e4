"""One node at a time through ONNX's own shape inference and reference implementation."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from trtbuild.model.dependence import RANDOM
from trtbuild.model.structure import name_of, op, subgraphs
from trtbuild.quiet import no_warnings
from trtbuild.shapes.feeds import Array

Dims = tuple[int | str | None, ...]
"""Sizes, names, or None where nothing is known."""


class ShapeError(Exception):
    """A node cannot take the shapes of its inputs."""


class OnnxNode:
    def __init__(self, node: ir.Node, opsets: Mapping[str, int]) -> None:
        self._node = node
        self._opsets = dict(opsets)
        self._schema = None
        version = opsets.get(node.domain, 1)
        if not subgraphs(node) and onnx.defs.has(node.op_type, version, node.domain):
            self._schema = onnx.defs.get_schema(node.op_type, version, node.domain)

    @functools.cached_property
    def _proto(self) -> onnx.NodeProto:
        return ir.serde.serialize_node(self._node)

    @functools.cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator  # Slow to import, and often not needed.

        return ReferenceEvaluator(self._proto, opsets=self._opsets)

    def infer(
        self, dims: Sequence[Dims | None], contents: Sequence[Array | None]
    ) -> list[Dims | None]:
        """Return the outputs' dims, from the inputs' and the contents of the small ones."""
        unknown: list[Dims | None] = [None] * len(self._node.outputs)
        types, data = {}, {}
        for value, shape, array in zip(self._node.inputs, dims, contents, strict=True):
            if value is None:
                continue
            if not isinstance(value.type, ir.TensorType):
                return unknown
            types[name_of(value)] = onnx.helper.make_tensor_type_proto(value.type.dtype, shape)
            if array is not None and array.size <= 64:
                data[name_of(value)] = onnx.numpy_helper.from_array(array)
        if self._schema is None:
            return unknown
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                self._schema, self._proto, types, data
            )
        except onnx.checker.ValidationError:
            return unknown  # A type outside the schema, which TensorRT may well accept.
        except onnx.shape_inference.InferenceError as error:
            if "ParseData type mismatch" in str(error):  # It reads no int32 axes, which are valid.
                return unknown
            raise ShapeError(re.sub(r"\[\w+Error\] ?", "", str(error)).strip()) from error
        return [_dims(inferred.get(name_of(value))) for value in self._node.outputs]

    def evaluate(self, contents: Sequence[Array | None]) -> list[Array] | None:
        """Return the outputs, or None if they are random or the reference cannot give them."""
        if self._schema is None or op(self._node) in RANDOM or _steps_back(self._node, contents):
            return None
        pairs = zip(self._node.inputs, contents, strict=True)
        feed = {name_of(value): array for value, array in pairs if value is not None}
        if op(self._node) != "BitCast" and all(value.dtype for value in self._node.outputs):
            feed = {name: _upcast(array) for name, array in feed.items()}
        try:
            with no_warnings():
                results = self._evaluator.run(None, feed)
            return [
                np.asarray(result, value.dtype.numpy() if value.dtype else None)
                for result, value in zip(results, self._node.outputs, strict=True)
            ]
        except Exception:  # It is incomplete, and fails in many ways. The contents stay unknown.
            return None


def _upcast(array: Array | None) -> Array | None:
    """Return 16-bit floats in FP32, as NumPy would round every partial sum of them."""
    if array is not None and array.dtype.name in ("float16", "bfloat16"):
        return array.astype(np.float32)
    return array


def _steps_back(node: ir.Node, contents: Sequence[Array | None]) -> bool:
    """Return whether it is a Slice whose ends the reference takes as Python does, not ONNX."""
    starts, ends, _, steps = (*contents[1:], *[None] * 4)[:4]
    if op(node) != "Slice" or steps is None or starts is None or ends is None:
        return False
    return bool(((steps < 0) & ((starts < -1) | (ends >= 2**31 - 1))).any())


def _dims(kind: onnx.TypeProto | None) -> Dims | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    )
