"""Parts of a graph that need FP32 whatever the data, found by their structure."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.precision.marks import is_hiding, is_pinned
from trtbuild.model.dependence import made_from_data, reads_contents, shape_operands
from trtbuild.model.operators import is_ours, operator_of
from trtbuild.model.structure import HEAVY, ancestors, constant, input_at, op

MOVES = {
    "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Slice", "Split",
    "Concat", "Expand", "Tile", "Gather", "GatherND", "GatherElements", "TopK", "ArgMax", "ArgMin",
    "trtbuild.TrtbuildTopK", "trtbuild.TrtbuildTrim",
    "Shape", "Size", "NonZero", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual",
}  # fmt: skip
"""Operators that only move or compare values, and gain nothing from rounding them first."""

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Where", "Sqrt", "Pow"}
_SUMS = {"ReduceMean", "ReduceSum", "GlobalAveragePool"}
_NORMS = {"ReduceL2", "ReduceSumSquare", "LpNormalization", "MeanVarianceNormalization"}
_RMS_NORMS = [
    ["ReduceMean", "Add", "Sqrt", *end] for end in (["Div"], ["Div", "Mul"], ["Reciprocal", "Mul"])
]
_SQUASHING = {"Softmax", "Sigmoid", "Exp", "Softplus", "Tanh", "Erf"}
_REACH = 8
_ROUNDING = {"Floor", "Ceil", "Round", "Mod", "Sin", "Cos", "Range"}
_POSITION_OPERANDS = {"GridSample": (1,), "RoiAlign": (1,), "NonMaxSuppression": (0, 1)}


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def _producers(values: Iterable[ir.Value], through: Callable[[ir.Node], bool]) -> set[ir.Node]:
    nodes = (value.producer() for value in ancestors(values, through))
    return {node for node in nodes if node is not None and through(node)}


def downcasting_users(value: ir.Value) -> list[ir.Node]:
    """Return the users that would lose something by being downcast along with the value.

    Our operators read some inputs in FP32 whatever their own type, and a mask may saturate.
    """

    def may_downcast(node: ir.Node, index: int) -> bool:
        operator = operator_of(node) if is_ours(node) else None
        return operator is None or index in operator.downcast_inputs(len(node.inputs))

    uses = () if is_hiding(value) else value.uses()
    return list(dict.fromkeys(use.node for use in uses if may_downcast(*use)))


def follow(start: Iterable[ir.Node], onward: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """Return `start` and its float results' users, going on past those that `onward` takes."""
    found = set(start)
    pending = list(found)
    while pending:
        for value in filter(is_float, pending.pop().outputs):
            fresh = [user for user in downcasting_users(value) if user not in found]
            found.update(fresh)
            pending += filter(onward, fresh)
    return found


