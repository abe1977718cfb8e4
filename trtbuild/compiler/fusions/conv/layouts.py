"""The NHWC form of each tensor in a region, and the changes of layout at its borders.

A sequence, [N, C, L], is treated like an image: its NHWC form is [N, L, C].
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.analysis.shape_rules import Dims, Operands
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op
from trtbuild.shapes.intervals import Bounds
from trtbuild.shapes.ranges import Shape

RANKS = (3, 4)


def to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


TO_LAST, TO_FIRST = to_last(4), to_first(4)


def is_half(value: ir.Value) -> bool:
    return value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def order_of(node: ir.Node | None) -> list[int]:
    """Return the `perm` of a Transpose, or nothing."""
    return list(node.attributes.get_ints("perm", ())) if node and op(node) == "Transpose" else []


@dataclass
class Layouts:
    dims: dict[ir.Value, Dims]
    bounds: Bounds
    made: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """Of tensors that are now made with their channels last, in the order of the graph."""
    entered: dict[ir.Value, ir.Value] = field(default_factory=dict)
    padded: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """With further channels, up to a multiple of 8, whose contents are finite."""
    absorbed: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """For a tensor that no longer exists, an NHWC one of its sizes."""
    replaced: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """For a tensor that has no layout, as after pooling, the same made from NHWC."""
    split: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """For an [N, A, B, H, W], as a detector's head has, its [N, H, W, A, B]."""
    changes: list[ir.Value] = field(default_factory=list)

    def has(self, value: ir.Value | None) -> bool:
        return value in self.made or value in self.entered

    def of(self, emit: Emitter, value: ir.Value) -> ir.Value:
        if not self.has(value):
            order = to_last(len(self.dims[value]))
            self.entered[value] = self._transposed(emit, value, self.dims[value], order)
        return self.made.get(value) or self.entered[value]

    def adopt(self, node: ir.Node) -> bool:
        """Return whether it transposes from NHWC, and if so take its input for that form."""
        order, result = order_of(node), node.outputs[0]
        is_ours = len(order) in RANKS and order == to_first(len(order)) and result in self.dims
        if is_ours and (nhwc := node.inputs[0]) and nhwc not in self.made:
            self.made[result] = nhwc
        return result in self.made

    def split_channels(self, emit: Emitter, node: ir.Node) -> bool:
        """Return whether it only splits the channels over two axes, and if so do that in NHWC."""
        image, result = node.inputs[0], node.outputs[0]
        if op(node) != "Reshape" or image not in self.made or image is None:
            return False
        old, new = self.dims[image], self.dims[result]
        parts = [size for size in new[1:3] if isinstance(size, int)]
        if len(old) != 4 or len(parts) != 2 or (new[0], *new[3:]) != (old[0], *old[2:]):
            return False
        self.split[result] = emit.reshape(self.made[image], 0, 0, 0, *parts)
        return True

    def leave(self, editor: Editor) -> None:
        """Give whatever still reads a tensor its NHWC form, transposed as that reader needs."""
        for value, nhwc in (self.absorbed | self.made).items():
            _read_shapes(editor, value, nhwc, to_first(len(self.dims[value])))
        for value, last in self.split.items():
            self._restore(editor, value, last, [0, 3, 4, 1, 2])
        for value, nhwc in reversed(self.made.items()):  # A later one's form may be an earlier one.
            self._restore(editor, value, nhwc, to_first(len(self.dims[value])))
        for old, new in self.replaced.items():
            editor.replace(old, new)

    def _restore(self, editor: Editor, value: ir.Value, form: ir.Value, back: list[int]) -> None:
        maker = value.producer()
        dims = tuple(self.dims[value][back.index(axis)] for axis in range(len(back)))
        assert maker is not None
        for user in value.consumers():
            if (order := order_of(user)) and user.graph is editor.graph:
                both = [back[axis] for axis in order]
                moved = self._transposed(Emitter(editor, user), form, dims, both)
                editor.replace(user.outputs[0], moved)
        editor.replace(value, self._transposed(Emitter(editor, maker), form, dims, back))

    def _transposed(self, emit: Emitter, value: ir.Value, dims: Dims, order: list[int]) -> ir.Value:
        if order == sorted(order):
            return value
        moved = [axis for axis in order if dims[axis] != 1]
        sizes = [size for axis in order[1:] if isinstance(size := dims[axis], int) and size]
        if moved == sorted(moved) and order[0] == 0 and len(sizes) == len(order) - 1:
            return emit.reshape(value, 0, *sizes)
        self.changes.append(emit("Transpose", value, perm=order))
        return self.changes[-1]


