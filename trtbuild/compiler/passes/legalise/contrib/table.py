"""The table of these rewrites, and the pass that applies it."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.compiler.normalise import raise_opset
from trtbuild.compiler.passes.legalise.contrib import (
    aliases,
    attention,
    embedding,
    gelu,
    group_norm,
    group_query,
    multi_head,
    norms,
    products,
    rotary,
)
from trtbuild.compiler.passes.legalise.contrib.parts import INSIDE, OPSET
from trtbuild.compiler.passes.legalise.rewrite import Rewrite, apply_rewrites
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import all_nodes, label, name_of, op

log = logging.getLogger(__name__)

REWRITES: tuple[Rewrite, ...] = (
    aliases.alias,
    attention.attention,
    embedding.embed_layer_norm,
    gelu.bias_split_gelu,
    gelu.fast_gelu,
    gelu.gelu,
    gelu.gemm_fast_gelu,
    gelu.quick_gelu,
    group_norm.group_norm,
    group_query.group_query_attention,
    multi_head.multi_head_attention,
    norms.bias_add,
    norms.simplified_layer_norm,
    norms.skip_layer_norm,
    norms.skip_simplified_layer_norm,
    products.fused_conv,
    products.fused_gemm,
    products.fused_matmul,
    products.nhwc_conv,
    rotary.rotary_embedding,
)
_UNMARKED = ("LayerNormalization", "SimplifiedLayerNormalization")
"""ONNX Runtime has these in ONNX's own domain, at any opset."""
_ASIDE = "trtbuild.aside"


@compiler_pass()
def legalise_contrib(unit: Unit) -> None:
    spell_out(unit, REWRITES)


def spell_out(unit: Unit, rewrites: Sequence[Rewrite]) -> None:
    """Apply rewrites that make many nodes of one, and tell the precision policy about those."""
    if unit.model.opset_imports.get("", OPSET) < OPSET and unit.has(*_UNMARKED):
        unit.model = _with_layer_norm(unit.model)
    before = {label(node) for node in unit.model.graph}
    unit.named = {reason: [*names] for reason, names in unit.named.items()}  # Copies share it.
    done = None
    while done != unit.report.legalised:  # With no declared shapes, each layer takes its rounds.
        done = dict(unit.report.legalised)
        apply_rewrites(unit, rewrites)
    made = [node for node in unit.model.graph if label(node) not in before]
    for names in unit.named.values():  # A node that is named for FP32 stands for all its parts.
        wanted = before.intersection(names)
        names += [label(node) for node in made if label(node).rpartition("/")[0] in wanted]
    known = unit.magnitudes or {}
    inner = (name_of(value) for node in made for value in node.outputs)
    missing = [n for n in inner if n not in known and INSIDE in n and n.split(INSIDE)[0] in known]
    if missing and unit.precision.needs_magnitudes:
        log.warning(
            "no magnitudes were collected inside ONNX Runtime's operators, so parts of them stay "
            "in FP32; collect again"
        )
        unit.magnitudes = {**known, **dict.fromkeys(missing, math.inf)}


def _with_layer_norm(model: ir.Model) -> ir.Model:
    """Raise the opset, with the nodes that ONNX's converter would refuse hidden from it."""
    for node in all_nodes(model.graph):
        node.domain = _ASIDE if op(node) in _UNMARKED else node.domain
    model.opset_imports[_ASIDE] = 1
    model = raise_opset(model, OPSET)
    del model.opset_imports[_ASIDE]
    for node in all_nodes(model.graph):
        node.domain = "" if node.domain == _ASIDE else node.domain
    infer_types(model)
    return model
