"""The builder process. It answers JSON requests, a line each, and imports little but TensorRT."""

from __future__ import annotations

import json
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any, TextIO

from trtbuild import plugins, serial
from trtbuild.artifact.backends import Backend
from trtbuild.backend import layers
from trtbuild.backend.libraries import load_libraries
from trtbuild.backend.log import Log
from trtbuild.errors import MachineError, TrtbuildError
from trtbuild.files import locked, os_error, write_bytes
from trtbuild.options.builder import BuilderSettings
from trtbuild.plugins.dtypes import numpy_name
from trtbuild.shapes.ranges import Ranges


class Worker:
    def __init__(self, backend: Backend, replies: TextIO) -> None:
        self._backend = backend
        self._replies = replies
        self._trt = trt = backend.module()
        self._log = Log(trt, lambda level, text: self.send(log=[level, text]))
        if not backend.is_rtx:
            trt.init_libnvinfer_plugins(self._log.logger, "")
        self._builder = trt.Builder(self._log.logger)

    def send(self, **message: Any) -> None:
        try:
            self._replies.write(json.dumps(message) + "\n")
            self._replies.flush()
        except BrokenPipeError:
            os._exit(1)  # Nobody is waiting for the engine any more.

    def _new_parser(self) -> tuple[Any, Any]:
        typed = 1 << int(self._trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = self._builder.create_network(typed)
        return network, self._trt.OnnxParser(network, self._log.logger)

    def load_plugins(self, libraries: list[str], ours: bool) -> None:
        load_libraries(self._trt, libraries)
        if ours:
            plugins.register(self._trt)

    def unknown_operators(self, names: list[str]) -> list[str]:
        _network, parser = self._new_parser()
        registry = getattr(self._trt, "get_plugin_registry", None)
        known = {creator.name for creator in registry().all_creators} if registry else set()
        # TensorRT-RTX parses this one, and fails only when it builds.
        missing = {"NonMaxSuppression"} if self._backend.is_rtx else set()
        return [n for n in names if n in missing or not (n in known or parser.supports_operator(n))]

    def parse(self, model: str) -> tuple[int, str, str] | None:
        """Return the index, name and fault of the node at which the parser stops, if it does."""
        _network, parser = self._new_parser()
        if parser.parse_from_file(model):
            return None
        cause = self._log.cause()
        if not parser.num_errors:
            return -1, "", cause
        # For a fault in a subgraph, the last error names the outer node.
        first, last = parser.get_error(0), parser.get_error(parser.num_errors - 1)
        is_parsers_own = cause.startswith("ModelImporter") or "no reason" in cause
        return last.node(), last.node_name(), first.desc() if is_parsers_own else cause

    def build(
        self, model: str, plan: str, profiles: Any, settings: Any, traced: bool, described: bool
    ) -> dict[str, str]:
        """Write the plan, and return the types of its inputs and outputs.

        With `described`, also send the nodes that are in TensorRT's fused attention.
        """
        options = serial.convert(settings, BuilderSettings)
        network, parser = self._new_parser()
        if not parser.parse_from_file(model):
            raise MachineError(f"{self._backend} cannot parse the model", self._log.cause())
        config = self._configure(options)
        # Only so does a plan keep its layers' nodes and types, which `bench --profile` shows.
        config.profiling_verbosity = self._trt.ProfilingVerbosity.DETAILED
        if traced:
            network.mark_unfused_tensors_as_debug_tensors()
        embedded = [*map(os.path.realpath, options.plugin_libraries)] * options.embed_plugins
        if options.version_compatible:  # Some of ONNX's operators are plugins of TensorRT's own.
            embedded += parser.get_used_vc_plugin_libraries()
        if embedded:
            config.plugins_to_serialize = list(dict.fromkeys(embedded))
        for ranges in serial.convert(profiles, list[Ranges]):
            config.add_optimization_profile(self._profile(network, ranges))
        cache = self._attach_timing_cache(config, options.timing_cache)
        monitor = config.progress_monitor = self._monitor()
        built = self._builder.build_serialized_network(network, config)
        del monitor  # Not every version keeps it alive, so this frame had to.
        if built is None:
            raise MachineError(
                f"{self._backend} could not build the engine",
                self._log.cause(),
                hint="-v shows its whole log; another --precision or --backend may succeed",
            )
        Path(plan).write_bytes(memoryview(built))
        if described and (found := self._layers(built)):
            self.send(attention=layers.in_fused_attention(found))
        if cache is not None and options.timing_cache:
            self._store_timing_cache(config, cache, Path(options.timing_cache))
        tensors = [network.get_input(index) for index in range(network.num_inputs)]
        tensors += [network.get_output(index) for index in range(network.num_outputs)]
        return {t.name: numpy_name(t.dtype) for t in tensors}

    def _layers(self, plan: Any) -> list[tuple[str, str]]:
        """Return a plan's layers, from the log for TensorRT-RTX, which may have no GPU."""
        if self._backend.is_rtx:
            return layers.from_log(self._log.listings.pop() if self._log.listings else "")
        runtime = self._trt.Runtime(self._log.logger)
        runtime.engine_host_code_allowed = True  # It is the plan that was just built.
        if (engine := runtime.deserialize_cuda_engine(plan)) is None:
            return []
        form = self._trt.LayerInformationFormat.JSON
        return layers.from_inspector(engine.create_engine_inspector().get_engine_information(form))

    def _configure(self, options: BuilderSettings) -> Any:
        trt, config = self._trt, self._builder.create_builder_config()
        if options.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
        if options.optimization_level is not None:
            config.builder_optimization_level = options.optimization_level
        if not options.tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if options.version_compatible:
            config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        if options.hardware_compatibility:
            level = options.hardware_compatibility.upper().replace("-", "_")
            config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, level)
        if options.targets:
            config.num_compute_capabilities = len(options.targets)
        for index, target in enumerate(options.targets):
            capability = getattr(trt.ComputeCapability, target.upper(), None)
            if capability is None or not config.set_compute_capability(capability, index):
                raise MachineError(f"{self._backend} has no --target {target}", hint="leave it out")
        return config

    def _profile(self, network: Any, ranges: Ranges) -> Any:
        profile = self._builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            bounds = ranges[tensor.name]
            if not tensor.is_shape_tensor:
                profile.set_shape(tensor.name, bounds.min, bounds.opt, bounds.max)
            elif values := bounds.values:
                profile.set_shape_input(tensor.name, values.min, values.opt, values.max)
            else:
                raise MachineError(
                    f"{self._backend} takes {tensor.name} for a shape tensor, which it cannot be",
                    hint="export the model with that input as a constant or a vector of integers",
                )
        return profile

    def _attach_timing_cache(self, config: Any, path: str | None) -> Any:
        if path is None:
            return None
        cache = config.create_timing_cache(Path(path).read_bytes() if Path(path).exists() else b"")
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
        fault = "is from another GPU, so the tactics chosen may not be the fastest here"
        if cache is None or not config.set_timing_cache(cache, True):
            fault, cache = "cannot be read, so it is made again", config.create_timing_cache(b"")
            config.set_timing_cache(cache, False)
        self._log.cause()  # Those errors are not the build's.
        self.send(log=[logging.WARNING, f"the timing cache {path} {fault}"])
        return cache

    def _store_timing_cache(self, config: Any, cache: Any, path: Path) -> None:
        """Merge under a lock, since other builds may have added to the file meanwhile."""
        with locked(path):
            if (
                path.exists()
                and (theirs := config.create_timing_cache(path.read_bytes())) is not None
            ):
                cache.combine(theirs, True)
            write_bytes(path, memoryview(cache.serialize()))

    def _monitor(self) -> Any:
        totals: dict[str, int] = {}

        def phase_start(_: object, phase: str, parent: str | None, steps: int) -> None:
            totals[phase] = steps
            self.send(progress=[phase, 0, steps])

        def step_complete(_: object, phase: str, step: int) -> bool:
            total = totals.get(phase, 0)
            if (step + 1) % max(total // 50, 1) == 0:
                self.send(progress=[phase, step + 1, total or None])
            return True

        methods = {
            "phase_start": phase_start,
            "step_complete": step_complete,
            "phase_finish": lambda _, phase: None,
        }
        return type("Monitor", (self._trt.IProgressMonitor,), methods)()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the libraries print must not mix with the replies.
    worker = None
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            try:
                if method == "start":
                    worker = Worker(Backend(**arguments), replies)
                    continue
                assert worker is not None
                worker.send(result=getattr(worker, method)(**arguments))
            except OSError as error:
                raise os_error(f"use {error.filename or 'the temporary folder'}", error) from error
        except TrtbuildError as error:
            print(json.dumps({"error": [error.message, error.details, error.hint]}), file=replies)
            replies.flush()
            if worker is None:
                break
    os._exit(0)  # TensorRT's objects are slow, and at times unsafe, to destroy.


if __name__ == "__main__":
    main()
