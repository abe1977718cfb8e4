"""Progress and messages on stderr: a bar in a terminal, and plain lines elsewhere."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import click

from trtbuild.errors import printable
from trtbuild.progress import Progress

_PLAIN_INTERVAL = 5.0
"""Seconds between lines when there is no terminal."""


class _Handler(logging.Handler):
    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        engine = (record.threadName or "").partition("sync ")[2]
        text = prefix + (engine and f"{engine}: ") + record.getMessage()
        self._write("\n".join(map(printable, text.split("\n"))))


def say(text: str) -> None:
    click.echo(text, err=True)


@contextmanager
def reporting(verbose: bool = False) -> Iterator[Progress]:
    with ExitStack() as stack:
        progress, write = _bar(stack) if sys.stderr.isatty() else (_plain(), say)
        logger, handler = logging.getLogger("trtbuild"), _Handler(write)
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        yield progress


def _plain() -> Progress:
    last = time.monotonic()

    def progress(phase: str, done: int, total: int | None) -> None:
        nonlocal last
        if time.monotonic() - last > _PLAIN_INTERVAL:
            last = time.monotonic()
            say(phase + (f": {done}/{total}" if total else f": {done}" if done else ""))

    return progress


def _bar(stack: ExitStack) -> tuple[Progress, Callable[[str], None]]:
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    bar = bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[count]}"),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    stack.enter_context(bar)
    current: tuple[str, bars.TaskID] | None = None

    def progress(phase: str, done: int, total: int | None) -> None:
        nonlocal current
        if current is None or current[0] != phase:
            if current:
                bar.remove_task(current[1])
            current = phase, bar.add_task(phase, total=total, count="")
        count = f"{done}/{total}" if total else str(done or "")
        bar.update(current[1], completed=done, count=count)

    return progress, console.print
