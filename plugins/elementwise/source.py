"""Write the CUDA for a chain's checked code, from the tables' names and its numbers alone."""
# ruff: noqa: E501

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence

from trtbuild.plugins.compiler import C_TYPES
from trtbuild.plugins.elementwise.code import Code, Part, Polynomial, fixed
from trtbuild.plugins.elementwise.operations import FLOATS, dtype_of
from trtbuild.plugins.elementwise.schedule import (
    LANES,
    THREADS,
    Schedule,
    multiple_of,
    runs,
    schedule,
)


def passed_sizes(code: Code) -> list[Polynomial]:
    """Return the sizes that the kernel takes as arguments. The others are in its source."""
    return [size for size in dict.fromkeys(code.launch_sizes) if fixed(size) is None]


@functools.lru_cache(4096)
def schedules(code: Code) -> list[Schedule]:
    return [schedule(code, part) for part in code.parts]


def source(code: Code) -> str:
    """Return what chain.cu needs: the counts of its arguments, and the function `run`."""
    plans, tensors = schedules(code), len(code.inputs) + len(code.outputs)
    shared = max(_Writer(code, *pair).tiles()[-1] for pair in zip(code.parts, plans, strict=True))
    lines = [
        '#include "chain.cuh"',
        f"using Arguments = ArgumentsOf<{tensors}, {len(passed_sizes(code)) + 1}, {len(plans)}>;",
        "__device__ __forceinline__ void run(const Arguments& a, Alarm alarm) {",
        *([f"__shared__ __align__(16) char shared[{shared}];"] if shared else []),
    ]
    for number, (part, plan) in enumerate(zip(code.parts, plans, strict=True)):
        first = f" - a.ends[{number - 1}]" if number else ""
        lines += [
            f"if (blockIdx.x < a.ends[{number}]) {{",
            f"unsigned rest = blockIdx.x{first};",
            *_Writer(code, part, plan).lines(),
            "return;\n}",
        ]
    return "\n".join([*lines, "}"])


