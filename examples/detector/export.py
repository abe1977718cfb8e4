"""Export torchvision's Mask R-CNN as it is, with its pretrained weights: `python export.py OUT`."""

import sys

import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn

torch.onnx.export(
    maskrcnn_resnet50_fpn(weights="DEFAULT").eval(),
    ([torch.rand(3, 300, 400)],),
    sys.argv[1],
    dynamo=False,
    opset_version=17,
    input_names=["image"],
    output_names=["boxes", "labels", "scores", "masks"],
    dynamic_axes={"image": {1: "height", 2: "width"}},
)
