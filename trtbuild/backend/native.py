"""Turn a graph's operators of ours into launch descriptions for the native plugin library."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import onnx_ir as ir

from trtbuild.artifact.backends import Backend
from trtbuild.compiler.analysis.shapes import ShapeAnalysis, shapes_of
from trtbuild.compiler.analysis.value_rules import boxed
from trtbuild.errors import InputError
from trtbuild.gpu.devices import find_gpu
from trtbuild.model.operators import data_inputs, is_ours, operator_of
from trtbuild.model.structure import all_nodes, describe, name_of
from trtbuild.options.build import BuildOptions
from trtbuild.options.builder import targets
from trtbuild.plugins.compiler import architectures_known, cubin_and_ptx
from trtbuild.plugins.native import encoding, node
from trtbuild.progress import Progress
from trtbuild.shapes.intervals import LARGEST_DIM
from trtbuild.shapes.ranges import Ranges, Span
from trtbuild.shapes.symbolic import Size

_RTX_GENERATIONS, _GENERATIONS = (80, 120), (80, 90, 100, 120)
"""For a plan that runs on sm80 and later. A cubin serves the later GPUs of its generation."""


def architectures(backend: Backend, options: BuildOptions) -> list[int]:
    """Return those that get cubins. PTX serves any other GPU that the plan runs on."""
    named = targets(backend, options, find_gpu(options.device))
    if named and options.hardware_compatibility != "ampere-plus":
        return sorted({int(target.removeprefix("sm")) for target in named})
    generations = _RTX_GENERATIONS if backend.is_rtx else _GENERATIONS
    return [each for each in generations if each in architectures_known()]


def descriptions(
    model: ir.Model, profile: Ranges, collected: Ranges, wanted: Sequence[int], progress: Progress
) -> dict[str, bytes]:
    """Return the bytes for each node of ours, by the name of its first output."""
    bounded = _Bounded(shapes_of(model), profile, collected)
    nodes = {name_of(n.outputs[0]): bounded.node(n) for n in all_nodes(model.graph) if is_ours(n)}
    described = {each: node.describe(each, wanted) for each in dict.fromkeys(nodes.values())}
    jobs = {
        (program, target.architecture): None
        for each in described.values()
        for target in each.targets
        for program in target.programs
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC lets go of the interpreter.
        for done, _ in enumerate(pool.map(lambda job: cubin_and_ptx(*job), jobs), 1):
            progress("Compiling kernels", done, len(jobs))
    encoded = {each: encoding.encode(own) for each, own in described.items()}
    return {name: encoded[each] for name, each in nodes.items()}


class _Bounded:
    """Only what is proved bounds a size, since a plan cannot be rebuilt where it runs."""

    def __init__(self, sizes: ShapeAnalysis, profile: Ranges, collected: Ranges) -> None:
        self._sizes, self._seen, self._bounds = sizes, collected | profile, sizes.bounds(profile)

    def _span(self, size: Size, least: int, most: int) -> Span:
        low, high = (min(max(end, least), most) for end in self._bounds(size))
        (usual,) = self._sizes.at([size], self._seen, lambda symbol: 1)
        return Span(low, min(max(usual, low), high), high)

    def _dims(self, value: ir.Value) -> node.Spans:
        return tuple(self._span(dim, 0, LARGEST_DIM) for dim in self._sizes.dims.get(value, ()))

    def _contents(self, value: ir.Value) -> node.Spans | None:
        if value in self._sizes.contents:
            elements = boxed(self._sizes.contents[value]).flat
            return tuple(self._span(size, -LARGEST_DIM, LARGEST_DIM) for size in elements)
        shape = self._sizes.static(value)
        return None if shape is None else (Span(0, 1, LARGEST_DIM),) * (shape[0] if shape else 1)

    def node(self, given: ir.Node) -> node.Node:
        operator = operator_of(given)
        assert operator is not None
        inputs = data_inputs(given, operator)
        contents = {v: self._contents(v) for v in given.inputs[len(inputs) :] if v}
        unknown = [v for v in (*inputs, *given.outputs) if v not in self._sizes.dims or not v.dtype]
        if unknown := unknown + [value for value, spans in contents.items() if spans is None]:
            raise InputError(
                f"{describe(given)} cannot be described for the native plugin library",
                f"the type or the rank of {unknown[0].name} is not known",
                hint="declare it in the model, or build without that library",
            )
        return node.Node(
            operator,
            tuple(value.dtype.numpy() for value in inputs if value.dtype),
            tuple(map(self._dims, inputs)),
            tuple(contents[v] or () for v in given.inputs[len(inputs) :] if v),
            tuple(map(self._dims, given.outputs)),
        )
