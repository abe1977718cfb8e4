"""Run a program as if nothing stood between it and its caller."""

from __future__ import annotations

import os
import queue
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from trtbuild.errors import InputError

_PASSED_ON = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2,
    signal.SIGALRM, signal.SIGWINCH,
)  # fmt: skip
_WITNESS = """
import os, signal
while asked := os.read(0, 1):
    os.write(1, b"1" if signal.sigtimedwait(asked, 0.05) else b"0")
"""
"""A terminal or `killpg` signals the whole process group, so the program has that signal already,
and a second Ctrl-C would cut its cleaning up short. Only another member can tell that it was so."""


def run_program(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Return its exit status, or minus the signal that ended it."""
    events: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in _PASSED_ON if is_main and signal.getsignal(n) != signal.SIG_IGN]
    with ExitStack() as stack:
        for number in numbers:
            earlier = signal.signal(number, lambda arrived, frame: events.put(arrived))
            stack.callback(signal.signal, number, earlier)
        try:
            program = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise InputError(
                f"cannot run {command[0]}: {error.strerror}",
                hint="give the whole command, as in `trtbuild record -o DIR -- python app.py`",
            ) from error
        threading.Thread(target=_wait, args=(program, events), daemon=True).start()
        witness = stack.enter_context(_start_witness())
        while (event := events.get()) is not None:
            if not (_has_seen(witness, event) and _is_in_our_group(program)):
                program.send_signal(event)
    return program.returncode


def _wait(program: subprocess.Popen[bytes], events: queue.SimpleQueue[int | None]) -> None:
    program.wait()
    events.put(None)


def _start_witness() -> subprocess.Popen[bytes]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # It inherits this.
    try:
        command, pipe = [sys.executable, "-I", "-S", "-c", _WITNESS], subprocess.PIPE
        return subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _has_seen(witness: subprocess.Popen[bytes], number: int) -> bool:
    assert witness.stdin and witness.stdout
    with suppress(BrokenPipeError):
        witness.stdin.write(bytes([number]))
    return witness.stdout.read(1) == b"1"


def _is_in_our_group(program: subprocess.Popen[bytes]) -> bool:
    with suppress(ProcessLookupError):
        return os.getpgid(program.pid) == os.getpgrp()
    return True


def die_of(number: int) -> None:
    """End this process by the signal that ended the program, without a second core file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # SIGKILL has no handler.
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
