"""Record a program, and write the range files and the trtbuild.toml for its models."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trtbuild.calibration.data import paths_of
from trtbuild.calibration.tap.ledger import CALLS, SAMPLES
from trtbuild.errors import TrtbuildError
from trtbuild.files import check_writable, joint_digest, locked, os_error, read_text, write_bytes
from trtbuild.model.outline import outline
from trtbuild.project.config import NAME, Entry, parse_project
from trtbuild.project.recording.environment import tapped
from trtbuild.project.recording.program import run_program
from trtbuild.project.recording.recorded import Calls, Recorded
from trtbuild.shapes.merging import of_inputs

log = logging.getLogger(__name__)

RANGES, OTHER_CALLS = "shape_range_info.pbtxt", "other_calls.jsonl"
_START = """\
# `trtbuild sync` builds these. Edit them freely: `trtbuild record` only adds tables.

[defaults]
precision = "fp32"  # fp16 is much faster, and `sync` checks its answers.
tf32 = false  # As on the CPU.
headroom = "25%"
"""


@dataclass(frozen=True)
class Seen:
    """What a folder holds of one model, from this recording and earlier ones."""

    name: str
    calls: int
    shapes: int
    samples: int


class Recording:
    def __init__(self, folder: Path) -> None:
        """Refuse a folder that could not take the results, before the program is run for them."""
        self._folder, self.config = folder, folder / NAME
        check_writable(self.config)
        self._entries(self._text() + _table("trtbuild-record", {"model": "-", "output": "-.trtb"}))
        self.left_out = 0
        self._before = {each: each.calls().counts.total() for each in Recorded.under(folder)}

    def run(self, command: Sequence[str], samples: int, size: int) -> int:
        """Return the program's exit status, or minus the signal that ended it."""
        environment = tapped(self._folder, samples, size)
        self._folder.mkdir(parents=True, exist_ok=True)
        return run_program(command, environment)

    def finish(self) -> list[Seen]:
        """Write the files of each model that ran, going on past one that cannot be used."""
        seen: list[Seen] = []
        for each in Recorded.under(self._folder):
            try:
                with locked(self.config):
                    seen += filter(None, [self._finish(each)])
            except (TrtbuildError, OSError) as error:
                known = os_error("use it", error) if isinstance(error, OSError) else error
                self.left_out += 1
                log.warning("%s is left out: %s", each.name, known)
        return seen

    def _text(self) -> str:
        return read_text(self.config) if self.config.exists() else _START

    def _entries(self, text: str) -> list[Entry]:
        return parse_project(text, self.config).entries

    def _finish(self, recorded: Recorded) -> Seen | None:
        calls, text = recorded.calls(), self._text()
        entries = self._entries(text)
        own = next((entry for entry in entries if _is_from(entry, recorded.folder)), None)
        is_new = calls.counts.total() != self._before.get(recorded, 0)
        is_written = _is_written(recorded)
        if not calls.counts:
            recorded.copy.unlink(missing_ok=True)
        if not calls.counts or (is_written and not is_new):
            return None
        model = recorded.model()
        digest = joint_digest(list(outline(model)[0].values()))
        write_bytes(recorded.folder / OTHER_CALLS, calls.log())
        name = own.table if own else self._free_name(recorded, entries)
        if not own:
            text += _table(name, self._keys(name, model, recorded, calls))
            self._entries(text)
            write_bytes(self.config.resolve(), text.encode())
        of_inputs(calls.counts, digest).write(recorded.folder / RANGES)
        if model != recorded.copy and all(entry.model != recorded.copy for entry in entries):
            recorded.copy.unlink(missing_ok=True)
        return Seen(name, calls.counts.total(), len(calls.counts), len(calls.samples))

    def _free_name(self, recorded: Recorded, entries: Sequence[Entry]) -> str:
        output = self._folder / f"{recorded.name}.trtb"
        is_taken = any(recorded.name in (e.table, e.name) or e.output == output for e in entries)
        return recorded.folder.name if is_taken or output.exists() else recorded.name

    def _keys(self, name: str, model: Path, recorded: Recorded, calls: Calls) -> dict[str, object]:
        own = recorded.folder.name
        if model == recorded.copy:
            model = Path(own, model.name)
        elif model.is_relative_to(Path.cwd()) and self._folder.resolve().is_relative_to(Path.cwd()):
            model = Path(os.path.relpath(model, self._folder.resolve()))
        keys: dict[str, object] = {"model": str(model), "output": f"{name}.trtb"}
        if not calls.samples:
            return keys | {"ranges": f"{own}/{RANGES}"}
        # The range file has only the inputs. Samples also give magnitudes, inner sizes and a check.
        return keys | {"data": [f"{own}/{SAMPLES}", f"{own}/{OTHER_CALLS}"]}


def _is_written(recorded: Recorded) -> bool:
    """Return whether its range file is there, and no older than its last call."""
    ranges, calls = recorded.folder / RANGES, recorded.folder / CALLS
    return ranges.exists() and ranges.stat().st_mtime_ns >= calls.stat().st_mtime_ns


def _is_from(entry: Entry, folder: Path) -> bool:
    options = entry.options
    paths = [options.ranges, *paths_of(options.data or ()), *paths_of(options.verify_data or ())]
    return any(folder.name in Path(path).parts for path in paths if path)


def _table(name: str, keys: dict[str, object]) -> str:
    """Return an engine's table. JSON's strings are TOML's too, but for the character DEL."""
    rows = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items())
    return f"\n[engines.{name}]\n" + "".join(rows).replace("\x7f", "\\u007f")