def masks(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes that work an attention mask out, from the floats that it is made of."""
    pinned = [node for node in graph if is_pinned(node.outputs[0])]
    yield from pinned
    yield from _producers(
        (v for node in pinned for v in node.inputs if v and is_float(v)), _is_light
    )


def variance_chains(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield each square, sum, root and division, whose squares overflow before the result."""

    def inside(node: ir.Node) -> bool:
        if op(node) in ("Mul", "Div"):  # By a constant it scales; otherwise it ends the chain.
            return any(constant(value) is not None for value in node.inputs)
        return op(node) in _SUMS | _ARITHMETIC - {"Where"} | MOVES | {"Reciprocal", "Cast"}

    for node in graph:
        if op(node) in _NORMS:
            yield from follow([node], inside)
        elif _is_square(node) and any(op(user) in _SUMS for user in node.successors()):
            yield from follow([node], inside)
            centring = node.inputs[0].producer() if node.inputs[0] else None
            if centring is not None and op(centring) == "Sub":
                yield centring
                yield from (mean for mean in centring.predecessors() if op(mean) in _SUMS)


def rms_scalings(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the last node of each RMS norm whose epsilon keeps the factor within FP16.

    In FP32 it would make TensorRT write an FP32 copy of the whole input.
    """
    for node in graph:
        x = node.inputs[0] if _is_square(node) else None
        chain = [node]
        while x and len(users := chain[-1].successors()) == 1 and len(chain) < 6:
            chain.append(users[0])
            kinds = [op(link) for link in chain[1:]]
            if kinds in _RMS_NORMS and x in chain[-1].inputs:
                epsilons = [array for v in chain[2].inputs if (array := constant(v)) is not None]
                is_ordered = kinds[-1] == "Mul" or chain[-1].inputs[0] is x
                is_reciprocal = kinds[3:] != ["Div", "Mul"] or constant(chain[4].inputs[0]) == 1
                if epsilons and epsilons[0].min() >= 1e-8 and is_ordered and np.all(is_reciprocal):
                    yield chain[-1]


def _is_square(node: ir.Node) -> bool:
    if op(node) == "Pow":
        return (power := constant(node.inputs[1])) is not None and bool(np.all(power == 2))
    return op(node) == "Mul" and node.inputs[0] is node.inputs[1]


def index_arithmetic(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the floats that count, index or locate: FP16 lacks 2,049, and BF16 lacks 257."""
    counting: set[ir.Value] = set()  # Made from integers and constants alone.
    sinks: list[ir.Value | None] = []
    for node in graph:
        floats = [v for v in node.inputs if v is not None and is_float(v) and constant(v) is None]
        if floats:
            counts = counting.issuperset(floats) and op(node) not in ("Sin", "Cos", "Conv")
        else:
            counts = op(node) == "Range" or (op(node) == "Cast" and _is_index(node.inputs[0]))
        if counts and (op(node) not in HEAVY or _feeds_only(node, _ROUNDING)):
            counting.update(node.outputs)
            yield node
        sinks += shape_operands(node)
        sinks += [input_at(node, index) for index in _POSITION_OPERANDS.get(op(node), ())]
        if (operator := operator_of(node)) and op(node) not in MOVES:
            reduced = operator.downcast_inputs(len(node.inputs))
            sinks += [value for index, value in enumerate(node.inputs) if index not in reduced]
        if op(node) in _POSITION_OPERANDS:  # It takes its positions in the type of its pixels.
            yield node
        if op(node) in _ROUNDING or (op(node) == "Cast" and _is_index(node.outputs[0])):
            sinks += node.inputs
            yield node
    yield from _producers((value for value in sinks if value and is_float(value)), _is_light)


def _is_index(value: ir.Value | None) -> bool:
    dtype = value.dtype if value else None
    return dtype is not None and dtype.is_integer() and dtype.bitwidth > 8


def _is_light(node: ir.Node) -> bool:
    return op(node) not in HEAVY and reads_contents(node)


def _feeds_only(node: ir.Node, kinds: set[str]) -> bool:
    """Return whether its result goes, moved or scaled at most, into one of `kinds`."""
    reached = follow([node], lambda user: op(user) in MOVES | {"Mul", "Cast"})
    return any(op(user) in kinds for user in reached)


def small_operands(graph: ir.Graph, spared: Collection[ir.Node]) -> Iterator[ir.Node]:
    """Yield each Log and division, which make much of a small value that FP16 loses.

    So they stay in FP32, with the nodes that make their operand, back to where it gets small.
    """
    live, seen = made_from_data(graph), set[ir.Node]()
    for node in (node for node in graph if node not in spared):
        power = constant(input_at(node, 1)) if op(node) == "Pow" else None
        is_first = op(node) in ("Log", "Reciprocal") or (power is not None and power.min() < 0)
        operand = node.inputs[0] if is_first else node.inputs[1] if op(node) == "Div" else None
        pending = [operand] if operand in live and is_float(operand) else []
        yield from [node] if pending else []
        for _ in range(_REACH):
            makers = {value.producer() for value in pending if value in live and is_float(value)}
            found = [n for n in makers if n and n not in seen and _may_shrink(n, op(node) == "Log")]
            seen.update(found)
            yield from found
            pending = [v for n in found if not _ends_the_walk(n) for v in n.inputs if v]


def _may_shrink(node: ir.Node, is_for_a_log: bool) -> bool:
    if op(node) in ("MatMul", "Gemm") and is_for_a_log:  # A filter bank, as before a log-mel.
        return any(x is not None and x.min() >= 0 for x in map(constant, node.inputs[:2]))
    is_light = op(node) in MOVES | _ARITHMETIC | _SUMS | {"Abs", "Relu", "Cast", "ReduceMax"}
    return is_light or op(node) in _SQUASHING


def _ends_the_walk(node: ir.Node) -> bool:
    """Return whether small values start at it, or it keeps its result from being small."""
    floor = constant(input_at(node, 1)) if op(node) in ("Add", "Max", "Clip") else None
    return op(node) in _SQUASHING or (floor is not None and floor.min(initial=1) >= 1e-2)


def decoded_boxes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes from a grid of positions after the last heavy node, as in YOLO."""
    tail, counted, learnt = _producers(graph.outputs, _is_light), set[ir.Value](), set[ir.Value]()
    for node in graph:
        # Positions that are looked up in a table, as a decoder's are, give no grid.
        given = node.inputs[:1] if op(node).startswith("Gather") else node.inputs
        if op(node) == "Range":
            counted.update(node.outputs)
        elif op(node) in HEAVY | {"Sin", "Cos"}:
            learnt.update(node.outputs)
        elif reads_contents(node):
            counted.update(() if counted.isdisjoint(given) else node.outputs)
            learnt.update(() if learnt.isdisjoint(node.inputs) else node.outputs)

    def is_grid(value: ir.Value | None) -> bool:
        return is_float(value) and ((value in counted and value not in learnt) or _is_table(value))

    grids = [n for n in tail if op(n) in ("Add", "Sub") and any(map(is_grid, n.inputs))]
    yield from follow(grids, _is_light) & tail


def _is_table(value: ir.Value | None) -> bool:
    """Return whether it is a constant of many different whole or half numbers."""
    if (array := constant(value)) is None:
        return False
    with np.errstate(all="ignore"):
        return bool(np.all(array * 2 == np.round(array * 2))) and len(np.unique(array)) >= 8


def quantised(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield Q/DQ nodes and what lies between, so that TensorRT sees them as exported."""
    quantisers = [node for node in graph if "QuantizeLinear" in node.op_type]
    dequantisers = [node for node in graph if "DequantizeLinear" in node.op_type]
    yield from quantisers
    after = follow(dequantisers, lambda node: True)
    before = _producers((v for node in quantisers for v in node.inputs if v), lambda node: True)
    yield from after & before
    yield from follow(dequantisers, lambda node: op(node) in MOVES)
