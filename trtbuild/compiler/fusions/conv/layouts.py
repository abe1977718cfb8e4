"""The NHWC form of each tensor in a region, and the changes of layout at its borders."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.analysis.shape_rules import Dims, Operands
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op
from trtbuild.shapes.ranges import Shape

TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


@dataclass
class Layouts:
    dims: dict[ir.Value, Dims]
    made: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """Of tensors that are now made with their channels last."""
    entered: dict[ir.Value, ir.Value] = field(default_factory=dict)
    padded: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """With further channels, up to a multiple of 8, whose contents are finite."""
    changes: list[ir.Value] = field(default_factory=list)

    def has(self, value: ir.Value | None) -> bool:
        return value in self.made or value in self.entered

    def of(self, emit: Emitter, value: ir.Value) -> ir.Value:
        if not self.has(value):
            self.entered[value] = emit("Transpose", value, perm=TO_LAST)
            self.changes.append(self.entered[value])
        return self.made.get(value) or self.entered[value]

    def leave(self, emit: Emitter, value: ir.Value) -> None:
        """Give whatever still reads `value` its NHWC form, transposed back."""
        nhwc, dims = self.made[value], self.dims[value]
        if dims[2:] == (1, 1) and isinstance(dims[1], int):
            back = emit.reshape(nhwc, 0, dims[1], 1, 1)
        else:
            self.changes.append(back := emit("Transpose", nhwc, perm=TO_FIRST))
        emit.editor.replace(value, back)


def window_of(x: Operands, window: list[int]) -> tuple[Shape, Shape, Shape]:
    """Return the strides, pads and dilations of a convolution or a pool."""
    strides, dilations = (tuple(x.attribute(name, (1, 1))) for name in ("strides", "dilations"))
    pads, auto = list(x.attribute("pads", (0,) * 4)), x.attribute("auto_pad", "NOTSET")
    for n in (0, 1) if auto.startswith("SAME") else ():
        size, reach = x.dims[0][n + 2], (window[n] - 1) * dilations[n] + 1
        if not isinstance(size, int):
            if strides[n] > 1:
                raise NoMatchError("its padding depends on the size of its input")
            size = 1
        total = max((-(-size // strides[n]) - 1) * strides[n] + reach - size, 0)
        pads[n] = (total + (auto == "SAME_LOWER")) // 2
        pads[n + 2] = total - pads[n]
    for n in (0, 1) if x.attribute("ceil_mode") else ():
        pads[n + 2] += strides[n] - 1
        is_same = op(x.node) == "MaxPool" or not x.attribute("count_include_pad")
        expect(is_same and pads[n + 2] < window[n], "it rounds its size up")
    return strides, tuple(pads), dilations
