"""Which of a plan's layers launched each kernel, which TensorRT does not say.

Both come in one order, so they are aligned on that, and on how alike their names are.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from trtbuild.gpu.cupti import Activity
from trtbuild.runtime.layers import LayerInfo
from trtbuild.shapes.feeds import Array

_SUFFIX = re.compile(r"_0x[0-9a-f]{8,}.*|_myl\d+_\d+$")
_IDLE = re.compile(r"(?i)shape|noop|constant|wait|signal|branch|jump|jmp|^(memset|memcpy|add)$")
"""The kinds of layer that launch no kernel. Some only count a loop's steps on the host."""
_FAMILIES = re.compile(
    r"(?i:(conv(?!ert)|fprop|dgrad|correlation)|(matmul|gemm)|(pool|resample))|(Fc)"
)
_SAME_NAME, _SAME_FAMILY, _IN_ORDER = 16, 4, 1


@functools.lru_cache(1024)
def _families(text: str) -> set[int]:
    return {
        2 if found.lastindex == 4 else found.lastindex or 0 for found in _FAMILIES.finditer(text)
    }


def _likeness(layer: LayerInfo) -> Callable[[Activity], int]:
    stems = {_SUFFIX.sub("", text) for text in (layer.tactic, layer.name)}
    families = _families(f"{layer.kind} {layer.name} {layer.tactic}")
    is_named_so = layer.kind == "kgen" and layer.tactic  # Its kernel has its tactic's name.

    def score(activity: Activity) -> int:
        name = activity.name
        if activity.kind != "kernel":
            return _IN_ORDER * (layer.kind == activity.kind.replace("copy", "memcpy"))
        if _SUFFIX.sub("", name) in stems or (len(layer.tactic) > 16 and layer.tactic in name):
            return _SAME_NAME
        if is_named_so or _IDLE.search(layer.kind):
            return 0
        return _SAME_FAMILY if _families(name) & families else _IN_ORDER

    return score


def _scores(activities: Sequence[Activity], layers: Sequence[LayerInfo]) -> Array:
    scorers, distinct = [*map(_likeness, layers)], {each.name: each for each in activities}
    rows = {name: [score(each) for score in scorers] for name, each in distinct.items()}
    return np.array([rows[each.name] for each in activities])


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
        elif best[n, m] == best[n, m - 1]:
            m -= 1
        else:
            n -= 1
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
