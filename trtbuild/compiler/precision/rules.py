"""Which nodes stay in FP32, and why."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of, source
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.precision import structure
from trtbuild.compiler.precision.marks import is_hiding
from trtbuild.compiler.precision.structure import MOVES, downcasting_users, follow, is_float
from trtbuild.errors import InputError
from trtbuild.model.operators import data_inputs, is_ours, operator_of
from trtbuild.model.structure import HEAVY, collected_as, constant, input_at, name_of, op, subgraphs
from trtbuild.plugins.spec import Operator
from trtbuild.shapes.statistics import LARGEST, fits_fp16

_GROWING = {"Exp", "Pow", "Sinh", "Cosh", "Reciprocal", "ReduceProd", "ReduceLogSumExp"}
_ACCUMULATING = {"ReduceSum", "ReduceL1", "CumSum"}
_BOUNDING = {
    "Softmax", "LogSoftmax", "Sigmoid", "Tanh", "Erf", "Log", "Div", "trtbuild.TrtbuildNorm",
}  # fmt: skip


def keep_in_fp32(
    model: ir.Model,
    reduced: ir.DataType,
    magnitudes: Mapping[str, float] | None,
    named: Mapping[str, Sequence[str]],
    only_named: bool,
) -> dict[ir.Node, str]:
    """Return why each node stays in FP32. Without `magnitudes`, FP16 is given less.

    `named` has further nodes, by reason, each by its own name or that of a tensor that it makes.
    """
    graph = model.graph
    scalings = set(structure.rms_scalings(graph))
    variances = dict.fromkeys(structure.variance_chains(graph))
    rules: dict[str, Iterable[ir.Node]] = {
        "quantised": structure.quantised(graph),
        "variance chain": (n for n in variances if n not in scalings),
        "index or coordinate arithmetic": structure.index_arithmetic(graph),
        "box decoding": structure.decoded_boxes(graph),
    }
    if reduced == ir.DataType.FLOAT16:
        rules |= {
            "constant outside FP16's range, such as a mask": _extreme_constants(graph, scalings),
            "collected magnitude outside FP16's range": _extreme_tensors(graph, magnitudes or {}),
            "sum that grows with its axis": _sums(model, magnitudes or {}),
            "may overflow, and no magnitude was collected": _unmeasured(graph, magnitudes or {}),
        }
    else:
        rules["constant outside BF16's range, such as a mask"] = _overflowing_bf16(graph)
    rules["feeds a Log or a divisor"] = structure.small_operands(graph, variances)
    rules = {"attention mask": structure.masks(graph)} | ({} if only_named else rules)
    for reason, names in named.items():
        rules[reason] = _named(graph, set(names))
    rules["has no form in that type"] = (
        n for n in graph if downcast_operands(n, model, reduced) is None
    )
    reasons: dict[ir.Node, str] = {}
    for reason, nodes in rules.items():
        for node in nodes:
            if node.graph is graph and any(map(is_float, (*node.inputs, *node.outputs))):
                reasons.setdefault(node, reason)
    return reasons


def _named(graph: ir.Graph, names: set[str]) -> Iterator[ir.Node]:
    for node in graph:
        made = (name for value in node.outputs for name in collected_as(value))
        if node.name in names or not names.isdisjoint(made):
            yield node


def downcast_operands(node: ir.Node, model: ir.Model, reduced: ir.DataType) -> set[ir.Value] | None:
    """Return the FP32 inputs and outputs that change type with the node; None if it cannot."""
    if operator := operator_of(node):
        return _downcast_operands_of_ours(node, operator, reduced)
    version = model.opset_imports.get(node.domain, 1)
    used = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if (
        subgraphs(node)
        or not onnx.defs.has(node.op_type, version, node.domain)
        or not all(isinstance(value.type, ir.TensorType) for value in used)
        or op(node).startswith(("Random", "EyeLike", "Bernoulli", "CastLike", "BitCast"))
        or op(node).endswith("Window")
    ):
        return None
    schema = onnx.defs.get_schema(node.op_type, version, node.domain)
    wanted = f"tensor({reduced.name.lower()})"
    changing = set()
    for values, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for index, value in enumerate(values):
            if value is None or not is_float(value):
                continue
            formal = formals[min(index, len(formals) - 1)]
            is_setting = formal.name in ("roi", "scales", "ratio", "Mean", "InvStdDev")
            if wanted in formal.types and not is_setting:
                changing.add(value)
            elif not is_setting:
                return None
    return changing


def _downcast_operands_of_ours(
    node: ir.Node, operator: Operator, reduced: ir.DataType
) -> set[ir.Value] | None:
    inputs = data_inputs(node, operator)
    changing = {inputs[index] for index in operator.downcast_inputs(len(inputs))}
    if not changing or not all(map(is_float, changing)) or not is_ours(node):
        return None
    dtypes = [reduced if value in changing else value.dtype for value in inputs]
    try:
        results = operator.output_types([dtype.numpy() for dtype in dtypes if dtype])
    except InputError:
        return None
    return changing | {
        v for v, t in zip(node.outputs, results, strict=True) if t == reduced.numpy()
    }


def _magnitude(array: np.ndarray[tuple[int, ...], np.dtype[np.float32]]) -> float:
    """Return the largest finite magnitude: infinity is the same in every type."""
    largest = float(max(array.max(initial=0), -array.min(initial=0)))
    return largest if np.isfinite(largest) else _magnitude(array[np.isfinite(array)])


def _carries_on(node: ir.Node) -> bool:
    if op(node) == "Clip":
        bounds = [constant(input_at(node, index)) for index in (1, 2)]
        return any(bound is None or np.abs(bound).max() > LARGEST for bound in bounds)
    return op(node) not in _BOUNDING | HEAVY


def _constant_sizes(node: ir.Node) -> list[float]:
    arrays = [constant(v) for v in node.inputs if v and is_float(v) and not is_hiding(v)]
    if op(node) == "ConstantOfShape" and is_float(node.outputs[0]):
        fill = node.attributes.get_tensor("value")
        arrays.append(None if fill is None else fill.numpy())
    return [_magnitude(array) for array in arrays if array is not None]


def _overflowing_bf16(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes reached by FP32's largest numbers, which BF16 rounds to infinity."""
    light = (node for node in graph if op(node) not in HEAVY | {"Clip", "Min"})
    huge = (n for n in light if max(_constant_sizes(n), default=0) > ir.DataType.BFLOAT16.max)
    yield from follow(huge, _carries_on)


