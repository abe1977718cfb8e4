"""The quantised matrix products."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.contrib.parts import microsoft
from trtbuild.compiler.passes.legalise.quantised.arithmetic import FLOAT, Arithmetic, type_of
from trtbuild.compiler.passes.legalise.quantised.dynamic import dynamic_steps
from trtbuild.compiler.passes.legalise.quantised.sums import centred, sums
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter


def _integer(place: Place, emit: Emitter) -> Results:
    do = Arithmetic(place, emit)
    total = sums(do, "MatMul", centred(do, 0, 2, trailing=1), centred(do, 1, 3))
    return [do.stored(total, ir.DataType.INT32)]


def _linear(place: Place, emit: Emitter) -> Results:
    do = Arithmetic(place, emit)
    expect(type_of(place.input(2)).is_integer(), "it multiplies 8-bit floats")
    total = sums(do, "MatMul", centred(do, 0, 2, trailing=1), centred(do, 3, 5))
    factor = do.fold("Div", do.scales(1, 4, rows=1), do.read(6))
    return [do.rounded(do.fold("Mul", total, factor), do.read(7), type_of(place.input(7)))]


matmul_integer = Rewrite("MatMulInteger", _integer, opset=11)
qlinear_matmul = Rewrite("QLinearMatMul", _linear, opset=11)


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(place: Place, emit: Emitter) -> Results:
    do = Arithmetic(place, emit)
    total = sums(do, "MatMul", centred(do, 0, 4), centred(do, 1, 5))
    y = emit.value(do.fold("Add", do.fold("Mul", total, do.scales(2, 3)), do.read(6)))
    return [y if (dtype := type_of(place.input(2))) == FLOAT else emit.cast(y, dtype)]


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(place: Place, emit: Emitter) -> Results:
    do = Arithmetic(place, emit)
    steps, scale = dynamic_steps(do)
    total = sums(do, "MatMul", steps, centred(do, 1, 3))
    y = do.fold("Mul", total, do.fold("Mul", scale, do.read(2)))
    return [emit.value(do.fold("Add", y, do.read(4)))]


@microsoft("QGemm")
def qgemm(place: Place, emit: Emitter) -> Results:
    do, operands = Arithmetic(place, emit), []
    for index, name in ((0, "transA"), (3, "transB")):
        x = do.levels(place.input(index))
        if place.attribute(name):
            x = emit("Transpose", x) if isinstance(x, ir.Value) else np.ascontiguousarray(x.T)
        operands.append(do.fold("Sub", x, do.read(index + 2)))
    total = do.fold("Add", sums(do, "MatMul", *operands), do.read(6))
    factor = do.fold("Mul", do.scales(1, 4), np.array(place.attribute("alpha", 1), np.float32))
    y = do.fold("Mul", total, do.fold("Div", factor, do.read(7)))
    return [do.rounded(y, do.read(8), type_of(zero)) if (zero := place.input(8)) else emit.value(y)]
