"""The passes that put in our quantised kernels."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Iterator

import onnx_ir as ir

from trtbuild.compiler import estimate
from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.fusions.conv.layouts import TO_FIRST, TO_LAST, order_of
from trtbuild.compiler.fusions.quantised.hoisting import Hoister
from trtbuild.compiler.fusions.quantised.operands import is_dequantised, weights_maker
from trtbuild.compiler.fusions.quantised.products import Products
from trtbuild.compiler.normalise import prune
from trtbuild.compiler.passes.legalise.quantised.native import miscomputes_quantised
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, compiler_pass, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import constant, op
from trtbuild.plugins.quantised.rounding import Quantise
from trtbuild.plugins.spec import DOMAIN

log = logging.getLogger(__name__)

_QUANTISE = f"{DOMAIN}.{Quantise.name()}"
_PRODUCTS = ("MatMul", "Gemm", "Conv")
_SAVES = 2 * estimate.LAUNCH
"""µs. Ours also rounds for the next product, in the place of a kernel that does only that."""


def _regions(unit: Unit) -> Iterator[Region]:
    found = [n for n in unit.nodes(*_PRODUCTS) if is_dequantised(n.inputs[0]) and weights_maker(n)]
    saves = math.inf if miscomputes_quantised(unit.backend) else _SAVES
    products = functools.cache(lambda: Products(unit))

    def swap(node: ir.Node) -> None:
        products().replace(node)

    for node, is_faster in [(node, estimate.repays(unit, [node], saves)) for node in found]:
        yield Region(node, functools.partial(swap, node), faster=is_faster)
    if products.cache_info().currsize:
        unit.model.graph.sort()


def _came_quantised(unit: Unit) -> bool:
    is_ours = unit.precision.dtype == "float16" and unit.policy.prefers("quantised")
    return is_ours and unit.has("DequantizeLinear", "com.microsoft.DequantizeLinear")


@fusion("quantised", when=_came_quantised, opset=11)
def fuse_prequantised(unit: Unit) -> Iterator[Region]:
    """Take the products of a model that came quantised, before its Q/DQ nodes become floats."""
    yield from _regions(unit)


@fusion("quantised", when=lambda unit: unit.decisions.quantised or unit.has(_QUANTISE))
def fuse_quantised(unit: Unit) -> Iterator[Region]:
    """Take the products that the build has quantised, and warn of any left to a faulty RTX."""
    if unit.decisions.quantised:
        yield from _regions(unit)
    if unit.has(_QUANTISE):
        prune(unit.model)
        _drop_round_trips(unit)
        prune(unit.model)
    if miscomputes_quantised(unit.backend) and unit.has("DequantizeLinear"):
        log.warning(
            "on sm90, %s was seen to give NaN for INT8 and FP8 products, and to be slower than in "
            "FP16; build a bundle (.trtb) with --plugins all, which has our own kernels, or use "
            "1.7 or TensorRT, and `trtbuild verify` the engine on its GPU",
            unit.backend,
        )


def _drop_round_trips(unit: Unit) -> None:
    """Drop changes of layout and type that cancel, and rounding that would gain nothing."""
    editor = Editor(unit.model.graph)
    for node in unit.nodes("Cast", "Transpose", "DequantizeLinear"):
        x, result = inputs_of(node)[0], node.outputs[0]
        before = x.producer()
        is_undone = (order_of(before), order_of(node)) == (TO_FIRST, TO_LAST)
        is_idle = op(node) == "Cast" and x.dtype == node.attributes.get_int("to")
        if is_idle and not result.is_graph_output():
            editor.replace(result, x)
        elif before and (is_undone or (unit.decisions.quantised and _is_spare_skip(node))):
            editor.replace(result, inputs_of(before)[0])


def _is_spare_skip(node: ir.Node) -> bool:
    """Return whether no product of TensorRT's can take the rounded tensor."""
    readers = node.outputs[0].consumers()
    makers = (value.producer() for user in readers for value in inputs_of(user))
    is_weight = constant(node.inputs[0]) is not None
    is_taken = any(op(n) in (*_PRODUCTS, "ConvTranspose") for n in (*readers, *makers))
    return op(node) == "DequantizeLinear" and not is_weight and not is_taken


@compiler_pass(when=lambda unit: unit.has(_QUANTISE))
def fuse_quantising(unit: Unit) -> None:
    hoister = Hoister(unit)
    for node in unit.nodes(_QUANTISE):
        rounding = operator_of(node)
        assert isinstance(rounding, Quantise)
        hoister.hoist(node, rounding)
