"""Our norms and embeddings beside PyTorch's, in FP16, each as one of 20 calls in a CUDA graph.

python -m benchmarks.norms [--compile]
"""

import argparse
import functools

import numpy as np
import torch
from torch.nn import functional

from benchmarks.timing import in_one_graph, torch_in_one_graph, torch_stream
from tests.models import noise, relative_error
from tests.plugins.kernels import Staged
from trtbuild.plugins.norm import Embedding, GroupNorm, Norm

AFFINE = {"has_scale": True, "has_bias": True, "constant_weights": True}


def halves(*shapes):
    return [np.float16(noise(*shape, seed=seed)) for seed, shape in enumerate(shapes)]


def vectors(width, count=2):
    """Return float32 weights that FP16 holds exactly, since PyTorch gets them in that."""
    return [np.float32(x) for x in halves(*[(width,)] * count)]


def layer_norm(rows, width):
    def peer(x, scale, bias):
        return [functional.layer_norm(x, (width,), scale, bias)]

    return Norm(**AFFINE), [*halves((rows, width)), *vectors(width)], peer


def residual_rms_norm(rows, width):
    def peer(x, residual, scale):
        total = x + residual
        return [functional.rms_norm(total, (width,), scale, 1e-6), total]

    norm = Norm(1e-6, False, True, has_scale=True, constant_weights=True, sum_to="same")
    return norm, [*halves((rows, width), (rows, width)), *vectors(width, 1)], peer


def embedding(batch, length, width):
    def peer(ids, words, places, scale, bias):
        return [functional.layer_norm(words[ids] + places[:length], (width,), scale, bias)]

    ids = np.random.default_rng(0).integers(0, 30522, (batch, length))
    arrays = [ids, *halves((30522, width), (512, width)), *vectors(width)]
    return Embedding(has_residual=True, by_position=True, **AFFINE), arrays, peer


def group_norm_silu(*shape):
    """PyTorch's own kernel takes NCHW, so that is what it is given."""

    def peer(x, scale, bias):
        return [functional.silu(functional.group_norm(x, 32, scale, bias)).permute(0, 2, 3, 1)]

    return GroupNorm(32, 1e-5, True, "silu"), [*halves(shape), *vectors(shape[-1])], peer


CASES = [
    (layer_norm, 256, 384), (layer_norm, 1024, 768), (layer_norm, 6000, 384),
    (layer_norm, 25088, 96), (layer_norm, 32768, 768), (layer_norm, 1024, 989),
    (layer_norm, 1024, 16384), (residual_rms_norm, 1, 4096), (residual_rms_norm, 2048, 1024),
    (embedding, 8, 128, 768), (group_norm_silu, 2, 64, 64, 320), (group_norm_silu, 2, 8, 8, 1280),
    (group_norm_silu, 1, 256, 256, 128),
]  # fmt: skip


def on_device(array):
    x = torch.from_numpy(array).cuda()
    x = x.half() if x.is_floating_point() else x
    return x.permute(0, 3, 1, 2).contiguous() if x.ndim == 4 else x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    compiles, stream = parser.parse_args().compile, torch_stream()
    print(f"{torch.cuda.get_device_name()}, in µs")
    for make, *shape in CASES:
        operator, arrays, peer = make(*shape)
        staged, given = Staged(operator, arrays), [*map(on_device, arrays)]
        times = {"ours": in_one_graph(staged.enqueue, stream)}
        exact = peer(*(x.float() if x.is_floating_point() else x for x in given))
        for result, expected in zip(staged.results(stream), exact, strict=True):
            assert relative_error(result, expected.cpu().numpy()) < 5e-4
        peers = {"PyTorch": peer}
        if compiles:
            torch.compiler.reset()
            peers["torch.compile"] = torch.compile(peer, dynamic=False)
        for name, call in peers.items():
            times[name] = torch_in_one_graph(functools.partial(call, *given), stream)
        told = ", ".join(f"{name} {time:.1f}" for name, time in times.items())
        print(f"{make.__name__} {'x'.join(map(str, shape))}: {told}", flush=True)


if __name__ == "__main__":
    main()
