"""What a build is told beyond its options, when it repeats or varies an earlier one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from trtbuild.artifact.manifest import Manifest
from trtbuild.calibration.picks import Picks
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.statistics import Collection

if TYPE_CHECKING:
    from trtbuild.verification.reference import Reference


@dataclass(frozen=True)
class Recipe:
    collection: Collection | None = None
    """So that the data is run only once."""
    profiles: Sequence[Ranges] = ()
    inputs: Sequence[TensorSpec] = ()
    kept_in_fp32: Mapping[str, Sequence[str]] | None = None
    """If given, these stay in FP32 whatever the magnitudes say, and no others."""
    repaired: Sequence[str] = ()
    """Further nodes for FP32."""
    tuned: Mapping[str, bool] = field(default_factory=dict)
    exposed: Sequence[str] = ()
    """Tensors to make outputs too."""
    traced: bool = False
    """Whether a session can be shown the tensors between the plans' kernels."""
    picks: Picks | None = None
    """The samples to check it on."""
    reference: Reference | None = None
    """The model's answers to them, once the graph has been checked."""
    mended: Sequence[str] = ()
    """Nodes of the rewritten graph that the check keeps in FP32."""
    dropped: Sequence[str] = ()
    """Rewrites that the check leaves out."""

    @classmethod
    def of(cls, manifest: Manifest) -> Recipe:
        """The decisions that made that engine."""
        tuned = {
            name: times.ours < times.tensorrt for name, times in (manifest.tuning or {}).items()
        }
        recipe = cls(None, manifest.profiles, manifest.inputs, manifest.kept_in_fp32, (), tuned)
        return replace(recipe, dropped=manifest.checked.dropped if manifest.checked else ())
