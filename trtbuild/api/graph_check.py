"""Run the rewritten graph against the original on the CPU, and mend it if it differs."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from trtbuild.artifact.manifest import Checked
from trtbuild.calibration.picks import Picks
from trtbuild.compiler.analysis.support import float64_nodes
from trtbuild.compiler.decisions import Decisions
from trtbuild.compiler.passes.append_nms import with_nms
from trtbuild.compiler.pipeline import PASSES, ROUNDING, run_passes
from trtbuild.compiler.precision.named import BY_THE_CHECK
from trtbuild.compiler.unit import Unit
from trtbuild.cpu.executor import Executor
from trtbuild.cpu.ort import RunError, UnrunnableError
from trtbuild.cpu.rounding import round_float64
from trtbuild.errors import CheckError
from trtbuild.model.edit import clone, expose
from trtbuild.model.structure import signature
from trtbuild.precisions import ONE_SAMPLE, PRECISIONS
from trtbuild.progress import Progress
from trtbuild.shapes.feeds import conform
from trtbuild.verification.fewest import ever_fewer
from trtbuild.verification.reference import Reference, Verdict, default_tolerance

log = logging.getLogger(__name__)

_MARGIN = 0.5
"""The share of the tolerance that a repair must reach, for the samples that were not checked."""
_LISTED = 5


class GraphCheck:
    def __init__(self, unit: Unit, picks: Picks) -> None:
        """Keep a copy of `unit`, which no pass has run on yet."""
        self._original, self._picks = unit.varied(unit.decisions), picks
        options = self._options = unit.options
        model, appended, tolerance = clone(unit.model), options.appended_nms(), options.tolerance
        ends = PRECISIONS[options.io_precision].tolerance if options.io_precision else 0
        self.reference = Reference(
            with_nms(model, *appended) if appended else model,
            picks.samples(),
            max(default_tolerance(model, unit.precision), ends) if tolerance is None else tolerance,
            adapts=tolerance is None,
        )
        self._order = list(range(len(self.reference.samples)))
        self._deadline, self._notes = 0.0, list[str]()

    def run(self, unit: Unit, progress: Progress) -> tuple[Unit, Checked]:
        """Return the compiled unit, or a mended one, and what was checked."""
        progress("Checking the graph", 0, None)
        self._deadline = time.monotonic() + self._options.check_seconds
        verdict = joined(self._first_verdicts(unit))
        if verdict.faults:
            log.info("the rewritten graph differs, so it is being mended: %s", verdict.faults[0])
            self._deadline = time.monotonic() + self._options.check_seconds
            unit, verdict = self._mended(unit, verdict, progress)
        scores = (answer.get("det_scores") for answer in self.reference.answers)
        if self._options.append_nms and any(x is not None and x.max(initial=0) > 1 for x in scores):
            log.warning("--append-nms gives scores above 1; see --nms-classes")
        self._notes += self.reference.notes
        self._notes += [excuse(name) for name in sorted(verdict.excused)]
        checked = Checked(
            len(self._order),
            self._picks.offered,
            self.reference.tolerance,
            verdict.error,
            self._notes,
            list(unit.decisions.dropped),
            spread=self.reference.spread,
        )
        return unit, checked

    def run_quantised(self, unit: Unit, checked: Checked) -> Checked:
        """Run the unit, which has since been quantised, and set what the engine is allowed.

        The budget is for the samples together, so a few with small answers may be beyond it.
        """
        reference, told = self.reference, self._options.tolerance
        usual = max(ONE_SAMPLE * self._options.budget, checked.tolerance)
        reference.tolerance = usual if told is None else told
        self._deadline = time.monotonic() + self._options.check_seconds
        self._order, self._notes = sorted(self._order), []
        verdicts = self._first_verdicts(unit)
        verdict, beyond = joined(verdicts), [each for each in verdicts if each.faults]
        is_rare = told is None and 2 * len(beyond) <= len(verdicts)
        if not all(is_rare and reference.tolerance < each.error < math.inf for each in beyond):
            raise CheckError(
                "the quantised graph does not give the model's answers, so no engine is written",
                *verdict.faults[:_LISTED],
                hint="lower --error-budget, or raise --tolerance if that error is harmless",
            )
        for fault in (each.faults[0] for each in beyond):
            log.warning("%s; the other samples are within it, or see --error-budget", fault)
            self._notes.append(f"the engine on a sample that quantising moves further: {fault}")
        if beyond:
            reference.keep([number for number, each in enumerate(verdicts) if not each.faults])
        notes = [*checked.unchecked, *self._notes, *map(excuse, sorted(verdict.excused))]
        found = replace(checked, samples=len(self._order), unchecked=[*dict.fromkeys(notes)])
        return replace(found, tolerance=reference.tolerance, cpu_error=verdict.error)

    def _first_verdicts(self, unit: Unit) -> list[Verdict]:
        """Judge the samples that there is time for, and that the original can run."""
        verdicts: list[Verdict] = []
        try:
            self.reference.answer(0, self._deadline)
            verdicts.extend(self._verdicts(unit, 1.0))
        except TimeoutError:
            limit = self._options.check_seconds
            self._notes.append(f"further samples, as --check-seconds {limit:g} ran out")
        except (RunError, UnrunnableError) as error:
            self._notes.append(f"further samples, as {error.message}: {' '.join(error.details)}")
        self._order = self._order[: len(verdicts)]
        if self._notes and not verdicts:
            self._notes = [self._notes[0].replace("further samples", "the graph")]
            log.warning("not checked: %s", self._notes[0])
        return verdicts

    def _verdicts(self, unit: Unit, share: float, *, exact: bool = False) -> Iterator[Verdict]:
        """Yield each sample's verdict. With `exact`, float64 is kept throughout."""
        model = clone(unit.model)
        if not exact:
            round_float64(model.graph, float64_nodes(model.graph) if unit.is_bundle else ())
        expose(model.graph, self.reference.watched)
        executor, rounds = Executor(model, literal=True), unit.precision.is_reduced
        rounds |= bool(self._options.io_precision)
        for number in self._order:
            self.reference.answer(number, self._deadline)
            sample = self.reference.samples[number]
            feed = conform(sample.feed, signature(model.graph.inputs), sample.source)
            try:
                results = executor.run(feed, self._deadline)
            except RunError as error:
                yield Verdict(math.inf, [f"{sample.source}: {' '.join(error.details)}"])
            else:
                yield self.reference.judge(number, results, rounds=rounds, share=share)

    def _passing(self, unit: Unit, share: float = 1.0, exact: bool = False) -> Verdict | None:
        verdicts = []
        for place, verdict in enumerate(self._verdicts(unit, share, exact=exact)):
            if verdict.faults:  # The sample that failed is the likeliest to fail again.
                self._order.insert(0, self._order.pop(place))
                return None
            verdicts.append(verdict)
        return joined(verdicts)

    def _mended(self, unit: Unit, failure: Verdict, progress: Progress) -> tuple[Unit, Verdict]:
        best, tried, is_whole = None, [], False
        hint = "raise --tolerance if that error is harmless, or build with --no-check"
        used, decided = [*unit.report.rewrites], unit.decisions
        with contextlib.suppress(TimeoutError):
            if float64_nodes(unit.model.graph) and self._passing(unit, exact=True):
                tried.append("TensorRT computes float64 in float32, and the model needs more")
                hint = "build a bundle (.trtb), which runs such nodes on the host"
            drops = [[], *([name] for name in used), *([used] if used[1:] else [])]
            for dropped in drops if not tried else ():
                varied = replace(decided, dropped=[*decided.dropped, *dropped])
                tried += [f"tried without: {', '.join(dropped)}"] if dropped else []
                for best in self._remedies(varied, bool(dropped), progress):  # noqa: B007
                    pass
                if best:
                    break
            is_whole = True
        if best is None:
            raise CheckError(
                "the rewritten graph does not give the model's answers, so no engine is written",
                *failure.faults[:_LISTED],
                *(tried if is_whole else ["--check-seconds ran out before a remedy was found"]),
                hint=hint,
            )
        _say(best[0].decisions, decided, is_whole)
        return best

    def _remedies(
        self, decided: Decisions, is_new: bool, progress: Progress
    ) -> Iterator[tuple[Unit, Verdict]]:
        """Yield ever cheaper ones."""
        if not is_new and not self._original.precision.is_reduced:
            return
        start = run_passes(self._original.varied(decided), PASSES[:ROUNDING])
        passed: list[tuple[Unit, Verdict]] = []

        def passes(names: list[str], share: float = _MARGIN) -> bool:
            progress("Mending the graph", 0, None)
            varied = replace(decided, mended=[*decided.mended, *names])
            unit = run_passes(start.varied(varied), PASSES[ROUNDING:])
            if verdict := self._passing(unit, share):
                passed[:] = [(unit, verdict)]
            return verdict is not None

        if is_new and passes([], 1.0):
            yield passed[0]
        elif start.precision.is_reduced:
            yield from (passed[0] for _ in ever_fewer(list(start.model.graph), passes))


def excuse(name: str) -> str:
    return f"{name} in full, as rounding reorders near ties before it, or moves its length"


def joined(verdicts: list[Verdict]) -> Verdict:
    return Verdict(
        max((verdict.error for verdict in verdicts), default=0.0),
        [fault for verdict in verdicts for fault in verdict.faults],
        {name for verdict in verdicts for name in verdict.excused},
    )


def _say(decided: Decisions, before: Decisions, is_whole: bool) -> None:
    if dropped := decided.dropped[len(before.dropped) :]:
        log.warning("left out, as it changed the model's answers: %s", ", ".join(dropped))
    if names := decided.mended[len(before.mended) :]:
        log.warning(
            "%d kept in FP32, %s: %s%s%s",
            len(names),
            BY_THE_CHECK,
            ", ".join(names[:_LISTED]),
            " and more" if names[_LISTED:] else "",
            "" if is_whole else "; with more --check-seconds, fewer might do",
        )
