"""The `trtbuild` command. Each subcommand imports what it needs only when it runs."""

from __future__ import annotations

import atexit
import errno
import gc
import importlib
from typing import Any

import click

from trtbuild import interrupts
from trtbuild.errors import MachineError, TrtbuildError
from trtbuild.files import os_error
from trtbuild.version import __version__

_COMMANDS = (
    "record collect build inspect run verify bench ranges sync cache plugins export trtexec doctor"
)


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        error: TrtbuildError
        gc.set_threshold(100_000)  # Imports and graphs make many objects, and little garbage.
        atexit.register(gc.freeze)
        try:
            with interrupts.handled():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            ctx.exit(130)
        except TrtbuildError as raised:
            error = raised
        except MemoryError:
            error = MachineError("out of memory", hint="use smaller shapes or a larger machine")
        except OSError as raised:
            if raised.errno == errno.EPIPE:
                raise
            error = os_error(f"use {raised.filename or 'a file'}", raised)
        click.echo(f"{click.style('error:', fg='red', bold=True)} {error}", err=True)
        ctx.exit(error.exit_status)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="trtbuild")
def main() -> None:
    """From an ONNX model and real samples to a verified TensorRT engine.

    \b
      trtbuild collect model.onnx samples/
      trtbuild build model.onnx --ranges shape_range_info.pbtxt --precision fp16 -o model.engine

    Exit status: 0 done, 1 a check failed, 2 wrong input, 3 this machine cannot do it.
    """


for _name in _COMMANDS.split():
    main.add_command(importlib.import_module(f"trtbuild.cli.{_name}").command)
