"""What the fusions share: looking through views, trying a region out, and saying why not."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.shape_rules import RESHAPES
from trtbuild.cpu.executor import Executor
from trtbuild.errors import InputError
from trtbuild.model.dependence import reads_contents
from trtbuild.model.edit import extract
from trtbuild.model.structure import all_nodes, ancestors, constant, describe, name_of, op
from trtbuild.shapes.feeds import Array

VIEWS = RESHAPES | {"Transpose"}
_WHY = "trtbuild.why"


class NoMatchError(Exception):
    """Why a region is not what a fusion looks for."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise NoMatchError(otherwise)


def explain(node: ir.Node, why: str) -> None:
    """Leave a note for the report, should the node end up on the host."""
    node.outputs[0].meta.setdefault(_WHY, why)


def explanation(node: ir.Node) -> str | None:
    why: str | None = node.outputs[0].meta.get(_WHY)
    return why


def source(value: ir.Value | None, through: Collection[str]) -> ir.Value:
    """Return what `value` is made from, by way of the first inputs of those operators."""
    assert value is not None
    while (node := value.producer()) and op(node) in through and node.inputs[0]:
        value = node.inputs[0]
    return value


def maker(value: ir.Value | None, *kinds: str, through: Collection[str] = ()) -> ir.Node:
    node = source(value, through).producer()
    if node is None or op(node) not in kinds:
        raise NoMatchError(f"{value and value.name} does not come from {' or '.join(kinds)}")
    return node


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def only_user(value: ir.Value) -> ir.Node | None:
    """Return the one node that reads it, in its own graph, if nothing else does."""
    users = [use.node for use in value.uses()]
    is_private = len(users) == 1 and not value.is_graph_output() and users[0].graph is value.graph
    return users[0] if is_private else None


def users(value: ir.Value) -> list[ir.Node]:
    return [user for user in value.consumers() if reads_contents(user)]


def is_private(value: ir.Value) -> bool:
    return len(users(value)) == 1 and not value.is_graph_output()


def is_lossy_cast(node: ir.Node | None) -> bool:
    """Return whether it is a Cast that may change a number. Indices fit in 32 bits."""
    if node is None or op(node) != "Cast":
        return False
    old, new = inputs_of(node)[0].dtype, ir.DataType(node.attributes.get_int("to", 0))
    if old in (new, ir.DataType.BOOL):
        return False
    is_wide = new in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    if old is not None and old.is_integer():
        return not is_wide and new not in (ir.DataType.INT32, ir.DataType.INT64)
    return not is_wide or old in (None, ir.DataType.DOUBLE)


def between(model: ir.Model, inputs: Collection[ir.Value], output: ir.Value) -> list[ir.Node]:
    """Return the nodes that make `output`, as far back as `inputs`."""
    stop = set(inputs)
    inside = ancestors([output], lambda node: stop.isdisjoint(node.outputs)) - stop
    return [node for node in model.graph if not inside.isdisjoint(node.outputs)]


def expect_only(
    nodes: Iterable[ir.Node], kinds: Collection[str], numbers: Collection[float]
) -> None:
    """Require that a region has only those operators and constants, and no Cast that loses.

    With no threshold of its own left in it, it has no case that a trial would not meet.
    """
    for node in nodes:
        expect(op(node) in kinds and not is_lossy_cast(node), f"it holds {describe(node)}")
        fills = [a.value.numpy() for a in node.attributes.values() if a.name == "value"]
        arrays = [array for value in node.inputs if (array := constant(value)) is not None]
        for array in fills + arrays * (op(node) not in ("Expand", "Reshape", "ConstantOfShape")):
            is_plain = np.isin(array, list(numbers)) | (np.abs(array) >= 2**31 - 1)
            expect(is_plain.all(), f"{describe(node)} has a constant of its own")


def scaling(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """Return what the node multiplies by a positive constant, and that constant."""
    if node and op(node) in ("Mul", "Div"):
        for x, by in (inputs_of(node), inputs_of(node)[::-1])[: 1 + (op(node) == "Mul")]:
            array = constant(by)
            if array is not None and array.size == 1 and 0 < float(array.item()) < np.inf:
                return x, float(array.item()) ** (1 if op(node) == "Mul" else -1)
    return None


def region(
    model: ir.Model, inputs: Iterable[ir.Value], output: ir.Value
) -> Callable[[Sequence[Array]], Array]:
    """Return the part of the graph between those values, as a function."""
    inputs = list(inputs)
    part = extract(model, between(model, inputs, output), [output])
    names = [name_of(value) for value in inputs]
    used = [name_of(value) for value in part.graph.inputs]
    expect(set(used) <= set(names), f"it also depends on {', '.join(set(used) - set(names))}")
    for value in (*part.graph.inputs, *(v for node in all_nodes(part.graph) for v in node.outputs)):
        value.shape = None
    try:
        executor = Executor(part, literal=True)
    except InputError as error:
        raise NoMatchError(f"it cannot be tried out: {' '.join(error.details)}") from error

    def run(arrays: Sequence[Array]) -> Array:
        pairs = zip(inputs, arrays, strict=True)
        feed = {name_of(v): np.asarray(a, v.dtype.numpy() if v.dtype else None) for v, a in pairs}
        try:
            return executor.run({name: feed[name] for name in used})[name_of(output)]
        except InputError as error:
            raise NoMatchError(f"it cannot be tried out: {' '.join(error.details)}") from error

    return run


def agrees(ours: Array, theirs: Array) -> bool:
    tolerance = 1e-3 if ours.dtype == np.float32 else 2e-2
    return ours.shape == theirs.shape and np.allclose(ours, theirs, tolerance, tolerance)
