"""Make generated kernels of the nodes that would otherwise be a plan by themselves."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.fusions.elementwise.encoding import Encoder
from trtbuild.compiler.fusions.elementwise.grouping import Grouping, device_inputs
from trtbuild.compiler.fusions.elementwise.knowledge import Knowledge
from trtbuild.compiler.fusions.elementwise.lowering import Lowering
from trtbuild.compiler.fusions.elementwise.site import known
from trtbuild.compiler.fusions.elementwise.spelling import Speller
from trtbuild.compiler.normalise import raise_opset
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.errors import InputError
from trtbuild.model.dependence import reads_contents
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import is_ours
from trtbuild.model.structure import constant, op
from trtbuild.plugins.elementwise.chain import Chain
from trtbuild.plugins.elementwise.view import View
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.symbolic import product

log = logging.getLogger(__name__)

_MOST_OUTPUTS, _MOST_STEPS = 16, 1024
"""Beyond these, tensors that one kernel could make are dealt to several."""
_MOST_FOLDED = 1 << 24
_OPSET = 12
"""The first whose Min and Max take integers, as sizes need."""


@fusion("elementwise", when=lambda unit: unit.is_bundle and unit.policy.prefers("elementwise"))
def fuse_elementwise(unit: Unit) -> Iterator[Region]:
    rewriter = _Rewriter(unit)
    if rewriter.grouping.levels and unit.model.opset_imports.get("", _OPSET) < _OPSET:
        try:
            unit.model = raise_opset(unit.model, _OPSET)
        except InputError as error:
            log.warning("small plans stay between the kernels, as %s", error.message)
            return
        rewriter = _Rewriter(unit)
    for roots in rewriter.grouping.groups():
        nodes = [known(root.producer()) for root in roots]
        replace = functools.partial(rewriter.replace, roots)
        yield Region(nodes[-1], replace, faster=unit.policy.estimates, parts=nodes)
    rewriter.finish()


class _Rewriter:
    def __init__(self, unit: Unit) -> None:
        self._graph = graph = unit.model.graph
        self._knowledge = Knowledge(unit.model, unit.profile)
        self._sizes = self._knowledge.sizes
        self.grouping = Grouping(unit.model, self._knowledge, unit.on_host)
        self._editor = Editor(graph)
        self._made: dict[ir.Value, ir.Value] = {}

    @functools.cached_property
    def _speller(self) -> Speller:
        return Speller(Emitter(self._editor, self._graph[0]), self._sizes)

    def replace(self, roots: Sequence[ir.Value]) -> None:
        """Emit what makes those tensors. The old nodes stay, for other groups, until `finish`."""
        emit = Emitter(self._editor, known(roots[-1].producer()))
        try:
            encoder, views = self._lowered(roots)
            operator = encoder.operator() if encoder.outputs else None
            steps = sum(len(part.steps) for part in encoder.parts)
            is_small = len(encoder.outputs) <= _MOST_OUTPUTS and steps <= _MOST_STEPS
            expect(is_small or not roots[1:], "it is too large")
        except NoMatchError:
            if not roots[1:]:
                raise
            self.replace(roots[: len(roots) // 2])
            self.replace(roots[len(roots) // 2 :])
            return
        results = self._emitted(emit, operator, encoder) if operator else ()
        self._made.update(zip(encoder.outputs, results, strict=False))
        for root, source in views.items():
            x, dims = self._input(source), self._sizes.dims[root]
            is_same = self._sizes.dims[source] == dims and not root.is_graph_output()
            self._made[root] = (
                x if is_same else emit.operator(View(), x, self._speller.vector(dims))[0]
            )

    def _lowered(self, roots: Sequence[ir.Value]) -> tuple[Encoder, dict[ir.Value, ir.Value]]:
        """Return the kernel, and the roots that need none as they are another tensor's bytes."""
        encoder, views = Encoder(self._knowledge), dict[ir.Value, ir.Value]()
        shapes = defaultdict[object, list[ir.Value]](list)
        for root in roots:
            if self._sizes.constant(root) is not None and not root.is_graph_output():
                self._made[root] = self._input(root)
            else:
                box = tuple(size for size in self._sizes.dims[root] if size != 1)
                shapes[root if root in self.grouping.loops else box].append(root)
        is_inlined = functools.partial(self.grouping.is_inlined, root=roots[0])
        for alike in shapes.values():
            lowering = Lowering.of(self._knowledge, alike, is_inlined)
            stored: dict[object, ir.Value] = {}
            for root in alike:
                source = lowering.same_as(root)
                if source is None or self._constant(source) is not None:
                    source = stored.setdefault((lowering.results[root], root.dtype), root)
                views |= {root: source} if source is not root else {}
            if stored:
                encoder.add(lowering, [*stored.values()])
        return encoder, views

    def _constant(self, value: ir.Value) -> Array | None:
        value = self._made.get(value, value)
        return constant(value) if value.is_initializer() else self._sizes.constant(value)

    def _input(self, value: ir.Value) -> ir.Value:
        value = self._made.get(value, value)
        array = None if value.is_initializer() else self._sizes.constant(value)
        return value if array is None else self._editor.constant(array, f"{value.name}/folded")

    def _emitted(self, emit: Emitter, operator: Chain, encoder: Encoder) -> Sequence[ir.Value]:
        arrays, values = [*map(self._constant, encoder.inputs)], encoder.values
        is_constant = not values and all(array is not None for array in arrays)
        if is_constant and not any(root.is_graph_output() for root in encoder.outputs):
            count = sum(product(self._sizes.dims[root]) for root in encoder.outputs)
            if isinstance(count, int) and count <= _MOST_FOLDED:
                results = operator.reference(*map(known, arrays), np.zeros(0, np.int64))
                return [self._editor.constant(array, "folded") for array in results]
        inputs = map(self._input, encoder.inputs)
        return emit.operator(operator, *inputs, self._speller.vector(values or [0]))

    def finish(self) -> None:
        """Let the graph use the new tensors, and let no Shape keep an old node alive."""
        if not self._made:
            return
        for node in [node for node in self._graph if not reads_contents(node)]:
            maker, result = known(node.inputs[0]).producer(), node.outputs[0]
            if self.grouping.takes(maker) and result not in self._made:
                sizes = self._sizes.contents[result].ravel().tolist()
                new = self._speller.vector(sizes)
                if op(node) == "Size":
                    new = Emitter(self._editor, node).reshape(new)
                for user, index in tuple(result.uses()):
                    user.replace_input_with(index, new)
        for old, new in self._made.items():
            self._swap(old, new)
        self._graph.sort()

    def _swap(self, old: ir.Value, new: ir.Value) -> None:
        """Put the new tensor in the old one's place. Plans keep computing a floating one."""
        kept = [
            (user, index)
            for user, index in old.uses()
            if old.producer() in self.grouping.floating
            and not (is_ours(user) and index < len(device_inputs(user)))
        ]
        is_fresh = new not in self._sizes.dims and not new.is_graph_output()
        (self._editor.take_over if is_fresh else self._editor.replace)(old, new)
        for user, index in kept:
            user.replace_input_with(index, old)
