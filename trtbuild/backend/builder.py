"""TensorRT's builder, kept in a child process because it can abort."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtbuild import serial
from trtbuild.artifact.backends import Backend
from trtbuild.backend.children import python_command
from trtbuild.backend.tf32 import write as write_tf32
from trtbuild.errors import MachineError
from trtbuild.files import os_error
from trtbuild.options.build import BuildOptions
from trtbuild.plugins.native.library import FIELD, NAMESPACE, PLUGIN
from trtbuild.progress import Progress, silent
from trtbuild.shapes.ranges import Ranges

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

log = logging.getLogger(__name__)
_DECOMPOSABLE = "TRT_decomposable"
_FOR_THE_PARSER = ("plugin_version", "plugin_namespace", "tensorrt_plugin_shape_input_indices")


class BuilderError(MachineError):
    """TensorRT failed, crashed or ran out of time on one plan."""

    seconds = 0.0


def _make_native(graph: onnx.GraphProto, descriptions: Mapping[str, bytes]) -> None:
    """Respell our nodes for the library's one creator, which reads no other attribute."""
    for node in graph.node:
        if node.domain == NAMESPACE and node.output[0] in descriptions:
            node.op_type = PLUGIN
            kept = [a for a in node.attribute if a.name in _FOR_THE_PARSER]
            del node.attribute[:]
            node.attribute.extend(kept)
            node.attribute.add(name=FIELD, s=descriptions[node.output[0]], type="STRING")
        for attribute in node.attribute:
            _make_native(attribute.g, descriptions)


