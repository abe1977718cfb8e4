"""The passes, in order, and the loop that runs them."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from trtbuild.compiler.analysis.shapes import revision
from trtbuild.compiler.fusions import stand_ins, topk
from trtbuild.compiler.fusions.attention import fusion as attention
from trtbuild.compiler.fusions.conv import fusion as conv
from trtbuild.compiler.fusions.fpn import paste, pooling, resize
from trtbuild.compiler.fusions.nms import fusion as nms
from trtbuild.compiler.normalise import prune, raise_opset
from trtbuild.compiler.passes import (
    append_nms,
    fold_affine,
    gelu,
    learn_types,
    nms_guards,
    patches,
    stack_topk,
)
from trtbuild.compiler.passes.faults import table as faults
from trtbuild.compiler.passes.simplify import may_select, simplify
from trtbuild.compiler.precision import downcast, named
from trtbuild.compiler.unit import Pass, Unit
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import op
from trtbuild.progress import Progress, silent

log = logging.getLogger(__name__)

_simplify_selection = replace(simplify, when=may_select, opset=12)  # Its Min and Max take integers.

PASSES = (
    named.resolve_names,
    downcast.convert_opset,
    append_nms.append_nms,
    _simplify_selection,
    nms_guards.drop_nms_guards,
    stand_ins.fuse_stand_ins,
    _simplify_selection,
    pooling.fuse_pooling,
    pooling.fuse_roi_align,
    paste.fuse_mask_pasting,
    _simplify_selection,
    nms.fuse_nms,
    _simplify_selection,
    stack_topk.stack_topk,
    _simplify_selection,
    topk.fuse_topk,
    _simplify_selection,
    resize.fuse_resize,
    _simplify_selection,
    nms.warn_of_nms_cap,
    replace(simplify, when=attention.is_rewritten, opset=11),  # Its Slice takes inputs.
    attention.fuse_attention,
    attention.respell_attention,
    learn_types.learn_types,
    patches.patches_as_matmul,
    gelu.gelu_as_tanh,
    replace(simplify, when=conv.is_fused, opset=11),
    fold_affine.fold_affine,
    downcast.downcast,
    conv.fuse_convolutions,
    faults.avoid_faults,
)
ROUNDING = PASSES.index(downcast.downcast)
"""Where the check starts again, when it tries other nodes in FP32."""

Observer = Callable[[Pass, Unit], None]


def run_passes(
    unit: Unit,
    passes: Sequence[Pass] = PASSES,
    progress: Progress = silent,
    observe: Observer = lambda done, unit: None,
) -> Unit:
    """Run those that apply, in place, and show `observe` the unit after each."""
    for each in passes:
        if each.rewrite in unit.decisions.dropped or not each.when(unit):
            continue
        progress(f"Running the pass {each.name}", 0, None)
        start, regions = time.perf_counter(), len(unit.report.regions)
        operators = Counter(map(op, unit.model.graph))
        unit.model = raise_opset(unit.model, each.opset)
        before = revision(unit.model)
        each.run(unit)
        if is_changed := revision(unit.model) != before:
            prune(unit.model)
            infer_types(unit.model)
            unit.report.rewrites |= {each.rewrite: None} if each.rewrite else {}
        effect = _effect(operators, unit, regions) or ("edited" if is_changed else "no change")
        log.debug("pass %s: %.3f s: %s", each.name, time.perf_counter() - start, effect)
        observe(each, unit)
    return unit


def _effect(before: Counter[str], unit: Unit, regions: int) -> str:
    change = Counter(map(op, unit.model.graph))
    change.subtract(before)
    nodes = ", ".join(f"{number:+} {kind}" for kind, number in change.most_common() if number)
    choices = Counter((c.fused, c.reason) for c in unit.report.regions[regions:])
    told = [f"{n} {'fused' if fused else 'left'} ({why})" for (fused, why), n in choices.items()]
    return "; ".join(filter(None, [nodes, *told]))
