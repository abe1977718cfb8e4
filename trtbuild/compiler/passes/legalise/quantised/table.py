"""The table of these rewrites, and the pass that applies it."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.artifact.backends import TENSORRT, Backend
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.passes.legalise.contrib.parts import INSIDE
from trtbuild.compiler.passes.legalise.contrib.table import REWRITES as CONTRIB
from trtbuild.compiler.passes.legalise.contrib.table import spell_out
from trtbuild.compiler.passes.legalise.quantised import (
    blocks,
    casts,
    conv,
    dynamic,
    lstm,
    matmul,
    qdq,
    qlinear,
    transformer,
)
from trtbuild.compiler.passes.legalise.quantised.arithmetic import EXACT
from trtbuild.compiler.passes.legalise.quantised.native import is_native
from trtbuild.compiler.passes.legalise.rewrite import Rewrite
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.edit import clone
from trtbuild.model.structure import all_nodes
from trtbuild.options.build import BuildOptions

REWRITES: tuple[Rewrite, ...] = (
    blocks.gather_block_quantized,
    blocks.matmul_bnb4,
    blocks.matmul_n_bits,
    casts.cast,
    conv.conv_integer,
    conv.qlinear_conv,
    dynamic.dynamic_quantize,
    lstm.lstm,
    matmul.dynamic_quantize_matmul,
    matmul.matmul_integer,
    matmul.matmul_integer_to_float,
    matmul.qgemm,
    matmul.qlinear_matmul,
    qlinear.activation,
    qlinear.binary,
    qlinear.concat,
    qlinear.max_pool,
    qlinear.pool,
    qlinear.softmax,
    qlinear.where,
    transformer.attention,
    transformer.embed_layer_norm,
)


@compiler_pass()
def legalise_quantised(unit: Unit) -> None:
    """Rewrite them, and those of ONNX Runtime's operators whose shapes they hid."""
    pairs = [qdq.bias] if is_native(unit) else [qdq.quantise, qdq.dequantise]
    spell_out(unit, [*REWRITES, *pairs, *CONTRIB])
    unit.spared = {*unit.spared, *unit.named.get(EXACT, ())}  # A scale in the weights rounds them.


def in_plain_onnx(model: ir.Model) -> ir.Model:
    """Return a copy with both tables applied, which go by no profile and no back end."""
    normalise(model := clone(model))
    own = {value.name for node in all_nodes(model.graph) for value in node.outputs}
    unit = Unit(model, {}, BuildOptions(), Backend(TENSORRT, ""), False, lambda kind: False)
    spell_out(unit, [*REWRITES, qdq.quantise, qdq.dequantise, *CONTRIB])
    for value in (value for node in all_nodes(unit.model.graph) for value in node.outputs):
        if value.name and value.name not in own and INSIDE not in value.name:
            value.name += "/unstable"  # A build may give this name to another tensor.
    return unit.model
