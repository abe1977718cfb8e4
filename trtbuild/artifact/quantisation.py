"""What a manifest says of quantising: enough to report on it, and to do it again with no data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Scaling:
    """How a layer's input is quantised. The vectors are little-endian FP16, in base64."""

    method: str
    scale: float
    smoothing: str | None = None
    """What each channel is multiplied by first, and its weights are divided by."""
    means: str | None = None
    """Of the channels. The bias makes up for what rounding the weights does to those."""


@dataclass(frozen=True)
class LayerRecord:
    node: str
    tensor: str
    """Its result, by which it is found again."""
    share: float
    """Of the multiply-adds at opt."""
    scaling: Scaling | None = None
    left: str | None = None
    """Why it has none, and so is not quantised."""
    error: float | None = None
    """Of its own result, when it is quantised."""
    harm: float | None = None
    """The outputs' error when it alone is. It is measured only if some layers must be left."""

    @property
    def cells(self) -> tuple[str, ...]:
        """Its row in a table under `HEADINGS`."""
        errors = ("" if error is None else f"{error:.4f}" for error in (self.error, self.harm))
        return self.node, f"{self.share:.1%}", *errors, self.left or self.scaling.method  # type: ignore[union-attr]


HEADINGS = ("Layer", "Multiply-adds", "Error", "Harm", "Scale, or why it is left")


@dataclass(frozen=True)
class Quantisation:
    layers: list[LayerRecord]
    budget: float
    calibrated: int
    """How many samples gave the scales. 0 if a calibration cache did."""
    held_out: int = 0
    """How many others the error was measured on. 0 if there were none."""
    error: float | None = None
    """The worst output's."""

    @property
    def share(self) -> float:
        """Of the multiply-adds, those that are quantised."""
        return sum(layer.share for layer in self.layers if layer.scaling)

    def headline(self) -> Iterator[str]:
        count = sum(bool(layer.scaling) for layer in self.layers)
        source = f"{self.calibrated:,} samples" if self.calibrated else "a calibration cache"
        yield (
            f"Quantised {self.share:.1%} of the multiply-adds, in {count} of {len(self.layers)} "
            f"layers, with scales from {source}"
        )
        if self.error is None:
            yield "The error of that was not measured, as there were no samples"
        else:
            others = f"{self.held_out:,} held-out sample{'s' * (self.held_out != 1)}"
            yield (
                f"The outputs' error is {self.error:.3g}, of a budget of {self.budget:g}, on "
                + (others if self.held_out else "the sample that gave the scales")
            )
