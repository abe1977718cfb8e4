"""Run an engine in a process of its own, which may crash, hang or settle TF32 without harm.

It starts while the engine is built. Requests and replies are pickled, over its own pipes.
"""

from __future__ import annotations

import contextlib
import io
import logging
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtbuild.artifact.backends import RTX, Backend
from trtbuild.backend.children import python_command
from trtbuild.backend.tf32 import write as write_tf32
from trtbuild.errors import TrtbuildError
from trtbuild.shapes.feeds import Feed


class Runner(contextlib.AbstractContextManager["Runner"]):
    def __init__(self, backend: str, device: int, tf32: bool) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if backend == RTX:
            write_tf32(environment, tf32)
        self._arguments = python_command(__name__, backend, str(device)), environment
        self._process: subprocess.Popen[bytes] | None = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        (command, environment), pipe = self._arguments, subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)

    def __exit__(self, *exception: object) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None

    def run(
        self, engine: Path, feeds: Sequence[Feed], seconds: float, **options: Any
    ) -> tuple[list[Feed], str | None]:
        """Return the results of as many feeds as ran, twice each, and why the others did not."""
        process = self._process = self._process or self._start()
        try:
            output, errors = process.communicate(pickle.dumps((engine, feeds, options)), seconds)
            last = errors.decode(errors="replace").strip().splitlines()[-1:]
            why = (
                f"it crashed: {' '.join(last) or process.returncode}"
                if process.returncode
                else None
            )
        except subprocess.TimeoutExpired:
            process.kill()
            (output, _), why = process.communicate(), f"--check-seconds {seconds:g} ran out"
        self._process = None
        replies, stream = [], io.BytesIO(output)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                replies.append(pickle.load(stream))
        return (
            (replies[:-1], replies[-1])
            if replies and isinstance(replies[-1], str)
            else (replies, why)
        )


def main(backend: str, device: str) -> None:
    from trtbuild.gpu.driver import Context
    from trtbuild.runtime.gpu_session import GpuSession

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    logging.disable(logging.WARNING)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        Backend(backend, "").module()
        with Context(int(device)):
            engine, feeds, options = pickle.load(sys.stdin.buffer)
            with GpuSession(engine, device=int(device), **options) as session:
                for feed in feeds:
                    for _ in range(2):  # The second call replays a CUDA graph.
                        pickle.dump(session.run(feed), replies)
                        replies.flush()
    except TrtbuildError as error:
        pickle.dump(" ".join([error.message, *error.details]), replies)
        replies.flush()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
