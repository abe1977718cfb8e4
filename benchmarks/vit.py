"""ViT-B with seeded weights in FP16: our attention, TensorRT's, and attention left unfused.

python -m benchmarks.vit LAYERS TOKENS
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import torch

import trtbuild
from benchmarks import zoo
from benchmarks.timing import median, torch_in_one_graph, torch_stream
from tests.models import noise, relative_error

WIDTH, HEADS = 768, 12


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        linear = torch.nn.Linear
        self.first, self.second = torch.nn.LayerNorm(WIDTH), torch.nn.LayerNorm(WIDTH)
        self.qkv, self.out = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH)
        self.mlp = torch.nn.Sequential(linear(WIDTH, 3072), torch.nn.GELU(), linear(3072, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).reshape(1, -1, 3, HEADS, 64).permute(2, 0, 3, 1, 4)
        weights = ((q * 0.125) @ k.transpose(2, 3)).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).reshape(1, -1, WIDTH))
        return x + self.mlp(self.second(x))


def unfusable(model: Path) -> Path:
    """TensorRT fuses every spelling, unless the probabilities are an output too."""
    proto = onnx.load(model)
    for node in [node for node in proto.graph.node if node.op_type == "Softmax"]:
        name = f"{node.name}/shown"
        proto.graph.node.append(onnx.helper.make_node("Cast", node.output, [name], to=10))
        proto.graph.output.append(onnx.helper.make_tensor_value_info(name, 10, None))
    onnx.save(proto, model.with_stem("unfused"))
    return model.with_stem("unfused")


def main(layers: int, tokens: int, folder: Path) -> None:
    torch.manual_seed(0)
    module, x = torch.nn.Sequential(*(Block() for _ in range(layers))), noise(1, tokens, WIDTH)
    model, stream = folder / "model.onnx", torch_stream()
    zoo.export(module, (torch.from_numpy(x),), model, input_names=["x"], output_names=["y"])
    ways = {"ours": (model, "attention"), "TensorRT's": (model, "none")}
    ways |= {"unfused, TensorRT": (unfusable(model), "none")} if layers == 1 else {}

    def engine(label: str) -> trtbuild.GpuSession:
        (source, plugins), path = ways[label], folder / f"{len(label)}.trtb"
        trtbuild.build(source, path, precision="fp16", plugins=plugins)
        return trtbuild.GpuSession(path, stream=stream.handle)

    with ThreadPoolExecutor() as pool:
        sessions = dict(zip(ways, pool.map(engine, ways), strict=True))
    given = torch.from_numpy(x).cuda()
    with torch.inference_mode():
        expected, times = module.cuda()(given).cpu(), {}
        for session in sessions.values():
            assert relative_error(session.run(given)["y"], expected) < 1e-2
        for label, session in sessions.items():
            times[label] = median(stream, lambda session=session: session.run_device(given), 50)
        module, narrow = module.half(), given.half()
        times["unfused, PyTorch"] = torch_in_one_graph(lambda: module(narrow), stream, 1)
    print(f"{layers} x {tokens} tokens on {torch.cuda.get_device_name()}")
    for label, time in times.items():
        print(f"  {label:20} {time:8.0f} µs, {np.divide(time, times['ours']):.2f}x ours")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]), int(sys.argv[2]), Path(scratch))
