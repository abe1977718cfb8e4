"""A described node as the bytes that src/description.cpp reads.

After a header, it is all 64-bit little-endian words. A list starts with its length. So do bytes,
which are followed by zeros up to a whole word, and by at least one.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from trtbuild.errors import InputError
from trtbuild.plugins.arguments import Argument, TensorMap, packed
from trtbuild.plugins.compiler import Program, cubin_and_ptx
from trtbuild.plugins.launch import Launch, Memset
from trtbuild.plugins.native.node import PROCESSORS, Case, Described, Target
from trtbuild.shapes.symbolic import Expr, Size, apply

MAGIC, FORMAT = b"trtbuild", 1
_OPS = "constant dim address value processors add multiply floordiv min max less equal isqrt"
_OP = {name: number for number, name in enumerate(_OPS.split())}
_WIDTHS = {"int32": 4, "pointer": 8}
_SWIZZLED_TILES = 16, 32, 64
_COOPERATIVE = 2
"""Of `Step::Start`."""

Field = tuple[int, int, Expr]
Code = Callable[[Program, int], tuple[bytes, bytes]]


def _words(*items: Any) -> Iterator[bytes]:
    """Spell numbers, text, lists, and tuples, which unlike lists have no length."""
    for item in items:
        if isinstance(item, str | bytes):
            data = item.encode() if isinstance(item, str) else item
            yield from (*_words(len(data)), data, bytes(8 - len(data) % 8))
        elif isinstance(item, list | tuple):
            yield from _words(*[len(item)] * isinstance(item, list), *item)
        else:
            yield struct.pack("<q", item)


def sealed(body: bytes, format: int = FORMAT) -> bytes:
    return MAGIC + struct.pack("<3q", format, len(body), zlib.crc32(body)) + body


class _Table:
    """Expressions in an order in which they can be worked out, each once."""

    def __init__(self, operator: str, inputs: int, outputs: int) -> None:
        self._operator = operator
        names = [f"input{n}" for n in range(inputs)] + [f"output{n}" for n in range(outputs)]
        self._tensors = {name: n for n, name in enumerate([*names, "workspace"])}
        self.rows: dict[tuple[int, ...], int] = {}
        self.index = functools.cache(self._index)

    def _row(self, op: str, *operands: int) -> int:
        return self.rows.setdefault((_OP[op], *operands), len(self.rows))

    def _fold(self, op: str, parts: Iterable[int]) -> int:
        return functools.reduce(functools.partial(self._row, op), parts)

    def _index(self, size: Size) -> int:
        if not isinstance(size, Expr):
            if abs(size) >= 2**63:
                raise InputError(f"a size of {size:,} is too large for a kernel", hint="use less")
            return self._row("constant", int(size))
        if size is PROCESSORS:
            return self._row("processors")
        match size.op, size.args:
            case "dim", (name, axis):
                return self._row("dim", self._tensors[name], axis)
            case "value", (name, _) if name in self._tensors:
                return self._row("address", self._tensors[name])
            case "value", (name, index):
                return self._row("value", int(name.removeprefix("shape")), index)
            case "sum", terms:
                factors = (term[len(term) > 1 and term[0] == 1 :] for term in terms)
                return self._fold(
                    "add", [self._fold("multiply", map(self.index, f)) for f in factors]
                )
            case "broadcast", (a, b):
                return self.index(a + apply("equal", a, 1) * (b - 1))
            case op, operands if op in _OP:
                return self._row(op, *map(self.index, operands))
        raise InputError(
            f"{self._operator} has a size that a plan cannot work out: {size}",
            hint="use only +, -, *, //, `minimum` and `maximum` on sizes",
        )


def _laid_out(given: Argument) -> tuple[bytes, int, list[Field]]:
    """Return an argument as C lays it out, its alignment, and where the expressions go in it."""
    if isinstance(given.value, Expr):
        width = _WIDTHS[given.kind]
        return bytes(width), width, [(0, width, given.value)]
    if given.kind != "struct":
        # No session listens in another program, so an alarm is null, and its kernel prints.
        value = ctypes.c_void_p() if given.kind == "alarm" else packed(given)
        return bytes(value), ctypes.alignment(value), []
    whole, alignment, fields = b"", 1, list[Field]()
    for data, own, inner in map(_laid_out, given.value):
        whole, alignment = whole + bytes(-len(whole) % own), max(alignment, own)
        fields += [(len(whole) + offset, width, expr) for offset, width, expr in inner]
        whole += data
    return whole + bytes(-len(whole) % alignment), alignment, fields


class _Encoder:
    def __init__(self, described: Described, code: Code) -> None:
        self._operator, self._code = described.node.operator, code
        counts = len(described.node.inputs), len(described.output_types)
        self.shapes, self.sizes = (_Table(self._operator.name(), *counts) for _ in range(2))
        self._functions: dict[tuple[Program | None, str], int] = {}

    def target(self, target: Target) -> tuple[Any, ...]:
        self._functions, programs = {}, target.programs
        cases = self.cases(target.cases, target.architecture)
        codes = [self._code(program, target.architecture)[target.is_ptx] for program in programs]
        functions = [(programs.index(p), name) for p, name in self._functions if p]
        for index, name in functions:
            if name.encode() + (b"(" if target.is_ptx else b"\0") not in codes[index]:
                raise InputError(
                    f"{self._operator.name()} launches {name}, not in {programs[index].source}",
                    hint="check the kernel's name, and declare it with KERNEL",
                )
        return target.architecture, target.is_ptx, codes, functions, cases

    def cases(self, cases: Sequence[Case], architecture: int = 0) -> list[Any]:
        return [
            (
                [(self.sizes.index(expr), value) for expr, value in description.guards],
                refusal,
                self.sizes.index(description.workspace),
                [self._step(step, program, architecture) for step in description.steps],
            )
            for description, program, refusal in cases
        ]

    def _step(self, step: Launch | Memset, program: Program | None, architecture: int) -> Any:
        if isinstance(step, Memset):
            return True, *map(self.sizes.index, step)
        function = self._functions.setdefault((program, step.kernel), len(self._functions))
        sizes = map(self.sizes.index, (*step.grid, step.threads, step.shared, step.cluster))
        # Code for an earlier GPU does not wait for the kernel before it, even on a later one.
        start = _COOPERATIVE if step.cooperative else int(step.pdl and architecture >= 90)
        return False, function, *sizes, start, [*map(self._argument, step.arguments)]

    def _argument(self, given: Argument) -> Any:
        if isinstance(made := given.value, TensorMap):
            self._operator.require(made.tile[0] in _SWIZZLED_TILES, "TMA tiles 16, 32 or 64 wide")
            parts = made.sizes, made.strides, made.tile, made.steps, *(made.corners or ((), ()))
            lists = ([*map(self.sizes.index, part)] for part in parts)
            return True, self.sizes.index(made.address), *lists
        data, _, fields = _laid_out(given)
        return False, data, [(at, width, self.sizes.index(expr)) for at, width, expr in fields]


def encode(described: Described, code: Code = cubin_and_ptx) -> bytes:
    """Return the bytes for a node. `code` gives a program's cubin and PTX for an architecture."""
    node, encoder = described.node, _Encoder(described, code)
    tensors = zip(
        (*node.dtypes, *described.output_types),
        (*node.inputs, *described.output_shapes),
        strict=True,
    )
    counted = node.operator.counted
    outputs = tuple(
        (*map(encoder.shapes.index, shape), *((True, counted[n]) if n in counted else (False,)))
        for n, shape in enumerate(described.output_shapes)
    )
    checks, workspaces = encoder.cases(described.checks), encoder.cases(described.workspaces)
    targets = [*map(encoder.target, described.targets)]
    words = _words(
        node.operator.name(),
        [(dtype.name, len(shape)) for dtype, shape in tensors],
        len(node.inputs),
        [*map(len, node.shape_inputs)],
        [*encoder.shapes.rows],
        outputs,
        [*encoder.sizes.rows],
        checks,
        workspaces,
        targets,
    )
    return sealed(b"".join(words))
