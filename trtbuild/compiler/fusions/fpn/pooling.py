"""torchvision's multi-level pooling block, as one RoIAlign that picks each box's level.

The block is found by its outline: one RoiAlign a level, scattered into zeros. Its level formula is
not parsed but run, to find the areas at which the level changes. The block is replaced only if
that formula is monotonic, it holds nothing else that could treat some boxes apart, and the operator
gives the same on made-up boxes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import (
    VIEWS,
    agrees,
    between,
    expect,
    expect_only,
    inputs_of,
    maker,
    region,
    source,
)
from trtbuild.compiler.analysis.shape_rules import ELEMENTWISE
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, describe, op
from trtbuild.plugins.fpn.levels import MOST_LEVELS, NO_LEVEL, least_areas
from trtbuild.plugins.fpn.roi_align import MultiLevelRoiAlign
from trtbuild.plugins.spec import FLOATS

_INDEX_PLUMBING = VIEWS | {"Expand", "Cast", "Split"}
_OPERATORS = _INDEX_PLUMBING | {
    "Gather", "GatherND", "Slice", "Concat", "Shape", "ConstantOfShape", "Equal", "NonZero", "Mul",
    "Sub", "RoiAlign", "ScatterElements", "ScatterND",
}  # fmt: skip
_MONOTONIC = {
    "Sqrt", "Log", "Add", "Sub", "Mul", "Div", "Floor", "Ceil", "Round", "Clip", "Min", "Max",
    "Cast",
}  # fmt: skip


@fusion("fpn", when=lambda unit: unit.has("RoiAlign"))
def fuse_pooling(unit: Unit) -> Iterator[Region]:
    model, sizes, editor = unit.model, unit.shapes, Editor(unit.model.graph)
    for node in filter(_scatters_pooled, list(model.graph)):
        if not any(map(_scatters_pooled, node.outputs[0].consumers())):
            chain = [node]
            while (earlier := inputs_of(chain[0])[0].producer()) and _scatters_pooled(earlier):
                chain.insert(0, earlier)
            indices = (source(scatter.inputs[1], _INDEX_PLUMBING).producer() for scatter in chain)
            yield Region(
                node,
                functools.partial(_fuse, model, sizes, Emitter(editor, node), chain),
                needed=unit.lacks("NonZero") or unit.lacks("RoiAlign"),
                parts=[*filter(None, (*indices, *map(_pooler, chain)))],
            )


@fusion("fpn", when=lambda unit: unit.has("RoiAlign"))
def fuse_roi_align(unit: Unit) -> Iterator[Region]:
    """Yield each plain RoiAlign, which is a pyramid with one level."""

    def swap(node: ir.Node) -> None:
        operator = replace(_like(unit.model, [node]), level_of_negative_area=0)
        emit, (features, boxes, images) = Emitter(editor, node), inputs_of(node)
        columns = [emit.cast(v, ir.DataType.FLOAT) for v in (emit.reshape(images, -1, 1), boxes)]
        _emit(emit, operator, emit("Concat", *columns, axis=1), [features], node)

    editor = Editor(unit.model.graph)
    for node in unit.nodes("RoiAlign"):
        yield Region(node, functools.partial(swap, node), unit.lacks("RoiAlign"), faster=False)


def _pooler(scatter: ir.Node) -> ir.Node | None:
    node = source(scatter.inputs[2], {"Cast"}).producer()
    return node if op(node) == "RoiAlign" else None


def _scatters_pooled(node: ir.Node) -> bool:
    return op(node) in ("ScatterElements", "ScatterND") and _pooler(node) is not None


def _like(model: ir.Model, poolers: Sequence[ir.Node]) -> MultiLevelRoiAlign:
    def settings(node: ir.Node) -> tuple[int, int, int, bool]:
        given = node.attributes
        default = "half_pixel" if model.opset_imports[""] >= 16 else "output_half_pixel"
        expect(given.get_string("mode", "avg") == "avg", "it pools by maximum")
        dtype = inputs_of(node)[0].dtype
        expect(dtype and dtype.numpy().name in FLOATS, "its features are not float32 or float16")
        return (
            given.get_int("output_height", 1),
            given.get_int("output_width", 1),
            given.get_int("sampling_ratio", 0),
            given.get_string("coordinate_transformation_mode", default) == "half_pixel",
        )

    expect(len(set(map(settings, poolers))) == 1, "its levels pool in different ways")
    expect(len(poolers) <= MOST_LEVELS, f"it has more than {MOST_LEVELS} levels")
    scales = tuple(node.attributes.get_float("spatial_scale", 1.0) for node in poolers)
    return MultiLevelRoiAlign(scales, *settings(poolers[0]), formula="areas")


def _fuse(model: ir.Model, sizes: ShapeAnalysis, emit: Emitter, chain: Sequence[ir.Node]) -> None:
    by_level, levels = {}, set()
    for scatter in chain:
        chosen = maker(scatter.inputs[1], "NonZero", through=_INDEX_PLUMBING)
        tested = inputs_of(maker(chosen.inputs[0], "Equal", through={"Cast"}))
        level, number = sorted(tested, key=lambda value: constant(value) is not None)
        array = constant(number)
        expect(array is not None and array.size == 1, "a level is not a constant")
        by_level[np.asarray(array).item()] = _pooler(scatter)
        levels.add(level)
    expect(len(levels) == 1 and len(by_level) == len(chain), "its levels are not chosen together")
    numbers = sorted(by_level)
    poolers = [node for number in numbers if (node := by_level[number])]
    formula = _formula(level := levels.pop())
    operator = _with_levels(model, _like(model, poolers), level, formula, numbers)
    rois = _rois(poolers[0])
    features = [inputs_of(node)[0] for node in poolers]
    _try_out(model, sizes, operator, rois, features, chain[-1].outputs[0])
    result = chain[-1].outputs[0]
    expect(result.dtype == features[0].dtype, "its result has another type than its features")
    rest = between(model, [rois, *features, *_box_lists(rois)], result)
    _expect_plain([node for node in rest if node not in formula], sizes, max(numbers[-1], 5))
    _emit(emit, operator, rois, features, chain[-1])


def _expect_plain(nodes: Sequence[ir.Node], sizes: ShapeAnalysis, largest: int) -> None:
    """Require that the formula is given a polynomial, which the trial shows to be the area."""
    for node in nodes:
        if all(value in sizes.contents for value in node.outputs):
            expect(op(node) in _OPERATORS | {"Where"}, f"it holds {describe(node)}")
        elif op(node) in ("Mul", "Sub", "ConstantOfShape"):
            expect_only([node], _OPERATORS, [0])
        elif op(node) != "Cast" or not all(map(_takes_images, node.outputs[0].uses())):
            expect_only([node], _OPERATORS, range(-1, largest + 1))


def _takes_images(use: tuple[ir.Node, int]) -> bool:
    return (op(use[0]), use[1]) == ("RoiAlign", 2)


def _rois(pooler: ir.Node) -> ir.Value:
    """Return the table that a level's boxes are taken from."""
    value = inputs_of(pooler)[1]
    while True:
        node = maker(value, "Gather", "GatherND", "Slice", through={"Cast"})
        value = inputs_of(node)[0]
        if op(node) != "Slice" and constant(node.inputs[1]) is None:
            return value


