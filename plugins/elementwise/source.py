"""Write the CUDA for a chain's checked code: each part, as its schedule deals it to threads."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from trtbuild.plugins.compiler import C_TYPES
from trtbuild.plugins.elementwise.code import Code, Part
from trtbuild.plugins.elementwise.operations import REDUCTIONS, dtype_of
from trtbuild.plugins.elementwise.schedule import (
    LANES,
    THREADS,
    Flat,
    Looped,
    Schedule,
    Tiled,
    schedule,
)
from trtbuild.plugins.elementwise.statements import Statements, passed_sizes


@functools.lru_cache(4096)
def schedules(code: Code) -> list[Schedule]:
    return [schedule(code, part) for part in code.parts]


def source(code: Code) -> str:
    """Return what chain.cu needs: the counts of its arguments, and the function `run`."""
    plans, tensors = schedules(code), len(code.inputs) + len(code.outputs)
    pairs = [*zip(code.parts, plans, strict=True)]
    shared = max(_tiles(part, plan)[-1] if isinstance(plan, Tiled) else 0 for part, plan in pairs)
    lines = [
        '#include "chain.cuh"',
        f"using Arguments = ArgumentsOf<{tensors}, {len(passed_sizes(code)) + 1}, {len(plans)}>;",
        "INLINE void run(const Arguments& a, Alarm alarm) {",
        *([f"__shared__ __align__(16) char shared[{shared}];"] if shared else []),
    ]
    for number, (part, plan) in enumerate(pairs):
        first = f" - a.ends[{number - 1}]" if number else ""
        lines += [f"if (blockIdx.x < a.ends[{number}]) {{", f"unsigned block = blockIdx.x{first};"]
        if isinstance(plan, Flat):
            lines += _flat(code, part, plan)
        else:
            lines += (
                _tiled(code, part, plan) if isinstance(plan, Tiled) else _looped(code, part, plan)
            )
        lines += ["return;", "}"]
    return "\n".join([*lines, "}"])


def _point(write: Statements, axes: Sequence[int]) -> Iterator[str]:
    """Yield the indices that `rest` numbers, and whether they are inside the box."""
    for axis in reversed(axes):
        length = write.lanes.length if axis == write.lanes.axis else 1
        digit = "rest" if axis == axes[0] else f"next(rest, pieces({write.box[axis]}, {length}))"
        yield f"const int i{axis} = {digit} * {length};"
    inside = f"unsigned(i{axes[0]}) < {write.box[axes[0]]}" if axes else "!rest"
    yield f"const bool is_inside = {inside};"


def _ends(part: Part) -> list[int]:
    checks = (number for number, step in enumerate(part.steps) if step.op == "Check")
    return [*checks, *(step for _, step in part.stores)]


def _flat(code: Code, part: Part, plan: Flat) -> Iterator[str]:
    write = Statements(code, part, plan.lanes)
    yield from write.results(plan.repeats)
    yield f"REPEAT({plan.repeats}) {{"
    yield f"unsigned rest = (block * {plan.repeats} + r) * {THREADS} + threadIdx.x;"
    yield from _point(write, range(len(write.box)))
    yield write.count("is_inside")
    yield from (*write.making(_ends(part)), *write.keeping(), "}", *write.storing(plan.repeats))


def _pitch(part: Part, plan: Tiled, step: int) -> int:
    """Return a staged load's row length, which is one bank more than a tile's."""
    return plan.width + max(4 // dtype_of(part.steps[step].dtype).itemsize, 1)


def _tiles(part: Part, plan: Tiled) -> list[int]:
    """Return where each staged load's tile starts, and then the size of them all."""
    starts = [0]
    for step in plan.staged:
        size = dtype_of(part.steps[step].dtype).itemsize
        starts.append(starts[-1] + plan.height * _pitch(part, plan, step) * size)
    return starts


