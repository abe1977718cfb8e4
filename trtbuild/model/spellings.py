"""Where ONNX allows two spellings, bring a file to the one that the rest of the code reads."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from trtbuild import limits


def standardise(model: onnx.ModelProto, path: Path) -> None:
    """Make the default domain the empty string, and sparse weights dense."""
    holders: list[onnx.ModelProto | onnx.FunctionProto] = [model, *model.functions]
    for holder in holders:
        versions = {_domain(entry.domain): entry.version for entry in holder.opset_import}
        del holder.opset_import[:]
        holder.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in versions.items())
    for function in model.functions:
        function.domain = _domain(function.domain)
        _nodes(function.node, path)
    _graph(model.graph, path)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _graph(graph: onnx.GraphProto, path: Path) -> None:
    graph.initializer.extend(_dense(sparse, path) for sparse in graph.sparse_initializer)
    del graph.sparse_initializer[:]
    _nodes(graph.node, path)


def _nodes(nodes: Iterable[onnx.NodeProto], path: Path) -> None:
    for node in nodes:
        node.domain = _domain(node.domain)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _graph(attribute.g, path)
            elif (node.op_type, attribute.name) == ("Constant", "sparse_value"):
                dense = _dense(attribute.sparse_tensor, path)
                attribute.CopyFrom(onnx.helper.make_attribute("value", dense))


def _dense(sparse: onnx.SparseTensorProto, path: Path) -> onnx.TensorProto:
    """Return a sparse tensor as a dense one. Its indices are flat, or rows of coordinates."""
    name, parts = sparse.values.name, (sparse.values, sparse.indices)
    if any(part.data_location == part.EXTERNAL for part in parts):
        raise ValueError(f"the sparse weight {name} is in another file; save it in the model")
    values, indices = map(numpy_helper.to_array, parts)
    limits.check_shape(sparse.dims, f"the weight {name} of {path}")
    limits.check_sample(math.prod(sparse.dims) * values.itemsize, f"the weight {name} of {path}")
    array = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 1:
        array.reshape(-1)[indices] = values
    else:
        array[tuple(indices.T)] = values
    return numpy_helper.from_array(array, name)
