"""torchvision's detectors with seeded weights, exported as a user would export them.

The weights are scaled so that scores are spread out and many boxes survive. Nothing has a bias but
the classifier, which favours the background, so `blank` images have no detections.
"""

import functools
import re
from pathlib import Path

import numpy as np

from benchmarks import zoo

SMALL = {"min_size": 160, "max_size": 256}
MEANS = {"ssdlite": (0.5, 0.5, 0.5), "ssd300_vgg16": (0.48235, 0.45882, 0.40784)}
IMAGENET_MEAN = (0.485, 0.456, 0.406)
_DEVIATIONS = {
    r"(cls_score|cls_logits)$": 2.0,
    r"classification_head.module_list.\d+.1$": 1.0,
    r"^rpn.*bbox_pred$": 0.2,
    r"(bbox_pred|bbox_reg|regression_head.module_list.\d+.1)$": 0.5,
    r"conv3$|^backbone.*(residual|fc2)$": 0.15,  # Strong branches would make the network chaotic.
}


def image(height: int, width: int, seed: int = 0) -> np.ndarray:
    """Coloured rectangles over noise, as CHW floats from 0 to 1."""
    random = np.random.default_rng(seed)
    pixels = random.random((3, height, width), np.float32)
    for _ in range(40):
        top, left, tall, wide = (random.random(4) * (height, width, height / 3, width / 3)).astype(
            int
        )
        patch = pixels[:, top : top + tall, left : left + wide]
        patch[:] = 0.2 * patch + 0.8 * random.random((3, 1, 1), np.float32)
    return pixels


def blank(kind: str, height: int, width: int) -> np.ndarray:
    mean = np.float32(MEANS.get(kind, IMAGENET_MEAN)).reshape(3, 1, 1)
    return np.ascontiguousarray(np.broadcast_to(mean, (3, height, width)))


def few_images(kind: str) -> list[np.ndarray]:
    return [*(image(*size) for size in ((40, 56), (200, 150), (90, 300))), blank(kind, 64, 64)]


def _narrow(kind: str, levels: int = 4, **options):
    """The same detector on a backbone of a few thousand weights."""
    from torch import nn
    from torchvision.models import detection
    from torchvision.models.detection import anchor_utils, backbone_utils, faster_rcnn, mask_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    names = [str(level) for level in range(levels)]
    body = nn.Sequential()
    body.add_module("stem", nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU()))
    for name in names:
        body.add_module(name, nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU()))
    backbone = backbone_utils.BackboneWithFPN(body, {n: n for n in names}, [8] * levels, 16)
    sizes = tuple((32 << level,) for level in range(levels + 1))
    anchors = anchor_utils.AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * len(sizes))
    classes = options.pop("num_classes", 7)
    if kind == "retinanet":
        return detection.RetinaNet(backbone, classes, anchor_generator=anchors, **options)
    sampling = options.pop("sampling_ratio", 2)
    options |= {
        "rpn_anchor_generator": anchors,
        "box_roi_pool": MultiScaleRoIAlign(names, 7, sampling),
        "box_head": faster_rcnn.TwoMLPHead(16 * 49, 64),
        "box_predictor": faster_rcnn.FastRCNNPredictor(64, classes),
    }
    if kind == "fasterrcnn":
        return detection.FasterRCNN(backbone, **options)
    return detection.MaskRCNN(
        backbone,
        mask_roi_pool=MultiScaleRoIAlign(names, 14, sampling),
        mask_head=mask_rcnn.MaskRCNNHeads(16, (16,), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(16, 16, classes),
        **options,
    )


def module(kind: str, narrow: bool = False, **options):
    """`maskrcnn`, `fasterrcnn`, `ssdlite`, or any builder in torchvision.models.detection."""
    import torch
    from torchvision.models import detection

    torch.manual_seed(0)
    builders = {
        "maskrcnn": "maskrcnn_resnet50_fpn",
        "fasterrcnn": "fasterrcnn_resnet50_fpn",
        "ssdlite": "ssdlite320_mobilenet_v3_large",
    }
    if narrow:
        model = _narrow(kind, **options)
    else:
        build = getattr(detection, builders.get(kind, kind))
        model = build(weights=None, weights_backbone=None, **options)
    _arrange(model.eval())
    return model


def _arrange(model) -> None:
    """In one pass, scale each layer so that its output has the deviation that suits it."""
    import torch
    from torch import nn

    def scale(layer, inputs, name: str, deviation: float) -> None:
        hooks.pop(name).remove()
        (x,) = inputs
        layer.weight.normal_()
        if layer.bias is not None:
            layer.bias.zero_()
        is_dense = not isinstance(layer, nn.ConvTranspose2d) and getattr(layer, "groups", 1) == 1
        if is_dense and not re.match(r"backbone.(body|features|extra)", name):
            # Without the direction that all positions share, outputs differ from place to place.
            mean = x.transpose(0, 1).flatten(1).mean(1)
            mean = (mean / mean.norm()).reshape(1, -1, *[1] * (layer.weight.ndim - 2))
            layer.weight -= 0.9 * (layer.weight * mean).sum(1, keepdim=True) * mean
        layer.weight *= deviation / layer.forward(x).square().mean().sqrt()

    hooks, layers = {}, dict(model.named_modules())
    blocks = [block.block for block in layers.values() if getattr(block, "use_res_connect", False)]
    residuals = {block[-1][0] for block in blocks}
    for name, layer in layers.items():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            role = name + ".residual" * (layer in residuals)
            deviation = next(
                (n for pattern, n in _DEVIATIONS.items() if re.search(pattern, role)), 1
            )
            hook = functools.partial(scale, name=name, deviation=deviation)
            hooks[name] = layer.register_forward_pre_hook(hook)
    with torch.no_grad():
        model([torch.from_numpy(image(300, 400))])
        for name, layer in layers.items():
            if name.endswith("cls_score"):
                layer.bias[0] = 4 + np.log(len(layer.bias)) / 2
            elif name.endswith("classification_head.cls_logits"):
                layer.bias[:] = -6
            elif re.search(r"classification_head.module_list.\d+.1$", name):
                layer.bias.view(-1, model.head.classification_head.num_columns)[:, 0] = 7.5


def exported(kind: str, narrow: bool = False, opset: int = 17, images: int = 1, **options) -> Path:
    def make(path: Path) -> None:
        import torch

        outputs = ["boxes", "labels", "scores", "masks"][: 4 if "mask" in kind else 3]
        if "rcnn" not in kind:
            outputs = ["boxes", "scores", "labels"]
        suffixes = ["", *map(str, range(1, images))]
        inputs = [f"image{n}" for n in suffixes]
        outputs = [f"{name}{n}" for n in suffixes for name in outputs]
        axes = {f"image{n}": {1: f"height{n}", 2: f"width{n}"} for n in suffixes}
        zoo.export(
            module(kind, narrow, **options),
            ([torch.from_numpy(image(300, 400, seed)) for seed in range(images)],),
            path,
            opset_version=opset,
            input_names=inputs,
            output_names=outputs,
            dynamic_axes=axes | {name: {0: f"{name}_count"} for name in outputs},
        )

    settings = "".join(f"-{key}{value}" for key, value in sorted(options.items()))
    return zoo.cached(f"{kind}{'-narrow' * narrow}-opset{opset}-x{images}{settings}.onnx", make)
