"""The ranges of the tensors at a bundle's cuts, for the whole of the input profile."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from trtbuild.calibration.probe import Probe
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.analysis.value_rules import boxed
from trtbuild.compiler.partition.cutting import Piece
from trtbuild.errors import InputError
from trtbuild.model.structure import name_of, signature
from trtbuild.shapes.feeds import synthesise
from trtbuild.shapes.intervals import LARGEST_DIM
from trtbuild.shapes.ranges import Point, Range, Ranges, Span
from trtbuild.shapes.symbolic import Expr, Size

log = logging.getLogger(__name__)
_PROBE_SECONDS = 120
"""A Loop may never end on made-up data."""


class CutRanges:
    """The ranges at cuts, which are proved if they can be, or else collected and probed."""

    def __init__(
        self, model: ir.Model, sizes: ShapeAnalysis, profile: Ranges, collected: Ranges
    ) -> None:
        self._model, self._sizes = model, sizes
        self._profile, self._collected = profile, collected
        self._given = collected | profile
        self._bounds = sizes.bounds(profile, self._observed)
        self._probes: list[list[Ranges]] = []
        self.chosen: Mapping[Expr, Span] = {}
        """The sizes whose ranges were chosen, and so are checked as the bundle runs."""

    def choosing(self, chosen: Mapping[Expr, Span]) -> CutRanges:
        other = copy.copy(self)
        other.chosen = {**self.chosen, **chosen}
        other._bounds = self._sizes.bounds(self._profile, self._observed, other.chosen)
        return other

    def span(self, size: Size) -> Span:
        low, high = self._bounds(size)
        low, high = max(low, -LARGEST_DIM), min(high, LARGEST_DIM)
        (usual,) = self._sizes.at([size], self._given, self._observed_opt, self.chosen)
        return Span(low, min(max(usual, low), high), high)

    def seen(self, symbol: Expr) -> Span:
        """Return the range in which an inner symbol was collected, or else probed."""
        value, index = self._sizes.origins[symbol], symbol.args[1]
        if symbol.op == "value" and (known := self._collected.get(name_of(value))) and known.values:
            return Span.of(known.values, index)
        for other, dims in self._sizes.dims.items():  # A rewrite may have made the tensor.
            known = self._collected.get(name_of(other)) if symbol in dims else None
            if known and len(known.min) == len(dims):
                return Span.of(known, dims.index(symbol))
        whole = self._observed(value)
        if (probed := whole.values if symbol.op == "value" else whole) is None:
            raise _unknown(value)
        return Span.of(probed, index)

    def of_piece(self, piece: Piece, *, is_checked: bool = False) -> Ranges:
        """Return a plan's profile. With `is_checked`, it also holds all that was collected."""
        own = {
            name_of(v): self.cross_checked(v) if is_checked else self.of(v) for v in piece.inputs
        }
        return own | {name: self.of_dims([dim]) for name, dim in piece.shape_only.items()}

    def of_dims(self, dims: Sequence[Size]) -> Range:
        bounds = [*map(self._bounds, dims)]
        low = tuple(max(least, 0) for least, _ in bounds)
        high = tuple(min(most, LARGEST_DIM) for _, most in bounds)
        usual = self._sizes.at(dims, self._given, self._observed_opt, self.chosen)
        opt = (min(max(size, a, 1), b) for a, size, b in zip(low, usual, high, strict=True))
        return Range(low, tuple(opt), high)

    def of(self, value: ir.Value) -> Range:
        if value in self._model.graph.inputs:
            return self._profile[name_of(value)]
        if value not in self._sizes.dims:
            raise _unknown(value)
        shape = self.of_dims(self._sizes.dims[value])
        return (
            replace(shape, values=self.of_contents(value))
            if value in self._sizes.fetched
            else shape
        )

    def of_contents(self, value: ir.Value) -> Range:
        if value not in self._sizes.contents:
            raise _unknown(value)
        low, opt, high = zip(*map(self.span, boxed(self._sizes.contents[value]).flat), strict=True)
        return Range(low, opt, high)

    def cross_checked(self, value: ir.Value) -> Range:
        proved, seen = self.of(value), self._collected.get(name_of(value))
        seen = seen and replace(seen, values=None)
        if seen is None or len(seen.min) != len(proved.min) or proved.widened(seen) == proved:
            return proved
        log.warning(
            "%s was collected outside the bounds worked out for it; both are kept", value.name
        )
        return proved.widened(seen)

    def _observed_opt(self, symbol: Expr) -> int:
        return self.seen(symbol).opt if self._sizes.inner_symbols([symbol]) else 0

    def _observed(self, value: ir.Value) -> Range:
        sources = self._collected, *self._probed()
        found = [ranges[value.name] for ranges in sources if value.name in ranges]
        found = [seen for seen in found if len(seen.min) == len(self._sizes.dims[value])]
        if not found:
            raise _unknown(value)
        return functools.reduce(Range.widened, found)

    def _probed(self) -> list[Ranges]:
        if self._probes:
            return self._probes[0]
        probe, found = Probe(self._model), list[Ranges]()
        self._probes.append(found)
        for corner in ("opt", "min", "max"):
            feed = synthesise(signature(self._model.graph.inputs), Point.at(self._profile, corner))
            with contextlib.suppress(
                InputError, TimeoutError
            ):  # Made-up data may not suit the model.
                found.append(probe.observe(feed, time.monotonic() + _PROBE_SECONDS).ranges)
        return found


def _unknown(value: ir.Value) -> InputError:
    return InputError(
        f"cannot tell how large {value.name} gets, and the model must be cut there",
        hint="build with --data, or with --ranges from `trtbuild collect`",
    )
