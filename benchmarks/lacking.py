"""The kernels for what TensorRT lacks beside PyTorch's, each as one of 20 calls in a CUDA graph.

python -m benchmarks.lacking
"""

import numpy as np
import torch
from torch.nn import functional
from torchvision.ops import deform_conv2d

from benchmarks.timing import in_one_graph, median, torch_in_one_graph, torch_stream
from tests.models import noise, relative_error
from tests.plugins.kernels import Staged
from trtbuild.plugins.deform import DeformColumns
from trtbuild.plugins.nonzero import NonZero
from trtbuild.plugins.resize import Resize
from trtbuild.plugins.scatter import Col2Im, MaxPool, MaxUnpool, ScatterElements, ScatterND


def problems(random):
    """Yield a name, an operator, its inputs, and PyTorch's function of the same."""
    zeros, updates = np.zeros((50_000, 64), "f"), noise(500_000, 64)
    rows = random.integers(0, len(zeros), (len(updates), 1))
    for ours, theirs in (("add", "sum"), ("max", "amax")):
        yield (
            f"ScatterElements {ours}, 500,000x64 into 50,000 rows",
            ScatterElements(ours),
            [zeros, rows.repeat(64, 1), updates],
            lambda x, at, u, how=theirs: x.scatter_reduce(0, at, u, how),
        )
    arrays = [zeros, rows, updates]
    yield (
        "ScatterND add, the same",
        ScatterND(),
        arrays,
        lambda x, at, u: x.index_add(0, at[:, 0], u),
    )
    for mode, antialias, given, made in (
        ("linear", True, (1080, 1920), (224, 224)),
        ("cubic", True, (1080, 1920), (224, 224)),
        ("linear", False, (540, 960), (1080, 1920)),
    ):
        settings = {"size": made, "mode": f"bi{mode}", "antialias": antialias}
        yield (
            f"Resize {mode}{', antialiased' * antialias}, 8x3x{given} to {made}",
            Resize(mode=mode, antialias=antialias, exclude_outside=antialias, cubic_coeff_a=-0.5),
            [noise(8, 3, *given), np.array(made)],
            lambda x, _, settings=settings: functional.interpolate(x, **settings),
        )
    yield (
        "Col2Im 3x3, 8x64x128x128",
        Col2Im(pads=(1,) * 4),
        [noise(8, 576, 128 * 128), *np.array([[3, 3], [128, 128], [3, 3]])],
        lambda x, *_: functional.fold(x, 128, 3, padding=1),
    )
    image = noise(8, 64, 256, 256)
    yield (
        "MaxPool 2x2 with indices, 8x64x256x256",
        MaxPool((2, 2)),
        [image],
        lambda x: functional.max_pool2d(x, 2, return_indices=True)[0],
    )
    yield (
        "MaxUnpool, back to that",
        MaxUnpool(),
        [*MaxPool((2, 2)).reference(image), np.array(image.shape)],
        lambda x, at, _: functional.max_unpool1d(x.view(1, 1, -1), at.view(1, 1, -1), 4),
    )


def main() -> None:
    stream, random = torch_stream(), np.random.default_rng(0)
    print(f"{torch.cuda.get_device_name()}, FP32, µs: ours, PyTorch")

    def ours(operator, arrays):
        staged = Staged(operator, arrays)
        time = in_one_graph(staged.enqueue, stream)
        return time, staged.results(stream)[0], [torch.from_numpy(x).cuda() for x in arrays]

    for name, operator, arrays, function in problems(random):
        time, result, given = ours(operator, arrays)
        assert relative_error(result.ravel(), function(*given).cpu().ravel()) < 1e-4, name
        theirs = torch_in_one_graph(lambda f=function, given=given: f(*given), stream)
        print(f"  {name}: {time:.0f}, {theirs:.0f}")

    time, result, (mask,) = ours(NonZero(), [random.random((4096, 4096)) < 0.1])
    assert np.array_equal(result, mask.nonzero().cpu())
    theirs = torch_in_one_graph(lambda: torch.nonzero_static(mask, size=len(result)), stream)
    print(f"  NonZero, a tenth of 4096x4096: {time:.0f}, {theirs:.0f}")

    arrays = [noise(2, channels, 100, 152, seed=channels) for channels in (256, 18, 9)]
    time, columns, (x, offsets, mask) = ours(DeformColumns(pads=(1,) * 4), arrays)
    weights, columns = (torch.from_numpy(a).cuda() for a in (noise(256, 256, 3, 3), columns))

    def convolve():
        return deform_conv2d(x, offsets, weights, padding=1, mask=mask)

    def product():
        return weights.flatten(1) @ columns

    assert relative_error(product().cpu().ravel(), convolve().cpu().ravel()) < 1e-4
    rest, theirs = median(stream, product, 20), median(stream, convolve, 20)
    print(f"  DeformConv 3x3, 2x256x100x152: {time:.0f} + {rest:.0f} in cuBLAS, {theirs:.0f}")


if __name__ == "__main__":
    main()
