"""The attention kernel beside FlashAttention-2, cuDNN and TensorRT's own, in FP16.

python -m benchmarks.attention [--variants]
python -m benchmarks.attention layers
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
from trtbuild.quiet import no_warnings

CASES = [
    ((1, 12, 197, 64), False),
    ((8, 12, 197, 64), False),
    ((32, 12, 128, 32), False),
    ((1, 12, 1024, 64), False),
    ((1, 12, 4200, 64), False),
    ((2, 16, 2048, 128), False),
    ((2, 12, 2048, 64), True),
]
LAYERS = {  # Batch, heads, key heads, queries, keys and head size.
    "MiniLM": (8, 12, 12, 32, 32, 32, "padded"),
    "BERT": (8, 12, 12, 128, 128, 64, "padded"),
    "GPT-2": (8, 12, 12, 128, 128, 64, "padded", "causal"),
    "T5": (8, 8, 8, 128, 128, 64, "padded", "bias"),
    "Whisper": (4, 6, 6, 1500, 1500, 64),
    "Qwen3": (4, 16, 8, 512, 512, 128, "padded", "causal"),
    "Qwen3, whole": (4, 16, 8, 512, 512, 128, "causal"),
    "long": (2, 16, 16, 2048, 2048, 128),
    "window of 256": (1, 16, 4, 2048, 2048, 128, "causal", "window"),
    "Gemma": (2, 8, 4, 1024, 1024, 256, "causal"),
    "decoding": (1, 32, 8, 1, 4096, 128),
    "decoding a batch": (8, 32, 8, 1, 2048, 128),
}
PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FA2": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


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
            names = ("GROUPS", "KEYS", "BLOCKS", "HEADS")
            tiles = ["/".join(str(p.constants.get(name, "")) for name in names) for p in own]
            found = [f"{in_one_graph(one.enqueue, stream):.1f}" for one in staged]
            print("     ", *map(": ".join, zip(tiles, found, strict=True)), sep="  ")
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print("  ours over cuDNN, geometric mean: {:.2f} ({:.2f})".format(*means))


def layer(batch, heads, key_heads, queries, keys, size, *flags):
    """Our operator with its inputs, and PyTorch's keywords for the same problem."""
    shapes = [(batch, queries, heads, size), *[(batch, keys, key_heads, size)] * 2]
    arrays = [np.float16(models.noise(*shape, seed=seed)) for seed, shape in enumerate(shapes)]
    causal, padded, has_bias = (flag in flags for flag in ("causal", "padded", "bias"))
    window = 255 if "window" in flags else -1
    operator = Attention(
        size**-0.5,
        mask="bias" if has_bias else "none",
        causal=causal,
        left_window=window,
        padded=padded,
    )
    mask = np.zeros((1, 1, queries, keys), np.float16)
    if has_bias:
        arrays.append(mask := np.float16(models.noise(1, heads, queries, keys)))
    if padded:  # From whole to half.
        lengths = np.linspace(keys, keys // 2, batch).reshape(-1, 1, 1, 1)
        padding = np.where(np.arange(keys) < lengths, 0, -np.inf).astype(np.float32)
        arrays.append(np.concatenate([padding, padding - np.inf][: 1 + causal], 2))
        mask = mask + padding
    if causal:
        outside = np.tri(queries, keys, -window - 1) if window >= 0 else 0
        mask = np.where(np.tri(queries, keys) - outside, mask, -np.inf)
    keywords = {"enable_gqa": heads != key_heads}
    if padded or has_bias or window >= 0:
        return operator, arrays, keywords | {"attn_mask": torch.from_numpy(mask).half().cuda()}
    return operator, arrays, keywords | {"is_causal": causal}


def layers() -> None:
    """Beside those of PyTorch's fused kernels that take each problem."""
    stream = torch_stream()
    print(f"{torch.cuda.get_device_name()}: µs for one of 20 calls in a graph")
    for name, case in LAYERS.items():
        operator, arrays, keywords = layer(*case)
        tensors = [torch.from_numpy(array).cuda().transpose(1, 2) for array in arrays[:3]]
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention, *tensors, **keywords
        )
        staged, times = Staged(operator, arrays), {}
        staged.enqueue(stream)
        for label, kind in PEERS.items():
            with sdpa_kernel(kind), no_warnings():
                try:
                    expected = attend().transpose(1, 2).flatten(2).cpu()
                except RuntimeError:
                    times[label] = "refuses"
                    continue
                assert models.relative_error(*staged.results(stream), expected) < 1e-3
                times[label] = f"{torch_in_one_graph(attend, stream):.1f}"
        times["ours"] = f"{in_one_graph(staged.enqueue, stream):.1f}"
        print(f"  {name} {case}:", ", ".join(map(" ".join, times.items())), flush=True)


if __name__ == "__main__" and sys.argv[1:] == ["layers"]:
    layers()
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
