"""Run the rewritten graph against the original on the CPU, and mend it if it differs."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from trtbuild.api.recipe import Recipe
from trtbuild.api.shaping import Shaping
from trtbuild.artifact.manifest import Checked
from trtbuild.compiler.analysis.support import float64_nodes
from trtbuild.compiler.passes.append_nms import append_nms
from trtbuild.compiler.pipeline import BY_THE_CHECK, Prepared, Rewritten, finish, rewrite
from trtbuild.compiler.policy import Choice
from trtbuild.cpu.executor import Executor
from trtbuild.cpu.ort import RunError, UnrunnableError
from trtbuild.cpu.rounding import round_float64
from trtbuild.errors import CheckError
from trtbuild.model.edit import clone, expose
from trtbuild.options import BuildOptions
from trtbuild.progress import Progress, silent
from trtbuild.verification.fewest import ever_fewer
from trtbuild.verification.reference import Reference, Verdict, default_tolerance

log = logging.getLogger(__name__)

_MARGIN = 0.5
"""The share of the tolerance that a repair must reach, for the samples that were not checked."""
_LISTED = 5


class GraphCheck:
    def __init__(
        self, model: ir.Model, shaping: Shaping, options: BuildOptions, choice: Choice
    ) -> None:
        """`model` is normalised and not yet rewritten. It is not kept."""
        self._original, self._shaping = clone(model), shaping
        self._options, self._choice = options, choice
        model, appended = clone(model), options.appended_nms()
        tolerance = options.tolerance
        self.reference = Reference(
            append_nms(model, *appended) if appended else model,
            shaping.picks.samples(),
            default_tolerance(model, options.precision) if tolerance is None else tolerance,
        )
        self._order = list(range(len(self.reference.samples)))
        self._deadline, self._notes = 0.0, list[str]()

    def run(
        self, prepared: Prepared, recipe: Recipe, progress: Progress
    ) -> tuple[Prepared, Recipe, Checked]:
        """Return the graph to build, which may be a mended one, and the recipe that makes it."""
        progress("Checking the graph", 0, None)
        self._deadline = time.monotonic() + self._options.check_seconds
        verdict = self._first_verdict(prepared)
        if verdict.faults:
            log.info("the rewritten graph differs, so it is being mended: %s", verdict.faults[0])
            self._deadline = time.monotonic() + self._options.check_seconds
            prepared, recipe, verdict = self._mended(prepared, recipe, verdict, progress)
        scores = (answer.get("det_scores") for answer in self.reference.answers)
        if self._options.append_nms and any(x is not None and x.max(initial=0) > 1 for x in scores):
            log.warning("--append-nms gives scores above 1; see --nms-classes")
        self._notes += [f"{name}, which is random" for name in self.reference.random_outputs]
        self._notes += [excuse(name) for name in sorted(verdict.excused)]
        checked = Checked(
            len(self._order),
            self._shaping.picks.offered,
            self.reference.tolerance,
            verdict.error,
            self._notes,
            list(recipe.dropped),
        )
        return prepared, recipe, checked

    def _first_verdict(self, prepared: Prepared) -> Verdict:
        """The samples that it has no time for, or that the original cannot run, are left out."""
        verdicts: list[Verdict] = []
        try:
            self.reference.answer(0, self._deadline)
            verdicts.extend(self._verdicts(prepared, 1.0))
        except TimeoutError:
            limit = self._options.check_seconds
            self._notes.append(f"further samples, as --check-seconds {limit:g} ran out")
        except (RunError, UnrunnableError) as error:
            self._notes.append(f"further samples, as {error.message}: {' '.join(error.details)}")
        self._order = self._order[: len(verdicts)]
        if self._notes and not verdicts:
            self._notes = [self._notes[0].replace("further samples", "the graph")]
            log.warning("not checked: %s", self._notes[0])
        return joined(verdicts)

    def _verdicts(
        self, prepared: Prepared, share: float, *, exact: bool = False
    ) -> Iterator[Verdict]:
        """With `exact`, float64 is kept even where TensorRT would not keep it."""
        model = clone(prepared.model)
        if not exact:
            round_float64(model.graph, float64_nodes(model.graph) if self._choice.is_bundle else ())
        expose(model.graph, self.reference.watched)
        executor, rounds = Executor(model, literal=True), self._options.precision != "fp32"
        for number in self._order:
            self.reference.answer(number, self._deadline)
            sample = self.reference.samples[number]
            try:
                results = executor.run(sample.feed, self._deadline)
            except RunError as error:
                yield Verdict(faults=[f"{sample.source}: {' '.join(error.details)}"])
            else:
                yield self.reference.judge(number, results, rounds=rounds, share=share)

    def _passing(
        self, prepared: Prepared, share: float = 1.0, exact: bool = False
    ) -> Verdict | None:
        verdicts = []
        for place, verdict in enumerate(self._verdicts(prepared, share, exact=exact)):
            if verdict.faults:  # The sample that failed is the likeliest to fail again.
                self._order.insert(0, self._order.pop(place))
                return None
            verdicts.append(verdict)
        return joined(verdicts)

    def _mended(
        self, prepared: Prepared, recipe: Recipe, failure: Verdict, progress: Progress
    ) -> tuple[Prepared, Recipe, Verdict]:
        best, tried, is_whole = None, [], False
        hint = "raise --tolerance if that error is harmless, or build with --no-check"
        used = [*prepared.rewrites]
        with contextlib.suppress(TimeoutError):
            if float64_nodes(prepared.model.graph) and self._passing(prepared, exact=True):
                tried.append("TensorRT computes float64 in float32, and the model needs more")
                hint = "build a bundle (.trtb), which runs such nodes on the host"
                used, is_whole = [], True
            drops = [[], *([name] for name in used), *([used] if used[1:] else [])]
            for dropped in drops if not tried else ():
                varied = replace(recipe, dropped=[*recipe.dropped, *dropped])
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
        _say(best[1], recipe, is_whole)
        return best

    def _remedies(
        self, recipe: Recipe, is_new: bool, progress: Progress
    ) -> Iterator[tuple[Prepared, Recipe, Verdict]]:
        """Yield ever cheaper ones."""
        if not is_new and self._options.precision == "fp32":
            return
        settings = self._shaping, self._options
        start: Rewritten = rewrite(clone(self._original), *settings, recipe, silent, self._choice)
        passed: list[tuple[Prepared, Recipe, Verdict]] = []

        def passes(names: list[str], share: float = _MARGIN) -> bool:
            progress("Mending the graph", 0, None)
            varied = replace(recipe, mended=[*recipe.mended, *names])
            prepared = finish(replace(start, model=clone(start.model)), *settings, varied)
            if verdict := self._passing(prepared, share):
                passed[:] = [(prepared, varied, verdict)]
            return verdict is not None

        if is_new and passes([], 1.0):
            yield passed[0]
        elif self._options.precision != "fp32":
            yield from (passed[0] for _ in ever_fewer(list(start.model.graph), passes))


def excuse(name: str) -> str:
    return f"{name} in full, as rounding reorders near ties before it"


def joined(verdicts: list[Verdict]) -> Verdict:
    return Verdict(
        max((verdict.error for verdict in verdicts), default=0.0),
        [fault for verdict in verdicts for fault in verdict.faults],
        {name for verdict in verdicts for name in verdict.excused},
    )


def _say(recipe: Recipe, before: Recipe, is_whole: bool) -> None:
    if dropped := recipe.dropped[len(before.dropped) :]:
        log.warning("left out, as it changed the model's answers: %s", ", ".join(dropped))
    if names := recipe.mended[len(before.mended) :]:
        log.warning(
            "%d kept in FP32, %s: %s%s%s",
            len(names),
            BY_THE_CHECK,
            ", ".join(names[:_LISTED]),
            " and more" if names[_LISTED:] else "",
            "" if is_whole else "; with more --check-seconds, fewer might do",
        )