class Builder(contextlib.AbstractContextManager["Builder"]):
    """The builder process, which loads TensorRT while the caller prepares the graph."""

    def __init__(
        self,
        backend: Backend,
        options: BuildOptions,
        progress: Progress = silent,
        *,
        traced: bool = False,
    ) -> None:
        """Start the process. With `traced`, plans can show the tensors between their kernels."""
        self._timeout, self._settings = options.builder_timeout, options.settings()
        self.backend = backend
        self._traced = traced
        self._progress = progress
        self._numbers = itertools.count()
        self._warned: set[str] = set()
        self._place: Any = None
        self._has_died = self._is_trying = False
        self._plugins: list[dict[str, Any]] = []
        self.attention: dict[str, bool] = {}
        """For each Softmax or Attention node in a plan so far, whether TensorRT fused it."""
        self._candidates: dict[str, str] = {}
        self.descriptions: dict[str, bytes] = {}
        """For the native plugin library: each node of ours, by the name of its first output."""
        self.meanwhile: list[Callable[[], object]] = []
        """Work to do while the first plan is built, when this process would only wait."""
        with contextlib.ExitStack() as stack:
            try:
                self.folder = Path(
                    stack.enter_context(tempfile.TemporaryDirectory(prefix="trtbuild-"))
                )
                self._weights = stack.enter_context((self.folder / "weights").open("wb"))
                self._environment = self._make_environment(options.device, options.tf32)
            except OSError as error:
                raise os_error("start the builder", error) from error
            self._start()
            self._cleanup = stack.pop_all()

    def _start(self) -> None:
        try:
            with (self.folder / "stderr").open("wb") as stderr:
                self._process = subprocess.Popen(
                    python_command("trtbuild.backend.worker"),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    env=self._environment,
                    text=True,
                    pipesize=1 << 20,  # Room for its reports while this process does other work.
                )
        except OSError as error:
            raise os_error("start the builder", error) from error
        self._send("start", **serial.plain(self.backend))
        for arguments in self._plugins:
            self._call("load_plugins", **arguments)

    def _stop(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process:
            pass

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            self._stop()

    @contextlib.contextmanager
    def trying(self, seconds: float) -> Iterator[None]:
        """Build quietly, and give each plan at most that long."""
        before = self._timeout, self._progress, self.attention
        self._timeout, self._progress, self.attention = (
            min(self._timeout or seconds, seconds),
            silent,
            {},
        )
        self._is_trying = True
        try:
            yield
        finally:
            self._is_trying = False
            self._timeout, self._progress, self.attention = before

    def _make_environment(self, device: int, tf32: bool) -> dict[str, str]:
        environment = dict(os.environ)
        if self.backend.is_rtx:
            write_tf32(environment, tf32)
        if device:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[device] if visible else str(device)
            )
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        if not sys.path[0]:
            environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[2])
        # The parser opens the library by an unversioned name that the wheel leaves out, and
        # aborts the process without it.
        libraries = importlib.util.find_spec("tensorrt_rtx_libs") if self.backend.is_rtx else None
        if libraries and libraries.origin:
            for library in list(Path(libraries.origin).parent.glob("libtensorrt_rtx.so.*"))[:1]:
                (self.folder / "libtensorrt_rtx.so").symlink_to(library)
            search = (str(self.folder), os.environ.get("LD_LIBRARY_PATH"))
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search))
        return environment

    def load_plugins(self, libraries: Sequence[str] = (), *, ours: bool = False) -> None:
        arguments = {"libraries": list(libraries), "ours": ours}
        try:
            self._call("load_plugins", **arguments)
        except MachineError as error:
            if not (libraries and self._has_died):
                raise
            raise MachineError(
                f"{error.message} on loading {', '.join(libraries)}",
                *error.details,
                hint="it may be cut short, or for another TensorRT; copy or compile it again",
            ) from error
        self._plugins.append(arguments)

    def unknown_operators(self, names: Iterable[str]) -> set[str]:
        """Return those that the parser has never heard of. It may refuse others too."""
        from trtbuild.plugins.catalogue import operators

        spelt = {n: PLUGIN if self.descriptions and n in operators() else n for n in names}
        unknown = self._call("unknown_operators", names=sorted({*spelt.values()}))
        return {name for name in spelt if spelt[name] in unknown}

    def parse(self, model: ir.Model) -> tuple[int, str] | None:
        """Return the index of the first node that TensorRT refuses, or -1, and why."""
        fault = self._call("parse", model=self._stage(model))
        if fault is None:
            return None
        index, name, reason = fault
        names = [node.name for node in model.graph]
        return (names.index(name) if name and names.count(name) == 1 else index), reason

    def build(self, model: ir.Model, profiles: Sequence[Ranges]) -> tuple[Path, dict[str, str]]:
        """Build a plan in `self.folder`, and return it with its inputs' and outputs' types."""
        from trtbuild.model.structure import all_nodes, describe, parsed_name

        plan = self.folder / f"{next(self._numbers)}.plan"
        nodes = [n for n in all_nodes(model.graph) if n.op_type in ("Softmax", "Attention")]
        self._candidates = {describe(node): parsed_name(node) for node in nodes}
        staged, start = self._stage(model), time.monotonic()
        try:
            dtypes = self._call(
                "build",
                model=staged,
                plan=str(plan),
                profiles=serial.plain(profiles),
                settings=serial.plain(self._settings),
                traced=self._traced,
                described=bool(nodes),
            )
        except MachineError as error:
            failure = BuilderError(error.message, *error.details, hint=error.hint)
            failure.seconds = time.monotonic() - start
            raise failure from error
        return plan, dtypes

    def _stage(self, model: ir.Model) -> str:
        from trtbuild.model.save import WeightFile, skeleton

        self._place = self._place or WeightFile(self._weights, "weights")
        path = self.folder / "model.onnx"
        try:
            # TensorRT-RTX 1.6 reads no float64 from external data.
            proto = skeleton(
                model, lambda v, t: None if t.dtype.name == "DOUBLE" else self._place(v, t)
            )
            for node in proto.graph.node:
                # Or TensorRT refuses those that it has no fused kernel for, as in FP32.
                given = [attribute.name for attribute in node.attribute]
                if node.op_type == "Attention" and _DECOMPOSABLE not in given:
                    node.attribute.add(name=_DECOMPOSABLE, i=1, type="INT")
            if self.descriptions:
                _make_native(proto.graph, self.descriptions)
            path.write_bytes(proto.SerializeToString())
        except OSError as error:
            raise os_error(f"write to {self.folder} (TMPDIR chooses that folder)", error) from error
        return str(path)

    def _send(self, method: str, **arguments: Any) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # Reading the reply will say why it ended.
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)

    def _call(self, method: str, **arguments: Any) -> Any:
        if self._has_died:
            self._has_died = False
            self._stop()
            self._start()
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._process.kill()

        timer = threading.Timer(self._timeout, expire)
        if self._timeout:
            timer.start()
        try:
            return self._exchange(method, arguments)
        except MachineError:
            if not expired.is_set():
                raise
            raise MachineError(
                f"the {self.backend} builder did not finish in {self._timeout:g} s",
                hint="give it longer with --builder-timeout; if it hangs, try another --precision",
            ) from None
        finally:
            timer.cancel()

    def _exchange(self, method: str, arguments: dict[str, Any]) -> Any:
        self._send(method, **arguments)
        while method == "build" and self.meanwhile:
            self.meanwhile.pop(0)()
        assert self._process.stdout is not None
        for line in self._process.stdout:
            match json.loads(line) if line.endswith("\n") else None:  # It may die in mid-line.
                case {"result": result}:
                    return result
                case {"error": [message, details, hint]}:
                    raise MachineError(message, *details, hint=hint)
                case {"attention": fused}:
                    self.attention |= {n: name in fused for n, name in self._candidates.items()}
                case {"progress": [phase, done, total]}:
                    self._progress(phase, done, total)
                case {"log": [level, text]} if text not in self._warned:
                    self._warned.add(text)
                    log.log(
                        level if method == "build" and not self._is_trying else logging.DEBUG,
                        "TensorRT: %s",
                        text,
                    )
        status, self._has_died = self._process.wait(), True
        how = f"exit status {status}" if status >= 0 else signal.Signals(-status).name
        output = (self.folder / "stderr").read_text(errors="replace").splitlines()
        raise MachineError(
            f"the {self.backend} builder crashed ({how})",
            *output[-4:],
            hint="it may have run out of memory; otherwise try another --precision or --backend",
        )
