"""Ranges for the sizes that only the data decides: what was seen, with headroom."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trtbuild.compiler.analysis.dry_run import DryRun
from trtbuild.compiler.analysis.runnable import nearest_size
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.partition.cut_ranges import CutRanges
from trtbuild.compiler.partition.cutting import Piece
from trtbuild.model.structure import name_of, op
from trtbuild.shapes.intervals import LARGEST_DIM
from trtbuild.shapes.ranges import Corner, Point, Ranges, Span
from trtbuild.shapes.symbolic import Expr, Size, symbols

_ROOM = 2
"""How many times the largest size that was seen an engine takes, before any `--headroom`."""


@dataclass(frozen=True)
class Evidence:
    """What is known of the sizes inside a model."""

    collected: Ranges
    factor: int = _ROOM
    earlier: Ranges = field(default_factory=dict)
    """The ranges to use in place of headroom, when an engine is built again."""


def room_factor(profile: Ranges, collected: Ranges, share: float) -> int:
    """Return a whole factor, which keeps sizes that are multiples of each other so."""
    ratios = [
        top / high
        for name, bounds in profile.items()
        if (seen := collected.get(name)) and seen.is_regular()
        for low, high, top in zip(seen.min, seen.max, bounds.max, strict=False)
        if low < high
    ]
    return math.ceil(round(_ROOM * max([1 + share, *ratios]), 6))


class Learner:
    """A chooser of ranges at whose corners every plan runs, as TensorRT needs."""

    def __init__(
        self,
        sizes: ShapeAnalysis,
        pieces: Sequence[Piece],
        evidence: Evidence,
        needed: Sequence[Size],
    ) -> None:
        """Prepare to choose for the pieces' plans, and for the further sizes that are `needed`."""
        self._sizes, self._evidence = sizes, evidence
        self._plans: list[tuple[Piece, set[Expr]]] = []
        for piece in (piece for piece in pieces if piece.kind == "tensorrt"):
            numbers = [dim for value in piece.inputs for dim in sizes.dims.get(value, ())]
            numbers += [
                n for v in piece.inputs if v in sizes.fetched for n in sizes.contents[v].flat
            ]
            self._plans.append((piece, self._elastic(numbers)))
        found = self._elastic(needed).union(*(own for _, own in self._plans))
        self._symbols = sorted(found, key=lambda symbol: symbol.serial)
        self._dry_run = functools.cache(lambda number: DryRun(self._plans[number][0].model))  # type: ignore[arg-type]
        self._settled = {s for s in found if sizes.limits.get(s, (0, None))[1] is not None}
        self._traced: dict[tuple[int, Point], bool] = {}

    def _elastic(self, numbers: Sequence[Size]) -> set[Expr]:
        """Return the symbols in `numbers`, and in their limits, whose ranges are chosen here."""
        sizes, found = self._sizes, set()
        for symbol in sizes.inner_symbols(numbers):
            maker, (low, high) = (
                sizes.origins[symbol].producer(),
                sizes.limits.get(symbol, (0, None)),
            )
            found |= self._elastic([low, 0 if high is None else high])
            is_open = high is None and not (maker and maker.domain)
            if symbol.op == "value" or op(maker) == "Loop" or is_open:
                found.add(symbol)
        return found

    def choose(self, ranges: CutRanges) -> CutRanges:
        if not self._symbols:
            return ranges
        safe, wanted = dict[Expr, Span](), dict[Expr, Span]()
        for symbol in self._symbols:
            own = ranges.choosing(wanted)
            if tied := self._tied(symbol, own):
                safe[symbol] = wanted[symbol] = tied
                self._settled.add(symbol)
            else:
                safe[symbol], wanted[symbol] = self._candidates(symbol, own)
        for corner in ("max", "min"):
            self._reach(ranges, safe, wanted, corner)
        return ranges.choosing(safe)

    def _candidates(self, symbol: Expr, ranges: CutRanges) -> tuple[Span, Span]:
        """Return a range that should run, and a wider one to reach for."""
        low, high = self._sizes.limits.get(symbol, (None, None))
        if high is not None:
            proved = ranges.span(symbol)
            proved = proved._replace(opt=max(proved.opt, min(1, proved.max)))
            return Span(*[proved.opt] * 3), proved
        value, index = self._sizes.origins[symbol], symbol.args[1]
        earlier = self._evidence.earlier.get(name_of(value))
        if earlier and (given := earlier.values if symbol.op == "value" else earlier):
            wanted = Span.of(given, index)
            return Span(*[wanted.opt] * 3), wanted
        seen, factor = ranges.seen(symbol), self._evidence.factor
        floor = 1 if self._empties(symbol, ranges) else 0
        least = min(seen.min * factor if low is None else seen.min, floor)
        most = min(max((seen.max + (low == 0 and symbol.op == "value")) * factor, 1), LARGEST_DIM)
        return seen, Span(least, seen.opt, most)

    def _empties(self, symbol: Expr, ranges: CutRanges) -> bool:
        """Return whether at 0 it may leave a tensor empty, on which TensorRT can fail."""
        sizes, at_zero = self._sizes, ranges.choosing({symbol: Span(0, 0, 0)})
        dims = {dim for own in sizes.dims.values() for dim in own}
        if symbol.op == "value" and sizes.origins[symbol].producer() is None:
            return False  # A Loop's counter.
        return any(
            found != {symbol} or at_zero.span(dim).min < 1
            for dim in dims
            if symbol in (found := sizes.inner_symbols([dim]))
        )

    def _tied(self, symbol: Expr, ranges: CutRanges) -> Span | None:
        """Return the range at which it matches a size that it is broadcast with, as a mask does."""
        sizes = self._sizes
        for a, b in sizes.broadcasts:
            if symbols([a]) == {symbol} and not sizes.inner_symbols([b]):

                def size(guess: int, a: Size = a) -> int:
                    return ranges.choosing({symbol: Span(guess, guess, guess)}).span(a).max

                low, opt, high = ranges.span(b)
                guesses = range(LARGEST_DIM)
                least, usual = (bisect.bisect_left(guesses, end, key=size) for end in (low, opt))
                most = bisect.bisect_right(guesses, high, key=size) - 1
                if [*map(size, (least, usual, most))] == [low, opt, high] and most < guesses[-1]:
                    return Span(least, usual, most)
        return None

    def _reach(
        self, ranges: CutRanges, safe: dict[Expr, Span], wanted: Mapping[Expr, Span], corner: Corner
    ) -> None:
        """Move one end of the `safe` ranges to `wanted`: all at once, or as far as each goes."""

        def moved(ends: Mapping[Expr, int]) -> dict[Expr, Span]:
            return {s: safe[s]._replace(**{corner: end}) for s, end in ends.items()}

        def runs(ends: Mapping[Expr, int]) -> bool:
            return self._runs(ranges.choosing(safe | moved(ends)), corner, ends.keys())

        ends = {symbol: getattr(span, corner) for symbol, span in wanted.items()}
        groups: dict[tuple[int, int], list[Expr]] = {}
        for symbol in () if runs(ends) else ends:
            groups.setdefault((ends[symbol], getattr(safe[symbol], corner)), []).append(symbol)
        safe |= {} if groups else moved(ends)
        for (end, start), group in groups.items():

            def works(size: int, group: Sequence[Expr] = group) -> bool:
                return runs(dict.fromkeys(group, size))

            reached = end if works(end) else nearest_size(works, end, start)
            # If no size works, these are not the cause.
            safe |= moved(dict.fromkeys(group, reached if works(reached) else end))

    def _runs(self, ranges: CutRanges, corner: Corner, changed: Iterable[Expr]) -> bool:
        for number, (piece, own) in enumerate(self._plans):
            if not own.isdisjoint(changed):
                key = number, Point.at(ranges.of_piece(piece), corner)
                if key not in self._traced:
                    self._traced[key] = not self._dry_run(number).trace(key[1]).fault
                if not self._traced[key]:
                    return False
        return True

    def learnt(self, ranges: CutRanges) -> Ranges:
        """Return the ranges of the tensors whose sizes may turn out larger or smaller."""
        sizes, found = self._sizes, {}
        for symbol in (symbol for symbol in self._symbols if symbol not in self._settled):
            value = sizes.origins[symbol]
            values = ranges.of_contents(value) if symbol.op == "value" else None
            found[name_of(value)] = replace(ranges.of(value), values=values)
        return found
