"""Arguments and options that several commands share."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)
DATA_HELP = (
    "DATA is an .npz file (one sample, keyed by input name), an .npy file (for a model with one "
    "input), a folder or glob of those, or file.py[:function] yielding dicts."
)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
verbose = click.option("-v", "--verbose", is_flag=True, help="Show TensorRT's whole log.")


def data_argument(*, required: bool = True) -> Callable[[F], F]:
    return click.argument("data", nargs=-1, required=required, type=click.Path(readable=False))


def plugin_library(option: Callable[..., Any]) -> Callable[[F], F]:
    decorator: Callable[[F], F] = option(
        "--plugin-library",
        "plugin_libraries",
        multiple=True,
        metavar="FILE",
        help="Load your own TensorRT plugins. Repeatable.",
    )
    return decorator


def session_options(command: F) -> F:
    command = plugin_library(click.option)(command)
    command = click.option(
        "--specialization",
        type=click.Choice(["eager", "none"]),
        help="Whether TensorRT-RTX compiles kernels for each new shape.  [default: eager]",
    )(command)
    return click.option("--device", type=click.IntRange(0), metavar="N", help="The GPU to use.")(
        command
    )


class Size(click.ParamType[int]):
    """Bytes, from `512M` or `2GiB`. A bare number is in MiB, as in trtexec."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])(?:i?b)?|(b))?", str(value).lower())
        if not match:
            self.fail(f"'{value}' is not a size such as 512MiB or 2GiB", param, ctx)
        return int(float(match[1]) * 1024 ** "bkmg".index(match[2] or match[3] or "m"))


class Sectioned(click.Command):
    """Lists its options under the headings that `section` gives them."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                title = param.section if isinstance(param, _SectionOption) else "Options"
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


class _SectionOption(click.Option):
    def __init__(self, *names: Any, section: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.section = section


def section(title: str) -> Callable[..., Callable[[F], F]]:
    """Like `click.option`, for the options under one heading."""
    return lambda *names, **settings: click.option(
        *names, cls=_SectionOption, section=title, **settings
    )
