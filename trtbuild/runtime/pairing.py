"""Which of a plan's layers launched each kernel, which TensorRT does not say.

Both come in one order, so they are aligned on that, and on how alike their names are.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from trtbuild.gpu.cupti import Activity
from trtbuild.runtime.layers import LayerInfo

_SUFFIX = re.compile(r"_0x[0-9a-f]{8,}.*|_myl\d+_\d+$")
_IDLE = re.compile(r"(?i)shape|noop|constant|wait|signal|branch|jump|cjmp|^entry|^exit")
"""The kinds of layer that launch nothing."""
_FAMILIES = re.compile(
    r"(?i:(conv(?!ert)|fprop|dgrad|correlation)|(matmul|gemm)|(pool|resample))|(Fc)"
)
_SAME_NAME, _SAME_FAMILY, _IN_ORDER = 16, 4, 1


def _families(text: str) -> set[int]:
    return {
        2 if found.lastindex == 4 else found.lastindex or 0 for found in _FAMILIES.finditer(text)
    }


def _scores(activities: Sequence[Activity], layers: Sequence[LayerInfo]) -> np.ndarray:
    stems = [{*filter(None, (_SUFFIX.sub("", t) for t in (x.tactic, x.name)))} for x in layers]
    families = [_families(f"{x.kind} {x.name} {x.tactic}") for x in layers]
    is_generated = [x.kind == "kgen" and bool(x.tactic) for x in layers]  # Named as its kernel is.

    def row(activity: Activity) -> list[int]:
        if activity.kind != "kernel":
            return [_SAME_FAMILY * bool(re.search("(?i)mem(cpy|set)|copy", x.kind)) for x in layers]
        stem, own = _SUFFIX.sub("", activity.name), _families(activity.name)
        return [
            _SAME_NAME
            if stem in names or (len(x.tactic) > 16 and x.tactic in activity.name)
            else 0
            if is_named or _IDLE.search(x.kind)
            else _SAME_FAMILY
            if own & kinds
            else _IN_ORDER
            for x, names, kinds, is_named in zip(layers, stems, families, is_generated, strict=True)
        ]

    rows = {each[2:4]: each for each in activities}
    scored = {key: row(each) for key, each in rows.items()}
    return np.array([scored[each[2:4]] for each in activities])


def paired(activities: Sequence[Activity], layers: Sequence[LayerInfo]) -> list[int]:
    """Return the index of each one's layer."""
    if len(layers) == 1 or not activities:
        return [0] * len(activities)
    scores = _scores(activities, layers)[::-1, ::-1]  # So that the earliest of equals is paired.
    best = np.zeros((len(activities) + 1, len(layers) + 1), np.int32)
    for n, row in enumerate(scores):
        best[n + 1, 1:] = np.maximum.accumulate(np.maximum(best[n, 1:], best[n, :-1] + row))
    found, (n, m) = dict[int, int](), scores.shape
    while n and m:
        if (score := scores[n - 1, m - 1]) and best[n, m] == best[n - 1, m - 1] + score:
            found[len(activities) - n] = len(layers) - m
            n, m = n - 1, m - 1
        elif best[n, m] == best[n - 1, m]:
            n -= 1
        else:
            m -= 1
    repeated: dict[object, int] = {}  # As in a loop inside the plan.
    result, last = [], min(found.values(), default=0)
    for n, each in enumerate(activities):
        if n in found:
            last = repeated[each[2:]] = found[n]
        elif each.kind == "memset":  # It clears memory for the kernel after it.
            last = next((found[k] for k in range(n, len(activities)) if k in found), last)
        else:
            last = repeated.get(each[2:], last)
        result.append(last)
    return result
