"""Read an attention block out of the nodes around a Softmax, or out of ONNX's Attention node."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_ir as ir

from trtbuild.graph.fusions.matching import VIEWS, MismatchError, expect, inputs_of, source
from trtbuild.graph.shape_rules import RESHAPES, Dims
from trtbuild.graph.sizes import Sizes
from trtbuild.model.dependence import reads_contents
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
class Term:
    """Something added to the scores, or a condition under which `fill` replaces them."""

    value: ir.Value
    scores: Dims
    factor: float = 1.0
    fill: float | None = None
    fills_if: bool = True


@dataclass
class Block:
    operands: list[Operand]
    result: Operand
    scale: float
    terms: list[Term] = field(default_factory=list)
    causal: bool = False
    zero_empty_rows: bool = False
    inner: list[ir.Value] = field(default_factory=list)


def users(value: ir.Value) -> list[ir.Node]:
    return [user for user in value.consumers() if reads_contents(user)]


def is_private(value: ir.Value) -> bool:
    return len(users(value)) == 1 and not value.is_graph_output()


def scaling(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """What the node multiplies by a positive constant, and that constant."""
    if node and op(node) in ("Mul", "Div"):
        for x, by in (inputs_of(node), inputs_of(node)[::-1])[: 1 + (op(node) == "Mul")]:
            array = constant(by)
            if array is not None and array.size == 1 and 0 < float(array.item()) < np.inf:
                return x, float(array.item()) ** (1 if op(node) == "Mul" else -1)
    return None


def _back(value: ir.Value, reach: int = _REACH) -> list[ir.Value] | None:
    """The values from this one to a product of two variables."""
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
    return bool(_back(inputs_of(node)[0]) and _onward(node.outputs[0]))


def _dims(value: ir.Value, sizes: Sizes) -> Dims:
    expect(len(sizes.dims.get(value, ())) >= 2, f"the shape of {value.name} is not known")
    return sizes.dims[value]


def read_block(node: ir.Node, sizes: Sizes) -> Block:
    if op(node) == "Attention":
        return _from_node(node, sizes)
    before, after = _back(inputs_of(node)[0]) or [], _onward(node.outputs[0]) or []
    first, second = before[-1].producer(), after[-1].producer()
    assert first and second
    expect(op(first) == op(second) == "MatMul", "it multiplies with Einsum")
    scores = _dims(before[-1], sizes)
    opset = node.graph.opset_imports.get("", 13) if node.graph else 13
    axis = node.attributes.get_int("axis", -1 if opset >= 13 else 1)
    expect(axis in (-1, len(_dims(before[0], sizes)) - 1), "its Softmax is not over the keys")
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
    block = Block(operands, Operand(after[-1], "rows", operands[0].dims), 1.0)
    _read_scores(block, before[::-1], sizes)
    _read_probabilities(block, after[:-1])
    for term in block.terms:
        expect(len(term.scores) > 2 or len(scores) == 2, "its scores are reshaped")
    block.inner = [*before[::-1], *after[:-1]]
    return block


def _split_lead(q: ir.Value, lead: Dims, sizes: Sizes) -> tuple[Size, Size]:
    """The batch and the heads. Exports that fold them into one axis had them apart just before."""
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


def _read_scores(block: Block, path: list[ir.Value], sizes: Sizes) -> None:
    for given, made in itertools.pairwise(path):
        node = made.producer()
        assert node is not None
        expect(is_private(given), "its scores are used elsewhere too")
        others = [value for value in inputs_of(node) if value is not given]
        if found := scaling(node):
            block.scale *= found[1]
            for term in block.terms:
                term.factor *= found[1]
        elif others and (op(node) == "Add" or (op(node) == "Sub" and node.inputs[0] is given)):
            block.terms.append(Term(others[0], sizes.dims[given], -1 if op(node) == "Sub" else 1))
        elif op(node) == "Where" and (fill := _scalar(others[-1])) is not None and fill < 0:
            block.terms.append(Term(others[0], sizes.dims[given], 1, fill, node.inputs[2] is given))
        elif op(node) in ("Mul", "Div"):
            raise MismatchError("its scale is not one positive constant")
        else:
            expect(op(node) in RESHAPES | {"Cast"}, f"its scores go through {describe(node)}")
    expect(is_private(path[-1]), "its scores are used elsewhere too")


def _scalar(value: ir.Value | None) -> float | None:
    array = constant(source(value, {"Cast", "Expand"}))
    return float(array.item()) if array is not None and array.size == 1 else None


def _read_probabilities(block: Block, path: list[ir.Value]) -> None:
    for given, made in zip(path, [*path[1:], None], strict=True):
        node, readers = made and made.producer(), 1
        if node and op(node) == "Where":
            test = inputs_of(node)[0].producer()
            is_guard = test and op(test) == "IsNaN" and test.inputs[0] is node.inputs[2] is given
            expect(is_guard and _scalar(node.inputs[1]) == 0, "its probabilities are masked again")
            expect(is_private(inputs_of(node)[0]), "its probabilities are used elsewhere too")
            block.zero_empty_rows, readers = True, 2
        elif node:
            is_idle = op(node) == "Dropout" and input_at(node, 2) is None
            is_idle |= op(node) in RESHAPES | {"Cast"}
            expect(is_idle, f"its probabilities go through {describe(node)}")
        is_own = len(users(given)) == readers and not given.is_graph_output()
        expect(is_own, "its probabilities are used elsewhere too")


def _from_node(node: ir.Node, sizes: Sizes) -> Block:
    attributes = node.attributes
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
        raise MismatchError("its head size is not fixed")
    result = Operand(node.outputs[0], q.form, q.dims)
    block = Block(operands, result, attributes.get_float("scale", size**-0.5), zero_empty_rows=True)
    block.causal = bool(attributes.get_int("is_causal", 0))
    expect(block.scale > 0, "its scale is not one positive constant")
    if mask := input_at(node, 3):
        keys = _dims(mask, sizes)[-1]
        expect(keys == k.dims[2] or not isinstance(keys, int), "its mask is shorter than its keys")
        fill = -np.inf if mask.dtype == ir.DataType.BOOL else None
        block.terms.append(Term(mask, (*q.dims[:3], k.dims[2]), 1, fill, fills_if=False))
    return block
