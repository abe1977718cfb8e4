"""Time tiles again inside a whole model, where neighbours compete for the multiprocessors."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from trtbuild.gpu.driver import Graph, Stream, Timer
from trtbuild.plugins import tuning
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.kernel import current_device
from trtbuild.runtime.kernel import KernelBinding
from trtbuild.runtime.memory import Memory

_RIVALS, _ROUNDS = 8, 7
_GAIN = 0.997
"""A rival must take at most this much of the whole call's time, in two trials."""


def polish(bindings: Sequence[KernelBinding], memory: Memory, seconds: float) -> None:
    """Let each kind of layer keep the program with which the bindings, as a whole, are fastest.

    They must have run. The commonest kinds go first, and it stops after about `seconds`.
    """
    kinds: dict[int, list[KernelBinding]] = {}
    for binding in bindings:
        kinds.setdefault(id(binding.choice), []).append(binding)
    stream, timer, end = Stream(blocking=False), Timer(), time.monotonic() + seconds

    def graph_with(alike: Sequence[KernelBinding], program: Program) -> Graph:
        for binding in alike:
            binding.use(program)
        return Graph(stream, lambda: [each.enqueue(memory, stream) for each in bindings])  # type: ignore[func-returns-value]

    def microseconds(graph: Graph) -> float:
        graph.launch(stream)  # It keeps the GPU busy while the host launches the one that is timed.
        return timer.microseconds(stream, functools.partial(graph.launch, stream))

    def is_faster(rival: Graph, best: Graph) -> bool:
        new, old = zip(
            *((microseconds(rival), microseconds(best)) for _ in range(_ROUNDS)), strict=True
        )
        return bool(sorted(new)[1] <= _GAIN * sorted(old)[1])

    for alike in sorted(kinds.values(), key=len, reverse=True):
        problem, first, _ = alike[0].choice
        rivals = [p for p in tuning.rivals(problem, current_device()) if p is not first][:_RIVALS]
        if not rivals or time.monotonic() > end:
            continue
        tuning.compile_all(rivals)
        best, fastest = first, graph_with(alike, first)
        for program in rivals:
            graph = graph_with(alike, program)
            if is_faster(graph, fastest) and is_faster(graph, fastest):
                best, fastest = program, graph
        for binding in alike:
            binding.use(best)
        tuning.prefer(problem, best)