def _tiled(code: Code, part: Part, plan: Tiled) -> Iterator[str]:
    read, write = (Statements(code, part, lanes) for lanes in (plan.across, plan.lanes))
    box, across, last = write.box, plan.across.axis, plan.lanes.axis
    yield f"const int left = next(block, pieces({box[last]}, {plan.width})) * {plan.width};"
    yield f"const int top = next(block, pieces({box[across]}, {plan.height})) * {plan.height};"
    yield "unsigned rest = block;"
    yield from _point(write, [axis for axis in range(last) if axis != across])
    for step, start in zip(plan.staged, _tiles(part, plan), strict=False):
        kind = C_TYPES[part.steps[step].dtype]
        yield f"const auto tile{step} = reinterpret_cast<{kind}*>(shared + {start});"

    def each_run(own: Statements, along: str, other: str, size: int) -> Iterator[str]:
        length = own.lanes.length
        yield f"REPEAT({LANES // length}) {{"
        yield f"const unsigned place = (r * {THREADS} + threadIdx.x) * {length};"
        yield f"const int {along} = place % {size}, {other} = place / {size};"
        yield f"const int i{across} = top + row, i{last} = left + column;"
        yield own.count(f"i{across} < {box[across]} && i{last} < {box[last]}")

    yield from (*each_run(read, "row", "column", plan.height), *read.making(plan.staged))
    for step in plan.staged:
        place = f"tile{step}[(row + l) * {_pitch(part, plan, step)} + column]"
        yield f"{read.each} put({place}, {read.at_lane(step)});"
    repeats, lane = LANES // plan.lanes.length, "l" if plan.lanes.length > 1 else "0"
    yield from ("}", "__syncthreads();", *write.results(repeats))
    yield from each_run(write, "column", "row", plan.width)
    staged = {
        step: f"get(tile{step}[row * {_pitch(part, plan, step)} + column + {lane}])"
        for step in plan.staged
    }
    yield from (*write.making(_ends(part), staged), *write.keeping(), "}", *write.storing(repeats))


def _looped(code: Code, part: Part, plan: Looped) -> Iterator[str]:
    write, loop, group = Statements(code, part, plan.lanes), plan.loop, plan.group
    is_row, points = plan.lanes.axis == loop, THREADS // group
    stride, step = (1, plan.lanes.length) if is_row else (points, 1)
    yield f"const int member = threadIdx.x / {stride} % {group};"
    own = f"threadIdx.x / {group}" if is_row else f"threadIdx.x % {points}"
    yield f"unsigned rest = block * {points} + {own};"
    yield from _point(write, [axis for axis in range(len(write.box)) if axis != loop])
    turn = f"turn += {plan.repeats * group * step}"
    turns = (
        f"for (unsigned turn = member * {step}; is_inside && turn < {write.box[loop]}; {turn}) {{"
    )
    each_repeat = (
        f"REPEAT({plan.repeats}) {{ const int i{loop} = turn + r * {group * step};",
        write.count(f"unsigned(i{loop}) < {write.box[loop]}"),
    )
    checks = [number for number, each in enumerate(part.steps) if each.op == "Check"]
    for n, each in enumerate(part.steps):
        if each.op in REDUCTIONS:
            length, (operand,) = 1 if write.is_scalar(n) else plan.lanes.length, each.operands
            yield from (f"{each.op}<{C_TYPES[each.result]}, {length}> s{n};", turns, *each_repeat)
            yield from write.making([operand, *(check for check in checks if check < n)])
            lanes, lane = (write.each, "0") if is_row else (f"EACH({length})", "l")
            yield f"{lanes} if (l < count) s{n}.add({lane}, {write.at_lane(operand)});"
            yield from ("}}", f"s{n}.share<{group}, {stride}>();")
            yield f"const auto& v{n} = s{n}.at{'[0]' if write.is_scalar(n) else ''};"
    if part.stores_loop:
        yield from (turns, *write.results(plan.repeats), *each_repeat, *write.making(_ends(part)))
        yield from (*write.keeping(), "}", *write.storing(plan.repeats), "}")
        return
    length = 1 if is_row else plan.lanes.length
    yield f"if (is_inside && !member) {{ const int i{loop} = 0, r = 0;"
    yield "const int count = 1;" if is_row else write.count("true")
    yield from write.making({*_ends(part)} - part.varying())
    yield from (*write.results(1, length), *write.keeping(length), *write.storing(1), "}")
