"""Choose among an operator's variants by timing them, and remember the choice.

A choice is kept on disk, and in the manifest of an engine that is built on that GPU.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from trtbuild.errors import MachineError
from trtbuild.files import cache_folder, read_sealed, write_sealed
from trtbuild.plugins import cubins
from trtbuild.plugins.compiler import Device, Program, sources_digest
from trtbuild.plugins.kernel import current_device
from trtbuild.plugins.spec import Operator, Tensors
from trtbuild.plugins.timing import time_programs
from trtbuild.progress import Progress, silent

log = logging.getLogger(__name__)

_MARGIN = 1.01
"""The estimate's favourite stays unless another is faster by more than the noise."""


class Problem(NamedTuple):
    operator: Operator
    inputs: Tensors
    outputs: Tensors
    cold: tuple[int, ...] = ()
    """The inputs that a call finds outside L2, as it does the weights of a large model."""


Problems = Problem | tuple[Operator, Tensors, Tensors]
_winners: dict[str, list[str]] = {}
"""For each key, the labels that have won. Problems with one key may differ in their variants."""


class _Allowance:
    """The seconds that calls may spend on timing: a tenth of all that pass, saved up to `most`."""

    def __init__(self, most: float) -> None:
        self._most, self._left, self._since = most, most, time.monotonic()

    def left(self) -> float:
        before, self._since = self._since, time.monotonic()
        self._left = min(self._left + (self._since - before) / 10, self._most)
        return self._left

    def spent(self) -> None:
        """Take off the time since `left` was asked."""
        before, self._since = self._since, time.monotonic()
        self._left -= self._since - before


_allowance = _Allowance(0.2)


def _whole(given: Problems) -> Problem:
    operator, inputs, outputs, cold = Problem(*given)
    return Problem(operator, tuple(inputs), tuple(outputs), cold)


def _hashed(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.lru_cache(4096)
def _options(problem: Problem, device: Device) -> tuple[list[Program], str | None]:
    """Return a problem's variants, and the key of the choice among them if they are to be timed."""
    operator, inputs, outputs, cold = problem
    found, own = operator.variants(inputs, outputs, device), operator.tuning_key(inputs, outputs)
    if own is None or not found[1:] or not outputs[0].size:
        return found[:1], None
    return found, _hashed(operator.name(), own, cold, device, sources_digest(operator.folder()))


def _label(program: Program) -> str:
    return " ".join([program.source, *(f"{k}={v}" for k, v in program.constants.items())])


def _labels(key: str) -> list[str]:
    return read_sealed(cache_folder("tiles", key)).decode(errors="replace").splitlines()


def _remembered(key: str, programs: Sequence[Program]) -> Program | None:
    labelled = {_label(program): program for program in programs}
    if labelled.keys().isdisjoint(_winners.get(key, ())):
        offer({key: _labels(key)})
    return next((labelled[label] for label in _winners[key] if label in labelled), None)


def _time_and_remember(key: str, problem: Problem, programs: Sequence[Program]) -> Program:
    times = time_each(problem, programs)
    best = programs[0 if times[0] <= _MARGIN * min(times) else times.index(min(times))]
    offer({key: [_label(best)]})
    labels = dict.fromkeys([*_labels(key), _label(best)])
    write_sealed(cache_folder("tiles", key), "\n".join(labels).encode())
    return best


def offer(choices: Mapping[str, Sequence[str]]) -> None:
    """Take in what `choices_for` returned, here or in another process."""
    for key, labels in choices.items():
        _winners[key] = [*dict.fromkeys([*_winners.get(key, ()), *labels])]


def prefer(problem: Problems, program: Program) -> None:
    """Put one of its rivals before what has won so far, in this process."""
    if key := _options(_whole(problem), current_device())[1]:
        _winners[key] = [*dict.fromkeys([_label(program), *_winners.get(key, ())])]


def choices_for(problems: Iterable[Problems]) -> dict[str, list[str]]:
    """Return what is remembered for them on this GPU."""
    found: dict[str, list[str]] = {}
    for programs, key in (_options(_whole(problem), current_device()) for problem in problems):
        if key and (best := _remembered(key, programs)):
            found[key] = sorted({*found.get(key, ()), _label(best)}, key=_winners[key].index)
    return found


def rivals(problem: Problems, device: Device) -> list[Program]:
    """Return the programs that are worth timing on such a GPU, the default first."""
    found, _ = _options(_whole(problem), device)
    return [program for program in found if program.source == found[0].source]


def contenders(problem: Problems) -> list[Program]:
    """Return the programs to time, the default first, or only the one that is remembered."""
    found, key = _options(_whole(problem), device := current_device())
    return [best] if key and (best := _remembered(key, found)) else rivals(problem, device)


def compile_all(programs: Iterable[Program], progress: Progress = silent) -> None:
    architecture = current_device().architecture
    cubins.compile_all(((program, architecture) for program in programs), progress)


def prepare(problems: Sequence[Problems], progress: Progress = silent) -> None:
    """Compile all that they need, side by side, and settle their choices."""
    choices = [*map(contenders, problems)]
    compile_all((program for programs in choices for program in programs), progress)
    unsettled = [problem for problem, own in zip(problems, choices, strict=True) if own[1:]]
    for done, problem in enumerate(unsettled):
        progress("Timing tiles", done, len(unsettled))
        fastest(problem)


def fastest(problem: Problems) -> Program:
    """Return the fastest program. This may allocate and wait, so it is not for a launcher."""
    programs, key = contenders(problem), _options(_whole(problem), current_device())[1]
    if key is None or not programs[1:]:
        return programs[0]
    compile_all(programs)
    return _time_and_remember(key, _whole(problem), programs)


def quickly(problem: Problems) -> Program:
    """Return a program for a call that is waiting. It compiles none, and times only briefly."""
    programs, device = contenders(problem), current_device()
    if (key := _options(_whole(problem), device)[1]) is None or not programs[1:]:
        return programs[0]
    # An older manifest does not say which inputs are weights, so loading timed it with none cold.
    if not (warm := contenders(Problem(*problem[:3])))[1:]:
        return warm[0]
    key = _hashed(key, "among some")  # So that a build does not take it for the best of all.
    if best := _remembered(key, programs):
        return best
    ready = [program for program in programs if cubins.is_at_hand(program, device.architecture)]
    if not ready[1:] or _allowance.left() <= 0:
        return (ready or programs)[0]
    try:
        return _time_and_remember(key, _whole(problem), ready)
    except MachineError as error:  # There may be room for the call, and not for a copy of it.
        log.warning("the tiles of %s are not timed: %s", problem[0].name(), error.message)
        return ready[0]
    finally:
        _allowance.spent()


def time_each(problem: Problems, programs: Sequence[Program]) -> list[float]:
    """Return each program's microseconds, for one of several calls in a graph."""
    return time_programs(programs, *Problem(*problem))
