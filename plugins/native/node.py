"""Describe a node for every shape within its bounds, and for each GPU that it is built for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trtbuild.errors import InputError, TrtbuildError
from trtbuild.plugins.arguments import DType
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.description import Description, as_bytes, mapped, record
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.native.branches import MOST_VALUES, Way, each_way
from trtbuild.plugins.spec import MAX_RANK, Dims, Operator, Tensor, scratch_offsets
from trtbuild.plugins.traced import Guards, Traced
from trtbuild.shapes.intervals import LARGEST_DIM
from trtbuild.shapes.ranges import Span
from trtbuild.shapes.symbolic import Expr, Size, substitution, symbols

PROCESSORS = Expr("value", "processors", 0)
_SOME_PROCESSORS = Span(1, 84, 1 << 16)
"""Tiles are estimated for a GPU of middling size, or on sm_90 for an H100."""
_H100_PROCESSORS = 132
_ANY_ADDRESS = 0, 2**63 - 1

Spans = tuple[Span, ...]


@dataclass(frozen=True)
class Node:
    """An operator, with its tensors' types and the bounds of their dims."""

    operator: Operator
    dtypes: tuple[DType, ...]
    inputs: tuple[Spans, ...]
    shape_inputs: tuple[Spans, ...]
    """The bounds of their elements."""
    outputs: tuple[Spans, ...]
    """They matter only where a shape input decides a dim."""


class Case(NamedTuple):
    description: Description
    program: Program | None = None
    refusal: str = ""


class Target(NamedTuple):
    architecture: int
    is_ptx: bool
    cases: list[Case]

    @property
    def programs(self) -> list[Program]:
        used = (case.program for case in self.cases if case.description.steps)
        return list(dict.fromkeys(filter(None, used)))


class Described(NamedTuple):
    """All that the library knows of a node, but for its compiled code."""

    node: Node
    output_types: list[DType]
    output_shapes: list[Dims]
    """In the `dim` of `input0` and so on, and the `value` of `shape0` and so on."""
    checks: list[Case]
    """The shapes that the operator refuses."""
    workspaces: list[Case]
    targets: list[Target]


def describe(node: Node, architectures: Sequence[int]) -> Described:
    """Describe it with a cubin for each architecture, and with PTX for the others."""
    tracer = _Tracer(node)
    # Kernels for sm_90 use instructions that no later GPU has.
    portable = 89 if min(architectures) == 90 else min(architectures)
    with tracer.explaining():
        cases = {each: tracer.launches(each) for each in {*architectures, portable}}
        checks, workspaces = tracer.checks(), tracer.workspaces()
    targets = [Target(each, False, cases[each]) for each in architectures]
    targets.append(Target(portable, True, cases[portable]))
    return Described(node, tracer.output_types, tracer.output_shapes, checks, workspaces, targets)


def _refusal(guards: Guards, message: str) -> Case:
    return Case(Description(tuple(guards.items()), 0, ()), refusal=message)


def _plain(number: Any) -> Any:
    return number.expr if isinstance(number, Traced) else number


