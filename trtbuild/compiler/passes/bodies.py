"""Compile the bodies that a bundle will build apart, each as a model of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.analysis.value_rules import boxed
from trtbuild.compiler.normalise import raise_opset
from trtbuild.compiler.partition.control import must_open, typed_body
from trtbuild.compiler.precision.named import BY_THE_CHECK
from trtbuild.compiler.precision.share import fp32_share
from trtbuild.compiler.unit import Report, Unit
from trtbuild.model.bodies import bodies, put_back
from trtbuild.model.dependence import SIZE_TYPES
from trtbuild.model.structure import is_named, label, reads
from trtbuild.shapes.intervals import LARGEST_DIM
from trtbuild.shapes.ranges import Range, Ranges
from trtbuild.shapes.symbolic import Size

_WHOLE = (BY_THE_CHECK, "asked for", "found by --verify")
"""The reasons for which an If or a Loop that is kept in FP32 keeps all inside it so."""


def compile_bodies(unit: Unit, compile_: Callable[[Unit], Unit]) -> None:
    """Run `compile_` on each. Their inputs' profiles are what is proved, and so may be vast."""
    while True:
        sizes = ShapeAnalysis(unit.model, fetching=True)
        done = [
            (graph, given, compile_(_unit_for(unit, node, body, _profile(unit, sizes, given))))
            for node in unit.model.graph
            if must_open(node, sizes, unit.on_host) and not is_named(node.outputs, unit.on_host)
            if all(v in sizes.dims for v in (*reads(node), *bodies(node)[0].inputs))
            for graph in bodies(node)
            for body, given in [typed_body(unit.model, graph, sizes)]
        ]
        opset = max((inner.model.opset_imports[""] for *_, inner in done), default=0)
        if opset <= unit.model.opset_imports[""]:
            break
        unit.model = raise_opset(unit.model, opset)  # A model has one, so it all starts again.
    for graph, given, inner in done:
        put_back(unit.model, graph, inner.model, given)
        unit.report.add(inner.report)
    if done and unit.precision.is_reduced:
        report = unit.report
        report.fp32_share, report.fp32_cause = fp32_share(
            unit.model, unit.profile, report.kept_in_fp32
        )


def _unit_for(unit: Unit, node: ir.Node, body: ir.Model, profile: Ranges) -> Unit:
    kept = unit.report.kept_in_fp32
    options = unit.options
    if any(label(node) in kept.get(reason, ()) for reason in _WHOLE):
        options = replace(options, precision="fp32")
    else:
        for reason in [*kept]:  # The node itself is in no precision.
            if not (names := [name for name in kept[reason] if name != label(node)]):
                del kept[reason]
            else:
                kept[reason] = names
    return replace(unit, model=body, profile=profile, options=options, report=Report())


def _profile(unit: Unit, sizes: ShapeAnalysis, given: dict[str, ir.Value]) -> Ranges:
    bounds = sizes.bounds(unit.profile)

    def of(numbers: list[Size], floor: int) -> Range:
        spans = [(max(low, floor), min(high, LARGEST_DIM)) for low, high in map(bounds, numbers)]
        usual = sizes.at(numbers, unit.profile, lambda symbol: 1)
        opt = (min(max(size, low), high) for size, (low, high) in zip(usual, spans, strict=True))
        return Range(tuple(low for low, _ in spans), tuple(opt), tuple(high for _, high in spans))

    return {
        name: replace(
            of([*sizes.dims[value]], 0),
            values=of([*boxed(held).flat], -LARGEST_DIM)
            if held is not None and value.dtype in SIZE_TYPES
            else None,
        )
        for name, value in given.items()
        for held in [sizes.contents.get(value)]
    }
