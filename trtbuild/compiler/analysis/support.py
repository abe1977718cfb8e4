"""Find all the nodes that a TensorRT cannot take, though its parser stops at the first."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import source
from trtbuild.model.dependence import made_from_data, reads_contents
from trtbuild.model.edit import extract
from trtbuild.model.structure import all_nodes, describe, op, reads, subgraphs

MAX_TOPK = 3840
MAX_NMS_BOXES = 5000

NOT_IN_TENSORRT = {
    ir.DataType.DOUBLE, ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.UINT32,
    ir.DataType.UINT64, ir.DataType.STRING, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128,
}  # fmt: skip
_UP_TO_FLOAT32 = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_PROBES = {
    "NonZero": "(bool[4] x) => (int64[1,n] y) { y = NonZero(x) }",
    "RoiAlign": """(float[1,8,8,8] x, float[2,4] b, int64[2] i) => (float[2,8,1,1] y) {
        y = RoiAlign(x, b, i) }""",
}
"""The parser claims these whether or not the library behind it has them."""


class Parser(Protocol):
    def unknown_operators(self, names: Iterable[str]) -> set[str]: ...

    def parse(self, model: ir.Model) -> tuple[int, str] | None: ...


def lacks(parser: Parser, op_type: str) -> bool:
    if op_type not in _PROBES:
        return bool(parser.unknown_operators([op_type]))
    header = '<ir_version: 8, opset_import: ["": 17]> probe '
    return parser.parse(ir.from_onnx_text(header + _PROBES[op_type])) is not None


def float64_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes that compute on float64 data, which TensorRT would round first."""

    def needs_it(node: ir.Node) -> bool:
        is_rounded = op(node) == "Cast" and node.attributes.get_int("to") in _UP_TO_FLOAT32
        is_wide = any(value and value.dtype == ir.DataType.DOUBLE for value in node.inputs)
        return is_wide and reads_contents(node) and not is_rounded

    wide = [node for node in graph if any(map(needs_it, all_nodes([node])))]
    live = made_from_data(graph) if wide else set()
    return [node for node in wide if not live.isdisjoint(reads(node))]


def unsupported_nodes(
    model: ir.Model, parser: Parser, skip: Collection[ir.Node], largest_k: Mapping[ir.Node, int]
) -> dict[ir.Node | None, str]:
    """Return why each node of the main graph is refused. The key None blames no one node."""
    kinds = {node.op_type for node in all_nodes(model.graph) if node not in skip}
    unknown = parser.unknown_operators(kinds) | {
        k for k in _PROBES if k in kinds and lacks(parser, k)
    }
    faults: dict[ir.Node | None, str] = dict.fromkeys(skip, "")
    for node in model.graph:
        for inner in all_nodes([node]):
            inside = "" if inner is node else f"it holds {describe(inner)}: "
            if inner.op_type in unknown:
                faults.setdefault(node, f"{inside}this TensorRT has no such operator")
            elif op(inner) == "TopK" and (count := largest_k.get(inner, 0)) > MAX_TOPK:
                faults.setdefault(node, f"{inside}K is {count}, and TensorRT's limit is {MAX_TOPK}")
            elif op(inner) == "If" and _ranks_differ(inner):
                faults.setdefault(node, f"{inside}its branches give different ranks")
            elif op(inner) == "Loop" and _state_grows(inner):
                faults.setdefault(node, f"{inside}its state grows, which TensorRT does not allow")
    # Leave out what is known to fail, and parse the rest, until it all parses.
    while nodes := _parsable(model.graph, faults):
        kept = set(nodes)
        ends = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not kept.issuperset(value.consumers())
        ]
        fault = parser.parse(extract(model, nodes, ends) if faults else model)
        if fault is None:
            break
        index, reason = fault
        if not 0 <= index < len(nodes):
            if blamed := {node: why for node in nodes if (why := _unnamed_fault(node))}:
                faults.update(blamed.items())
                continue
            if not faults:  # Otherwise the cutting may be the cause.
                faults[None] = _tidy(reason)
            break
        faults[nodes[index]] = _tidy(reason)
    return {node: reason for node, reason in faults.items() if node not in skip}


def _unnamed_fault(node: ir.Node) -> str | None:
    """Return a node's fault, of those at which the parser stops without saying where."""
    for dtype in filter(None, (value.dtype for value in reads(node))):
        if dtype in NOT_IN_TENSORRT - {ir.DataType.DOUBLE}:
            return f"TensorRT has no {dtype.name.lower()}"
    if op(node).startswith("Scatter") and node.attributes.get_string("reduction", "none") != "none":
        return "this TensorRT cannot scatter with that reduction"
    return None


def _ranks_differ(node: ir.Node) -> bool:
    pairs = zip(*(branch.outputs for branch in subgraphs(node)), strict=True)
    shapes = ((a.shape, b.shape) for a, b in pairs)
    return any(a is not None and b is not None and len(a) != len(b) for a, b in shapes)


def _state_grows(node: ir.Node) -> bool:
    (body,) = subgraphs(node)
    for before, after in zip(body.inputs[2:], body.outputs[1:], strict=False):
        maker = source(after, ("Cast", "Identity")).producer()
        parts = maker.inputs if maker and op(maker) == "Concat" else ()
        if len(parts) > 1 and any(source(part, ("Cast", "Identity")) is before for part in parts):
            return True
    return False


def _parsable(graph: ir.Graph, faults: dict[ir.Node | None, str]) -> list[ir.Node]:
    """Return the sound nodes that read nothing left out whose type or rank is unknown."""
    nodes, lost = [], set[ir.Value | None]()
    for node in graph:
        if node in faults or any(value in lost for n in all_nodes([node]) for value in n.inputs):
            lost.update(
                value
                for value in node.outputs
                if not isinstance(value.type, ir.TensorType) or value.shape is None
            )
        else:
            nodes.append(node)
    return nodes


def _tidy(reason: str) -> str:
    if "plugin creator" in reason or "Plugin not found" in reason:
        return "this TensorRT has no such operator"
    reason = re.sub(r"^Assertion failed: .*?: (?=[A-Z])|\(?(?:In \w+ )?at \S+:\d+\)?", "", reason)
    return " ".join(reason.split())[:300]
