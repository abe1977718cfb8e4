"""The files that a command reads, so that none of its outputs can overwrite one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from trtbuild.calibration.data import Data, data_files, paths_of
from trtbuild.errors import TrtbuildError
from trtbuild.files import PathLike, mapped_bytes
from trtbuild.model.outline import EXTERNAL_KEY


def files_read(*paths: PathLike | None, data: Sequence[Data | None] = ()) -> Iterator[PathLike]:
    """Yield each path with its sidecars and its external data, and then the files in `data`.

    What cannot be read is passed over, as reading it will say why.
    """
    for path in map(Path, filter(None, paths)):
        yield from (path, f"{path}.json", f"{path}.calib")
        if path.suffix.lower() == ".onnx":
            with suppress(OSError, ValueError, TrtbuildError):
                yield from _external_data(path)
    for text in (text for source in data if source is not None for text in paths_of(source)):
        yield text
        with suppress(TrtbuildError):
            yield from data_files(text)


def _external_data(model: Path) -> list[Path]:
    if mapped_bytes(model).find(EXTERNAL_KEY) < 0:
        return []
    from trtbuild.model.load import load_model

    return list(load_model(model).data_files.values())
