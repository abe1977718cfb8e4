"""The nodes that go to the host though TensorRT could take them."""

from __future__ import annotations

import logging

import onnx_ir as ir

from trtbuild.compiler.precision.structure import MOVES
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.errors import InputError, did_you_mean
from trtbuild.model.structure import all_nodes, constant, describe, name_of, op

log = logging.getLogger(__name__)

_SIGN_TESTS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_NOISY_PHASE = (
    "a phase is taken from it, and ONNX Runtime's rounding decides the first and last bins' sign"
)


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
    for name in unit.options.on_host:
        _put_on_host(unit, makers[name], "--on-host asks for it")


@compiler_pass(when=lambda unit: unit.has("STFT", "DFT"))
def keep_phases(unit: Unit) -> None:
    """Leave to ONNX Runtime a transform whose results' signs are tested, as atan2 is exported.

    The imaginary parts of two bins are 0 on the GPU, and noise there, which turns pi into -pi.
    """
    for node in all_nodes(unit.model.graph):
        if op(node) in ("STFT", "DFT") and _sign_is_tested(node.outputs[0]):
            if unit.is_bundle:
                _put_on_host(unit, node, _NOISY_PHASE)
            else:
                log.warning("%s: %s; a bundle keeps it on the host", describe(node), _NOISY_PHASE)


def _sign_is_tested(value: ir.Value) -> bool:
    def tests(user: ir.Node) -> bool:
        if op(user) in _SIGN_TESTS:
            return any(
                array is not None and not array.any() for array in map(constant, user.inputs)
            )
        moves = op(user) in MOVES and user.outputs[0].dtype == value.dtype
        return op(user) == "Sign" or (moves and any(map(_sign_is_tested, user.outputs)))

    return any(map(tests, value.consumers()))


def _put_on_host(unit: Unit, node: ir.Node, reason: str) -> None:
    unit.on_host = {name_of(value): reason for value in node.outputs if value.name} | {
        **unit.on_host
    }
    unit.spared = {*unit.spared, *unit.on_host}