def _extreme_constants(graph: ir.Graph, scalings: Collection[ir.Node]) -> Iterator[ir.Node]:
    huge = []
    for node in graph:
        sizes = _constant_sizes(node)
        if any(size > LARGEST for size in sizes) and op(node) not in ("Clip", "Min"):
            huge.append(node)
        elif any(size > LARGEST for size in sizes):
            yield node  # A bound does not make the result large.
        elif op(node) in HEAVY:
            yield from (
                [node] if sizes and not fits_fp16(sizes[0]) else []
            )  # A tiny bias is harmless.
        elif not all(map(fits_fp16, sizes)):
            yield node  # An epsilon, which matters to whatever divides by the result.
            reached = follow([node], lambda user: op(user) in MOVES | {"Sqrt", "Reciprocal"})
            yield from reached.difference(scalings)
            # What it guards may be as large as its reciprocal, on inputs that were not collected.
            if op(node) in ("Clip", "Max"):
                quotients = (user for user in reached if op(user) in ("Div", "Reciprocal"))
                huge += [user for user in quotients if not _gives_unit_vectors(user)]
    yield from follow(huge, _carries_on)


def _gives_unit_vectors(node: ir.Node) -> bool:
    """Return whether it divides x by x's own length or more, so that no result is above 1."""
    guard = source(node.inputs[1], {"Expand"}).producer() if op(node) == "Div" else None
    if not guard or not (op(guard) == "Max" or (op(guard) == "Clip" and not input_at(guard, 2))):
        return False
    lengths = (value.producer() for value in inputs_of(guard)[: 1 if op(guard) == "Clip" else None])
    return "max" not in guard.attributes and any(
        op(n) == "ReduceL2"
        and n.inputs[0] is node.inputs[0]
        and n.attributes.get_int("keepdims", 1)
        for n in filter(None, lengths)
    )


def _extreme_tensors(graph: ir.Graph, magnitudes: Mapping[str, float]) -> Iterator[ir.Node]:
    for value in filter(is_float, (*graph.inputs, *(v for node in graph for v in node.outputs))):
        sizes = [magnitudes.get(name, 0.0) for name in collected_as(value)]
        if op(value.producer()) == "Softmax":  # A row that is hidden whole is NaN in any type.
            sizes = [min(size, 1.0) for size in sizes]
        if not all(map(fits_fp16, sizes)):
            yield from filter(None, [value.producer(), *downcasting_users(value)])


def _sums(model: ir.Model, magnitudes: Mapping[str, float]) -> Iterator[ir.Node]:
    """Yield each sum, and what it reaches unless its collected magnitude holds at every shape."""
    sizes = functools.cache(lambda: shapes_of(model))

    def has_fixed_length(node: ir.Node) -> bool:
        x = sizes().operands(node) if op(node) != "CumSum" else None
        axes = x.axes(1) if x else None
        return bool(x and axes and all(isinstance(x.dims[0][axis], int) for axis in axes))

    yield from (sums := [node for node in model.graph if op(node) in _ACCUMULATING])
    measured = {n for n in sums if name_of(n.outputs[0]) in magnitudes and has_fixed_length(n)}
    yield from follow((node for node in sums if node not in measured), _carries_on)


def _unmeasured(graph: ir.Graph, magnitudes: Mapping[str, float]) -> Iterator[ir.Node]:
    risky = (n for n in graph if op(n) in _GROWING and name_of(n.outputs[0]) not in magnitudes)
    yield from follow(risky, _carries_on)
