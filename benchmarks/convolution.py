"""Our convolution in FP16, beside cuDNN's fused one and beside TensorRT's kernels.

python -m benchmarks.convolution layers
python -m benchmarks.convolution grouped
python -m benchmarks.convolution network resnet50|yolov5s BATCH
"""

import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import trtbuild
from benchmarks import networks
from benchmarks.timing import in_one_graph, median, torch_in_one_graph, torch_stream
from tests.models import noise, relative_error
from tests.operators import tensors
from tests.plugins.kernels import Staged
from trtbuild.plugins import tuning
from trtbuild.plugins.conv.conv import Conv


def resnet_layers() -> list[tuple[int, int, int, int, int, bool]]:
    """Side, channels, filters, window, stride, and whether a residual is added."""
    found, side, given = [(224, 3, 64, 7, 2, False)], 56, 64
    for width in (64, 128, 256, 512):
        for stride in (1 + (width > 64), 1):
            found += [(side, given, width, 1, 1, False), (side, width, width, 3, stride, False)]
            found += [(side, given, 4 * width, 1, stride, False)] if given != 4 * width else []
            side, given = side // stride, 4 * width
            found.append((side, width, given, 1, 1, True))
    return list(dict.fromkeys(found))


def problem(batch, side, channels, filters, window, stride, adds):
    operator = Conv(
        (stride,) * 2, (window // 2,) * 4, (1, 1), "relu", 0, "before" if adds else "none"
    )
    weights = noise(filters, window, window, channels, seed=1) / (window * channels**0.5)
    arrays = [noise(batch, side, side, channels), weights, noise(filters)]
    arrays += [noise(batch, side, side, filters, seed=2)] * adds
    return operator, [*map(np.float16, arrays)]


def cudnn(operator: Conv, arrays):
    given = [torch.from_numpy(array).cuda() for array in arrays]
    x, weights, bias, *residual = (t.permute(0, 3, 1, 2) if t.ndim == 4 else t for t in given)
    rest = bias, operator.strides, operator.pads[:2], operator.dilations, 1
    if residual:
        return lambda: torch.cudnn_convolution_add_relu(x, weights, *residual, 1, *rest)
    return lambda: torch.cudnn_convolution_relu(x, weights, *rest)


def layers(folder: Path) -> None:
    stream, torch.backends.cudnn.benchmark = torch_stream(), True
    cases = {
        (batch, *layer): problem(batch, *layer) for batch in (1, 16) for layer in resnet_layers()
    }
    problems = {case: (operator, *tensors(operator, x)) for case, (operator, x) in cases.items()}
    defaults = {case: tuning.contenders(own) for case, own in problems.items()}
    tuning.compile_all(program for programs in defaults.values() for program in programs)
    median(stream, lambda: None)
    print(f"{torch.cuda.get_device_name()}: µs for one of 20 calls in a graph")
    print("batch, side, C, K, window, stride, residual: cuDNN, ours, ours untimed; tile")
    ratios = {1: [], 16: []}
    for case, (operator, arrays) in cases.items():
        peer, best = cudnn(operator, arrays), tuning.fastest(problems[case])
        staged = [Staged(operator, arrays, program) for program in (best, defaults[case][0])]
        times = [
            torch_in_one_graph(peer, stream),
            *(in_one_graph(s.enqueue, stream) for s in staged),
        ]
        assert relative_error(*staged[0].results(stream), peer().permute(0, 2, 3, 1).cpu()) < 2e-3
        ratios[case[0]].append(np.divide(times[1:], times[0]))
        tile = [best.constants.get(name) for name in ("PIXELS", "FILTERS", "stages", "split_k")]
        print(*map(int, case), ":", *(f"{time:.1f}" for time in times), ";", *tile, flush=True)
    for batch, own in ratios.items():
        timed, untimed = map(statistics.geometric_mean, zip(*own, strict=True))
        print(
            f"batch {batch}, ours over cuDNN, geometric mean: {timed:.2f} ({untimed:.2f} untimed)"
        )


GROUPED = [
    (112, 64, 1, 3, 2), (56, 144, 1, 3, 1), (28, 120, 1, 5, 1), (14, 672, 1, 3, 1),
    (7, 960, 1, 5, 1), (56, 96, 1, 7, 1), (14, 384, 1, 7, 1), (56, 128, 4, 3, 1),
    (14, 512, 16, 3, 1), (14, 448, 56, 3, 1),
]  # fmt: skip
"""Side, channels, those of a group, window and stride, from MobileNet, ConvNeXt and RegNet."""


def grouped(folder: Path) -> None:
    """At batch 8. PyTorch's is the bare convolution, and ours also has a bias and a ReLU."""
    stream, torch.backends.cudnn.benchmark, ratios = torch_stream(), True, []
    print(f"{torch.cuda.get_device_name()}: µs for one of 20 calls in a graph")
    print("side, C, C in a group, window, stride: PyTorch with cuDNN, ours")
    for case in GROUPED:
        side, channels, width, window, stride = case
        operator, (_, *weights) = problem(1, 1, width, channels, window, stride, False)
        operator = replace(operator, groups=channels // width, constant_weights=True)
        arrays = [np.float16(noise(8, side, side, channels)), *weights]
        x, filters = (torch.from_numpy(a).cuda().permute(0, 3, 1, 2) for a in arrays[:2])
        peer = partial(torch.conv2d, x, filters, None, stride, window // 2, 1, operator.groups)
        ours = Staged(operator, arrays, tuning.fastest((operator, *tensors(operator, arrays))))
        times = torch_in_one_graph(peer, stream), in_one_graph(ours.enqueue, stream)
        expected = np.maximum(peer().permute(0, 2, 3, 1).float().cpu().numpy() + weights[1], 0)
        assert relative_error(*ours.results(stream), expected) < 4e-3
        ratios.append(times[1] / times[0])
        print(*case, ":", *(f"{time:.1f}" for time in times), flush=True)
    print(f"ours over PyTorch, geometric mean: {statistics.geometric_mean(ratios):.2f}")


def network(kind: str, batch: str, folder: Path) -> None:
    side, stream = 640 if kind == "yolov5s" else 224, torch_stream()
    model, x = networks.exported(kind), noise(int(batch), 3, side, side)

    def engine(plugins: str) -> Path:
        trtbuild.build(
            model, folder / f"{plugins}.trtb", data=[x], precision="fp16", plugins=plugins
        )
        return folder / f"{plugins}.trtb"

    with ThreadPoolExecutor() as pool:
        engines = list(pool.map(engine, ("conv", "none")))
    given, expected = torch.from_numpy(x).cuda(), trtbuild.load(model).run(x)
    sessions = [trtbuild.GpuSession(path, stream=stream.handle) for path in engines]
    errors = [
        max(relative_error(y, expected[name]) for name, y in s.run(given).items()) for s in sessions
    ]
    times = [
        median(stream, lambda session=session: session.run_device(given)) for session in sessions
    ]
    print(
        f"{kind}, batch {batch}, on {sessions[0].gpu}: ours {times[0]:.0f} µs, "
        f"TensorRT {times[1]:.0f} µs, "
        f"{times[0] / times[1]:.2f}x; relative errors {errors[0]:.4f} and {errors[1]:.4f}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"layers": layers, "grouped": grouped, "network": network}[sys.argv[1]](
            *sys.argv[2:], Path(scratch)
        )
