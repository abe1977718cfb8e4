"""The shapes at which a graph's kernels will run, so that they can be made ready beforehand."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from trtbuild.artifact.manifest import KernelUse
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.partition.cut_ranges import CutRanges
from trtbuild.errors import InputError
from trtbuild.model.operators import data_inputs, is_ours, operator_of
from trtbuild.model.structure import signature
from trtbuild.plugins.compiler import Device
from trtbuild.plugins.elementwise.view import View
from trtbuild.plugins.spec import Operator
from trtbuild.shapes.ranges import Point, Range, Ranges, excesses
from trtbuild.shapes.signature import TensorSpec
from trtbuild.shapes.statistics import Collection

_COMMONEST = 4
_DEVICES = Device(80, 108), Device(90, 132)


def usual_points(collection: Collection | None, profiles: Sequence[Ranges]) -> list[Point]:
    """Return the commonest, the smallest and the largest collected shapes in the profiles."""
    statistics = collection and collection.statistics
    counts = statistics.counts() if statistics else Counter[Point]()
    held = [p for p, _ in counts.most_common() if any(not excesses(own, p) for own in profiles)]
    ends = [end(held, key=Point.sort_key) for end in (min, max)] if held else []
    return [*dict.fromkeys([*held[:_COMMONEST], *ends])]


def kernel_uses(
    model: ir.Model, profiles: Sequence[Ranges], collected: Ranges, points: Sequence[Point] = ()
) -> tuple[list[KernelUse], list[KernelUse]]:
    """Return the uses at each profile's opt, and those at `points` that need other programs."""
    found, further = dict[str, KernelUse](), dict[object, KernelUse]()
    needs = set[object]()
    for profile in profiles:
        for operator, use in _uses(model, profile, collected):
            if repr(use) not in found:
                found[repr(use)] = use
                needs.add(_need(operator, use) if points else None)
    seen = set(found)
    for point in points if found else ():
        profile = next(own for own in profiles if not excesses(own, point))
        moved = {name: _with_opt(bounds, point.range_of(name)) for name, bounds in profile.items()}
        for operator, use in _uses(model, moved, collected):
            if repr(use) not in seen and (need := _need(operator, use)) not in needs:
                further.setdefault(need, use)
            seen.add(repr(use))
    return [*found.values()], [use for need, use in further.items() if need]


def _with_opt(bounds: Range, point: Range) -> Range:
    values = bounds.values and point.values and _with_opt(bounds.values, point.values)
    return replace(bounds, opt=point.opt, values=values or bounds.values)


def _need(operator: Operator, use: KernelUse) -> object:
    """Return what tells uses apart that would be compiled or timed apart."""
    tensors = use.tensors()
    with contextlib.suppress(InputError):
        programs = [p for device in _DEVICES for p in operator.variants(*tensors, device)]
        return operator, repr(operator.tuning_key(*tensors)), frozenset(programs)
    return None


def _uses(
    model: ir.Model, profile: Ranges, collected: Ranges
) -> Iterator[tuple[Operator, KernelUse]]:
    ours = [(node, own) for node in model.graph if is_ours(node) and (own := operator_of(node))]
    if not (ours := [(node, own) for node, own in ours if not isinstance(own, View)]):
        return
    ranges = CutRanges(model, shapes_of(model), profile, collected)
    for node, operator in ours:
        with contextlib.suppress(InputError):  # Then it is made ready at its first call.
            given = data_inputs(node, operator)
            inputs, outputs = (
                [
                    TensorSpec("", spec.dtype, ranges.of(v).opt)
                    for v, spec in zip(side, signature(side), strict=True)
                ]
                for side in (given, node.outputs)
            )
            weights = [n for n, value in enumerate(given) if value.is_initializer()] or None
            use = KernelUse(operator.name(), operator.attributes(), inputs, outputs, weights)
            yield operator, use
