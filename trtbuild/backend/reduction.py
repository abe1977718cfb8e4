"""Reduce a graph on which the builder fails to the few nodes at fault, and save those."""

from __future__ import annotations

import bisect
import hashlib
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.backend.builder import Builder, BuilderError
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.partition.cut_ranges import CutRanges
from trtbuild.compiler.partition.cutting import plan_of
from trtbuild.compiler.partition.placement import Partition
from trtbuild.errors import InputError, TrtbuildError
from trtbuild.files import cache_folder
from trtbuild.model.save import save_model, skeleton
from trtbuild.model.structure import describe
from trtbuild.shapes.ranges import CORNERS, Range, format_shape

_LISTED, _THINNED = 8, 64
"""The most nodes that are named, and the longest run from which further ones are left out."""
_LEAST_SECONDS, _MOST_SECONDS, _BUILDS = 120, 1800, 30
"""The search may take as long as that many builds of the whole, within those bounds."""
_SOUND = '<ir_version: 8, opset_import: ["": 17]> g (float[4] x) => (float[4] y) { y = Relu(x) }'


@dataclass(frozen=True)
class Culprit:
    nodes: list[ir.Node]
    report: list[str]
    """Lines that name them, and say how to make the builder fail on them alone."""


@dataclass
class Reducer:
    builder: Builder
    model: ir.Model
    sizes: ShapeAnalysis
    partition: Partition
    ranges: Sequence[CutRanges]

    def reduce(self, nodes: Sequence[ir.Node], error: BuilderError) -> Culprit | None:
        """Return the fewest of the nodes on which it fails alike, as far as there is time."""
        seconds = min(max(_BUILDS * error.seconds, _LEAST_SECONDS), _MOST_SECONDS)
        deadline = time.monotonic() + seconds

        def fails(part: Sequence[ir.Node]) -> bool:
            return time.monotonic() < deadline and self._failure(part) == error.message

        with self.builder.trying(seconds):
            try:
                self.builder.build(ir.from_onnx_text(_SOUND), [{"x": Range.exactly((4,))}])
            except BuilderError:
                return None  # The fault is in the machine or the options.
            if self._failure(nodes) != error.message:
                return None
            end = bisect.bisect_left(range(len(nodes)), True, key=lambda n: fails(nodes[:n]))
            if self._failure(nodes[end - 1 : end]) == error.message:
                return self._culprit(nodes[end - 1 : end])
            start = bisect.bisect_left(range(1, end), True, key=lambda n: not fails(nodes[n:end]))
            found, size = [*nodes[start:end]], (end - start) // 2
            size = size if len(found) <= _THINNED else 0
            while size:  # Leave out ever smaller runs of those in between.
                for first in reversed(range(0, len(found), size)):
                    rest = found[:first] + found[first + size :]
                    found = rest if fails(rest) else found
                size //= 2
        return self._culprit(found) if found else None

    def _culprit(self, nodes: Sequence[ir.Node]) -> Culprit:
        which = ", ".join(map(describe, nodes))
        if len(nodes) > _LISTED:
            which = (
                f"{len(nodes)} nodes together, from {describe(nodes[0])} to {describe(nodes[-1])}"
            )
        return Culprit([*nodes], [f"it fails on {which}", self._save(nodes)])

    def _failure(self, nodes: Sequence[ir.Node]) -> str | None:
        piece = plan_of(self.model, self.sizes, self.partition, nodes)
        try:
            if piece.model and piece.outputs:
                plan, _ = self.builder.build(piece.model, [r.of_piece(piece) for r in self.ranges])
                plan.unlink()
        except BuilderError as error:
            return error.message
        except InputError:  # The sizes at such a cut are not known.
            pass
        return None

    def _save(self, nodes: Sequence[ir.Node]) -> str:
        piece = plan_of(self.model, self.sizes, self.partition, nodes)
        assert piece.model is not None
        digest = hashlib.sha256(skeleton(piece.model).SerializeToString()).hexdigest()
        path, words = cache_folder("faults", f"{digest[:12]}.onnx"), []
        try:
            save_model(piece.model, path)
        except TrtbuildError as error:
            return f"they are not saved for a bug report: {error.message}"
        for corner in CORNERS:
            profile = self.ranges[0].of_piece(piece).items()
            shapes = [
                f"{n}:{format_shape((r.values or r).at(corner))}"
                for n, r in profile
                if r.min or r.values
            ]
            words += [f"--{corner}-shapes", ",".join(shapes)] if shapes else []
        command = shlex.join(["trtbuild", "build", str(path), *words, "-o", "fault.engine"])
        return f"for a bug report, that much is saved, with its weights: {command}"
