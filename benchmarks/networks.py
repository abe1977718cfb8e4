"""Convolutional networks with seeded weights, exported as a user would export them."""

from pathlib import Path

import torch
from torch import nn

from benchmarks import zoo


def _unit(given: int, made: int, size: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(given, made, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(made), nn.SiLU())


class _Stage(nn.Module):
    """Half of the channels go through the blocks, and half go around."""

    def __init__(self, given: int, made: int, blocks: int = 1, adds: bool = False):
        super().__init__()
        half, self.adds = made // 2, adds
        self.through, self.around, self.join = (
            _unit(given, half),
            _unit(given, half),
            _unit(made, made),
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(_unit(half, half), _unit(half, half, 3)) for _ in range(blocks)
        )

    def forward(self, x):
        y = self.through(x)
        for block in self.blocks:
            y = y + block(y) if self.adds else block(y)
        return self.join(torch.cat([y, self.around(x)], 1))


class Yolo(nn.Module):
    """The layers of YOLOv5s at `width` 32, with its three raw heads as outputs."""

    def __init__(self, width: int):
        super().__init__()
        a, b, c, d = (width << n for n in (1, 2, 3, 4))

        def down(given: int, made: int, blocks: int) -> nn.Module:
            return nn.Sequential(_unit(given, made, 3, 2), _Stage(made, made, blocks, True))

        self.to8 = nn.Sequential(_unit(3, width, 6, 2), down(width, a, 1), down(a, b, 2))
        self.to16, self.to32 = down(b, c, 3), nn.Sequential(down(c, d, 1), _unit(d, c))
        self.pool, self.up = nn.MaxPool2d(5, 1, 2), nn.Upsample(scale_factor=2)
        self.top, self.middle = (
            nn.Sequential(_unit(4 * c, d), _unit(d, c)),
            nn.Sequential(_Stage(d, c), _unit(c, b)),
        )
        self.stages = nn.ModuleList([_Stage(c, b), _Stage(c, c), _Stage(d, d)])
        self.downs = nn.ModuleList([_unit(b, b, 3, 2), _unit(c, c, 3, 2)])
        self.heads = nn.ModuleList(nn.Conv2d(given, 255, 1) for given in (b, c, d))

    def forward(self, x):
        fine = self.to8(x)
        coarse = self.to16(fine)
        pooled = [self.to32(coarse)]
        for _ in range(3):
            pooled.append(self.pool(pooled[-1]))
        top = self.top(torch.cat(pooled, 1))
        middle = self.middle(torch.cat([self.up(top), coarse], 1))
        levels = [self.stages[0](torch.cat([self.up(middle), fine], 1))]
        for down, stage, lateral in zip(self.downs, self.stages[1:], (middle, top), strict=True):
            levels.append(stage(torch.cat([down(levels[-1]), lateral], 1)))
        return [head(level) for head, level in zip(self.heads, levels, strict=True)]


def exported(kind: str, narrow: bool = False) -> Path:
    """`resnet50` or `yolov5s`, from `x`, with its batch, height and width dynamic."""

    def make(path: Path) -> None:
        from torchvision.models import resnet50

        torch.manual_seed(0)
        is_yolo = kind == "yolov5s"
        model = (
            Yolo(8 if narrow else 32) if is_yolo else resnet50(width_per_group=8 if narrow else 64)
        )
        for name, layer in model.named_modules():
            if isinstance(
                layer, nn.BatchNorm2d
            ):  # Statistics from one batch keep the activations in range.
                layer.momentum = 1.0
                layer.weight.data.fill_(0.25 if name.endswith("bn3") else 0.5)
                layer.bias.data.uniform_(0, 1)
        with torch.no_grad():
            model(x := torch.randn(4, 3, 128, 128))
        outputs = ["p3", "p4", "p5"] if is_yolo else ["logits"]
        axes = {"x": {0: "batch", 2: "height", 3: "width"}}
        zoo.export(model, (x,), path, input_names=["x"], output_names=outputs, dynamic_axes=axes)

    return zoo.cached(f"{kind}{'-narrow' * narrow}-seeded.onnx", make)
