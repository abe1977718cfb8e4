"""A session that rebuilds its engine when a call is outside it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from trtbuild.api.rebuild import grow, grow_inside, source_model
from trtbuild.artifact.manifest import Manifest
from trtbuild.files import PathLike
from trtbuild.gpu.arrays import DeviceArray
from trtbuild.runtime.admission import OutOfRangeError
from trtbuild.runtime.gpu_session import GpuSession
from trtbuild.runtime.session import Session
from trtbuild.shapes.feeds import Feed

T = TypeVar("T")


class GrowingSession(Session):
    """A `GpuSession` that is replaced when a call is outside its profiles."""

    manifest: Manifest

    def __init__(
        self,
        path: Path,
        first: GpuSession,
        start: Callable[[Path], GpuSession],
        max_growth: float,
        plugin_libraries: Sequence[PathLike],
    ) -> None:
        source_model(path, first.manifest)  # Better to refuse now than in the middle of traffic.
        self._path, self._start = path.absolute(), start
        self._max_growth, self._libraries = max_growth, plugin_libraries
        self._lock = threading.Lock()
        self.stream, self.context, self.gpu = first.stream, first.context, first.gpu
        self.inputs, self.outputs, self.precision = first.inputs, first.outputs, first.precision
        self.detections, self.appended_nms = first.detections, first.appended_nms
        self._current, self.manifest, self.shape_inputs = first, first.manifest, first.shape_inputs
        self.rebuilds, first.records_refusals = 0, False  # Such a call is made again.

    def run(self, inputs: object) -> Feed:
        return self._call(lambda session: session.run(inputs))

    def run_device(
        self, inputs: object, *, trim: bool = True, copy: bool = True
    ) -> dict[str, DeviceArray]:
        return self._call(lambda session: session.run_device(inputs, trim=trim, copy=copy))

    def synchronize(self) -> None:
        self._current.synchronize()

    def _call(self, call: Callable[[GpuSession], T]) -> T:
        while True:
            session = self._current
            try:
                return call(session)
            except OutOfRangeError as error:
                if error.point:
                    rebuild = functools.partial(grow, self._path, error.point)
                elif session.manifest.learnt and (error.factor or 0) > 1:
                    rebuild = functools.partial(grow_inside, self._path, session.manifest, error)
                else:
                    raise
            with self._lock:
                if self._current is session:
                    self._grow(rebuild)

    def _step(
        self, inputs: Mapping[str, object], fed: Mapping[str, str], state: dict[str, Any]
    ) -> Feed:
        return self._call(lambda session: session._step(inputs, fed, state))

    def _grow(self, rebuild: Callable[..., bool]) -> None:
        loaded: list[GpuSession] = []
        with self.context:
            self.rebuilds += rebuild(
                max_growth=self._max_growth,
                device=self.gpu.index,
                plugin_libraries=self._libraries,
                accept=lambda path: loaded.append(self._start(path)),
            )
        # The old one is freed as the last call to it ends.
        loaded[0].recorder = self._current.recorder
        loaded[0].records_refusals = False
        self._current, self.manifest = loaded[0], loaded[0].manifest

    def close(self) -> None:
        with self._lock:
            self._current.close()
