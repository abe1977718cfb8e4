"""Linear beside cuBLASLt, at the shapes of the whole-model benchmark and at a decoder's.

python -m benchmarks.linear [--sweep FILE]

Each figure is one of many calls in a CUDA graph, each call with weights of its own. cuBLASLt is
called through PyTorch: alone with the bias, and then with the rest of the epilogue, which it fuses
but for SwiGLU. `--sweep` writes many tilings' times as JSON, to fit the estimate in tiling.py.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks.timing import median, torch_stream
from tests.models import relative_error
from tests.operators import tensors
from trtbuild.gpu.driver import Context, Graph, Stream
from trtbuild.plugins import tuning
from trtbuild.plugins.kernel import Kernel, current_device
from trtbuild.plugins.linear import tiling
from trtbuild.plugins.linear.linear import Linear


def _block(name, rows, width, inner, activation, qkv=None):
    return {
        f"{name} QKV": (rows, qkv or 3 * width, width, "identity"),
        f"{name} out": (rows, width, qkv // 2 if qkv else width, "residual"),
        f"{name} up": (rows, inner, width, activation),
        f"{name} down": (rows, width, inner, "residual"),
    }


PROBLEMS = {
    **_block("BERT, GPT-2", 1024, 768, 3072, "gelu"),
    **_block("Qwen3", 2048, 1024, 3072, "swiglu", 4096),
    **_block("T5", 1024, 512, 2048, "relu"),
    **_block("ViT", 1576, 768, 3072, "gelu"),
    **_block("Whisper", 6000, 384, 1536, "gelu"),
    **_block("MiniLM", 256, 384, 1536, "gelu"),
    **{
        f"ConvNeXt {c} {way}": problem
        for rows, c in ((25088, 96), (6272, 192), (1568, 384), (392, 768))
        for way, problem in (
            ("up", (rows, 4 * c, c, "gelu")),
            ("down", (rows, c, 4 * c, "residual")),
        )
    },
    "classifier": (8, 1000, 2048, "identity"),
    **_block("decoding", 1, 2048, 5632, "swiglu"),
}
CALLS, SWEPT = 16, 24


class Staged:
    def __init__(self, rows, width, depth, epilogue):
        self.epilogue = epilogue
        activation = {"residual": "identity", "swiglu": "silu"}.get(epilogue, epilogue)
        self.operator = Linear(width, activation, gated=epilogue == "swiglu")
        columns = tiling.up(width, 32) * self.operator.piece
        shapes = [(rows, depth), (columns, depth), (columns,), (rows, width)]
        given = [torch.randn(shape, device="cuda").half() for shape in shapes]
        given = given[: 3 + (epilogue == "residual")]
        self.x, weights, self.bias, *self.residual = given
        weights /= depth**0.5
        self.arrays = [each.cpu().numpy() for each in given]
        self.problem = self.operator, *tensors(self.operator, self.arrays)
        self.sets = [
            weights.clone() for _ in range(min(max(CALLS, (80 << 20) // weights.nbytes), 48))
        ]
        self.out = torch.empty(rows, width, dtype=torch.half, device="cuda")
        self.scratch = torch.empty(4 << 20, dtype=torch.uint8, device="cuda")

    def ours(self, program, stream, repeats=9):
        kernel, capture = Kernel(*self.problem, program), Stream(blocking=False)

        def enqueue():
            for weights in self.sets:
                given = [each.data_ptr() for each in (self.x, weights, self.bias, *self.residual)]
                kernel(given, [self.out.data_ptr()], self.scratch.data_ptr(), capture.handle)

        graph = Graph(capture, enqueue)
        self.out.fill_(float("nan"))
        return median(stream, lambda: graph.launch(stream), repeats) / len(self.sets)

    def theirs(self, stream, is_whole):
        def call(weights):
            if is_whole and self.epilogue in ("gelu", "relu"):
                return torch._addmm_activation(
                    self.bias, self.x, weights.T, use_gelu=self.epilogue == "gelu"
                )
            if is_whole and self.residual:  # A bias too would take a second kernel.
                return self.out.addmm_(self.x, weights.T)
            y = functional.linear(self.x, weights, self.bias)
            return _swiglu(y) if is_whole and self.epilogue == "swiglu" else y

        call(self.sets[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for weights in self.sets:
                call(weights)
        return median(stream, graph.replay, 9) / len(self.sets)

    def check(self):
        rows = [x[-64:] if n in (0, 3) else x for n, x in enumerate(self.arrays)]
        error = relative_error(self.out[-64:].cpu().numpy(), self.operator.reference(*rows)[0])
        assert error < 2e-3 and not self.out.isnan().any(), error

    def tilings(self):
        operator, inputs, _ = self.problem
        sizes, processors = tiling.Sizes(len(self.x), *inputs[1].shape), current_device().processors
        found = tiling.tilings(sizes, processors, operator.epilogue(inputs))
        found = sorted(found, key=lambda it: tiling.microseconds(it, sizes, processors))
        return {it: operator.tiled(inputs, it, sizes, processors) for it in found[:SWEPT]}


def _swiglu(y):
    gate, values = y.chunk(2, -1)
    return functional.silu(gate) * values


def sweep(staged, stream, path):
    tuning.compile_all(p for each in staged.values() for p in each.tilings().values())
    times = {}
    for name, each in staged.items():
        for it, program in each.tilings().items():
            times.setdefault(name, []).append([*it, each.ours(program, stream, 3)])
            each.check()
        path.write_text(json.dumps(times))


def compare(staged, stream):
    tuning.prepare([each.problem for each in staged.values()])
    print(f"µs on {torch.cuda.get_device_name()}")
    print(f"{'':20}{'rows, width, depth':>20}{'ours':>8}{'cuBLASLt':>10}{'+ epilogue':>12}")
    ratios = []
    for name, each in staged.items():
        ours = each.ours(tuning.fastest(each.problem), stream)
        each.check()
        alone, whole = each.theirs(stream, False), each.theirs(stream, True)
        ratios.append((ours / alone, ours / whole))
        print(f"{name:20}{PROBLEMS[name][:3]!s:>20}{ours:8.1f}{alone:10.1f}{whole:12.1f}")
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print("geometric mean: {:.3f} of cuBLASLt alone, and {:.3f} with the epilogue".format(*means))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sweep", type=Path)
    options, stream = parser.parse_args(), torch_stream()
    with Context(0):
        staged = {name: Staged(*problem) for name, problem in PROBLEMS.items()}
        sweep(staged, stream, options.sweep) if options.sweep else compare(staged, stream)
