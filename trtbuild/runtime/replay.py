"""One call, repeated in its three phases, so that each can be timed by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from trtbuild.gpu.driver import Stream
from trtbuild.runtime.steps import Call
from trtbuild.runtime.tensors import Tensors


class Replay:
    """It is valid until the session's next call, and needs the session's context to be current."""

    def __init__(
        self,
        call: Call,
        run: Callable[[Call], object],
        tensors: Tensors,
        results: Iterable[str],
        *,
        waits: bool,
    ) -> None:
        """Take a call whose inputs are in place, and which has not run yet."""
        self.stream = tensors.memory.stream
        self.waits = waits
        """Whether `compute` waits for the GPU part of the way through."""
        self._call, self._run, self._memory = call, run, tensors.memory
        self._sent = {n: x.nbytes for n, x in call.contents.items() if tensors.is_uploaded(n)}
        for _ in range(3):  # Memory grows in the first, and the graph is captured by the third.
            done = self.compute()
        self._results = {n: tensors.view(n, done) for n in results if n not in done.contents}
        self._memory.fetch(self._results)

    def upload(self, stream: Stream) -> None:
        """Copy the inputs from pinned memory."""
        for name, size in self._sent.items():
            self._memory.upload(name, size, stream)

    def compute(self) -> Call:
        first = self._call
        self._run(call := replace(first, shapes=dict(first.shapes), contents=dict(first.contents)))
        return call

    def download(self, stream: Stream) -> None:
        """Copy the outputs to pinned memory."""
        self._memory.download(self._results, stream)

    def whole(self, *, copies: bool) -> None:
        """Queue all three on the session's stream, or without `copies` only the second."""
        if copies:
            self.upload(self.stream)
        self.compute()
        if copies:
            self.download(self.stream)
