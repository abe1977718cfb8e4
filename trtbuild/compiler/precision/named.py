"""The nodes that the user, or an earlier attempt, names for FP32."""

from __future__ import annotations

from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.errors import InputError, did_you_mean
from trtbuild.model.structure import name_of

BY_THE_CHECK = "found by the check"


@compiler_pass(
    when=lambda unit: (
        unit.options.keep_fp32 or unit.decisions.repaired or unit.decisions.kept_in_fp32
    )
)
def resolve_names(unit: Unit) -> None:
    """Note each named node's tensors, by which it can be followed through rewrites."""
    graph, asked = unit.model.graph, unit.options.keep_fp32
    made = {name_of(v): [name_of(v)] for node in graph for v in node.outputs if v.name}
    made |= {node.name: [*map(name_of, node.outputs)] for node in graph if node.name}
    for name in set(asked) - made.keys():
        raise InputError(
            f"--keep-fp32: the model has no node or tensor '{name}'",
            hint=did_you_mean(name, made) or "give a node's name, or that of its result",
        )
    named = {"asked for": asked, "found by --verify": unit.decisions.repaired}
    for reason, nodes in (unit.decisions.kept_in_fp32 or {}).items():
        named[reason] = [*nodes, *named.get(reason, ())]
    unit.named = {
        reason: [other for name in names for other in (name, *made.get(name, ()))]
        for reason, names in named.items()
    }
    unit.spared = {*unit.named["asked for"], *unit.named["found by --verify"]}
