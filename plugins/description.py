"""Trace an operator's launcher once, into a description that serves many shapes.

Its symbols are `dim` and `value` of `input0`, `output0` and so on, where a value is an address, and
the value of `workspace`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from trtbuild.plugins.arguments import Address, Argument, packed
from trtbuild.plugins.launch import Launch, Launcher, Memset
from trtbuild.plugins.spec import Operator, Tensor, Tensors, scratch_offsets
from trtbuild.plugins.traced import Guards, Traced
from trtbuild.shapes.symbolic import Expr, Size, substitution


class Description(NamedTuple):
    guards: tuple[tuple[Expr, int], ...]
    """It holds for the shapes at which each of these expressions has that value."""
    workspace: Size
    steps: tuple[Launch | Memset, ...]
    """With expressions in the place of numbers."""

    def holds(self, numbers: Callable[[Any], Any]) -> bool:
        return all(numbers(expr) == value for expr, value in self.guards)


def mapped(data: Any, function: Callable[[Any], Any]) -> Any:
    """Return nested tuples, named or not, with `function` applied to all else in them."""
    if not isinstance(data, tuple):
        return function(data)
    return tuple.__new__(type(data), [mapped(part, function) for part in data])


def _named(inputs: Tensors, outputs: Tensors) -> dict[str, Tensor]:
    sides = ("input", inputs), ("output", outputs)
    return {f"{side}{n}": tensor for side, tensors in sides for n, tensor in enumerate(tensors)}


def numbers_at(inputs: Tensors, outputs: Tensors, workspace: int = 0) -> Callable[[Any], Any]:
    """Return a function that works out a description's expressions for those tensors."""
    known = {name: (x.shape, [x.pointer]) for name, x in _named(inputs, outputs).items()}
    known["workspace"] = (), [workspace]
    return substitution(lambda symbol: known[symbol.args[0]][symbol.op == "value"][symbol.args[1]])


def record(
    operator: Operator, gpu: Launcher, inputs: Tensors, outputs: Tensors, workspace: int
) -> Description:
    """Run the launcher on those tensors, traced or not, and return what it did."""
    *offsets, size = scratch_offsets(operator.workspace(inputs, outputs))
    operator.launch(gpu, inputs, outputs, [Address(workspace + offset) for offset in offsets])
    return Description((), size, tuple(gpu.steps))


def trace(operator: Operator, gpu: Launcher, inputs: Tensors, outputs: Tensors) -> Description:
    """Return the description for all shapes that take the same branches as these.

    It raises for a launcher that cannot be traced, or that then acts otherwise than on numbers.
    """
    guards: Guards = {}

    def symbol(kind: str, name: str, index: int = 0, value: int | None = None) -> Any:
        return Traced(Expr(kind, name, index), value, guards)

    tensors = [
        Tensor(
            tuple(symbol("dim", name, *axis) for axis in enumerate(x.shape)),
            x.dtype,
            symbol("value", name),
        )
        for name, x in _named(inputs, outputs).items()
    ]
    split, workspace = len(inputs), symbol("value", "workspace")
    found = record(operator, gpu, tensors[:split], tensors[split:], workspace)
    traced: Description = mapped(found._replace(guards=tuple(guards.items())), _expression)
    placed = [replace(x, pointer=n << 40) for n, x in enumerate((*inputs, *outputs), 2)]
    given = placed[:split], placed[split:], 1 << 40
    direct = record(operator, replace(gpu, steps=[]), *given)
    if as_bytes(mapped(traced, numbers_at(*given))) != as_bytes(direct):
        raise TypeError("it tells traced sizes from numbers")
    return traced


def as_bytes(found: Description) -> list[object]:
    """Return a description with no expressions in a form that can be compared."""

    def plain(given: Argument) -> object:
        return given if given.kind in ("tensor map", "alarm") else bytes(packed(given))

    def flat(step: Launch | Memset) -> object:
        if isinstance(step, Launch):
            return step._replace(arguments=()), *map(plain, step.arguments)
        return step

    return [found.workspace, *map(flat, found.steps)]


def _expression(number: Any) -> Any:
    return number.expr if isinstance(number, Traced) else number
