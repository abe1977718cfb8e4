"""Put our Linear in the place of each product with constant weights."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import onnx_ir as ir

from trtbuild.compiler import estimate
from trtbuild.compiler.analysis.matching import expect, inputs_of
from trtbuild.compiler.analysis.shape_rules import RESHAPES
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.linear.chain import Chain, Reader, is_product
from trtbuild.compiler.normalise import prune
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, op, stand_for
from trtbuild.plugins.linear.linear import Linear, packed

_SAVED_PER_MULTIPLY_ADD = 3e-9
"""µs. On an H100, TensorRT-RTX's products run at about 300 TFLOPS, and ours at 550."""
_SHALLOWEST_PADDED = 32
"""A shallower product is hardly more work than padding its input."""


@fusion("linear", when=lambda unit: unit.precision.is_reduced and unit.has("MatMul", "Gemm"))
def fuse_linear(unit: Unit) -> Iterator[Region]:
    graph = unit.model.graph
    tools = functools.cache(lambda: (Reader(unit.shapes, unit.spared), Editor(graph)))

    def swap(node: ir.Node) -> None:
        reader, editor = tools()
        if node not in reader.taken:  # Or it is the second of a gated pair.
            chain = reader.read(node)
            may_pad = graph.opset_imports[""] >= 11
            expect(may_pad or chain.weights.shape[1] % 8 == 0, "its depth needs opset 11's Pad")
            reader.taken.update(chain.nodes, chain.values.nodes if chain.values else ())
            _replace(chain, editor, reader.sizes)

    products = [(node, _is_faster(unit, node)) for node in graph if is_product(node)]
    for node, is_faster in products:
        yield Region(node, functools.partial(swap, node), faster=is_faster)
    if tools.cache_info().currsize:
        prune(unit.model)
        graph.sort()


def _is_faster(unit: Unit, node: ir.Node) -> bool:
    if not unit.policy.estimates:
        return False
    weights, made = constant(node.inputs[1]), estimate.elements(unit, node.outputs[0])
    assert weights is not None
    depth = weights.shape[node.attributes.get_int("transB", 0)]
    if depth % 8 and depth < _SHALLOWEST_PADDED:
        return False
    saves = made * depth * _SAVED_PER_MULTIPLY_ADD
    if depth % 8:  # A generated kernel pads x.
        saves -= 4 * estimate.elements(unit, inputs_of(node)[0]) / estimate.BYTES_PER_MICROSECOND
    return estimate.repays(unit, [node], saves)


def _replace(chain: Chain, editor: Editor, sizes: ShapeAnalysis) -> None:
    """Put the operator where the product is."""
    assert chain.x.dtype is not None
    product, parts = chain.nodes[0], [chain, *filter(None, [chain.values])]
    dtype, (width, depth) = chain.x.dtype.numpy(), chain.weights.shape
    operands = packed(
        [part.weights.astype(dtype) for part in parts], [part.bias.astype(dtype) for part in parts]
    )
    is_upcast = chain.end.dtype != chain.x.dtype
    operator = Linear(width, chain.activation, chain.alpha, bool(chain.values), is_upcast)
    emit, x = Emitter(editor, product), chain.x
    if depth % 8:  # The kernels load 16 bytes at a time.
        x = emit("Pad", x, [0] * (2 * len(sizes.dims[x]) - 1) + [-depth % 8])
    (result,) = emit.operator(operator, x, *operands, *filter(None, [chain.residual]))
    bypass(chain, result, editor, sizes)


def bypass(chain: Chain, result: ir.Value, editor: Editor, sizes: ShapeAnalysis) -> None:
    """Put the result in the place of the chain's end, by way of its views."""
    sizes.dims[result] = (*sizes.dims[chain.x][:-1], len(chain.weights))
    result.type = chain.end.type
    for node in chain.nodes:
        if op(node) in RESHAPES:
            node.replace_input_with(0, result)
            result = node.outputs[0]
            if result is not chain.end:
                result.name = editor.name(f"{result.name}/fused")
                result.type = chain.end.type
        for value in (v for v in node.outputs if v not in (result, chain.end)):
            if sizes.dims[value] == sizes.dims[result]:  # Something may read its shape.
                editor.replace(value, result)
    if result is not chain.end:
        stand_for(result, [chain.end])
        editor.take_over(chain.end, result)
