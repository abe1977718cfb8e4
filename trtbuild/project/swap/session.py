"""A session with ONNX Runtime's interface, which answers from an engine where it can."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxruntime import InferenceSession as OrtSession

from trtbuild.api.load import load
from trtbuild.artifact.metadata import Metadata
from trtbuild.artifact.storage import ENGINE_SUFFIXES
from trtbuild.errors import InputError, TrtbuildError
from trtbuild.files import PathLike
from trtbuild.gpu.devices import find_gpu, survey
from trtbuild.options.build import BuildOptions
from trtbuild.project.config import Entry
from trtbuild.project.swap import finding
from trtbuild.project.swap.background import Background
from trtbuild.project.swap.engine import Engine, NodeArg, on_host

log = logging.getLogger(__name__)


class InferenceSession(OrtSession):  # type: ignore[misc]
    """ONNX Runtime's `InferenceSession`, whose `run` is answered by an engine."""

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        config: PathLike | None = None,
        build: bool | None = None,
        device: int | None = None,
        plugin_libraries: Sequence[PathLike] = (),
        **kwargs: Any,
    ) -> None:
        """Load an engine, or an ONNX model with the fresh engine that `sync` built for it.

        ONNX Runtime answers a model's calls that no engine takes, with the other arguments.

        Args:
            config: The trtbuild.toml that lists the engine. By default it is looked for.
            build: Whether to collect those calls, and build an engine for them in the background.
                By default it does so if there is a GPU.
            device: The GPU. By default the current CUDA context is used, or else GPU 0.
            plugin_libraries: Those that the engine needs, which no project may supply.
        """
        self._engines: dict[Path, Engine] = {}
        self._only: Engine | None = None
        self._background: Background | None = None
        self._device, self._notes, self._told = device, list[str](), set[str]()
        self._libraries = tuple(map(str, plugin_libraries))
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        self._label = str(source) if isinstance(source, Path) else "a model from bytes"
        if isinstance(source, Path) and source.suffix.lower() in ENGINE_SUFFIXES:
            session = load(source, device=device, plugin_libraries=plugin_libraries)
            self._only = self._engines[source] = Engine(source, session)
            return
        named = finding.named_entries(config)
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        self._source = source.absolute() if isinstance(source, Path) else source
        gpu = find_gpu(device or 0)
        try:
            self._find_engines(named, gpu is not None if build is None else build)
        except TrtbuildError as error:
            self._notes.append(error.message)
        if not (gpu or self._notes):
            self._notes.append(f"there is no GPU: {survey().problem}")

    def _find_engines(self, named: Iterable[Entry] | None, builds: bool) -> None:
        digest, like = finding.digest_of_model(self._source), None
        for entry in named or finding.nearby_entries(self._source, digest, self._notes):
            if finding.is_for(entry, self._source, digest):
                like = like or entry.options
                if why := finding.why_not_fresh(entry):
                    self._notes.append(why)
                elif self._load(entry.output):
                    like = entry.options
                    break
        if builds:
            like = replace(
                like or BuildOptions(tf32=False),
                device=self._device or 0,
                plugin_libraries=self._libraries,
            )
            self._background = Background(digest, like, self._load, self._label)
            if self._background.engine.exists():
                self._load(self._background.engine)

    def _load(self, path: Path) -> bool:
        """Add an engine. An earlier one from that file is freed as its last call ends."""
        try:
            session = load(path, device=self._device, plugin_libraries=self._libraries)
        except TrtbuildError as error:
            self._notes.append(why := f"{path} is not loaded: {error.message}")
            if "run" in self._told:  # Or else the first call will say it.
                self._tell(why, "%s", why)
            return False
        self._engines = self._engines | {path: Engine(path, session, self.get_outputs())}
        log.info("%s runs on %s", self._label, path)
        return True

    def _tell(self, about: str, message: str, *arguments: object) -> None:
        if about not in self._told:
            self._told.add(about)
            log.warning(f"%s: {message}", self._label, *arguments)

    @property
    def engines(self) -> list[Path]:
        """The engines that are loaded now."""
        return list(self._engines)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Return the outputs that are named, or else all. Only ONNX Runtime heeds `run_options`."""
        if self._only:
            return self._only.run(output_names, input_feed)
        refusal = None
        for engine in self._engines.values():
            try:
                return engine.run(output_names, input_feed)
            except InputError as error:  # If the call is wrong, ONNX Runtime says so in its way.
                refusal = error.message
        feed = {name: on_host(name, value) for name, value in input_feed.items()}
        results: list[Any] = super().run(output_names, feed, run_options)
        if "run" not in self._told:
            why = refusal or "; ".join(self._notes) or "`trtbuild sync` has built no engine for it"
            meanwhile = " while an engine is built in the background" if self._background else ""
            self._tell("run", "ONNX Runtime answers%s, as %s", meanwhile, why)
        if self._background:
            self._background.note(self._source, self.get_inputs(), feed)
        return results

    def wait(self, timeout: float | None = None) -> bool:
        """Build now for the calls that were collected. Return whether that ended in time."""
        return self._background.wait(timeout) if self._background else True

    def close(self) -> None:
        """Stop any build, and free the engines."""
        background, self._background = self._background, None
        if background:
            background.close()
        engines, self._engines, self._notes = self._engines, {}, ["it was closed"]
        for engine in engines.values():
            engine.session.close()

    def get_inputs(self) -> Sequence[Any]:
        """Return each one's `name`, `type` and `shape`."""
        if self._only:
            return [*map(NodeArg.of, self._only.session.inputs)]
        return list(super().get_inputs())

    def get_outputs(self) -> Sequence[Any]:
        """Return each one's `name`, `type` and `shape`."""
        return list(self._only.outputs if self._only else super().get_outputs())

    def get_modelmeta(self) -> Any:
        """Return the model's metadata, such as `custom_metadata_map`."""
        if not self._only:
            return super().get_modelmeta()
        manifest = self._only.session.manifest
        if not (manifest and manifest.metadata):
            self._tell("metadata", "it holds no metadata of its model; build it again")
        return (manifest and manifest.metadata) or Metadata()

    def get_providers(self) -> Sequence[str]:
        """Return ONNX Runtime's providers, or for an engine that was given, `["trtbuild"]`."""
        return ["trtbuild"] if self._only else list(super().get_providers())

    def _bypassing(self, method: str) -> Any:
        self._tell(method, "ONNX Runtime answers %s, as only `run` uses engines", method)
        return getattr(super(), method)

    def run_async(self, *arguments: Any, **named: Any) -> Any:
        return self._bypassing("run_async")(*arguments, **named)

    def run_with_iobinding(self, *arguments: Any, **named: Any) -> Any:
        return self._bypassing("run_with_iobinding")(*arguments, **named)

    def run_with_ort_values(self, *arguments: Any, **named: Any) -> Any:
        return self._bypassing("run_with_ort_values")(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("_only") and name.startswith("_") and not name.startswith("__"):
            raise AttributeError(
                f"only ONNX Runtime has that, and {self._label} is an engine: give its ONNX model"
            )
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
