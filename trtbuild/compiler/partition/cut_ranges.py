"""The ranges of the tensors at a bundle's cuts, for the whole of the input profile."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.calibration.probe import Probe
from trtbuild.compiler.analysis.shapes import Sizes
from trtbuild.cpu.executor import Executor
from trtbuild.errors import InputError
from trtbuild.model.edit import extract
from trtbuild.model.inference import infer_types
from trtbuild.model.operators import is_ours
from trtbuild.model.structure import name_of, op, signature
from trtbuild.shapes.feeds import synthesise
from trtbuild.shapes.intervals import LARGEST_DIM
from trtbuild.shapes.ranges import Point, Range, Ranges
from trtbuild.shapes.symbolic import Expr, Size, substitute

log = logging.getLogger(__name__)


class CutRanges:
    """Bounds are proved where they can be. Otherwise they are what was collected and probed."""

    def __init__(self, model: ir.Model, sizes: Sizes, profile: Ranges, collected: Ranges) -> None:
        self._model, self._sizes = model, sizes
        self._profile, self._collected = profile, collected
        self._bounds = sizes.bounds(profile, self._observed)

    def of_dims(self, dims: Sequence[Size]) -> Range:
        low, opt, high = [], [], []
        for dim in dims:
            least, most = self._bounds(dim)
            low.append(max(least, 0))
            high.append(min(most, LARGEST_DIM))
            opt.append(min(max(substitute(dim, self._typical), least, 1), high[-1]))
        return Range(tuple(low), tuple(opt), tuple(high))

    def of(self, value: ir.Value) -> Range:
        if value.is_graph_input():
            return self._profile[name_of(value)]
        if value not in self._sizes.dims:
            raise _unknown(value)
        return self.of_dims(self._sizes.dims[value])

    def cross_checked(self, value: ir.Value) -> Range:
        proved, seen = self.of(value), self._collected.get(name_of(value))
        if seen is None or len(seen.min) != len(proved.min) or proved.widened(seen) == proved:
            return proved
        log.warning(
            "%s was collected outside the bounds worked out for it; both are kept", value.name
        )
        return proved.widened(seen)

    def _typical(self, symbol: Expr) -> int:
        value, index = self._sizes.origins[symbol], symbol.args[1]
        seen = (self._collected if value.producer() else self._profile).get(name_of(value))
        seen = seen.values if seen and symbol.op == "value" else seen
        if seen and index < len(seen.opt):
            return int(seen.opt[index])
        most = self._sizes.limits.get(symbol, (0, None))[1]
        return int(
            self._observed(value).opt[index] if most is None else substitute(most, self._typical)
        )

    def _observed(self, value: ir.Value) -> Range:
        found = [
            ranges[value.name]
            for ranges in (self._collected, *self._probed)
            if value.name in ranges
        ]
        found = [seen for seen in found if len(seen.min) == len(self._sizes.dims[value])]
        if not found:
            raise _unknown(value)
        return functools.reduce(Range.widened, found)

    @functools.cached_property
    def _probed(self) -> list[Ranges]:
        probe, found = Probe(self._model), []
        for corner in ("opt", "min", "max"):
            feed = synthesise(signature(self._model.graph.inputs), Point.at(self._profile, corner))
            with contextlib.suppress(InputError):  # Made-up data may not suit the model.
                shapes = probe.observe(feed).shapes
                found.append({name: Range.exactly(shape) for name, shape in shapes.items()})
        return found


def _unknown(value: ir.Value) -> InputError:
    return InputError(
        f"cannot tell how large {value.name} gets, and the model must be cut there",
        hint="build with --data, or with --ranges from `trtbuild collect`",
    )


def learn_types(model: ir.Model, profile: Ranges) -> None:
    """Run the operators that only ONNX Runtime knows, so that what follows can leave the host."""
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
    infer_types(model)
