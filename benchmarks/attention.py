"""The attention kernel beside FlashAttention-2, cuDNN and TensorRT's own, in FP16.

python -m benchmarks.attention [--variants]
"""

import functools
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import trtbuild
from benchmarks.timing import bare, in_one_graph, torch_in_one_graph, torch_stream
from tests import models
from tests.plugins.kernels import Staged, variants
from trtbuild.plugins.attention.attention import Attention
from trtbuild.plugins.compiler import cubin

CASES = [
    ((1, 12, 197, 64), False),
    ((8, 12, 197, 64), False),
    ((32, 12, 128, 32), False),
    ((1, 12, 1024, 64), False),
    ((1, 12, 4200, 64), False),
    ((2, 16, 2048, 128), False),
    ((2, 12, 2048, 64), True),
]


def problem(shape, causal):
    arrays = [np.float16(models.noise(*shape, seed=seed)) for seed in range(3)]
    return Attention(shape[3] ** -0.5, "bhsd,bhsd,bhsd", causal=causal), arrays


def tensorrt(folder: Path, number: int) -> trtbuild.Session:
    """A static engine of ONNX's Attention node, the fastest spelling for TensorRT."""
    (shape, causal), engine = CASES[number], folder / f"{number}.engine"
    kind = f"float16{list(shape)}"
    node = f"y = Attention<is_causal={causal:d}>(q, k, v)"
    text = f"({kind} q, {kind} k, {kind} v) => ({kind} y) {{ {node} }}"
    trtbuild.build(models.save(text, folder / f"{number}.onnx", opset=23), engine, plugins="none")
    return trtbuild.load(engine)


def main(folder: Path) -> None:
    stream, ratios = torch_stream(), []
    chosen = slice(None if "--variants" in sys.argv else 1)
    programs = [variants(*problem(*case))[:-1][chosen] for case in CASES]
    with ThreadPoolExecutor() as pool:
        pool.map(lambda program: cubin(program, 90), {p for own in programs for p in own})
        sessions = list(pool.map(functools.partial(tensorrt, folder), range(len(CASES))))
    print(f"{torch.cuda.get_device_name()}: µs for one of 20 calls in a graph (for a graph of one)")
    for (shape, causal), own, session in zip(CASES, programs, sessions, strict=True):
        operator, arrays = problem(shape, causal)
        tensors = [torch.from_numpy(array).cuda() for array in arrays]
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention, *tensors, is_causal=causal
        )
        times = {}
        for label, kind in (
            ("cuDNN", SDPBackend.CUDNN_ATTENTION),
            ("FA2", SDPBackend.FLASH_ATTENTION),
        ):
            with sdpa_kernel(kind):
                times[label] = [torch_in_one_graph(attend, stream, n) for n in (20, 1)]
        staged = [Staged(operator, arrays, program) for program in own]
        native = bare(session, dict(zip("qkv", arrays, strict=True)))
        for label, enqueue in (("TensorRT", native), ("ours", staged[0].enqueue)):
            times[label] = [in_one_graph(enqueue, stream, n) for n in (20, 1)]
        expected = attend().transpose(1, 2).flatten(2).cpu()
        assert models.relative_error(*staged[0].results(stream), expected) < 1e-3
        ratios.append(np.divide(times["ours"], times["cuDNN"]))
        listing = ", ".join(f"{label} {a:.1f} ({b:.1f})" for label, (a, b) in times.items())
        print(f"  {shape}{' causal' * causal}: {listing}", flush=True)
        if staged[1:]:
            names = ("GROUPS", "KEYS", "BLOCKS")
            tiles = ["/".join(str(p.constants.get(name, "")) for name in names) for p in own]
            found = [f"{in_one_graph(one.enqueue, stream):.1f}" for one in staged]
            print("     ", *map(": ".join, zip(tiles, found, strict=True)), sep="  ")
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print("  ours over cuDNN, geometric mean: {:.2f} ({:.2f})".format(*means))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
