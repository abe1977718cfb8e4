"""Write a part's steps as CUDA statements, from the tables' names and the code's numbers alone.

The statements expect each axis's index as `i0` and so on, and as `count` how many of the thread's
lanes are inside the box. Step n becomes `vn`: one number, or an array if its lanes differ.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from trtbuild.plugins.compiler import C_TYPES
from trtbuild.plugins.elementwise.code import Code, Part, Polynomial, fixed
from trtbuild.plugins.elementwise.operations import FLOATS, REDUCTIONS
from trtbuild.plugins.elementwise.schedule import Lanes, multiple_of, runs

_AT_LANE = {0: "v{}", 1: "Add<int>(v{}, l)", None: "v{}[l]"}


def passed_sizes(code: Code) -> list[Polynomial]:
    """Return the sizes that the kernel takes as arguments. The others are in its source."""
    return [size for size in dict.fromkeys(code.launch_sizes) if fixed(size) is None]


class Statements:
    def __init__(self, code: Code, part: Part, lanes: Lanes) -> None:
        self._code, self._part, self.lanes = code, part, lanes
        self._passed, self._runs = passed_sizes(code), runs(code, part, lanes)
        self.box = [*map(self._size, part.extents)]
        self.each = f"EACH({lanes.length})"
        self._is_whole = multiple_of(part.extents[lanes.axis], lanes.length) == lanes.length

    def _size(self, size: Polynomial) -> str:
        return f"a.sizes[{self._passed.index(size)}]" if size in self._passed else f"{fixed(size)}"

    def at_lane(self, step: int) -> str:
        return _AT_LANE[self._runs[step].slope].format(step)

    def is_scalar(self, step: int) -> bool:
        return self._runs[step].slope is not None

    def count(self, is_inside: str) -> str:
        axis, length = self.lanes
        left = length if self._is_whole else f"min({self.box[axis]} - i{axis}, {length})"
        return f"const int count = {is_inside} ? {left} : 0;"

    def making(self, wanted: Iterable[int], given: Mapping[int, str] = {}) -> Iterator[str]:
        """Yield those steps and the ones that they need, but for reductions, which come first."""
        steps, found = self._part.steps, set(wanted)
        for number in reversed(range(len(steps))):
            if number in found and number not in given and steps[number].op not in REDUCTIONS:
                found.update(steps[number].operands)
        for n in sorted(n for n in found if steps[n].op not in REDUCTIONS):
            *before, value = [given[n]] if n in given else self._value(n)
            yield from before
            kind = C_TYPES[steps[n].result]
            if self.is_scalar(n):
                yield f"const {kind} v{n} = {value};"
            else:
                yield f"{kind} v{n}[{self.lanes.length}]; {self.each} v{n}[l] = {value};"

    def _value(self, n: int) -> list[str]:
        """Return any statements that a step needs first, and then its expression."""
        step, lane = self._part.steps[n], "0" if self.is_scalar(n) else "l"
        given = [f"v{each}" if lane == "0" else self.at_lane(each) for each in step.operands]
        kind = C_TYPES[step.dtype]
        match step.op:
            case "Axis":
                return [f"i{step.number}"]
            case "Size":
                return [self._size(self._code.sizes[step.number])]
            case "Constant" if step.dtype in FLOATS:
                return [f"__uint_as_float({step.number}u)"]
            case "Constant":
                return [f"{step.number % 2**64}ull"]
            case "Check":
                return [f"check({given[0]} || {lane} >= count, alarm)"]
            case "Load" if self._runs[step.operands[0]].slope == 1:
                return [*self._run_of(n, given[1]), f"get(x{n}.at[l])"]
            case "Load":
                where = f"a.tensor({step.number}), {given[0]}, {lane} < count && {given[1]}"
                return [f"get(read<{kind}>({where}))"]
        return [f"{step.op}<{kind}>({', '.join(given)})"]

    def _run_of(self, n: int, guard: str) -> Iterator[str]:
        step, length = self._part.steps[n], self.lanes.length
        offset, dims = step.operands[0], self._code.inputs[step.number].dims
        is_whole = math.prod(multiple_of(dim, length) for dim in dims) % length == 0
        form = (
            C_TYPES[step.dtype],
            length,
            int(self._runs[offset].multiple == length),
            int(is_whole),
        )
        yield f"bool g{n} = false; {self.each} g{n} |= {guard};"
        where = f"a.tensor({step.number}), v{offset}, count && g{n}"
        yield f"const auto x{n} = read<{', '.join(map(str, form))}>({where});"

    def results(self, repeats: int, length: int = 0) -> Iterator[str]:
        """Yield where what is to be stored waits, so that every load can come before any store."""
        yield f"int offsets[{repeats}], counts[{repeats}];"
        for output, _ in self._part.stores:
            kind = C_TYPES[self._code.outputs[output].dtype]
            yield f"Run<{kind}, {length or self.lanes.length}> y{output}[{repeats}];"

    def keeping(self, length: int = 0) -> Iterator[str]:
        """Yield what puts turn `r`'s results there."""
        part, offset = self._part, "0u"
        for axis, size in enumerate(self.box):
            if part.stores_loop or axis != part.loop:
                offset = f"({offset}) * {size} + i{axis}"
        yield f"offsets[r] = {offset}, counts[r] = count;"
        for output, step in part.stores:
            put = f"put(y{output}[r].at[l], {self.at_lane(step)})"
            yield f"EACH({length or self.lanes.length}) {put};"

    def storing(self, repeats: int) -> Iterator[str]:
        is_aligned = int(self._is_whole or len(self.box) == 1)
        for output, _ in self._part.stores:
            tensor = f"a.tensor({len(self._code.inputs) + output})"
            yield f"REPEAT({repeats})"
            yield f"write<{is_aligned}>({tensor}, offsets[r], counts[r], y{output}[r]);"
