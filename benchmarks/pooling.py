"""Multi-level RoIAlign beside torchvision's: 1,000 boxes, 256 channels, 7x7, 800x1344, FP16.

python -m benchmarks.pooling
"""

import numpy as np
import torch
from torchvision.ops import MultiScaleRoIAlign

from benchmarks.timing import median, replayed, torch_stream
from tests.models import relative_error
from trtbuild.plugins.fpn.roi_align import MultiLevelRoiAlign

STRIDES = (4, 8, 16, 32)


def main() -> None:
    stream, random = torch_stream(), np.random.default_rng(0)
    maps = [np.float16(random.standard_normal((1, 256, 800 // s, 1344 // s))) for s in STRIDES]
    sides = 32 * 20 ** random.random((1000, 1)) * 2 ** random.uniform(-0.3, 0.3, (1000, 2))
    corners = random.random((1000, 2)) * ((1344, 800) - sides)
    rois = np.float32(np.hstack([np.zeros((1000, 1)), corners, corners + sides]))

    features = {str(level): torch.from_numpy(x).cuda() for level, x in enumerate(maps)}
    pool, boxes = MultiScaleRoIAlign(list(features), 7, 2), [torch.from_numpy(rois[:, 1:]).cuda()]
    expected = pool({k: x.float() for k, x in features.items()}, boxes, [(800, 1344)]).cpu()
    halves = [boxes[0].half()]
    theirs = median(stream, lambda: pool(features, halves, [(800, 1344)]), 50)
    print(f"{torch.cuda.get_device_name()}: torchvision {theirs:.0f} µs")
    for layout in ("NCHW", "NHWC"):
        operator = MultiLevelRoiAlign(tuple(1 / s for s in STRIDES), channels_last=layout == "NHWC")
        given = [x.transpose(0, 2, 3, 1) for x in maps] if operator.channels_last else maps
        ours, (pooled,) = replayed(operator, [rois, *given], stream)
        assert relative_error(pooled, expected) < 1e-3
        print(f"  ours from {layout} {ours:.1f} µs, {theirs / ours:.1f}x faster")


if __name__ == "__main__":
    main()
