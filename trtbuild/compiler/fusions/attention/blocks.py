"""Read an attention block out of the nodes around a Softmax, or out of ONNX's Attention node."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import (
    VIEWS,
    NoMatchError,
    expect,
    inputs_of,
    is_private,
    scaling,
    source,
    users,
)
from trtbuild.compiler.analysis.shape_rules import RESHAPES, Dims
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.attention.masks import Logits, MaskReader, Term
from trtbuild.model.structure import constant, describe, input_at, op
from trtbuild.shapes.symbolic import Size, product

_PRODUCTS = {"MatMul", "Einsum"}
_BETWEEN = RESHAPES | {
    "Add", "Sub", "Mul", "Div", "Where", "Cast", "Max", "Clip", "Tanh", "Dropout",
}  # fmt: skip
_REACH = 12


@dataclass
class Operand:
    value: ir.Value
    form: Literal["rows", "columns", "joined"]
    """[..., S, D], [..., D, S] or [B, S, H * D]."""
    dims: Dims
    """As [B, H, S, D]."""


@dataclass
class Block:
    operands: list[Operand]
    result: Operand
    scores: Term
    """The product of the queries and the keys, with its scale."""
    logits: Logits
    causal: bool = False
    zero_empty_rows: bool = False
    inner: list[ir.Value] = field(default_factory=list)

    @property
    def biases(self) -> list[Term]:
        return [term for term in self.logits.terms if term is not self.scores]


def _back(value: ir.Value, reach: int = _REACH) -> list[ir.Value] | None:
    """Return the values from this one to a product of two variables."""
    node = value.producer()
    if node and op(node) in _PRODUCTS and all(constant(v) is None for v in node.inputs):
        return [value]
    if node and op(node) in _BETWEEN and reach:
        moved = slice(1, 3) if op(node) == "Where" else slice(1 if op(node) in RESHAPES else 2)
        for given in inputs_of(node)[moved]:
            if found := _back(given, reach - 1):
                return [value, *found]
    return None


def _onward(value: ir.Value, reach: int = _REACH) -> list[ir.Value] | None:
    for user in users(value) if reach else ():
        if op(user) in _PRODUCTS and user.inputs[0] is value:
            return [value, user.outputs[0]]
        if op(user) in _BETWEEN and (found := _onward(user.outputs[0], reach - 1)):
            return [value, *found]
    return None


def is_attention(node: ir.Node) -> bool:
    if op(node) != "Softmax":
        return op(node) == "Attention"
    return scores_of(node) is not None


def scores_of(softmax: ir.Node) -> ir.Value | None:
    """Return the product of the queries and the keys, if the Softmax is a block's."""
    path = _back(inputs_of(softmax)[0])
    return path[-1] if path and _onward(softmax.outputs[0]) else None


def _dims(value: ir.Value, sizes: ShapeAnalysis) -> Dims:
    expect(len(sizes.dims.get(value, ())) >= 2, f"the shape of {value.name} is not known")
    return sizes.dims[value]


def is_over_last_axis(softmax: ir.Node, sizes: ShapeAnalysis) -> bool:
    opset = softmax.graph.opset_imports.get("", 13) if softmax.graph else 13
    axis = softmax.attributes.get_int("axis", -1 if opset >= 13 else 1)
    dims = sizes.dims.get(inputs_of(softmax)[0])
    return dims is not None and axis in (-1, len(dims) - 1)


