"""Let the library's core enqueue a session's kernels, where TRTBUILD_LIBRARY names the library.

Python runs a launcher again for each new shape or address. The core only evaluates its description.
"""

from __future__ import annotations

import functools
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence

from trtbuild.errors import InputError, MachineError
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.description import Description, numbers_at, trace
from trtbuild.plugins.launch import Launch, Launcher
from trtbuild.plugins.native.core import NativeKernel
from trtbuild.plugins.native.encoding import encode
from trtbuild.plugins.native.library import is_native
from trtbuild.plugins.native.node import Case, Described, Node, Target
from trtbuild.plugins.spec import Operator, Tensors
from trtbuild.shapes.ranges import Span

log = logging.getLogger(__name__)

_MOST_CASES = 16
"""A launcher that takes more ways than this would be traced for almost every shape."""


@functools.cache
def checked(library: str) -> str:
    """Return its path, if it is a library of ours that loads."""
    hint = "make it with `trtbuild plugins compile --core-only`, or unset TRTBUILD_LIBRARY"
    if not is_native(library):
        raise InputError(f"TRTBUILD_LIBRARY names {library}, which is not our library", hint=hint)
    try:
        NativeKernel.open(library)
    except (OSError, AttributeError) as error:
        raise MachineError(f"cannot load {library}", str(error), hint=hint) from error
    return library


def serialised(
    operator: Operator,
    program: Program,
    device: Device,
    code: bytes,
    inputs: Tensors,
    outputs: Tensors,
) -> tuple[Description, bytes]:
    """Return the launch for shapes like these, and its bytes. It raises if only Python will do."""
    found = trace(operator, Launcher(program, device.processors), inputs, outputs)
    launches = (step for step in found.steps if isinstance(step, Launch))
    if any(given.kind == "alarm" for step in launches for given in step.arguments):
        raise TypeError("its alarm must reach the session")
    spans = tuple(tuple(Span(n, n, n) for n in x.shape) for x in inputs)
    node = Node(operator, tuple(x.dtype for x in inputs), spans, (), ())
    types, shapes = [x.dtype for x in outputs], [x.shape for x in outputs]
    target = Target(device.architecture, False, [Case(found, program)])
    described = Described(node, types, [*shapes], [], [Case(Description((), 0, ()))], [target])
    return found, encode(described, lambda program, architecture: (code, b""))


class Hosted:
    """One operator and program, for tensors of given ranks and types, in one CUDA context."""

    def __init__(
        self, library: str, operator: Operator, program: Program, device: Device, code: bytes
    ) -> None:
        self._library, self._name = checked(library), operator.name()
        self._serialised = functools.partial(serialised, operator, program, device, code)
        self._cases = deque[tuple[Description, NativeKernel]]()
        self._is_open, self._lock = True, threading.Lock()

    def launcher_for(
        self, inputs: Tensors, outputs: Tensors
    ) -> Callable[[Sequence[int], int], None] | None:
        """Return a function of all the addresses and the stream, unless only Python will do."""
        if (kernel := self._kernel_for(inputs, outputs)) is None:
            return None
        enqueue = kernel.shaped([*inputs, *outputs])

        def in_turn(addresses: Sequence[int], stream: int) -> None:
            with self._lock:  # All sessions share the kernel.
                enqueue(addresses, stream)

        return in_turn

    def _kernel_for(self, inputs: Tensors, outputs: Tensors) -> NativeKernel | None:
        numbers = numbers_at(inputs, outputs)
        for description, kernel in tuple(self._cases):
            if description.holds(numbers):
                return kernel
        if not self._is_open or len(self._cases) >= _MOST_CASES:
            return None
        try:
            description, data = self._serialised(inputs, outputs)
            kernel = NativeKernel(self._library, data)
            kernel.load()
        except Exception as why:  # If the fault is the launcher's own, its call will raise it.
            log.info("%s is launched from Python, as %s", self._name, why)
            self._is_open = False
            return None
        self._cases.appendleft((description, kernel))
        return kernel
