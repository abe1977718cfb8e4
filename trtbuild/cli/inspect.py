from __future__ import annotations

from collections import Counter
from pathlib import Path

import click

from trtbuild.cli import common


@click.command("inspect")
@click.argument("file", type=common.PATH)
@click.option("--all", "everything", is_flag=True, help="List every tensor or node.")
@click.option(
    "--flags",
    type=click.Choice(["trtexec", "polygraphy"]),
    help="Print the profiles as that tool's flags.",
)
@click.option("--model", type=common.PATH, help="For --flags, if the range file has no statistics.")
@click.option("--html", type=common.PATH, help="Also write one self-contained page.")
@click.option(
    "--verification", type=common.PATH, help="For the page: the output of `verify --json`."
)
@click.option("--benchmark", type=common.PATH, help="For the page: the output of `bench --json`.")
@common.as_json
def command(
    file: Path,
    everything: bool,
    as_json: bool,
    flags: str | None,
    model: Path | None,
    html: Path | None,
    **results: Path | None,
) -> None:
    """Describe a model, a range file or an engine. Needs no GPU."""
    from trtbuild import serial
    from trtbuild.artifact.storage import ENGINE_SUFFIXES
    from trtbuild.errors import InputError

    if any(results.values()) and not html:
        raise InputError("--verification and --benchmark are for the page", hint="add --html FILE")
    if html:
        common.check_reports([html], file, model, *results.values())
    suffix = file.suffix.lower()
    if suffix == ".onnx":
        record, text = _model(file)
    elif suffix in ENGINE_SUFFIXES:
        record, text = _engine(file, everything)
    elif suffix in (".pbtxt", ".txt", ".prototxt", ".textproto"):
        record, text = _ranges(file, everything)
    else:
        raise InputError(
            f"cannot tell what {file} is",
            hint=f"give an .onnx or .pbtxt file, or an engine ({', '.join(ENGINE_SUFFIXES)})",
        )
    if html:
        from trtbuild.project.page import write_page

        write_page(html, file, record, **results)
    if flags:
        from trtbuild.project.flags import flags_for

        return click.echo(flags_for(flags, file, record, model))
    return click.echo(serial.dumps(record).rstrip() if as_json else f"{file}: {text}")


def _model(path: Path) -> tuple[object, str]:
    from trtbuild.cli.summaries import count, mebibytes, table
    from trtbuild.model.dependence import analyse
    from trtbuild.model.load import load_model
    from trtbuild.model.save import weight_bytes
    from trtbuild.model.structure import all_nodes, op

    model = load_model(path)
    dependence = analyse(model.ir.graph)
    operators = Counter(map(op, all_nodes(model.ir.graph)))
    record = {
        "opsets": dict(model.ir.opset_imports),
        "inputs": model.inputs,
        "outputs": model.outputs,
        "shape_inputs": dependence.shape_inputs,
        "shapes_depend_on_data": dependence.on_data,
        "operators": dict(operators.most_common()),
        "weight_bytes": weight_bytes(model.ir),
        "external_data": list(model.data_files),
    }
    rows: list[tuple[str, object]] = [("input", spec) for spec in model.inputs]
    rows += [("output", spec) for spec in model.outputs]
    rows += [("shape tensor", name) for name in dependence.shape_inputs]
    rows += [("external data", name) for name in model.data_files]
    rows.append(("operators", ", ".join(f"{n} {name}" for name, n in operators.most_common())))
    heading = (
        f"opset {model.ir.opset_imports.get('')}, {count(operators.total(), 'node')}, "
        f"{mebibytes(weight_bytes(model.ir))} of weights"
    )
    heading += "; some shapes depend on the data" if dependence.on_data else ""
    return record, f"{heading}\n{table(rows, '  ')}"


def _engine(path: Path, everything: bool) -> tuple[object, str]:
    from trtbuild.artifact.storage import read_engine
    from trtbuild.cli.summaries import manifest_summary

    manifest, _ = read_engine(path)
    return manifest, manifest_summary(manifest, everything=everything)


def _ranges(path: Path, everything: bool) -> tuple[object, str]:
    from trtbuild.cli.summaries import collection_summary
    from trtbuild.shapes.statistics import Collection

    collection = Collection.read(path)
    return collection, collection_summary(collection, everything=everything)
