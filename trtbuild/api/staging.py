"""An engine in a folder of its own, which reaches its place only once it is whole and accepted."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from trtbuild.api.recipe import Recipe, Request
from trtbuild.artifact.backends import choose
from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.storage import write_engine
from trtbuild.backend.builder import Builder
from trtbuild.files import mapped_bytes, os_error
from trtbuild.gpu.devices import find_gpu
from trtbuild.options.build import BuildOptions
from trtbuild.options.builder import targets
from trtbuild.progress import Progress


@dataclass(frozen=True)
class StagedEngine:
    """A built engine, which has not reached its place."""

    name: Path
    files: list[Path]
    manifest: Manifest
    recipe: Recipe
    graph: Path | None
    """The rewritten model, if it was asked for."""

    @property
    def path(self) -> Path:
        """A copy in the staging folder, which is written only if someone wants to run it."""
        if not self.name.exists():
            self.write(self.name, self.manifest)
        return self.name

    def write(self, path: Path, manifest: Manifest) -> None:
        write_engine(path, manifest, [*map(mapped_bytes, self.files)])


@dataclass(frozen=True)
class StagingFolder(Request):
    """A temporary folder in which one request's engines are built."""

    folder: Path

    def build(self, recipe: Recipe) -> StagedEngine:
        options, gpu = self.options, find_gpu(self.options.device)
        backend = choose(options.backend, gpu)
        options.check(backend)
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        graph = folder / "graph" / Path(options.save_onnx).name if options.save_onnx else None
        with Builder(backend, options, self.progress, traced=recipe.traced) as builder:
            # Imported here, so that TensorRT and ONNX load side by side.
            from trtbuild.api.assemble import assemble

            manifest, files, recipe = assemble(self, recipe, builder, graph)
            files = [file.rename(folder / f"{number}") for number, file in enumerate(files)]
        manifest = replace(manifest, targets=targets(backend, options, gpu))
        return StagedEngine(folder / self.output.name, files, manifest, recipe, graph)


@contextmanager
def staging_folder(
    model: Path, output: Path, options: BuildOptions, progress: Progress
) -> Iterator[StagingFolder]:
    try:
        temporary = tempfile.TemporaryDirectory(prefix="trtbuild-")
    except OSError as error:
        raise os_error("make a temporary folder (TMPDIR chooses where)", error) from error
    with temporary as folder:
        yield StagingFolder(model, output, options, progress, Path(folder))