def _formula(levels: ir.Value) -> list[ir.Node]:
    """Return the monotonic steps from the area to the level, the last first."""
    steps: list[ir.Node] = []
    while (node := levels.producer()) and op(node) in ELEMENTWISE:
        variables = [value for value in inputs_of(node) if constant(value) is None]
        if len(variables) != 1:
            break
        is_monotonic = op(node) in _MONOTONIC and (op(node) != "Div" or node.inputs[0] in variables)
        wraps = op(node) == "Cast" and (node.outputs[0].dtype or ir.DataType.BOOL).bitwidth < 16
        expect(is_monotonic and not wraps, f"its level goes through {describe(node)}")
        steps, (levels,) = [*steps, node], variables
    return steps


def _with_levels(
    model: ir.Model,
    operator: MultiLevelRoiAlign,
    levels: ir.Value,
    formula: Sequence[ir.Node],
    numbers: Sequence[int],
) -> MultiLevelRoiAlign:
    expect(formula, "its level is not a rising function of the area")
    (area,) = (value for value in inputs_of(formula[-1]) if constant(value) is None)
    level_of = region(model, [area], levels)
    negative, least, most = level_of([np.array([-1, 0, 1e30], np.float32)]).tolist()
    span = list(range(int(least), int(most) + 1)) if 0 <= most - least < MOST_LEVELS else []
    is_rising = span and set(span) <= set(numbers)  # Levels of one scale leave some unused.
    expect(is_rising, "its level is not a rising function of the area")
    return replace(
        operator,
        areas=least_areas(lambda areas: level_of([areas]), numbers[1:]),
        level_of_negative_area=numbers.index(negative) if negative in numbers else NO_LEVEL,
    )


