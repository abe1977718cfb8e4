"""How each pass's time grows with the graph, in FP16 with every fusion on. It needs no GPU.

python -m benchmarks.growth [NODES]

Each graph is a chain of one kind of block, with NODES nodes (15,000) and with a tenth of them. A
figure is the least processor time of three rounds. Python's cycle collector is off meanwhile, as it
runs when it likes and would be charged to whichever pass it met. It exits 1 above 13 times.
"""

import collections
import gc
import logging
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests import models
from tests.compiler.units import unit_of
from tests.models import noise
from trtbuild.compiler import normalise
from trtbuild.compiler.analysis import batching, runnable, support
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.partition import cutting
from trtbuild.compiler.partition import placement as partition
from trtbuild.compiler.passes.faults import table
from trtbuild.compiler.pipeline import PASSES, run_passes
from trtbuild.model import dependence, load
from trtbuild.shapes.ranges import Range

LIMIT, FLOOR, ROUNDS = 13, 0.02, 3
"""A pass that takes less than FLOOR seconds on the large graph is too short to time."""
# In a block, `@` is its input, `$` its result, and `#` its number.
BLOCKS = {
    "residual": (
        "float[B,T,8] x0",
        "m# = MatMul(@, w#)  a# = Add(m#, b)  r# = Relu(a#)  $ = Add(@, r#)",
    ),
    "transformer": (
        "float[B,T,8] x0, int64[B,T] seen",
        """n# = LayerNormalization(@, b, b)  qp# = MatMul(n#, w#)  kp# = MatMul(n#, w#)
        vp# = MatMul(n#, w#)  qr# = Reshape(qp#, heads)  kr# = Reshape(kp#, heads)
        vr# = Reshape(vp#, heads)  q# = Transpose<perm=[0,2,1,3]>(qr#)
        k# = Transpose<perm=[0,2,3,1]>(kr#)  v# = Transpose<perm=[0,2,1,3]>(vr#)
        s# = MatMul(q#, k#)  u# = Unsqueeze(seen, middle)  c# = Cast<to=9>(u#)
        h# = Where(c#, s#, lowest)  p# = Softmax(h#)  o# = MatMul(p#, v#)
        t# = Transpose<perm=[0,2,1,3]>(o#)  d# = Shape(@)  j# = Reshape(t#, d#)  y# = Add(@, j#)
        f# = MatMul(y#, w#)  g# = Div(f#, root)  e# = Erf(g#)  i# = Add(e#, one)
        l# = Mul(f#, i#)  z# = Mul(l#, half)  $ = Add(y#, z#)""",
    ),
    "convolution": (
        "float[B,8,T,16] x0",
        """c# = Conv<pads=[1,1,1,1]>(@, f#)  n# = BatchNormalization(c#, b, b, b, positive)
        r# = Relu(n#)  d# = Conv<pads=[1,1,1,1]>(r#, f#)  s# = Add(d#, @)
        p# = MaxPool<kernel_shape=[1,1]>(s#)  l# = LogSoftmax(p#)  $ = Add(l#, p#)""",
    ),
    "selection": (
        "float[B,T,8] x0",
        """m# = MatMul(@, w#)  v#, i# = TopK(m#, eight)  s# = Sigmoid(v#)  l# = Log(s#)
        q# = Mul(l#, l#)  a# = ReduceMean<axes=[-1]>(q#)  r# = Sqrt(a#)  $ = Div(m#, r#)""",
    ),
}


def chain(kind: str, nodes: int, path: Path) -> Path:
    inputs, block = BLOCKS[kind]
    count = nodes // len(re.findall(r" = ", block))
    blocks = (block.replace("@", f"x{n}").replace("$", f"x{n + 1}") for n in range(count))
    body = "\n".join(text.replace("#", f"_{n}") for n, text in enumerate(blocks))
    stem, weight = ("f", noise(8, 8, 3, 3)) if kind == "convolution" else ("w", noise(8, 8))
    return models.save(
        f"({inputs}) => (float[] x{count}) {{ {body} }}",
        path,
        **{f"{stem}_{n}": weight for n in range(count)},
        b=noise(8),
        positive=np.ones(8, np.float32),
        heads=[0, 0, 1, 8],
        eight=[8],
        middle=[1, 2],
        lowest=-3e38,
        root=2**0.5,
        one=1.0,
        half=0.5,
    )


def _range(shape) -> Range:
    return Range(*(tuple(n if isinstance(dim, str) else dim for dim in shape) for n in (1, 4, 9)))


def times_of(path: Path) -> dict[str, float]:
    times = collections.defaultdict(float)

    def timed(name, function, *arguments, **options):
        start = time.process_time()
        result = function(*arguments, **options)
        times[name] += time.process_time() - start
        return result

    loaded = timed("load_model", load.load_model, path)
    model, profile = loaded.ir, {spec.name: _range(spec.shape) for spec in loaded.inputs}
    timed("normalise", normalise.normalise, model)
    timed("check the profile", lambda: runnable.Runnable(model).check(profile))
    backend = "tensorrt-rtx", "1.7"
    unit = unit_of(model, profile, backend=backend, lacks=False, precision="fp16", plugins="all")
    for each in PASSES:
        model = timed(each.name, run_passes, unit, [each]).model
    timed("faulty_nodes", table.faulty_nodes, model, unit.backend)
    timed("float64_nodes", support.float64_nodes, model.graph)
    timed("detection_outputs", dependence.detection_outputs, model.graph)
    timed("why_not_batched", batching.why_not_batched, model, profile)
    known = timed("sizes", ShapeAnalysis, model)
    stages = timed("partition", partition.Partition, model, known, {})
    timed("cut", cutting.cut, model, known, stages)
    return times


def mean_times(path: Path, runs: int) -> dict[str, float]:
    total = collections.Counter()
    for _ in range(runs):
        gc.collect()
        total.update(times_of(path))
    return {name: time / runs for name, time in total.items()}


def least_times(paths: list[Path]) -> list[dict[str, float]]:
    """The small graph runs ten times a round, so that noise has as long to act on it."""
    rounds = [[*map(mean_times, paths, (10, 1))] for _ in range(ROUNDS)]
    return [{name: min(r[n][name] for r in rounds) for name in rounds[0][n]} for n in (0, 1)]


def main(nodes: int) -> bool:
    logging.disable(logging.WARNING)
    gc.disable()
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for kind in BLOCKS:
            paths = (chain(kind, n, Path(folder, f"{n}.onnx")) for n in (nodes // 10, nodes))
            small, large = least_times(list(paths))
            print(f"{kind}: {sum(small.values()):.2f} s, then {sum(large.values()):.2f} s")
            for name in (name for name in large if large[name] >= FLOOR):
                worst = max(worst, ratio := large[name] / small[name])
                print(f"  {name:20}{small[name]:8.3f}{large[name]:8.3f}{ratio:7.1f}x", flush=True)
    print(f"at worst {worst:.1f}x")
    return worst <= LIMIT


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 15_000))
