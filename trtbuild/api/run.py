"""Run an engine over samples, into a folder."""

from __future__ import annotations

import functools
import logging
import re
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from trtbuild import interrupts, ownership
from trtbuild.api.inputs import files_read
from trtbuild.calibration.data import Data
from trtbuild.files import check_writable, os_error
from trtbuild.progress import Progress, silent
from trtbuild.runtime.edges import samples_for
from trtbuild.runtime.session import Session, run_sample
from trtbuild.shapes.feeds import Feed

log = logging.getLogger(__name__)

_RESULT = re.compile(r"\d{6,}\.npz")


def run_to_folder(session: Session, data: Data, folder: Path, progress: Progress = silent) -> int:
    """Write 000000.npz and so on, replacing an earlier run's only once every sample has run."""
    check_folder(folder, data)
    samples = samples_for(session, data)
    is_ours = functools.partial(ownership.is_result, outputs=[s.name for s in session.outputs])
    for number in range(samples.total or 0):
        ownership.require_ours(folder / _name(number), is_ours)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".run-", dir=folder) as staged_files:
            names = []
            for number, sample in enumerate(samples):
                names.append(_name(number))
                ownership.require_ours(folder / names[-1], is_ours)
                _save(Path(staged_files, names[-1]), run_sample(session, sample))
                progress("Running", number + 1, samples.total)
            with interrupts.held():
                for name in names:
                    Path(staged_files, name).replace(folder / name)
                _remove_stale(folder, names)
    except OSError as error:
        raise os_error(f"write to {folder}", error) from error
    return len(names)


def check_folder(folder: Path, data: Data) -> None:
    check_writable(folder / _name(0))
    ownership.refuse_inputs([folder, *_results_in(folder)], files_read(data=[data]))


def _name(number: int) -> str:
    return f"{number:06}.npz"


def _results_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.npz") if _RESULT.fullmatch(path.name))


def _remove_stale(folder: Path, fresh: list[str]) -> None:
    others = set(_results_in(folder)).difference(folder / name for name in fresh)
    for path in (stale := [*filter(ownership.is_result, others)]):
        path.unlink()
    if left := others.difference(stale):
        log.warning(
            "left %d that `run` is not known to have written, such as %s", len(left), min(left)
        )


def _save(path: Path, arrays: Feed) -> None:
    """Write an .npz, which `numpy.savez` cannot do for an output named `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = ownership.result_mark(path)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # The format cannot name BF16, and FP32 holds it exactly.
                upcast = array.astype(np.float32) if array.dtype.kind == "V" else array
                np.save(member, upcast.astype(str) if upcast.dtype.kind == "O" else upcast)
