"""The inputs of our attention: as few products as can be, then at most one kernel for q and k."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.fusions.attention.blocks import Operand
from trtbuild.compiler.fusions.attention.offsets import Shared
from trtbuild.compiler.fusions.attention.operands import (
    ORDERS,
    Source,
    as_stored,
    find_sources,
    merge_projections,
    traced_back,
    without_repeats,
)
from trtbuild.compiler.fusions.attention.packing import merge, unsplit
from trtbuild.compiler.fusions.attention.preparing import Preparation, preparation_of
from trtbuild.model.structure import op, stand_for


class KernelInputs:
    """The maker of nodes that bring q, k and v to the kernel, which stands at `anchor`."""

    def __init__(self, anchor: ir.Node, shared: Shared, spared: Collection[str]) -> None:
        self._anchor, self._shared, self._spared = anchor, shared, spared
        self._sizes, self._reshaper = shared.reshaper.sizes, shared.reshaper
        self._made: dict[object, ir.Value] = {}
        self.scale = 1.0
        """The product of the scales on q and k that have been left out."""
        self.skipped: list[ir.Value] = []
        """The tensors that the block no longer needs."""
        self.replaced: dict[ir.Value, ir.Value] = {}
        """What other nodes are to read in place of tensors that are now made another way."""

    def emit(self, operands: Sequence[Operand]) -> tuple[list[ir.Value], str, tuple[int, ...]]:
        """Return the operator's first inputs, its `layout` and its `heads`."""
        q, k, v = sources = find_sources(operands, self._sizes)
        if q.third is None:
            sources = [q, *without_repeats(k, v, self._sizes)]
        self.scale = sources[0].scale * sources[1].scale
        self.skipped = [value for source in sources for value in source.skipped]
        if q.third is not None:
            sources = [q]
        elif merged := merge_projections(sources, self._shared.emit, self._spared):
            sources = [merged]
        elif all(isinstance(x.dims[x.layout.index(a)], int) for x in sources for a in "hd"):
            sources = self._packed([as_stored(replace(x, scale=1.0), self._sizes) for x in sources])
        return self._read(sources, self._anchor)

    def _packed(self, sources: list[Source]) -> list[Source]:
        cached = [None, *map(self._after_cache, sources[1:])]
        q, k, v = (new or source for new, source in zip(cached, sources, strict=True))
        found = preparation_of([q, k], self._sizes, self._spared)
        given = [*(found.given if found else (q, k)), traced_back(v, v.value, self._sizes, 2)]
        given, self.replaced = merge(
            [unsplit(x, self._sizes) for x in given], self._shared.emit, self._spared
        )
        # Then q cannot depend on the k that is about to be replaced.
        is_together = given[0].value is given[1].value
        if found and (is_together or not cached[1]):
            given[:2] = self._prepared(found, given[:2], [q, k], is_together)
        elif found:
            given[0] = q
        self.skipped += given[2].skipped * (not cached[2])
        return [old if new else x for old, new, x in zip(sources, cached, given, strict=True)]

    def _after_cache(self, source: Source) -> Source | None:
        """Return the new keys or values, if it is those joined to earlier ones."""
        node, dims = source.value.producer(), self._sizes.dims
        if not node or op(node) != "Concat" or source.layout not in ORDERS:
            return None
        new, axis = inputs_of(node)[-1], node.attributes.get_int("axis", 0) % 4
        if dims.get(source.value) != source.dims or source.layout[axis] != "s" or new not in dims:
            return None
        if not all(isinstance(dims[new][source.layout.index(a)], int) for a in "hd"):
            return None
        return traced_back(Source(new, source.layout, dims[new], None, 1.0, []), new, self._sizes)

    def _prepared(
        self, found: Preparation, given: list[Source], old: list[Source], replaces_keys: bool
    ) -> list[Source]:
        keys, made = old[1].value, []
        before = keys.producer() if replaces_keys else None
        results = found.emit(self._shared, *self._read(given, before or self._anchor))
        for result, x in zip(results, old, strict=True):
            stand_for(result, [x.value])
            dims = tuple(x.dims[x.layout.index(axis)] for axis in "bshd")
            self._sizes.dims[result] = dims
            made.append(Source(result, "bshd", dims, None, 1.0, []))
        self.scale *= given[0].scale
        if replaces_keys:
            emit, value = self._shared.emit.standing_for([keys]), results[1]
            if old[1].layout == "bhsd":
                value = emit("Transpose", value, perm=[0, 2, 1, 3])
            wanted = self._sizes.dims[keys]
            self.replaced[keys] = self._reshaper.reshape(emit, value, old[1].dims, wanted)
        return made

    def _read(
        self, sources: Sequence[Source], before: ir.Node
    ) -> tuple[list[ir.Value], str, tuple[int, ...]]:
        self.skipped += (value for source in sources for value in source.skipped)
        self._reshaper.begin(before, self.skipped)
        runs: list[Any] = [x.run or (0, x.dims[x.layout.index("h")]) for x in sources]
        return (
            [*map(self._laid_out, sources)],
            ",".join(source.layout.replace("d", "") + "d" for source in sources),
            sum(runs, ()) if any(source.run for source in sources) else (),
        )

    def _laid_out(self, source: Source) -> ir.Value:
        if (key := (source.value, source.layout, source.dims)) not in self._made:
            emit, own = self._shared.emit, self._sizes.dims.get(source.value, ())
            value = self._reshaper.reshape(emit, source.value, own, source.dims)
            if not source.layout.endswith("d"):
                order = sorted(range(len(source.layout)), key=lambda n: source.layout[n] == "d")
                value = emit.standing_for([value])("Transpose", value, perm=order)
            self._made[key] = value
        return self._made[key]
