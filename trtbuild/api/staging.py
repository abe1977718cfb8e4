"""An engine in a folder of its own, which reaches its place only once it is whole and accepted."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from trtbuild.api.recipe import Recipe
from trtbuild.artifact.backends import Backend, choose
from trtbuild.artifact.manifest import Manifest, read_segments, write_engine
from trtbuild.backend.builder import Builder
from trtbuild.files import os_error
from trtbuild.gpu.devices import Gpu, find_gpu
from trtbuild.options import BuildOptions
from trtbuild.progress import Progress


@dataclass(frozen=True)
class Draft:
    path: Path
    manifest: Manifest
    recipe: Recipe
    graph: Path | None
    """The rewritten model, if it was asked for."""


@dataclass(frozen=True)
class Workshop:
    model: Path
    output: Path
    options: BuildOptions
    progress: Progress
    folder: Path

    def draft(self, recipe: Recipe) -> Draft:
        options, gpu = self.options, find_gpu(self.options.device)
        backend = choose(options.backend, gpu)
        options.check(backend)
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        graph = folder / "graph" / Path(options.save_onnx).name if options.save_onnx else None
        with Builder(
            backend,
            self.progress,
            options.device,
            tf32=options.tf32,
            traced=recipe.traced,
            timeout=options.builder_timeout,
        ) as builder:
            # Imported here, so that TensorRT and ONNX load side by side.
            from trtbuild.api.assemble import assemble

            manifest, files, recipe = assemble(
                self.model,
                self.output,
                replace(options, save_onnx=graph),
                recipe,
                builder,
                self.progress,
            )
            manifest = replace(manifest, targets=targets(backend, options, gpu))
            write_engine(folder / self.output.name, manifest, [file.read_bytes() for file in files])
        return Draft(folder / self.output.name, manifest, recipe, graph)


@contextmanager
def workshop(
    model: Path, output: Path, options: BuildOptions, progress: Progress
) -> Iterator[Workshop]:
    try:
        temporary = tempfile.TemporaryDirectory(prefix="trtbuild-")
    except OSError as error:
        raise os_error("make a temporary folder (TMPDIR chooses where)", error) from error
    with temporary as folder:
        yield Workshop(model, output, options, progress, Path(folder))


def targets(backend: Backend, options: BuildOptions, gpu: Gpu | None) -> tuple[str, ...]:
    return tuple(options.targets) if backend.is_rtx or gpu is None else (gpu.target,)


def copy_engine(source: Path, output: Path, manifest: Manifest) -> None:
    """Check `source` against `manifest`, and write it to `output` with that manifest."""
    write_engine(output, manifest, read_segments(source, manifest))
