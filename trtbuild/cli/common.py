"""Arguments and options that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from trtbuild import flags
from trtbuild.artifact.backends import Backend
from trtbuild.calibration.data import Data, with_image_options
from trtbuild.calibration.image_options import ImageOptions
from trtbuild.options.builder import BuilderSettings

if TYPE_CHECKING:
    from trtbuild.project.reports import Outcome

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)
DATA_HELP = (
    "DATA is an .npz file (one sample, keyed by input name), an .npy file or a picture (for a "
    "model with one input), a test_data_set folder, a .csv or .jsonl shape log, a folder or glob "
    "of those, or file.py[:function] yielding dicts."
)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
verbose = click.option("-v", "--verbose", is_flag=True, help="Show each pass, and TensorRT's log.")


def data_argument(*, required: bool = True) -> Callable[[F], F]:
    return click.argument("data", nargs=-1, required=required, type=click.Path(readable=False))


def session_options(command: F) -> F:
    command = option(BuilderSettings, "plugin_libraries", section="Options")(command)
    command = click.option(
        "--specialization",
        type=click.Choice(["eager", "none"]),
        help="Whether TensorRT-RTX compiles kernels for each new shape.  [default: eager]",
    )(command)
    return click.option("--device", type=click.IntRange(0), metavar="N", help="The GPU to use.")(
        command
    )


class Size(click.ParamType[int]):
    """A size in bytes, from `512M` or `2GiB`. A bare number is in MiB, as in trtexec."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        from trtbuild.shapes.syntax import parse_size

        try:
            return parse_size(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Sectioned(click.Command):
    """A command that lists its options under their sections' headings."""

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


def option(options: type, name: str, section: str | None = None) -> Callable[[F], F]:
    """Return the click option for one field of a dataclass of options."""
    flag, default = flags.of(options)[name], getattr(options, name)

    def read(context: click.Context, param: click.Parameter, value: Any) -> Any:
        try:
            is_default = context.get_parameter_source(name) is click.core.ParameterSource.DEFAULT
            return default if is_default else flag.read(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from error

    only = flag.only and f" {Backend(flag.only[0], 'only.')}"
    shown: dict[str, Any] = {} if default in (None, ()) else {"default": flag.typed or default}
    return click.option(
        f"--{flag.name}" + f"/--no-{flag.name}" * (default is True),
        name,
        cls=_SectionOption,
        section=section or flag.section,
        type=click.Choice(flag.choices, case_sensitive=False) if flag.choices else flag.kind,
        is_flag=flag.kind is bool,
        multiple=flag.repeats,
        metavar=flag.metavar or ("PATH" if flag.path else "N" if flag.kind is int else None),
        help=flag.help + " Repeatable." * flag.repeats + (only or ""),
        show_default=bool(default),
        callback=read,
        shell_complete=PATH.shell_complete if flag.path else None,
        **shown,
    )


def options_of(kind: type) -> Callable[[F], F]:
    """Give a command every flag of a dataclass of options, those of its bases last."""
    names = [n for base in kind.__mro__ for n in vars(base).get("__annotations__", ())]
    options: list[Any] = [option(kind, name) for name in reversed(names) if name in flags.of(kind)]
    return lambda command: functools.reduce(lambda inner, add: add(inner), options, command)


image_options: Callable[[Any], Any] = options_of(ImageOptions)


def samples(data: Sequence[str], options: dict[str, Any]) -> Data:
    """Return the data with its options for pictures, which are taken out of `options`."""
    given = {name: options.pop(name) for name in vars(ImageOptions())}
    return with_image_options(data, ImageOptions(**given))


def report_options(command: F) -> F:
    command = click.option("--markdown", type=PATH, help="Also write a Markdown summary.")(command)
    return as_json(click.option("--junit", type=PATH, help="Also write JUnit XML.")(command))


def check_reports(paths: Iterable[Path | None], *inputs: Any, data: Sequence[str] = ()) -> None:
    from trtbuild import ownership
    from trtbuild.api.inputs import files_read

    reports = [(path, ownership.REPORT) for path in paths]
    ownership.check_outputs(reports, files_read(*inputs, data=[data]))


def reporter(
    title: str, options: dict[str, Any], *inputs: Any, data: Sequence[str] = ()
) -> Callable[[Sequence[Outcome]], None]:
    """Return a writer for --junit and --markdown, which are checked and taken from `options`."""
    from trtbuild.files import write_bytes
    from trtbuild.project import reports

    forms = {reports.junit: options.pop("junit"), reports.markdown: options.pop("markdown")}
    if any(forms.values()):
        check_reports(forms.values(), *inputs, *options.get("plugin_libraries", ()), data=data)

    def write(outcomes: Sequence[Outcome]) -> None:
        for form, path in forms.items():
            if path:
                write_bytes(path, form(title, outcomes).encode())

    return write


def output(help: str, **details: Any) -> Callable[[F], F]:
    """Return the option `-o`, which is required unless it has a default."""
    required = "default" not in details
    return click.option("-o", "--output", type=PATH, required=required, help=help, **details)
