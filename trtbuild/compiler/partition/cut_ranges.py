"""The ranges of the tensors at a bundle's cuts, for the whole of the input profile."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.calibration.probe import Probe
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.errors import InputError
from trtbuild.model.structure import name_of, signature
from trtbuild.shapes.feeds import synthesise
from trtbuild.shapes.intervals import LARGEST_DIM
from trtbuild.shapes.ranges import Point, Range, Ranges
from trtbuild.shapes.symbolic import Expr, Size

log = logging.getLogger(__name__)


class CutRanges:
    """The ranges at cuts, which are proved if they can be, or else collected and probed."""

    def __init__(
        self, model: ir.Model, sizes: ShapeAnalysis, profile: Ranges, collected: Ranges
    ) -> None:
        self._model, self._sizes = model, sizes
        self._profile, self._collected = profile, collected
        self._given = collected | profile
        self._bounds = sizes.bounds(profile, self._observed)

    def of_dims(self, dims: Sequence[Size]) -> Range:
        bounds = [*map(self._bounds, dims)]
        low = tuple(max(least, 0) for least, _ in bounds)
        high = tuple(min(most, LARGEST_DIM) for _, most in bounds)
        usual = self._sizes.at(dims, self._given, self._observed_opt)
        opt = (min(max(size, a, 1), b) for a, size, b in zip(low, usual, high, strict=True))
        return Range(low, tuple(opt), high)

    def of(self, value: ir.Value) -> Range:
        if value.is_graph_input():
            return self._profile[name_of(value)]
        if value not in self._sizes.dims:
            raise _unknown(value)
        return self.of_dims(self._sizes.dims[value])

    def cross_checked(self, value: ir.Value) -> Range:
        proved, seen = self.of(value), self._collected.get(name_of(value))
        if seen is None or len(seen.min) != len(proved.min) or proved.widened(seen) == proved:
            return proved
        log.warning(
            "%s was collected outside the bounds worked out for it; both are kept", value.name
        )
        return proved.widened(seen)

    def _observed_opt(self, symbol: Expr) -> int:
        return int(self._observed(self._sizes.origins[symbol]).opt[symbol.args[1]])

    def _observed(self, value: ir.Value) -> Range:
        found = [
            ranges[value.name]
            for ranges in (self._collected, *self._probed)
            if value.name in ranges
        ]
        found = [seen for seen in found if len(seen.min) == len(self._sizes.dims[value])]
        if not found:
            raise _unknown(value)
        return functools.reduce(Range.widened, found)

    @functools.cached_property
    def _probed(self) -> list[Ranges]:
        probe, found = Probe(self._model), []
        for corner in ("opt", "min", "max"):
            feed = synthesise(signature(self._model.graph.inputs), Point.at(self._profile, corner))
            with contextlib.suppress(InputError):  # Made-up data may not suit the model.
                shapes = probe.observe(feed).shapes
                found.append({name: Range.exactly(shape) for name, shape in shapes.items()})
        return found


def _unknown(value: ir.Value) -> InputError:
    return InputError(
        f"cannot tell how large {value.name} gets, and the model must be cut there",
        hint="build with --data, or with --ranges from `trtbuild collect`",
    )