def _box_lists(rois: ir.Value) -> list[ir.Value]:
    """Return each image's boxes, from which torchvision takes the areas before joining them."""
    node = rois.producer()
    if node is None or op(node) != "Concat" or len(node.inputs) != 2:
        return []
    boxes = inputs_of(node)[1]
    joined = boxes.producer()
    is_list = joined and op(joined) == "Concat" and joined.attributes.get_int("axis") == 0
    return inputs_of(joined) if joined and is_list else [boxes]


def _try_out(
    model: ir.Model,
    sizes: ShapeAnalysis,
    operator: MultiLevelRoiAlign,
    rois: ir.Value,
    features: Sequence[ir.Value],
    result: ir.Value,
) -> None:
    def shape(value: ir.Value, *free: int) -> list[int]:
        dims = sizes.dims.get(value, ())
        expect(len(dims) == len(free), f"{value.name} does not have {len(free)} axes")
        return [dim if isinstance(dim, int) else size for dim, size in zip(dims, free, strict=True)]

    random, lists = np.random.default_rng(0), _box_lists(rois)
    counts = [shape(value, 48, 4)[0] for value in lists or [rois]]
    expect(shape(rois, 0, 5)[1] == 5, "its boxes do not start with their image")
    maps = [random.standard_normal(shape(x, 2, 3, 40, 48), np.float32) for x in features]
    # Boxes on both sides of each boundary, and of many shapes.
    areas = [area for area in operator.areas if 0 < area < np.inf] or [1e3]
    sides = np.sqrt(np.resize(np.outer(areas, [0.995, 1.005, 0.4, 2]), sum(counts)))
    stretch = 2 ** random.uniform(-0.5, 0.5, sum(counts))
    corners = random.uniform(0, 20, (sum(counts), 2))
    boxes = np.hstack([corners, corners + np.stack([sides * stretch, sides / stretch], 1)])
    table = np.hstack([random.integers(0, len(maps[0]), (len(boxes), 1)), boxes]).astype(np.float32)
    parts = np.split(table[:, 1:], np.cumsum(counts)[:-1]) if lists else []
    theirs = region(model, [rois, *features, *lists], result)([table, *maps, *parts])
    table, *maps = (x.astype(theirs.dtype) for x in (table, *maps))
    expect(agrees(operator.reference(table, *maps)[0], theirs), "it gives other results")


def _emit(
    emit: Emitter,
    operator: MultiLevelRoiAlign,
    rois: ir.Value,
    features: Sequence[ir.Value],
    replaced: ir.Node,
) -> None:
    # TensorRT keeps features channels-last inside a plan, so asking for them so costs nothing.
    interleaved = [emit("Transpose", x, perm=[0, 2, 3, 1]) for x in features]
    (pooled,) = emit.operator(replace(operator, channels_last=True), rois, *interleaved)
    emit.editor.replace(replaced.outputs[0], pooled)
