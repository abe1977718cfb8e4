"""The process that builds an engine for the calls that a session has collected."""

from __future__ import annotations

import logging
import os
import pickle
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from trtbuild import interrupts
from trtbuild.api.build import build
from trtbuild.artifact.storage import read_engine
from trtbuild.errors import InputError, TrtbuildError
from trtbuild.files import locked
from trtbuild.options.build import BuildOptions
from trtbuild.project.recording.recorded import Recorded
from trtbuild.shapes.merging import cover


def main() -> None:
    logging.disable(logging.WARNING)
    os.nice(10)  # The application is answering calls meanwhile.
    try:
        with interrupts.handled():
            _build(*pickle.load(sys.stdin.buffer))
    except KeyboardInterrupt:
        sys.exit("it was interrupted")
    except TrtbuildError as error:
        sys.exit(str(error))


def _build(folder: str, engine: Path, options: BuildOptions, tolerance: float | None) -> None:
    recorded = Recorded(Path(folder))
    with locked(engine), tempfile.TemporaryDirectory(prefix="trtbuild-") as own:
        with suppress(InputError):  # Another process may have built it meanwhile.
            if cover(read_engine(engine)[0].profiles, recorded.calls().counts):
                return
        with recorded.held() as calls, ExitStack() as stack:
            # Open files outlast the thinning, so no call need wait while they are copied.
            files = [stack.enter_context(path.open("rb")) for path in calls.samples]
            opened = stack.pop_all()
        data = [Path(own, f"{number}.npz") for number in range(len(files))]
        with opened:
            for file, path in zip(files, data, strict=True):
                with path.open("wb") as copy:
                    shutil.copyfileobj(file, copy)
        (others := Path(own, "others.jsonl")).write_bytes(calls.log())
        told = tolerance if options.verify or not options.no_check else None
        build(recorded.model(), engine, options, data=[*data, others], tolerance=told)
