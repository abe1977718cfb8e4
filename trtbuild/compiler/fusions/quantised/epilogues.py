"""Give each quantised Linear the nodes after it that its epilogue can take."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.fusions.linear.chain import Chain, Reader
from trtbuild.compiler.fusions.linear.fusion import bypass
from trtbuild.compiler.normalise import prune
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import constant
from trtbuild.plugins.quantised.linear import QuantisedLinear
from trtbuild.plugins.spec import DOMAIN


class _Reader(Reader):
    def is_bare(self, node: ir.Node) -> bool:
        is_known = all(value in self.sizes.dims for value in (*node.inputs[:1], *node.outputs))
        is_ready = is_known and node not in self.taken and operator_of(node) == QuantisedLinear()
        return is_ready and all(constant(value) is not None for value in node.inputs[1:])

    def _start(self, node: ir.Node) -> Chain:
        weights, scales, bias = (np.asarray(constant(value)) for value in node.inputs[1:])
        return Chain(inputs_of(node)[0], weights, bias, (node,), node.outputs[0], scales=scales)

    def _like(self, node: ir.Node, chain: Chain) -> Chain | None:
        other = self._affine(self._start(node)) if self.is_bare(node) else None
        return other if other and other.weights.shape == chain.weights.shape else None

    def _gate(self, gate: Chain, values: Chain) -> Chain | None:
        return None if len(gate.weights) % 8 else super()._gate(gate, values)

    def _upcast(self, chain: Chain) -> Chain:
        return chain

    def _residual(self, chain: Chain) -> Chain:
        found, dims = super()._residual(chain), self.sizes.dims
        return found if found.residual and dims[found.residual] == dims[found.end] else chain


@compiler_pass(when=lambda unit: unit.has(f"{DOMAIN}.{QuantisedLinear.name()}"))
def fuse_quantised_epilogues(unit: Unit) -> None:
    graph = unit.model.graph
    reader, editor = _Reader(unit.shapes, unit.spared), Editor(graph)
    for node in list(graph):
        if not reader.is_bare(node) or not (chain := reader.read(node)).nodes[1:]:
            continue
        parts = [chain, *filter(None, [chain.values])]
        reader.taken.update(*(part.nodes for part in parts))
        operator = QuantisedLinear(chain.activation, chain.alpha, gated=bool(chain.values))
        operator = replace(operator, residual="before") if chain.residual else operator
        (result,) = Emitter(editor, chain.nodes[0]).operator(
            operator,
            chain.x,
            np.concatenate([part.weights for part in parts]),
            np.concatenate([np.asarray(part.scales, np.float32) for part in parts]),
            np.concatenate([part.bias.astype(np.float32) for part in parts]),
            *filter(None, [chain.residual]),
        )
        bypass(chain, result, editor, reader.sizes)
    prune(unit.model)
    graph.sort()
