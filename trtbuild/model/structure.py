"""Small questions about nodes and values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from trtbuild.shapes.feeds import Array
from trtbuild.shapes.signature import TensorSpec

HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN"}
"""Where reduced types pay, and so where the spread of FP32 stops."""

_COLLECTED_AS = "trtbuild.collected_as"


def name_of(value: ir.Value) -> str:
    return value.name or ""


def collected_as(value: ir.Value) -> list[str]:
    """Return the tensors of the original model whose magnitudes this one has."""
    names: list[str] = value.meta.get(_COLLECTED_AS, [name_of(value)])
    return names


def stand_for(value: ir.Value, originals: Iterable[ir.Value]) -> None:
    value.meta[_COLLECTED_AS] = [name for old in originals for name in collected_as(old)]


def is_named(values: Iterable[ir.Value], names: Collection[str]) -> bool:
    """Return whether any of them is, or stands for, one of those tensors."""
    return any(name in names for value in values for name in collected_as(value))


def op(node: ir.Node | None) -> str:
    """Return the operator's name, with its domain unless it is ONNX's own."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def describe(node: ir.Node) -> str:
    return f"{node.name or next((v.name for v in node.outputs if v.name), '?')} ({op(node)})"


def label(node: ir.Node) -> str:
    """Return a node's name in a manifest."""
    return node.name or name_of(node.outputs[0])


def parsed_name(node: ir.Node) -> str:
    """Return what TensorRT's parser calls it."""
    return node.name or f"node_of_{node.outputs[0].name}"


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def constant(value: ir.Value | None) -> Array | None:
    """Return the contents of an initializer or of a Constant's output."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else np.asarray(tensor.numpy())


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    attributes = node.attributes.values()
    return [a.as_graph() for a in attributes if a.type == ir.AttributeType.GRAPH and not a.is_ref()]


def all_nodes(graph: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Yield the nodes of a graph and of its subgraphs."""
    for node in graph:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def reads(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and the outer values that its subgraphs use."""
    found = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        used = [value for inner in graph for value in reads(inner)] + list(graph.outputs)
        found += [value for value in used if value.graph is not graph]
    return list(dict.fromkeys(found))


def ancestors(values: Iterable[ir.Value], through: Callable[[ir.Node], bool]) -> set[ir.Value]:
    """Return `values`, and what they are made from by way of nodes that `through` accepts."""
    seen = set(values)
    pending = list(seen)
    while pending:
        node = pending.pop().producer()
        if node is not None and through(node):
            fresh = [value for value in reads(node) if value not in seen]
            seen.update(fresh)
            pending += fresh
    return seen


def signature(values: Iterable[ir.Value]) -> list[TensorSpec]:
    specs = []
    for value in values:
        dims = None
        if value.shape is not None:
            dims = tuple(dim if isinstance(dim, int) else dim.value or "?" for dim in value.shape)
        dtype = value.dtype.numpy().name if value.dtype else "unknown"
        specs.append(TensorSpec(name_of(value), dtype, dims))
    return specs
