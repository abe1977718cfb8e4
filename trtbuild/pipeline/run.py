"""Run an engine over samples, into a folder."""

from __future__ import annotations

import re
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from trtbuild.calibration.sample import Sample
from trtbuild.calibration.sources import Data, Samples
from trtbuild.errors import InputError
from trtbuild.files import check_writable, os_error
from trtbuild.progress import Progress, silent
from trtbuild.runtime.session import Session
from trtbuild.shapes.feeds import Feed

_RESULT = re.compile(r"\d{6,}\.npz")


def run_sample(session: Session, sample: Sample) -> Feed:
    try:
        return session.run(sample.feed)
    except InputError as error:
        error.message = f"{sample.source}: {error.message}"
        raise


def run_to_folder(session: Session, data: Data, folder: Path, progress: Progress = silent) -> int:
    """Write 000000.npz and so on, replacing an earlier run's only once every sample has run."""
    samples = Samples(data, session.inputs, session.shape_inputs)
    check_writable(folder / "000000.npz")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".run-", dir=folder) as drafts:
            names = []
            for number, sample in enumerate(samples):
                source = Path(sample.source)
                if _RESULT.fullmatch(source.name) and source.parent.resolve() == folder.resolve():
                    raise InputError(f"the results would replace {source}", hint="change -o")
                names.append(f"{number:06}.npz")
                _save(Path(drafts, names[-1]), run_sample(session, sample))
                progress("Running", number + 1, samples.total)
            for name in names:
                Path(drafts, name).replace(folder / name)
        for stale in {path.name for path in folder.iterdir()}.difference(names):
            if _RESULT.fullmatch(stale):
                (folder / stale).unlink()
    except OSError as error:
        raise os_error(f"write to {folder}", error) from error
    return len(names)


def _save(path: Path, arrays: Feed) -> None:
    """As numpy.savez does, which however cannot take an output named `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # The format cannot name BF16, and FP32 holds it exactly.
                wide = array.astype(np.float32) if array.dtype.kind == "V" else array
                np.save(member, wide.astype(str) if wide.dtype.kind == "O" else wide)
