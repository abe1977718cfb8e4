"""The passes, in order, and the loop that runs them."""

from __future__ import annotations

import logging
import pkgutil
import time
from collections import Counter
from collections.abc import Callable, Sequence

from trtbuild.compiler.analysis.shapes import revision
from trtbuild.compiler.normalise import prune, raise_opset
from trtbuild.compiler.origins import Lineage
from trtbuild.compiler.passes import bodies
from trtbuild.compiler.unit import Pass, Unit, compiler_pass
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import op
from trtbuild.progress import Progress, silent

log = logging.getLogger(__name__)

_ORDER = (
    "precision.named:resolve_names",
    "passes.on_host:resolve_on_host",
    "passes.on_host:keep_phases",
    "passes.legalise.standard.table:legalise_old",
    "passes.legalise.contrib.table:legalise_contrib",
    "fusions.quantised.fusion:fuse_prequantised",
    "passes.legalise.quantised.table:legalise_quantised",
    "passes.legalise.standard.table:legalise_standard",
    "precision.downcast:convert_opset",
    "passes.dropout:drop_dropout",
    "passes.append_nms:append_nms",
    "passes.simplify:simplify_selection",
    "passes.nms_guards:drop_nms_guards",
    "fusions.stand_ins:fuse_stand_ins",
    "passes.simplify:simplify_selection",
    "fusions.fpn.pooling:fuse_pooling",
    "fusions.fpn.pooling:fuse_roi_align",
    "fusions.fpn.paste:fuse_mask_pasting",
    "passes.simplify:simplify_selection",
    "fusions.nms.fusion:fuse_nms",
    "passes.simplify:simplify_selection",
    "passes.stack_topk:stack_topk",
    "passes.simplify:simplify_selection",
    "fusions.topk:fuse_topk",
    "fusions.fpn.resize:fuse_resize",
    "passes.simplify:simplify_selection",
    "fusions.nms.fusion:warn_of_nms_cap",
    "fusions.lacking.fusion:fuse_lacking",
    "passes.simplify:simplify_selection",
    "passes.data_sizes:count_data_sizes",
    "passes.fold_weights:fold_weights",
    "fusions.norm.fusion:fuse_norms",
    "fusions.attention.fusion:simplify_attention",
    "fusions.attention.fusion:scale_queries",
    "fusions.attention.fusion:fuse_attention",
    "fusions.attention.fusion:respell_attention",
    "fusions.recurrent.fusion:fuse_recurrent",
    "passes.learn_types:learn_types",
    "passes.legalise.standard.table:legalise_remaining",
    "passes.legalise.types.table:legalise_types",
    "passes.legalise.types.ends:fuse_casts",
    "passes.patches:patches_as_matmul",
    "passes.gelu:gelu_as_tanh",
    "fusions.conv.fusion:simplify_convolutions",
    "passes.fold_affine:fold_affine",
    "precision.downcast:downcast",
    "precision.ends:convert_ends",
    "quantisation.insertion:quantise",
    "fusions.quantised.fusion:fuse_quantised",
    "fusions.conv.fusion:fuse_convolutions",
    "fusions.quantised.epilogues:fuse_quantised_epilogues",
    "fusions.linear.fusion:fuse_linear",
    "fusions.norm.fusion:fuse_norm_inputs",
    "fusions.quantised.fusion:fuse_quantising",
    "fusions.elementwise.fusion:fuse_elementwise",
    "pipeline:compile_bodies",
    "passes.faults.table:avoid_faults",
)
_WHOLE_MODEL = (
    "resolve-names",
    "resolve-on-host",
    "keep-phases",
    "append-nms",
    "convert-ends",
    "avoid-faults",
    "quantise",
)
"""The passes that a body is not put through by itself."""


@compiler_pass(when=lambda unit: unit.is_bundle and unit.has("If", "Loop"))
def compile_bodies(unit: Unit) -> None:
    passes = [each for each in PASSES if each.name not in _WHOLE_MODEL]
    bodies.compile_bodies(unit, lambda body: run_passes(body, passes))


PASSES: list[Pass] = [pkgutil.resolve_name(f"trtbuild.compiler.{name}") for name in _ORDER]
ROUNDING = _ORDER.index("precision.downcast:downcast")
"""Where the check starts again, when it tries other nodes in FP32."""

Observer = Callable[[Pass, Unit], None]


def run_passes(
    unit: Unit,
    passes: Sequence[Pass] = PASSES,
    progress: Progress = silent,
    observe: Observer = lambda done, unit: None,
) -> Unit:
    """Run those that apply, in place, and show `observe` the unit after each."""
    is_verbose = log.isEnabledFor(logging.DEBUG)
    for each in passes:
        if each.rewrite in unit.decisions.dropped or not each.when(unit):
            continue
        progress(f"Running the pass {each.name}", 0, None)
        start, regions = time.perf_counter(), len(unit.report.regions)
        operators = Counter(map(op, unit.model.graph) if is_verbose else ())
        unit.model = raise_opset(unit.model, each.opset)
        before, lineage = revision(unit.model), Lineage(unit.model)
        each.run(unit)
        unit.notes = {}
        if is_changed := revision(unit.model) != before:
            unit.report.origins = lineage.trace(unit.model, unit.report.origins)
            prune(unit.model)
            infer_types(unit.model)
            unit.report.rewrites |= {each.rewrite: None} if each.rewrite else {}
        if is_verbose:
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
