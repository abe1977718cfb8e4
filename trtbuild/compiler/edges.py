"""Change a model's outputs, and the pictures that it takes, before anything else sees it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtbuild.artifact.edges import Edges, Preprocess
from trtbuild.calibration.images import check_channels, layout_of
from trtbuild.compiler.normalise import prune, raise_opset
from trtbuild.errors import InputError, did_you_mean
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.inference import infer_types
from trtbuild.model.load import Model
from trtbuild.model.structure import name_of, signature
from trtbuild.options.build import BuildOptions


def edges_asked_for(model: Model, options: BuildOptions) -> Edges:
    """Return what the options mean for this model, or refuse them."""
    outputs = _output_names(model.ir.graph, options.outputs) if options.outputs else None
    preprocess = _preprocess(model.ir.graph, options) if options.preprocess else None
    return Edges(outputs, options.io_precision, preprocess)


def apply_edges(model: Model, edges: Edges | None) -> None:
    """Apply all but `io_precision`, which is a pass, so that the check sees what it rounds."""
    if edges and edges.outputs:
        graph = model.ir.graph
        values = _tensors(graph)
        chosen = [values[name] for name in _output_names(graph, edges.outputs)]
        graph.outputs.clear()
        graph.outputs.extend(chosen)
        prune(model.ir)
        infer_types(model.ir)
    if edges and edges.preprocess:
        model.ir = raise_opset(model.ir, 7)  # For broadcasting.
        _take_pixels(model.ir.graph, edges.preprocess)


def _tensors(graph: ir.Graph) -> dict[str, ir.Value]:
    made = (value for node in graph for value in node.outputs if value.name)
    return {name_of(value): value for value in (*made, *graph.outputs)}


def _output_names(graph: ir.Graph, given: Sequence[str]) -> tuple[str, ...]:
    known, given = _tensors(graph), [given] if isinstance(given, str) else given
    names = [n for text in given for n in ([text] if text in known else text.split(","))]
    names = [name if name in known else name.strip() for name in names]
    for name in (name for name in names if name not in known):
        node = next((node for node in graph if name and node.name == name), None)
        results = node and f"that is a node; give its result, {name_of(node.outputs[0])}"
        own = ", ".join(map(name_of, graph.outputs))
        raise InputError(
            f"--outputs: no node of the model's main graph makes a tensor '{name}'",
            hint=results or did_you_mean(name, known) or f"its own outputs are {own}",
        )
    return tuple(dict.fromkeys(names))


def _preprocess(graph: ir.Graph, options: BuildOptions) -> Preprocess:
    specs = signature(graph.inputs)
    found = [(s, layout) for s in specs if "float" in s.dtype and (layout := layout_of(s))]
    if len(found) != 1:
        raise InputError(
            f"--preprocess finds {'several inputs' if found else 'no input'} for pictures",
            *(f"the model takes {spec}" for spec in specs),
            hint="it needs just one float input that is NCHW or NHWC, with 1, 3 or 4 channels",
        )
    ((spec, layout),) = found
    check_channels(spec, layout, options)
    mean, std = (tuple(map(float, numbers)) for numbers in (options.mean, options.std))
    return Preprocess(spec.name, layout, mean, std, options.bgr)


def _take_pixels(graph: ir.Graph, how: Preprocess) -> None:
    old = next(value for value in graph.inputs if value.name == how.input)
    assert old.shape is not None and old.dtype is not None
    editor, dims = Editor(graph), tuple(old.shape)
    pixels = ir.Value(
        name=how.input, type=ir.TensorType(ir.DataType.UINT8), shape=ir.Shape(how.in_engine(dims))
    )
    anchor = editor.node("Identity", [pixels], f"{how.input}/preprocess")
    graph.insert_before(graph[0], anchor) if len(graph) else graph.append(anchor)
    emit, axis = Emitter(editor, anchor), how.layout.index("c")
    x = emit.cast(pixels, ir.DataType.FLOAT)  # TensorRT can only cast uint8.
    if how.layout[-1] != "c":
        x = emit("Transpose", x, perm=how.permutation)
    count = old.shape[axis]
    assert isinstance(count, int)
    if (order := how.channels(count)) != sorted(order):
        x = emit("Gather", x, np.array(order, np.int64), axis=axis)
    along = (-1, *[1] * (len(dims) - axis - 1))
    mean, std = (np.reshape(numbers, along) for numbers in (how.mean, how.std))
    x = emit("Mul", x, (1 / (255 * std)).astype(np.float32))
    if mean.any():
        x = emit("Sub", x, (mean / std).astype(np.float32))
    x = emit.cast(x, old.dtype)
    if old.is_graph_output():
        raise InputError(
            f"--preprocess cannot change {how.input}, as it is also an output",
            hint="leave it out with --outputs",
        )
    ir.convenience.replace_all_uses_with(old, x)
    graph.remove(anchor, safe=True)
    graph.inputs[[*graph.inputs].index(old)] = pixels
