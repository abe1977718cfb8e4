"""Write an STFT that TensorRT refuses as a Gather of its frames, and their DFT."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.passes.legalise.rewrite import Place, Results, Rewrite
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant


def _is_refused(place: Place) -> bool:
    """Return whether it is not of real signals, with a constant step and window."""
    given = [value for value in place.node.inputs[1:] if value]
    is_constant = len(given) > 1 and all(constant(value) is not None for value in given)
    is_complex = place.rank() == 3 and place.dims()[2] != 1
    return place.is_lacking() or is_complex or not is_constant


def _frames_and_dft(place: Place, emit: Emitter) -> Results:
    x, window = place.x if place.rank() == 3 else emit("Unsqueeze", place.x, [2]), place.input(2)
    step, length = (
        value and emit.reshape(emit.cast(value, ir.DataType.INT64))
        for value in (place.input(1), place.input(3))
    )
    length = emit.length(window, 0) if window else length or emit.length(x, 1)
    starts = emit("Range", 0, emit("Add", emit("Sub", emit.length(x, 1), length), 1), step)
    indices = emit("Add", emit.reshape(starts, -1, 1), emit("Range", 0, length, 1))
    frames = emit("Gather", x, indices, axis=1)
    frames = emit("Mul", frames, emit.reshape(window, -1, 1)) if window else frames
    axis, onesided = {"axis": 2} if place.opset < 20 else {}, place.attribute("onesided", 1)
    is_complex = place.rank() == 3 and place.dims()[2] == 2
    expect(not (onesided and is_complex), "a complex signal has no one-sided spectrum")
    return [emit("DFT", frames, onesided=onesided, **axis)]


REWRITE = Rewrite("STFT", _frames_and_dft, _is_refused)
