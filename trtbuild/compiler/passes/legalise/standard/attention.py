"""Write out each Attention node that TensorRT refuses or gets wrong."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.rewrite import Place, Rewrite
from trtbuild.compiler.passes.legalise.standard.functions import expand


def _is_refused(place: Place) -> bool:
    windows = (place.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    return bool(
        len(place.node.outputs) > 1
        or any(map(place.input, (4, 5, 6)))
        or (place.attribute("is_causal") and place.input(3))
        or place.attribute("softcap")
        or place.attribute("softmax_precision")
        or max(windows) >= 0
        or place.is_lacking()
        or place.dims(place.input(1))[-1] != place.dims(place.input(2))[-1]
    )


REWRITE = Rewrite("Attention", expand, _is_refused)
