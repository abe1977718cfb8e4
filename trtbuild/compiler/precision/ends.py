"""Give a model's float inputs and outputs the type that `--io-precision` asks for."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.errors import InputError
from trtbuild.model.edit import Editor
from trtbuild.model.structure import collected_as, name_of, op
from trtbuild.precisions import PRECISIONS

_CONVERTED = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.BFLOAT16)


@compiler_pass(when=lambda unit: unit.options.io_precision)
def convert_ends(unit: Unit) -> None:
    """Retype them, with a Cast only where the graph does not compute in that type."""
    graph, editor = unit.model.graph, Editor(unit.model.graph)
    name = unit.options.io_precision or ""
    dtype = ir.DataType.from_numpy(np.dtype(PRECISIONS[name].dtype))
    inputs, outputs = (
        [v for v in dict.fromkeys(ends) if _is_converted(v)]
        for ends in (graph.inputs, graph.outputs)
    )
    for value in (*inputs, *outputs):
        largest = max((unit.magnitudes or {}).get(each, 0) for each in collected_as(value))
        if (most := float(dtype.max)) < largest < np.inf:
            raise InputError(
                f"--io-precision {name} cannot hold {value.name}",
                f"it reaches {largest:,.0f} in the samples, and the type ends at {most:,.0f}",
                hint="leave --io-precision out, or leave that tensor out with --outputs",
            )
    for value in inputs:
        _convert_input(editor, value, dtype)
    for value in outputs:
        if value.dtype != dtype:  # Or it is an input too.
            _convert_output(editor, value, dtype)


def _is_converted(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in _CONVERTED


def _convert_input(editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    assert value.dtype is not None
    uses, restored = value.uses(), editor.cast(value, value.dtype)
    value.type = ir.TensorType(dtype)
    if uses:
        editor.graph.insert_before(editor.graph[0], restored)
    for user, index in uses:
        if (
            op(user) == "Cast"
            and user.outputs[0].dtype == dtype
            and not user.outputs[0].is_graph_output()
        ):
            ir.convenience.replace_all_uses_with(user.outputs[0], value)
        elif op(user) not in ("Shape", "Size"):
            user.replace_input_with(index, restored.outputs[0])
    if not uses:
        restored.replace_input_with(0, None)


def _convert_output(editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    graph, name, maker = editor.graph, name_of(value), value.producer()
    source = maker.inputs[0] if maker and op(maker) == "Cast" else None
    is_ready = (
        source and source.dtype == dtype and source.producer() and not source.is_graph_output()
    )
    if source and is_ready:
        result = source
    else:
        graph.append(cast := editor.cast(value, dtype))
        result = cast.outputs[0]
    value.name = editor.name(f"{name}/{value.dtype and value.dtype.short_name()}")
    result.name = name
    for index, output in enumerate(graph.outputs):
        if output is value:
            graph.outputs[index] = result
