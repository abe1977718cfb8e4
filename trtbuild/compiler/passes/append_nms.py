"""Add NMS to a raw YOLO-style head."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.analysis.heads import why_not_plain
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.normalise import prune, raise_opset
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.errors import InputError
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import signature
from trtbuild.plugins.nms.detections import Detections

OUTPUTS = ("num_dets", "det_boxes", "det_scores", "det_classes")


@compiler_pass(when=lambda unit: unit.options.append_nms)
def append_nms(unit: Unit) -> None:
    unit.model = with_nms(unit.model, *unit.options.appended_nms() or ())


def with_nms(
    model: ir.Model,
    head: str,
    score_threshold: float,
    iou_threshold: float,
    max_detections: int,
    classes: int | None = None,
) -> ir.Model:
    """Return a normalised model with `OUTPUTS` in the place of its one float head.

    Each row of the head is a box, as centre and size, and then scores. `yolov8` has a score a
    class, and `yolov5` has one for the box before those. `auto` tells them apart by their layouts.
    """
    model = raise_opset(model, 11)
    graph, dims = model.graph, shapes_of(model).dims
    heads = [
        value
        for value in graph.outputs
        if len(dims.get(value, ())) == 3 and value.dtype and value.dtype.is_floating_point()
    ]
    fixed = [
        (size, axis)
        for v in heads
        for axis, size in enumerate(dims[v])
        if axis and isinstance(size, int)
    ]
    columns, axis = min(fixed, default=(0, 0))
    has_objectness = head == "yolov5" or (head == "auto" and axis == 2)
    if len(heads) != 1 or columns <= 4 + has_objectness:
        raise InputError(
            "--append-nms cannot find the model's head",
            *(f"output {spec}" for spec in signature(graph.outputs)),
            hint="it needs one output that is [B,4+C,N], as in YOLOv8, or [B,N,5+C], as in YOLOv5",
        )
    first, most = 4 + has_objectness, columns - 4 - has_objectness
    if classes is None and (why := why_not_plain(model, heads[0], axis, dims)):
        raise InputError(
            f"--append-nms would take all {most} columns after the box for classes",
            why,
            hint="give --nms-classes N to use the first N of them, and leave the others out",
        )
    if (classes or 0) > most:
        raise InputError(f"the head has room for {most} classes", hint="lower --nms-classes")
    editor = Editor(graph)
    anchor = editor.node("Identity", heads, "nms")
    graph.append(anchor)
    emit = Emitter(editor, anchor)
    rows = heads[0] if axis == 2 else emit("Transpose", heads[0], perm=[0, 2, 1])
    scores = emit.slice(rows, 2, first, first + (classes or most))
    if has_objectness:
        scores = emit("Mul", scores, emit.slice(rows, 2, 4, 5))
    # As TensorRT's own operator, which ours replaces where --plugins says so.
    settings = Detections(score_threshold, iou_threshold, max_detections, box_coding=1).attributes()
    boxes = emit.slice(rows, 2, 0, 4)
    results = emit.many("EfficientNMS_TRT", 4, boxes, scores, domain="TRT", **settings)
    graph.opset_imports["TRT"] = 1
    for value, name in zip(results, OUTPUTS, strict=True):
        value.name = editor.name(name)
    graph.outputs.remove(heads[0])
    graph.outputs.extend(results)
    prune(model)
    infer_types(model)
    return model
