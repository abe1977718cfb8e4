"""The form that each matcher in this folder has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.analysis.shape_rules import Operands
from trtbuild.compiler.unit import Unit
from trtbuild.errors import InputError
from trtbuild.model.emit import Emitter
from trtbuild.plugins.spec import Operator

Kind = TypeVar("Kind", bound=Operator)


@dataclass(frozen=True)
class Matcher:
    operators: str
    """Their names in any domain that has them, with spaces between."""
    family: str
    make: Callable[[Operands, Emitter, Unit], Sequence[ir.Value]]
    """Returns the node's results, or raises `NoMatchError` with the reason."""
    is_lacking: Callable[[ir.Node, Unit], object] = lambda node, unit: unit.lacks(node.op_type)


def like(node: ir.Node, kind: type[Kind], **changes: Any) -> Kind:
    """Return an operator with those of a node's attributes that it has too."""
    return kind.from_foreign({k: a.value for k, a in node.attributes.items()} | changes)


def checked(emit: Emitter, operator: Operator, *inputs: Any) -> Sequence[ir.Value]:
    """Emit an operator, or raise `NoMatchError` if it does not take those types."""
    values = [*map(emit.value, inputs)]
    data = values[: len(values) - operator.shape_input_count]
    expect(all(value.dtype for value in data), "its types are not known")
    try:
        operator.output_types([value.dtype.numpy() for value in data if value.dtype])
    except InputError as error:
        raise NoMatchError(error.message) from error
    return emit.operator(operator, *values)
