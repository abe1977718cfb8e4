"""Collect the calls that no engine took, and build an engine for them in another process."""

from __future__ import annotations

import atexit
import logging
import os
import pickle
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtbuild.artifact import backends
from trtbuild.artifact.bundle import SUFFIX
from trtbuild.artifact.fingerprint import digest_of, of_estimates
from trtbuild.calibration import tap
from trtbuild.calibration.tap.session import Settings, Tap
from trtbuild.errors import TrtbuildError
from trtbuild.files import cache_folder
from trtbuild.gpu.devices import find_gpu
from trtbuild.options.build import BuildOptions, is_estimable
from trtbuild.options.builder import targets
from trtbuild.project.recording import RECORDED_BYTES, RECORDED_SAMPLES
from trtbuild.project.recording.environment import own_python, shape_inputs
from trtbuild.version import __version__

log = logging.getLogger(__name__)

COLLECTING_SECONDS = 10.0
"""How long calls are collected before the first build. It doubles with each build."""
_OF_THE_SHAPES = (
    "ranges", "data", "min_shapes", "opt_shapes", "max_shapes", "batch", "profiles", "verify_data",
    "save_onnx", "dump_passes", "tolerance",
)  # fmt: skip


class Background:
    def __init__(
        self, digest: str, like: BuildOptions, on_built: Callable[[Path], object], label: str
    ) -> None:
        """Prepare to build a model with the options `like`, but for the shapes that are noted."""
        defaults: Any = {name: getattr(BuildOptions, name) for name in _OF_THE_SHAPES}
        self._options = replace(like, **defaults, headroom=like.headroom_share() or 0.25)
        self._tolerance = like.tolerance
        backend = backends.choose(like.backend, gpu := find_gpu(like.device))
        made_by = [__version__, backend, targets(backend, like, gpu), self._options.recorded()]
        made_by += of_estimates(is_estimable(like, gpu)).values()
        self._folder = cache_folder("sessions", digest[:32]).absolute()
        self.engine = self._folder / f"{digest_of([made_by, like.tolerance])[:32]}{SUFFIX}"
        self._on_built, self._label = on_built, label
        self._tap: Tap | None = None
        self._seconds, self._has_failed = COLLECTING_SECONDS, False
        self._begin()

    def _begin(self) -> None:
        self._lock, self._hurry, self._pid = threading.Lock(), threading.Event(), os.getpid()
        self._thread: threading.Thread | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_due = self._is_closed = False

    def note(self, source: Path | bytes, inputs: Sequence[Any], feed: Mapping[str, Any]) -> None:
        """Note a call, and see that a build follows."""
        if self._pid != os.getpid():  # A forked child has neither the thread nor the builder.
            self._begin()
        with self._lock:
            if self._has_failed or self._is_closed:
                return
            if self._tap is None:
                with suppress(OSError):  # The tap says why it cannot write.
                    self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                limits = RECORDED_SAMPLES, RECORDED_BYTES
                settings = Settings(str(self._folder), *limits, shape_inputs, log.warning)
                self._tap = Tap(settings, source, inputs)
        self._tap.note(feed)
        with self._lock:
            self._is_due = True
            if self._thread is None and self._tap.folder:
                self._thread = threading.Thread(target=self._work, name="trtbuild", daemon=True)
                atexit.register(self.close)
                self._thread.start()

    def wait(self, timeout: float | None) -> bool:
        """Build now for what is noted. Return whether that ended in time."""
        if (thread := self._thread) and self._pid == os.getpid():
            self._hurry.set()
            thread.join(timeout)
            return not thread.is_alive()
        return True

    def close(self) -> None:
        """Stop a build, which then cleans up after itself."""
        if self._pid == os.getpid():
            with self._lock:
                self._is_closed = True
                if self._process:
                    self._process.terminate()
            self.wait(None)

    def _work(self) -> None:
        while True:
            self._hurry.wait(self._seconds)
            self._seconds = min(2 * self._seconds, threading.TIMEOUT_MAX)
            try:
                self._build()
            except (TrtbuildError, OSError) as error:
                self._has_failed = True
                log.warning("%s: no further engine is built: %s", self._label, error)
            with self._lock:
                if self._has_failed or self._is_closed or not self._is_due:
                    self._thread = None
                    self._hurry.clear()
                    return atexit.unregister(self.close)

    def _build(self) -> None:
        assert self._tap is not None
        request = self._tap.folder, self.engine, self._options, self._tolerance
        environment = {name: text for name, text in os.environ.items() if name != tap.VARIABLE}
        command, pipe = own_python(f"{__package__}.worker:main"), subprocess.PIPE
        with self._lock:
            if self._is_closed:
                return
            self._is_due = False
            process = self._process = subprocess.Popen(
                command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe, env=environment
            )
        said = process.communicate(pickle.dumps(request))[1].decode(errors="replace")
        self._process = None
        if process.returncode and not self._is_closed:
            why = said.strip()[-2000:] or f"the builder ended with status {process.returncode}"
            raise TrtbuildError("the build failed", why, hint=f"its calls are in {self._folder}")
        if not self._is_closed:
            self._on_built(self.engine)