def read_block(node: ir.Node, reader: MaskReader) -> Block:
    sizes = reader.sizes
    if op(node) == "Attention":
        return _from_node(node, reader)
    before, after = _back(inputs_of(node)[0]) or [], _onward(node.outputs[0]) or []
    first, second = before[-1].producer(), after[-1].producer()
    assert first and second
    expect(op(first) == op(second) == "MatMul", "it multiplies with Einsum")
    scores = _dims(before[-1], sizes)
    expect(is_over_last_axis(node, sizes), "its Softmax is not over the keys")
    for given, made in itertools.pairwise([*before[::-1], *after[:-1]]):
        old, new = sizes.dims[given], _dims(made, sizes)
        if op(made.producer()) in RESHAPES:
            keeps_rows = new[-2] == old[-2] or 2 in (len(old), len(new))
            expect(new[-1] == old[-1] and keeps_rows, "its scores are reshaped")
        else:
            grows = any(a == 1 != b for a, b in zip(old[::-1], new[::-1], strict=False))
            expect(len(new) == len(old) and not grows, "a mask is larger than its scores")

    q, k, v = *inputs_of(first), inputs_of(second)[1]
    lead = next((d[:2] for x in before[::-1] if len(d := sizes.dims[x]) == 4), None)
    batch, heads = lead or _split_lead(q, _dims(q, sizes)[:-2], sizes)
    operands = [Operand(q, "rows", (batch, heads, *sizes.dims[q][-2:]))]
    for value in (k, v):
        *own, a, b = _dims(value, sizes)
        expect(len(own) == len(sizes.dims[q]) - 2, "its keys are broadcast over the batch")
        own = own if len(own) == 2 else [batch, heads] if product(own) != 1 else [1, 1]
        is_keys = len(operands) == 1
        dims = (*own, b, a) if is_keys else (*own, a, b)
        operands.append(Operand(value, "columns" if is_keys else "rows", dims))
    logits = reader.read(before[0], sizes.dims[before[0]], before[:-1])
    block = Block(
        operands,
        Operand(after[-1], "rows", (*operands[0].dims[:3], operands[2].dims[3])),
        _scores(logits, before),
        logits,
    )
    _read_probabilities(block, after[:-1])
    is_flat = len(scores) > 2 and any(len(dims) == 2 for _, dims in logits.operands(block.scores))
    expect(not is_flat, "its scores are reshaped")
    block.inner = [*before[::-1], *after[:-1]]
    holding = (q.dtype, ir.DataType.FLOAT, ir.DataType.DOUBLE)
    expect(all(value.dtype in holding for value in block.inner), "a Cast inside it rounds")
    return block


def own_dims(block: Block, sizes: ShapeAnalysis, value: ir.Value | None = None) -> Dims:
    """Return the dims of the block's result, or of a view of it, in its queries' terms.

    The mask's dims are broadcast into the result's, though they cannot make it larger.
    """
    result, q = (sizes.dims.get(x.value, ()) for x in (block.result, block.operands[0]))
    pairs = list(zip(result[::-1], q[::-1], strict=False))[1:]
    same: dict[Size, Size] = {theirs: ours for theirs, ours in pairs if not isinstance(theirs, int)}
    return tuple(same.get(dim, dim) for dim in sizes.dims[value or block.result.value])


