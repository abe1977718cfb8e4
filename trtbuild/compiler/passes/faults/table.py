"""The table of faults, and the pass that applies it. `benchmarks.node_tests` finds them."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from trtbuild.artifact.backends import Backend
from trtbuild.compiler.analysis.matching import NoMatchError
from trtbuild.compiler.analysis.shapes import ShapeAnalysis, shapes_of
from trtbuild.compiler.normalise import prune, raise_opset
from trtbuild.compiler.passes.faults import arithmetic, control, fills, geometry, resizing
from trtbuild.compiler.passes.faults.site import MENDED, Site
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import all_nodes, describe, op

log = logging.getLogger(__name__)

Release = tuple[int, ...]

_ALL: tuple[Release, Release] = ((0,), (999,))
_TENSORRT = {"tensorrt": _ALL}


@dataclass(frozen=True)
class Fault:
    operators: str
    what: str
    affects: Callable[[Site], object] = lambda site: True
    remedy: Callable[[Site, Emitter], arithmetic.Results] | None = None
    """Makes the same results another way. With none, the node is kept from the back end."""
    releases: Mapping[str, tuple[Release, Release]] = field(
        default_factory=lambda: {"tensorrt": _ALL, "tensorrt-rtx": _ALL}
    )
    """The first that has it, and the first that is shown not to. The back ends share their parser
    and compiler, so by default what was seen on TensorRT-RTX 1.6 is held against all.
    """

    def is_in(self, target: Backend) -> bool:
        first, end = self.releases.get(target.name, ((), ()))
        return first <= target.release < end


FAULTS = (
    Fault("MaxPool AveragePool LpPool",
          "with ceil_mode it keeps a window that starts in the padding, and counts the overhang",
          geometry.may_overhang, geometry.pool_rounding_down),
    Fault("ConvTranspose", "it takes an odd row off the wrong side to reach output_shape",
          geometry.crops_unevenly, geometry.explicit_pads),
    Fault("Add Sub", "its builder fails on a 1-D convolution plus one number",
          fills.shifts_a_1d_convolution, fills.one_number_a_channel),
    Fault("Pad", "it wraps before it crops", geometry.wraps_and_may_crop, geometry.crop_then_wrap),
    Fault("Slice",
          "stepping back to the largest integer gives nothing, not the elements to the start",
          geometry.steps_back_to_no_end, geometry.end_before_the_start),
    Fault("Resize", "it rounds a coordinate between two pixels otherwise than ONNX Runtime",
          geometry.may_meet_ties, geometry.gather_pixels),
    Fault("Resize", "with a fractional scale it spoils another Resize of the same tensor",
          resizing.scales_by_a_fraction_beside_others, resizing.gather_each_axis),
    Fault("GridSample", "it takes opset 20's mode linear for nearest",
          geometry.names_its_default_mode, geometry.default_mode, _TENSORRT),
    Fault("GridSample", "it takes opset 20's mode cubic for nearest",
          lambda site: site.attribute("mode") == "cubic", releases=_TENSORRT),
    Fault("LogSoftmax", "it takes the Log of a Softmax that has underflowed",
          remedy=arithmetic.log_softmax),
    Fault("ReduceLogSumExp", "its Exp overflows", arithmetic.sums_exponentials,
          arithmetic.log_sum_exp),
    Fault("ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp",
          "with noop_with_empty_axes it skips the step for each element",
          arithmetic.reduces_nothing, arithmetic.each_element_alone),
    Fault("ReduceMean", "it rounds int64", arithmetic.averages_int64, arithmetic.integer_mean),
    Fault("Clip", "a constant min above the max wins", arithmetic.has_crossed_bounds,
          arithmetic.upper_bound_alone),
    Fault("Clip", "it misreads 8-bit bounds", arithmetic.is_on_bytes),
    Fault("Trilu", "its upper triangle is wrong", arithmetic.is_upper, arithmetic.upper_triangle),
    Fault("Attention", "is_causal ignores nonpad_kv_seqlen",
          lambda site: site.attribute("is_causal") and site.input(6)),
    Fault("Attention", "a row that the mask hides whole is NaN, not 0", arithmetic.may_hide_a_row,
          arithmetic.zero_hidden_rows),
    Fault("TensorScatter", "it would overwrite the caller's input"),
    Fault("GRU LSTM", "its compiler may hang on a few units at batch 1", control.has_few_units,
          control.more_units),
    Fault("LSTM", "with no sequence_lens it is wrong beside one on the same input that has them",
          control.lacks_lengths_beside_others, control.whole_lengths),
    Fault("RNN GRU LSTM", "with sequence_lens its parser takes only FP32",
          control.has_lengths_in_16_bits, control.in_fp32),
    Fault("RNN GRU LSTM", "its compiler fails on a forward layer whose input was just upcast",
          control.reads_an_upcast, control.negate_both),
    Fault("LSTM", "its clip differs from ONNX's", lambda site: site.attribute("clip") is not None),
    Fault("Loop", "its scan outputs do not end where its condition does",
          control.scans_and_may_stop),
    Fault("Loop", "with no first condition it ignores the body's, which ONNX Runtime obeys",
          control.lacks_a_condition, control.true_at_first),
    Fault("NonMaxSuppression", "with no threshold it drops the boxes that score 0 or less",
          control.has_no_threshold, control.lowest_threshold, _TENSORRT),
    Fault("NonMaxSuppression", "it orders an image's rows by score, and not by class first",
          control.may_have_classes, control.one_class_an_image, _TENSORRT),
)  # fmt: skip


def _found(model: ir.Model, fault: Fault, sizes: Callable[[], ShapeAnalysis]) -> Iterator[Site]:
    kinds = fault.operators.split()
    for node in [node for node in all_nodes(model.graph) if op(node) in kinds]:
        marks = node.outputs[0].meta.get(MENDED, ())
        site = Site(node, model.opset_imports[""], sizes, (*marks, fault.what))
        try:
            is_affected = fault.what not in marks and fault.affects(site)
        except NoMatchError:  # It is not shown to be safe.
            is_affected = True
        yield from [site] if is_affected else []


def _faults(model: ir.Model, target: Backend) -> list[Fault]:
    kinds = {*map(op, all_nodes(model.graph))}
    return [f for f in FAULTS if f.is_in(target) and kinds.intersection(f.operators.split())]


def _lazy_sizes(model: ir.Model) -> Callable[[], ShapeAnalysis]:
    return functools.cache(lambda: shapes_of(model))


@compiler_pass()
def avoid_faults(unit: Unit) -> None:
    """Rewrite each node that has a fault with a remedy, and count them."""
    model, target = unit.model, unit.backend
    done, sizes = Counter[str](), _lazy_sizes(model)
    for fault in _faults(model, target):
        if not fault.remedy or not any(_found(model, fault, sizes)):
            continue
        model = raise_opset(model, 12)  # The first whose Min and Max take integers.
        editor = Editor(model.graph)
        for site in list(_found(model, fault, _lazy_sizes(model))):
            node = site.node
            try:
                results = fault.remedy(site, Emitter(editor, node))
            except NoMatchError as why:
                log.debug("%s is not rewritten, as %s", describe(node), why)
                continue
            for old, new in zip(node.outputs, results, strict=True):
                if old is not new and old.name:
                    editor.take_over(old, new)
            done[f"{node.op_type}: {fault.what}"] += 1
        prune(model)
        infer_types(model)
        sizes = _lazy_sizes(model)
    unit.model, unit.report.avoided = model, dict(done)


def faulty_nodes(model: ir.Model, target: Backend) -> dict[ir.Node, str]:
    """Return why each of the main graph's nodes must be kept from the back end."""
    sizes = _lazy_sizes(model)
    found = {s.node: f.what for f in _faults(model, target) for s in _found(model, f, sizes)}
    return {
        node: f"{'' if inner is node else f'it holds {describe(inner)}: '}"
        f"TensorRT gets it wrong: {found[inner]}"
        for node in (model.graph if found else ())
        for inner in all_nodes([node])
        if inner in found
    }
