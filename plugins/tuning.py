"""Choose among an operator's variants by timing them, and remember the choice on disk."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trtbuild.files import cache_folder, read_sealed, write_sealed
from trtbuild.gpu.driver import Buffer, Graph, Stream, Timer, check, cu
from trtbuild.plugins.compiler import Program, cubin, sources_digest
from trtbuild.plugins.kernel import Kernel, current_device
from trtbuild.plugins.spec import Operator, Tensors
from trtbuild.progress import Progress, silent

Problem = tuple[Operator, Tensors, Tensors]
_CALLS = 8


def _path(problem: Problem) -> Path | None:
    operator, inputs, outputs = problem
    if (key := operator.tuning_key(inputs, outputs)) is None:
        return None
    whole = operator.name(), key, current_device(), sources_digest(operator.folder())
    return cache_folder("tiles", hashlib.sha256(repr(whole).encode()).hexdigest()[:32])


def _label(program: Program) -> bytes:
    return repr((program.source, program.constants)).encode()


def contenders(problem: Problem) -> list[Program]:
    """Return the programs to time, the default first, or only the one that is remembered."""
    found, path = problem[0].variants(*problem[1:], current_device()), _path(problem)
    if path is None:
        return found[:1]
    label = read_sealed(path)
    remembered = [program for program in found if _label(program) == label]
    return remembered or [program for program in found if program.source == found[0].source]


def compile_all(programs: Iterable[Program], progress: Progress = silent) -> None:
    distinct, architecture = list(dict.fromkeys(programs)), current_device().architecture
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC lets go of the interpreter.
        for done, _ in enumerate(
            pool.map(functools.partial(cubin, architecture=architecture), distinct), 1
        ):
            progress("Compiling kernels", done, len(distinct))


def prepare(problems: Sequence[Problem], progress: Progress = silent) -> None:
    """Compile all that they need, side by side, and settle their choices."""
    choices = [*map(contenders, problems)]
    compile_all((program for programs in choices for program in programs), progress)
    for done, (problem, programs) in enumerate(zip(problems, choices, strict=True)):
        progress("Timing tiles", done, len(problems))
        if programs[1:]:
            fastest(problem)


def fastest(problem: Problem) -> Program:
    """Return the fastest program. This may allocate and wait, so it is not for a launcher."""
    programs, path = contenders(problem), _path(problem)
    if path is None or not programs[1:] or not problem[2][0].size:
        return programs[0]
    compile_all(programs)
    times = time_each(problem, programs)
    best = programs[times.index(min(times))]
    write_sealed(path, _label(best))
    return best


def time_each(problem: Problem, programs: Sequence[Program]) -> list[float]:
    """Return each program's microseconds, for one of several calls in a graph."""
    operator, inputs, outputs = problem
    stream, timer = Stream(blocking=False), Timer()
    kernels = [Kernel(operator, inputs, outputs, program) for program in programs]
    buffers = [
        Buffer(size) for size in (*(t.nbytes for t in (*inputs, *outputs)), kernels[0].workspace)
    ]
    for buffer in buffers:  # Small numbers in any float type: zeros run faster than real data.
        check(cu.cuMemsetD8Async(buffer.pointer, 0x25, buffer.size, stream.native))
    *pointers, workspace = (buffer.pointer for buffer in buffers)

    def time(kernel: Kernel) -> float:
        arguments = pointers[: len(inputs)], pointers[len(inputs) :], workspace, stream.handle
        graph = Graph(stream, lambda: [kernel(*arguments) for _ in range(_CALLS)])  # type: ignore[func-returns-value]
        return (
            min(timer.microseconds(stream, lambda: graph.launch(stream)) for _ in range(4)) / _CALLS
        )

    return [*map(time, kernels)]
