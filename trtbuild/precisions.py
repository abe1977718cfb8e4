"""The precisions that an engine can be built in, each defined once."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: str
    """As NumPy names it."""
    tolerance: float
    """The relative error that is allowed by default."""
    opset: int = 0
    """The first in which all of ONNX's heavy operators take that type."""
    needs_magnitudes: bool = False
    """Whether its range is so much less than FP32's that collected magnitudes matter."""
    levels: str | None = None
    """The type to which products' operands are quantised. All else is then in `dtype`."""
    largest: float = 0
    """The highest of those levels."""
    capability: tuple[int, int] = (0, 0)
    """Of the first GPU that has it."""

    @property
    def is_reduced(self) -> bool:
        return self.dtype != "float32"

    @property
    def oldest(self) -> str:
        """The first target of an engine that names none."""
        return "sm{}{}".format(*max(self.capability, (8, 0)))


FP32 = Precision("fp32", "float32", 1e-4)
FP16 = Precision("fp16", "float16", 2e-2, needs_magnitudes=True)
BF16 = Precision("bf16", "bfloat16", 1e-1, opset=22)
ERROR_BUDGET = 0.1
"""The error that quantising may give an output by default."""
ONE_SAMPLE = 2
"""How many budgets one sample is allowed."""
INT8 = replace(
    FP16, name="int8", tolerance=ONE_SAMPLE * ERROR_BUDGET, opset=19, levels="int8", largest=127
)
FP8 = replace(INT8, name="fp8", levels="float8_e4m3fn", largest=448, capability=(8, 9))
_FLOATS = (FP32, FP16, BF16)
"""From the finest to the coarsest."""
PRECISIONS = {precision.name: precision for precision in (*_FLOATS, INT8, FP8)}
TF32_TOLERANCE = 5e-3


def coarsest(dtypes: Collection[str]) -> Precision:
    """Return the coarsest precision whose type is among `dtypes`, or else FP32."""
    return next((p for p in reversed(_FLOATS) if p.dtype in dtypes), FP32)