def _read_shapes(editor: Editor, value: ir.Value, nhwc: ir.Value, order: list[int]) -> None:
    for user in value.consumers():
        if op(user) == "Shape" and user.graph is editor.graph:
            span = slice(user.attributes.get_int("start", 0), user.attributes.get_int("end"))
            if axes := order[span]:
                emit = Emitter(editor, user)
                editor.replace(user.outputs[0], emit("Gather", emit("Shape", nhwc), axes))


def with_axes(emit: Emitter, kind: str, value: ir.Value, *axes: int, **attributes: int) -> ir.Value:
    """Emit a Squeeze, an Unsqueeze or a reduction, as the graph's opset spells it."""
    is_input = emit.editor.graph.opset_imports[""] >= (18 if kind.startswith("Reduce") else 13)
    inputs, named = ([list(axes)], {}) if is_input else ([], {"axes": list(axes)})
    result = emit(kind, value, *inputs, **named, **attributes)
    result.type = value.type
    return result


def window_of(x: Operands, window: list[int]) -> tuple[Shape, Shape, Shape]:
    """Return the strides, pads and dilations of a convolution or a pool."""
    rank = len(window)
    strides, dilations = (tuple(x.attribute(n, (1,) * rank)) for n in ("strides", "dilations"))
    pads, auto = list(x.attribute("pads", (0, 0) * rank)), x.attribute("auto_pad", "NOTSET")
    for n in range(rank) if auto.startswith("SAME") else ():
        size, reach = x.dims[0][n + 2], (window[n] - 1) * dilations[n] + 1
        if not isinstance(size, int):
            if strides[n] > 1:
                raise NoMatchError("its padding depends on the size of its input")
            size = 1
        total = max((-(-size // strides[n]) - 1) * strides[n] + reach - size, 0)
        pads[n] = (total + (auto == "SAME_LOWER")) // 2
        pads[n + rank] = total - pads[n]
    for n in range(rank) if x.attribute("ceil_mode") else ():
        pads[n + rank] += strides[n] - 1
        is_same = op(x.node) == "MaxPool" or not x.attribute("count_include_pad")
        expect(is_same and pads[n + rank] < window[n], "it rounds its size up")
    return strides, tuple(pads), dilations


@dataclass(frozen=True)
class Lift:
    """How a sequence becomes an image, for the kernels that take only those."""

    rank: int
    axis: int = 1
    """Of NHWC, the one that has a size of 1."""

    def sizes(self, given: Sequence[int], blank: int = 1) -> Shape:
        """Return the window, the strides or the dilations, or with a `blank` of 0 the pads."""
        pairs = ((blank, size) if self.axis == 1 else (size, blank) for size in given)
        return tuple(given if self.rank == 4 else (size for pair in pairs for size in pair))

    def window(self, x: Operands, window: Sequence[int]) -> tuple[Shape, Shape, Shape]:
        strides, pads, dilations = window_of(x, list(window))
        return self.sizes(strides), self.sizes(pads, 0), self.sizes(dilations)

    def image(self, emit: Emitter, nhwc: ir.Value) -> ir.Value:
        return nhwc if self.rank == 4 else with_axes(emit, "Unsqueeze", nhwc, self.axis)

    def back(self, emit: Emitter, image: ir.Value) -> ir.Value:
        return image if self.rank == 4 else with_axes(emit, "Squeeze", image, self.axis)
