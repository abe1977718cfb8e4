"""What is settled about a build beyond its options. It imports no ONNX."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trtbuild.artifact.quantisation import Quantisation


@dataclass(frozen=True)
class Decisions:
    """What an earlier attempt or the check has settled, beyond the options."""

    kept_in_fp32: Mapping[str, Sequence[str]] | None = None
    """If given, these stay in FP32 whatever the magnitudes say, and no others."""
    repaired: Sequence[str] = ()
    """Further nodes for FP32, found by `--verify`."""
    mended: Sequence[str] = ()
    """Nodes of the rewritten graph that the check keeps in FP32."""
    tuned: Mapping[str, bool] = field(default_factory=dict)
    dropped: Sequence[str] = ()
    """Rewrites that the check leaves out."""
    quantised: Quantisation | None = None
