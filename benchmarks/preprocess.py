"""ResNet-50 in FP16 from host memory: FP32 arrays, against pictures with `--preprocess`.

python -m benchmarks.preprocess [BATCH]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import trtbuild
from benchmarks import networks
from benchmarks.inputs import DEVIATION, MEAN
from trtbuild.runtime.bench import latency

TARGET = 0.6


def built(folder: Path, suffix: str, batch: int) -> list[tuple[trtbuild.Session, np.ndarray]]:
    """Each way's session, with the same pictures as it takes them."""
    pixels = np.random.default_rng(0).integers(0, 256, (batch, 224, 224, 3), np.uint8)
    floats = ((pixels / np.float32(255) - MEAN) / DEVIATION).transpose(0, 3, 1, 2).copy()
    moved = {"preprocess": True, "mean": MEAN.tolist(), "std": DEVIATION.tolist()}
    ways = []
    for name, x, options in (("arrays", floats, {}), ("pictures", pixels, moved)):
        engine, model = folder / f"{name}{suffix}", networks.exported("resnet50")
        trtbuild.build(model, engine, data=[x], precision="fp16", no_check=True, **options)
        ways.append((trtbuild.load(engine), x))
    first, second = (session.run(x)["logits"] for session, x in ways)
    assert np.linalg.norm(first - second) < 1e-2 * np.linalg.norm(first)
    return ways


def report(title: str, ways: list[tuple[trtbuild.Session, np.ndarray]]) -> bool:
    rounds = [[latency(lambda s=s, x=x: s.run(x), 20).p50 for s, x in ways] for _ in range(3)]
    arrays, pictures = np.median(rounds, axis=0)
    ratio = pictures / arrays
    print(f"{title}: {arrays:,.0f} µs from arrays, {pictures:,.0f} from pictures: {ratio:.2f}x")
    return ratio <= TARGET


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        size = int(sys.argv[1]) if sys.argv[1:] else 32
        met = [report(s, built(Path(scratch), s, size)) for s in (".engine", ".trtb")]
    sys.exit(not all(met))
