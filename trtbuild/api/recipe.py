"""What a build is told beyond its options, when it repeats or varies an earlier one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild.artifact.manifest import Manifest
from trtbuild.calibration.picks import Picks
from trtbuild.compiler.decisions import Decisions
from trtbuild.options.build import BuildOptions
from trtbuild.progress import Progress
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.statistics import Collection

if TYPE_CHECKING:
    from trtbuild.verification.reference import Reference


@dataclass(frozen=True)
class Recipe(Decisions):
    collection: Collection | None = None
    """So that the data is run only once."""
    magnitudes: Mapping[str, float] = field(default_factory=dict)
    """Those that calibrating measured, beyond the collection's."""
    profiles: Sequence[Ranges] = ()
    inputs: Sequence[TensorSpec] = ()
    learnt: Ranges = field(default_factory=dict)
    """The ranges of the sizes that only the data decides, if they are settled."""
    exposed: Sequence[str] = ()
    """Tensors to make outputs too."""
    traced: bool = False
    """Whether a session can be shown the tensors between the plans' kernels."""
    picks: Picks | None = None
    """The samples to check it on."""
    reference: Reference | None = None
    """The model's answers to them, once the graph has been checked."""

    @classmethod
    def of(cls, manifest: Manifest) -> Recipe:
        """Return the decisions that made that engine."""
        timed = (manifest.tuning or {}).items()  # Release 0.1.0 kept only these.
        implied = {name: times.ours < times.tensorrt for name, times in timed}
        tuned = implied if manifest.tuned is None else manifest.tuned
        dropped = manifest.checked.dropped if manifest.checked else ()
        recipe = cls(
            manifest.kept_in_fp32, tuned=tuned, dropped=dropped, quantised=manifest.quantisation
        )
        return replace(
            recipe, profiles=manifest.profiles, inputs=manifest.inputs, learnt=manifest.learnt or {}
        )


@dataclass(frozen=True)
class Request:
    """What a build was asked to do."""

    model: Path
    output: Path
    options: BuildOptions
    progress: Progress
