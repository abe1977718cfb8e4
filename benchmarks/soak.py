"""Eight threads make 100,000 calls of mixed shapes, more than there are cached graphs.

python -m benchmarks.soak [GRAPHS]      with 20 or more, no graph is ever evicted
"""

import resource
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import trtbuild
from tests import models
from trtbuild.gpu.driver import cu


def main(folder: Path, graphs: int = 16) -> None:
    model, engine = models.dense(folder / "model.onnx"), folder / "m.engine"
    inputs = [models.noise(rows, 32, seed=rows) for rows in (*range(1, 17), 200, 300, 400, 512)]
    trtbuild.build(model, engine, data=inputs, precision="fp16", profiles=3)
    expected = [trtbuild.load(model).run(x)["y"] for x in inputs]

    def calls(seed: int) -> int:
        picks = np.random.default_rng(seed).integers(0, len(inputs), 2500)
        return sum(
            models.relative_error(session.run(inputs[n])["y"], expected[n]) > 3e-3 for n in picks
        )

    with trtbuild.GpuSession(engine, graphs=graphs) as session, ThreadPoolExecutor(8) as pool:
        for part in range(5):
            wrong = sum(pool.map(calls, range(8 * part, 8 * part + 8)))
            with session.context:
                _, free, total = cu.cuMemGetInfo()
            print(
                f"{20_000 * (part + 1):,} calls: {wrong} wrong, "
                f"host peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.1f} MiB, "
                f"session {session.device_memory:,} bytes, whole GPU {(total - free) >> 20} MiB",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
