"""`--dump-passes`: the graph after each pass, with the weights of them all in one file."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from trtbuild import ownership
from trtbuild.compiler.pipeline import Observer
from trtbuild.compiler.unit import Unit
from trtbuild.files import PathLike, os_error, write_bytes
from trtbuild.model.save import WeightFile, skeleton


@contextmanager
def dumping(folder: PathLike | None, unit: Unit) -> Iterator[Observer]:
    """Write the graph as it is now, and yield an observer that writes it after each pass.

    An earlier dump is replaced, even if a pass fails: the graphs before it may show why.
    """
    if folder is None:
        yield lambda done, unit: None
        return
    folder, numbers = Path(folder), itertools.count()

    def write(name: str, model: ir.Model) -> None:
        proto = skeleton(model, place)
        proto.doc_string = ownership.DUMP_MARK
        write_bytes(folder / f"{next(numbers):02}-{name}.onnx", proto.SerializeToString())

    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in ownership.earlier_dump(folder):
            path.unlink()
        with (folder / ownership.DUMP_WEIGHTS).open("xb") as weights:
            weights.write(ownership.DUMP_MARK.encode())
            weights.flush()
            place = WeightFile(weights, ownership.DUMP_WEIGHTS)
            write("normalise", unit.model)
            yield lambda done, unit: write(done.name, unit.model)
    except OSError as error:
        raise os_error(f"write to {folder}", error) from error