class _Writer:
    def __init__(self, code: Code, part: Part, plan: Schedule) -> None:
        self._code, self._part, self._plan = code, part, plan
        self._passed = passed_sizes(code)
        self._box, self._last = [*map(self._size, part.extents)], len(part.extents) - 1

    def _size(self, size: Polynomial) -> str:
        return f"a.sizes[{self._passed.index(size)}]" if size in self._passed else f"{fixed(size)}"

    def _pitch(self, step: int) -> int:
        """Return a staged load's row length, which is one bank more than a tile's."""
        return self._plan.tile[0] + max(4 // dtype_of(self._part.steps[step].dtype).itemsize, 1)

    def tiles(self) -> list[int]:
        """Return where each staged load's tile starts, and then the size of them all."""
        starts = [0]
        for step in self._plan.staged:
            size = dtype_of(self._part.steps[step].dtype).itemsize
            starts.append(starts[-1] + self._plan.tile[1] * self._pitch(step) * size)
        return starts

    def lines(self) -> Iterator[str]:
        box, last, lanes = self._box, self._last, self._plan.lanes
        if self._plan.across is None:
            yield f"rest = rest * {THREADS} + threadIdx.x;"
            packs = f"next(rest, pieces({box[last]}, {lanes}))" if last else "rest"
            yield f"const int i{last} = {packs} * {lanes};"
            yield from self._outer(range(last))
            yield f"if (unsigned(i0) >= {box[0]}) return;"
        else:
            yield from self._staging(self._plan.across)
        is_whole = multiple_of(self._part.extents[last], lanes) == lanes
        yield f"const int count = {lanes if is_whole else f'min({box[last]} - i{last}, {lanes})'};"
        operands = yield from self._steps(last, range(len(self._part.steps)), self._plan.staged)
        offset = functools.reduce(
            lambda at, n: f"({at}) * {box[n]} + i{n}", range(1, last + 1), "i0"
        )
        for output, step in self._part.stores:
            tensor, dtype = len(self._code.inputs) + output, self._code.outputs[output].dtype
            yield f"{{ Lanes<{C_TYPES[dtype]}, {lanes}> y;"
            yield f"EACH({lanes}) put(y.at[l], {operands[step]});"
            yield f"write<{int(is_whole or not last)}>(a.tensor({tensor}), {offset}, count, y); }}"

    def _outer(self, axes: Sequence[int]) -> Iterator[str]:
        for axis in reversed(axes):
            taken = "rest" if axis == axes[0] else f"next(rest, {self._box[axis]})"
            yield f"const int i{axis} = {taken};"

    def _staging(self, across: int) -> Iterator[str]:
        """Yield the loads along `across` into shared memory, and then the thread's own point."""
        box, last, (width, height) = self._box, self._last, self._plan.tile
        yield f"const int left = next(rest, pieces({box[last]}, {width})) * {width};"
        yield f"const int top = next(rest, pieces({box[across]}, {height})) * {height};"
        yield from self._outer([axis for axis in range(last) if axis != across])
        for step, start in zip(self._plan.staged, self.tiles(), strict=False):
            kind = C_TYPES[self._part.steps[step].dtype]
            yield f"const auto tile{step} = reinterpret_cast<{kind}*>(shared + {start});"
        point = f"const int i{across} = top + row, i{last} = left + column;"
        outside = f"i{across} >= {box[across]} || i{last} >= {box[last]}"
        each = height // LANES
        yield f"{{ const int row = threadIdx.x % {each} * {LANES}, column = threadIdx.x / {each};"
        yield point
        yield f"const bool is_inside = !({outside});"
        yield from self._steps(across, self._needed(self._plan.staged), (), "is_inside && ")
        for step in self._plan.staged:
            yield f"EACH({LANES}) tile{step}[(row + l) * {self._pitch(step)} + column] = x{step}.at[l];"
        yield "}\n__syncthreads();"
        each = width // LANES
        yield f"const int row = threadIdx.x / {each}, column = threadIdx.x % {each} * {LANES};"
        yield point
        yield f"if ({outside}) return;"

    def _needed(self, steps: Iterable[int]) -> list[int]:
        found = set(steps)
        for number in reversed(range(max(found) + 1)):
            found.update(self._part.steps[number].operands if number in found else ())
        return sorted(found)

    def _steps(
        self, axis: int, numbers: Iterable[int], staged: Sequence[int], guard: str = ""
    ) -> Generator[str, None, list[str]]:
        """Yield those steps with their lanes along `axis`, and return how lane `l` reads each."""
        code, lanes = self._code, self._plan.lanes
        found = runs(code, self._part, axis, lanes)
        forms = {0: "v{}", 1: "Add<int>(v{}, l)", None: "v{}[l]"}
        at_lane = [forms[run.slope].format(n) for n, run in enumerate(found)]
        for n in numbers:
            step, is_scalar = self._part.steps[n], found[n].slope is not None
            given = [f"v{each}" if is_scalar else at_lane[each] for each in step.operands]
            kind = C_TYPES[step.dtype]
            match step.op:
                case "Axis":
                    value = f"i{step.number}"
                case "Size":
                    value = self._size(code.sizes[step.number])
                case "Constant" if step.dtype in FLOATS:
                    value = f"__uint_as_float({step.number}u)"
                case "Constant":
                    value = f"{step.number % 2**64}ull"
                case "Check" if guard:  # The thread that has the point itself raises the alarm.
                    value = given[0]
                case "Check":
                    value = f"check({given[0]}{'' if is_scalar else ' || l >= count'}, alarm)"
                case "Load" if n in staged:
                    value = f"get(tile{n}[row * {self._pitch(n)} + column + l])"
                case "Load" if (offset := found[step.operands[0]]).slope == 1:
                    dims = code.inputs[step.number].dims
                    size = math.prod(multiple_of(dim, lanes) for dim in dims)
                    is_aligned = int(offset.multiple == lanes)
                    yield f"bool g{n} = false; EACH({lanes}) g{n} |= {given[1]};"
                    yield (
                        f"const auto x{n} = read<{kind}, {lanes}, {is_aligned}, {int(size % lanes == 0)}>"
                        f"(a.tensor({step.number}), v{step.operands[0]}, {guard}g{n});"
                    )
                    value = f"get(x{n}.at[l])"
                case "Load":
                    value = (
                        f"get(read<{kind}>(a.tensor({step.number}), {given[0]}, {guard}{given[1]}))"
                    )
                case name:
                    value = f"{name}<{kind}>({', '.join(given)})"
            held = C_TYPES[step.result]
            yield (
                f"const {held} v{n} = {value};"
                if is_scalar
                else f"{held} v{n}[{lanes}]; EACH({lanes}) v{n}[l] = {value};"
            )
        return at_lane
