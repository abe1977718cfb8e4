"""LSTM and GRU layers beside cuDNN's, through PyTorch, in FP16 and in CUDA graphs.

python -m benchmarks.recurrent

A layer's time includes the product of its inputs, which are as wide as its state. "our step" is
our kernel's time alone, over the steps. The errors are relative to PyTorch in FP64.
"""

import copy
import statistics

import numpy as np
import torch

from benchmarks import timing
from tests.plugins.kernels import Staged
from trtbuild.gpu.driver import Context, Stream
from trtbuild.plugins.recurrent.cells import Gru, Lstm

LAYERS = (
    ("LSTM", 128, 8, 80, 2),
    ("LSTM", 48, 6, 40, 2),
    ("LSTM", 256, 1, 200, 2),
    ("LSTM", 256, 64, 50, 2),
    ("LSTM", 512, 8, 100, 2),
    ("LSTM", 512, 64, 50, 1),
    ("LSTM", 650, 20, 35, 1),
    ("LSTM", 1024, 8, 50, 1),
    ("LSTM", 1024, 64, 50, 2),
    ("LSTM", 2048, 1, 50, 1),
    ("GRU", 128, 8, 80, 2),
    ("GRU", 384, 4, 200, 2),
)
"""The cell, hidden size, batch, steps and directions."""


def operands(layer: torch.nn.RNNBase):
    """Return our operator, the weights and bias that make its x, and its own weights."""
    hidden, sides = layer.hidden_size, []
    for w, r, wb, rb in layer.all_weights:
        w, r, wb, rb = (each.unflatten(0, (-1, hidden)) for each in (w, r, wb, rb))
        if layer.mode == "LSTM":
            w, r, bias = (each[[0, 3, 1, 2]] for each in (w, r, wb + rb))
        else:
            w, r = torch.stack([w[1], w[0], 0 * w[2], w[2]]), r[[1, 0, 2]]
            bias = torch.stack([wb[1] + rb[1], wb[0] + rb[0], rb[2], wb[2]])
        sides.append((w.transpose(0, 1).flatten(0, 1), bias.T.flatten(), r.flatten(0, 1)[None]))
    w, bias, r = map(torch.cat, zip(*sides, strict=True))
    settings = {"direction": "bidirectional" if layer.bidirectional else "forward"}
    kind, more = (Lstm, {}) if layer.mode == "LSTM" else (Gru, {"linear_before_reset": True})
    padded = torch.nn.functional.pad(r, (0, -hidden % 8)).cpu().numpy()
    return kind(constant_weights=True, **settings, **more), w, bias, padded


@torch.no_grad()
def measure(stream, cell, hidden, batch, steps, directions) -> dict:
    torch.manual_seed(0)
    layer = getattr(torch.nn, cell)(hidden, hidden, bidirectional=directions == 2).cuda().half()
    x = torch.randn(steps, batch, hidden).cuda().half()
    operator, w, bias, r = operands(layer)
    sums = torch.nn.functional.linear(x, w, bias)
    staged = Staged(operator, [sums.cpu().numpy(), r])
    staged.pointers[0][0] = sums.data_ptr()

    def ours():
        torch.addmm(bias, x.flatten(0, 1), w.T, out=sums.flatten(0, 1))
        staged.enqueue(Stream(torch.cuda.current_stream().cuda_stream))

    ours()
    exact = copy.deepcopy(layer).double()(x.double())[0].cpu().numpy()
    results = staged.results(stream)[0], layer(x)[0].cpu().numpy()
    errors = [np.linalg.norm(y - exact) / np.linalg.norm(exact) for y in results]
    assert errors[0] < 2e-3, errors
    return {
        "ours": timing.torch_in_one_graph(ours, stream, 2),
        "cuDNN": timing.torch_in_one_graph(lambda: layer(x), stream, 2),
        "our step": timing.in_one_graph(staged.enqueue, stream, 2) / steps,
        "our error": errors[0],
        "cuDNN's": errors[1],
    }


def main() -> None:
    stream, ratios = timing.torch_stream(), []
    with Context(0):
        for layer in LAYERS:
            row = measure(stream, *layer)
            ratios.append(row["ours"] / row["cuDNN"])
            print(*layer, *(f" {name} {value:.3g}" for name, value in row.items()), flush=True)
    print(f"ours / cuDNN: {statistics.geometric_mean(ratios):.2f} in the geometric mean")


if __name__ == "__main__":
    main()
