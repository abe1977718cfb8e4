"""The nodes that the user puts on the host."""

from __future__ import annotations

from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.errors import InputError, did_you_mean
from trtbuild.model.structure import all_nodes, name_of


@compiler_pass(when=lambda unit: unit.options.on_host)
def resolve_on_host(unit: Unit) -> None:
    """Note each named node's tensors, by which it can be followed through rewrites."""
    if not unit.is_bundle:
        raise InputError(
            "--on-host needs a bundle, as a plan has no host segments",
            hint="end the output's name in .trtb",
        )
    nodes = list(all_nodes(unit.model.graph))
    makers = {name: n for n in nodes for name in (*map(name_of, n.outputs), n.name) if name}
    for name in set(unit.options.on_host) - makers.keys():
        raise InputError(
            f"--on-host: the model has no node or tensor '{name}'",
            hint=did_you_mean(name, makers) or "give a node's name, or that of its result",
        )
    unit.on_host = {
        name_of(v) for name in unit.options.on_host for v in makers[name].outputs if v.name
    }
    unit.spared = {*unit.spared, *unit.on_host}