class _Tracer:
    def __init__(self, node: Node) -> None:
        self._operator = operator = node.operator
        self._spans: dict[Expr, Span] = {}
        self._fixed: dict[Expr, int] = {}
        inputs = self._symbols("dim", "input", node.inputs)
        self.output_types = operator.output_types(node.dtypes)
        self.output_shapes = operator.output_shapes(
            inputs, self._symbols("value", "shape", node.shape_inputs)
        )
        shapes = [*inputs, *self.output_shapes, *node.shape_inputs]
        operator.require(max(map(len, shapes)) <= MAX_RANK, f"at most {MAX_RANK} axes in a plan")
        # A launch is not given the shape inputs, so it reads what they decide from the outputs.
        given = self._symbols("dim", "output", node.outputs)
        outputs = [
            [
                given[n][axis] if any(part.op == "value" for part in symbols([dim])) else dim
                for axis, dim in enumerate(shape)
            ]
            for n, shape in enumerate(self.output_shapes)
        ]
        sides = ("input", inputs, node.dtypes), ("output", outputs, self.output_types)
        self._tensors = [
            [
                (shape, dtype, self._address(f"{side}{n}"))
                for n, (shape, dtype) in enumerate(zip(own, dtypes, strict=True))
            ]
            for side, own, dtypes in sides
        ]
        self._workspace = self._address("workspace")

    def _symbols(self, kind: str, side: str, tensors: Sequence[Spans]) -> list[list[Size]]:
        def size(symbol: Expr, span: Span) -> Size:
            self._spans[symbol] = span
            if span.min == span.max and side == "input":
                self._fixed[symbol] = span.min
            return span.min if span.min == span.max else symbol

        return [
            [size(Expr(kind, f"{side}{n}", index), span) for index, span in enumerate(spans)]
            for n, spans in enumerate(tensors)
        ]

    def _address(self, name: str) -> Expr:
        symbol, (low, high) = Expr("value", name, 0), _ANY_ADDRESS
        self._spans[symbol] = Span(low, len(self._spans) + 1 << 40, high)
        return symbol

    def _on(self, way: Way) -> list[list[Tensor]]:
        return [
            [
                Tensor(tuple(map(way.size, shape)), dtype, way.size(address, is_address=True))
                for shape, dtype, address in side
            ]
            for side in self._tensors
        ]

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except TrtbuildError:
            raise
        except Exception as error:  # The operator may be the user's own.
            raise InputError(
                f"{self._operator.name()} cannot be described for the native plugin library",
                str(error) or type(error).__name__,
                hint="keep to +, -, *, //, % and comparisons on its sizes, as docs/operators.md "
                "says; or build without that library",
            ) from error

    @staticmethod
    def _cases(spans: dict[Expr, Span], function: Callable[[Way], Case]) -> list[Case]:
        ways = [*each_way(spans, function)]
        if isinstance(first := ways[0][1], InputError) and all(
            isinstance(result, InputError) for _, result in ways
        ):
            raise first
        return [
            _refusal(guards, result.message)
            if isinstance(result, InputError)
            else result._replace(
                description=mapped(result.description, _plain)._replace(guards=(*guards.items(),))
            )
            for guards, result in ways
        ]

    def _unbounded(self) -> dict[Expr, Span]:
        """Return bounds for what needs no code, since TensorRT's own may be wider than ours."""
        dims = (symbol for symbol in self._spans if symbol.op == "dim")
        return self._spans | {dim: Span(0, self._spans[dim].opt, LARGEST_DIM) for dim in dims}

    def checks(self) -> list[Case]:
        def check(way: Way) -> Case:
            self._operator.output_shapes([x.shape for x in self._on(way)[0]], [])
            return Case(Description((), 0, ()))

        found = [
            _refusal({Expr("equal", symbol, size): 0}, f"{symbol} must be {size}")
            for symbol, size in self._fixed.items()
        ]
        if not self._operator.shape_input_count:
            found += (case for case in self._cases(self._unbounded(), check) if case.refusal)
        return found

    def workspaces(self) -> list[Case]:
        def workspace(way: Way) -> Case:
            sizes = self._operator.workspace(*self._on(way))
            return Case(Description((), scratch_offsets(sizes)[-1], ()))

        return self._cases(self._unbounded(), workspace)

    def launches(self, architecture: int) -> list[Case]:
        processors = _SOME_PROCESSORS
        if architecture == 90:
            processors = processors._replace(opt=_H100_PROCESSORS)
        spans = self._spans | {PROCESSORS: processors}

        def launch(tensors: list[list[Tensor]], count: int, workspace: int) -> Case:
            inputs, outputs = tensors
            program = self._operator.variants(inputs, outputs, Device(architecture, count))[0]
            gpu = Launcher(program, count)
            return Case(record(self._operator, gpu, inputs, outputs, workspace), program)

        def traced(way: Way) -> Case:
            workspace = way.size(self._workspace, is_address=True)
            return launch(self._on(way), way.size(PROCESSORS), workspace)

        cases = self._cases(spans, traced)
        if len({case.program for case in cases}) > MOST_VALUES:
            raise TypeError(f"its shapes need more than {MOST_VALUES} programs")
        at_opt = substitution(lambda symbol: spans[symbol].opt)
        tensors = [
            [Tensor(tuple(map(at_opt, shape)), dtype, at_opt(at)) for shape, dtype, at in side]
            for side in self._tensors
        ]
        found = next((case for case in cases if case.description.holds(at_opt)), None)
        if found and not found.refusal:
            _require_same(found, launch(tensors, processors.opt, at_opt(self._workspace)), at_opt)
        return cases


def _require_same(traced: Case, direct: Case, numbers: Callable[[Any], Any]) -> None:
    same_steps = as_bytes(mapped(traced.description, numbers)) == as_bytes(direct.description)
    if not same_steps or traced.program != direct.program:
        raise TypeError("it tells traced sizes from numbers")
