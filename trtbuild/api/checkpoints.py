"""The copies of a graph from which a quantised build is planned, and then goes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from trtbuild.compiler.decisions import Decisions
from trtbuild.compiler.pipeline import PASSES, ROUNDING, run_passes
from trtbuild.compiler.quantisation.insertion import quantise
from trtbuild.compiler.unit import Pass, Unit

_QUANTISING = PASSES.index(quantise)


class Checkpoints:
    """The graph before its downcast, which is measured, and after, which is quantised."""

    REST = PASSES[_QUANTISING:]

    def __init__(self, unit: Unit, run: Callable[[Unit, Sequence[Pass]], Unit]) -> None:
        """Take the unit, which no pass has run on yet, as far as `REST`."""
        self._unit, self._run, self._original = unit, run, unit.varied(unit.decisions)
        self.exact = run(unit, PASSES[:ROUNDING]).varied(unit.decisions)
        self.rounded = run(unit, PASSES[ROUNDING:_QUANTISING]).varied(unit.decisions)

    def follow(self, checked: Unit) -> None:
        """Make them again, if the check has mended the unit."""
        decided = checked.decisions
        if decided.dropped != self.exact.decisions.dropped:
            self.exact = run_passes(self._original.varied(decided), PASSES[:ROUNDING])
        if checked is not self._unit:
            self.rounded = run_passes(self.exact.varied(decided), PASSES[ROUNDING:_QUANTISING])

    def quantised(self, decisions: Decisions) -> Unit:
        return self._run(self.rounded.varied(decisions), self.REST)
