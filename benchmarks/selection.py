"""NMS and TopK beside torchvision, PyTorch and TensorRT. Answers are checked first.

python -m benchmarks.selection
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision

import trtbuild
from benchmarks.timing import median, replayed, torch_stream
from tests import models
from tests.operators import onnx_runtime
from trtbuild.plugins.nms.detections import Detections
from trtbuild.plugins.nms.indices import Nms
from trtbuild.plugins.topk.topk import TopK

CASES = [
    (1, 8400, 80, 1115, 100),
    (8, 8400, 80, 8495, 100),
    (1, 24564, 20, 56549, 100),
    (1, 5000, 1, 5000, 1000),
]
IOU, THRESHOLD = 0.5, 0.25


def scene(batch: int, length: int, classes: int, candidates: int, objects: int | None):
    """Boxes in a 640-pixel image: scattered, or crowded around objects as a detector's are."""
    random = np.random.default_rng(0)
    centres, sides = random.random((2, batch, objects or length, 2))
    centres, sides = centres * 640, 10 + sides * 120
    if objects:
        owner = random.integers(0, objects, length)
        centres, sides = centres[:, owner], sides[:, owner]
        centres = centres + sides * random.normal(0, 0.12, sides.shape)
        sides = sides * np.exp(random.normal(0, 0.15, sides.shape))
    boxes = np.concatenate([centres - sides / 2, centres + sides / 2], -1)
    scores = random.random(batch * classes * length) * THRESHOLD * 0.99
    scores[random.permutation(scores.size)[:candidates]] = random.uniform(0.26, 1, candidates)
    return np.float32(boxes), np.float32(scores.reshape(batch, classes, length))


def with_torchvision(boxes, scores, limit: int):
    """The same work: the threshold, NMS for each image and class, and the limit for each."""
    image, label, box = torch.nonzero(scores > THRESHOLD).T
    group = image * scores.shape[1] + label
    kept = torchvision.ops.batched_nms(boxes[image, box], scores[image, label, box], group, IOU)
    groups, order = group[kept].sort(stable=True)
    rank = torch.arange(len(kept), device="cuda") - torch.searchsorted(groups, groups)
    return torch.stack([image, label, box], 1)[kept[order][rank < limit]]


def nms(stream) -> None:
    print("batch, boxes, classes   boxes are   kept   ours µs   torchvision µs   ratio   padded µs")
    for batch, length, classes, candidates, limit in CASES:
        for layout, objects in (("scattered", None), ("crowded", 600)):
            boxes, scores = scene(batch, length, classes, candidates, objects)
            arrays = [boxes, scores, np.array([limit]), *np.float32([[IOU], [THRESHOLD]])]
            ours, (indices, _) = replayed(Nms(room=limit), arrays, stream)
            np.testing.assert_array_equal(indices, onnx_runtime("NonMaxSuppression", arrays)[0])
            given = [torch.from_numpy(array).cuda() for array in (boxes, scores)]
            assert abs(len(with_torchvision(*given, limit)) - len(indices)) <= len(indices) / 100
            theirs = median(
                stream, lambda given=given, limit=limit: with_torchvision(*given, limit), 30
            )
            by_box = np.ascontiguousarray(scores.transpose(0, 2, 1))
            padded, _ = replayed(Detections(THRESHOLD, IOU, limit), [boxes, by_box], stream)
            print(
                f"{batch}, {length:5}, {classes:2} {layout:>19} {len(indices):7} {ours:9.1f} "
                f"{theirs:16.0f} {theirs / ours:6.1f}x {padded:11.1f}"
            )


def topk(stream) -> None:
    print("TopK            ours µs   torch.topk µs   TensorRT µs")
    for length, k in ((200000, 1000), (8400, 300), (2048, 100), (256, 10)):
        x = np.random.default_rng(0).standard_normal((1, length), np.float32)
        ours, (values, _) = replayed(TopK(), [x, np.array([k])], stream)
        given = torch.from_numpy(x).cuda()
        np.testing.assert_array_equal(values, torch.topk(given, k).values.cpu())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.topk(given, k)
        with tempfile.TemporaryDirectory() as folder:
            text = (
                f"(float[1,{length}] x) => (float[1,{k}] v, int64[1,{k}] i) {{ v, i = TopK(x, k) }}"
            )
            model = models.save(text, Path(folder, "topk.onnx"), k=[k])
            trtbuild.build(model, Path(folder, "topk.engine"), plugins="none")
            with trtbuild.GpuSession(Path(folder, "topk.engine"), stream=stream.handle) as session:
                np.testing.assert_array_equal(values, session.run(given)["v"])
                stock = median(
                    stream, lambda session=session, given=given: session.run_device(given)
                )
        print(f"{k:4} of {length:6} {ours:8.1f} {median(stream, graph.replay):15.1f} {stock:13.1f}")


if __name__ == "__main__":
    shared = torch_stream()
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    nms(shared)
    topk(shared)
