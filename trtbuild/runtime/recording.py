"""Keep the shapes that a session meets in a range file, which several processes may share."""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections import Counter
from pathlib import Path

from trtbuild import ownership
from trtbuild.artifact.edges import Edges
from trtbuild.errors import TrtbuildError
from trtbuild.files import locked
from trtbuild.shapes.merging import merge, of_inputs
from trtbuild.shapes.ranges import Point
from trtbuild.shapes.statistics import Collection

log = logging.getLogger(__name__)
SECONDS = 60.0


class Recorder:
    """A recorder of shapes, which saves from its own thread, on closing, and at exit."""

    def __init__(self, path: Path, model_digest: str, edges: Edges | None = None) -> None:
        self._edges = edges
        ownership.check_outputs([(path, ownership.RANGES)])
        if path.exists():
            Collection.read(path).check_model(model_digest, path)
        self._counts, self._lock, done = Counter[Point](), threading.Lock(), threading.Event()
        save = functools.partial(_save, path.absolute(), model_digest, self._counts, self._lock)
        thread = threading.Thread(target=_keep_saving, args=(save, done), daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _finish, thread, done, save)

    def add(self, point: Point) -> None:
        point = self._edges.point(point, in_model=True) if self._edges else point
        with self._lock:
            self._counts[point] += 1


def _keep_saving(save: functools.partial[None], done: threading.Event) -> None:
    while not done.wait(SECONDS):
        save()


def _finish(thread: threading.Thread, done: threading.Event, save: functools.partial[None]) -> None:
    done.set()
    thread.join()
    save()


def _save(path: Path, digest: str, counts: Counter[Point], lock: threading.Lock) -> None:
    with lock:
        fresh = counts.copy()
    if not fresh:
        return
    try:
        with locked(path):
            earlier = [Collection.read(path)] if path.exists() else []
            merge([*earlier, of_inputs(fresh, digest)]).write(path)
    except TrtbuildError as error:  # The calls matter more, and the next try may succeed.
        return log.warning("shapes are not recorded: %s", error.message)
    with lock:
        counts -= fresh
    return None