def _split_lead(q: ir.Value, lead: Dims, sizes: ShapeAnalysis) -> tuple[Size, Size]:
    """Return the batch and the heads, which were apart just before any folding into one."""
    if len(lead) > 1:
        return product(lead[:-1]), lead[-1]
    folded, size, value = product(lead), sizes.dims[q][-1], q
    while (node := value.producer()) and (op(node) in VIEWS or scaling(node)):
        value = (scaling(node) or inputs_of(node))[0]
        width = sizes.dims.get(value, (0,))[-1]
        if isinstance(width, int) and isinstance(size, int) and width > size:
            heads = width // size
            return (folded // heads, heads) if folded // heads * heads == folded else (folded, 1)
    return folded, 1


def _scores(logits: Logits, path: list[ir.Value]) -> Term:
    """Return the scores' term. `path` leads from the Softmax's input back to the product."""
    expect(all(map(is_private, path)), "its scores are used elsewhere too")
    for value, _ in logits.operands():
        if value in path[:-1] and (node := value.producer()):
            expect(op(node) not in ("Mul", "Div"), "its scale is not one positive constant")
            raise NoMatchError(f"its scores go through {describe(node)}")
    found = [term for term in logits.terms if term.value is path[-1]]
    expect(len(found) == 1 and found[0].factor > 0, "its scale is not one positive constant")
    return found[0]


def _scalar(value: ir.Value | None) -> float | None:
    array = constant(source(value, {"Cast", "Expand"}))
    return float(array.item()) if array is not None and array.size == 1 else None


def guard_after(probabilities: ir.Value) -> ir.Node | None:
    """Return the Where that turns their NaNs into 0, as PyTorch exports for hidden rows."""
    for node in users(probabilities):
        if op(node) == "Where" and node.inputs[2] is probabilities and _scalar(node.inputs[1]) == 0:
            test = inputs_of(node)[0].producer()
            if test and op(test) == "IsNaN" and test.inputs[0] is probabilities:
                return node
    return None


def _read_probabilities(block: Block, path: list[ir.Value]) -> None:
    for given, made in zip(path, [*path[1:], None], strict=True):
        node, readers = made and made.producer(), 1
        if node and op(node) == "Where":
            expect(node is guard_after(given), "its probabilities are masked again")
            expect(is_private(inputs_of(node)[0]), "its probabilities are used elsewhere too")
            block.zero_empty_rows, readers = True, 2
        elif node:
            is_idle = op(node) == "Dropout" and input_at(node, 2) is None
            is_idle |= op(node) in RESHAPES | {"Cast"}
            expect(is_idle, f"its probabilities go through {describe(node)}")
        is_own = len(users(given)) == readers and not given.is_graph_output()
        expect(is_own, "its probabilities are used elsewhere too")


def _from_node(node: ir.Node, reader: MaskReader) -> Block:
    attributes, sizes = node.attributes, reader.sizes
    is_used = [bool(value.uses() or value.is_graph_output()) for value in node.outputs]
    expect(not any(is_used[3:]), "its probabilities are used elsewhere too")
    expect(not any(node.inputs[4:]) and not any(is_used[1:]), "it has a cache of keys and values")
    known = {"is_causal", "scale", "q_num_heads", "kv_num_heads", "softmax_precision"}
    for name, attribute in attributes.items():
        is_off = attribute.value == (-1 if "window" in name else 0)
        expect(name in known or is_off, f"it has the attribute {name}")
    operands = []
    for value, name in zip(inputs_of(node), ("q", "kv", "kv"), strict=False):
        dims = _dims(value, sizes)
        if len(dims) == 4:
            operands.append(Operand(value, "rows", dims))
        else:
            heads = attributes.get_int(f"{name}_num_heads", 1)
            operands.append(Operand(value, "joined", (dims[0], heads, dims[1], dims[2] // heads)))
    q, k, _ = operands
    if not isinstance(size := q.dims[3], int):
        raise NoMatchError("its head size is not fixed")
    dims, logits = (*q.dims[:3], k.dims[2]), Logits()
    scores = Term(node.outputs[0], dims, attributes.get_float("scale", size**-0.5))
    expect(scores.factor > 0, "its scale is not one positive constant")
    if mask := input_at(node, 3):
        keys, opset = _dims(mask, sizes)[-1], node.graph.opset_imports[""] if node.graph else 23
        may_differ = opset < 24 and not isinstance(keys, int)  # From 24 on, a short one is padded.
        expect(keys == k.dims[2] or may_differ, "its mask may be shorter than its keys")
        is_boolean = mask.dtype == ir.DataType.BOOL
        logits = reader.hidden_unless(mask, dims) if is_boolean else reader.read(mask, dims)
    logits = Logits((scores, *logits.terms), logits.steps)
    causal = bool(attributes.get_int("is_causal", 0))
    result = Operand(node.outputs[0], q.form, q.dims)
    return Block(operands, result, scores, logits, causal, zero_empty_rows=True)
