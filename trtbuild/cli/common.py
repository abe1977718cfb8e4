"""Arguments and options that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from trtbuild.calibration.sources import Data
    from trtbuild.project.reports import Outcome

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)
DATA_HELP = (
    "DATA is an .npz file (one sample, keyed by input name), an .npy file or a picture (for a "
    "model with one input), a test_data_set folder, a .csv or .jsonl shape log, a folder or glob "
    "of those, or file.py[:function] yielding dicts."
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
        from trtbuild.shapes.syntax import parse_size

        try:
            return parse_size(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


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


def _numbers(context: click.Context, param: click.Parameter, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise click.BadParameter("give numbers with commas, as in 0.485,0.456,0.406") from None


def image_options(command: F) -> F:
    option = section("Pictures (a float input gets pixels from 0 to 1)")
    numbers = {"callback": _numbers, "metavar": "R,G,B"}
    for decorator in (
        option("--images-per-sample", type=click.IntRange(1), metavar="N", help="The batch size."),
        option("--bgr", is_flag=True, help="Put blue first."),
        option("--std", default="1", help="Then divide by this.", **numbers),
        option("--mean", default="0", help="Subtract this.", **numbers),
        option(
            "--pad-to-multiple", type=click.IntRange(1), default=1, metavar="N", help="With zeros."
        ),
        option("--resize", metavar="SIZE", help="HxW, N for the shorter side, or max:N."),
    ):
        command = decorator(command)
    return command


def samples(data: Sequence[str], options: dict[str, Any]) -> Data:
    """Takes the options for pictures out of `options`."""
    from trtbuild.calibration.image_options import ImageOptions
    from trtbuild.calibration.sources import with_image_options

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
    """Takes --junit and --markdown out of `options`, and refuses at once to overwrite an input."""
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
