"""Learn the types and ranks of results that ONNX's inference cannot give."""

from __future__ import annotations

import onnx_ir as ir

from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.cpu.executor import Executor
from trtbuild.errors import InputError
from trtbuild.model.edit import extract
from trtbuild.model.operators import is_ours
from trtbuild.model.structure import name_of, op, signature
from trtbuild.shapes.feeds import synthesise
from trtbuild.shapes.ranges import Point


@compiler_pass(when=lambda unit: unit.is_bundle)
def learn_types(unit: Unit) -> None:
    """Run the operators that only ONNX Runtime knows, so that what follows can leave the host."""
    model, profile = unit.model, unit.profile
    unknown = [
        value
        for node in model.graph
        if not is_ours(node)
        for value in node.outputs
        if (node.domain or op(node) in ("Loop", "Scan")) and value.uses()
        if isinstance(value.type, ir.TensorType | None) and (value.shape is None or not value.dtype)
    ]
    if not unknown:
        return
    part = extract(model, list(model.graph), unknown)
    feed = synthesise(signature(part.graph.inputs), Point.at(profile, "opt"))
    try:
        results = Executor(part).run(feed)
    except InputError:
        return  # What follows stays on the host, and the report says why.
    for value in unknown:
        if hasattr(array := results[name_of(value)], "dtype"):
            value.dtype, value.shape = (
                ir.DataType.from_numpy(array.dtype),
                ir.Shape([None] * array.ndim),
            )
