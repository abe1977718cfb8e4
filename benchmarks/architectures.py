"""Ordinary models with seeded weights, exported as a user would export them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trtbuild.quiet import no_warnings

Feed = dict[str, np.ndarray]


class Hidden(nn.Module):
    """A transformers model, from its inputs in order to its last hidden state."""

    def __init__(self, model: nn.Module, *names: str):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


class Crnn(nn.Module):
    """A text recogniser: a 32x320 line becomes 80 steps of two bidirectional LSTM layers."""

    def __init__(self):
        super().__init__()
        stages = ((3, 32, (2, 2)), (32, 64, (2, 2)), (64, 128, (2, 1)), (128, 128, (4, 1)))
        self.features = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(given, made, 3, padding=1), nn.ReLU(), nn.MaxPool2d(pool))
                for given, made, pool in stages
            )
        )
        self.lstm = nn.LSTM(128, 128, 2, bidirectional=True)
        self.classes = nn.Linear(256, 96)

    def forward(self, x):
        return self.classes(self.lstm(self.features(x).squeeze(2).permute(2, 0, 1))[0])


class Tagger(nn.Module):
    def __init__(self, layers: nn.RNNBase):
        super().__init__()
        self.layers = layers
        self.classes = nn.Linear(layers.hidden_size * (1 + layers.bidirectional), 40)

    def forward(self, x):
        return self.classes(self.layers(x)[0])


def padded_tokens(batch: int, length: int, *, left: bool = False, words: int = 30000) -> Feed:
    """The first sequence is whole, and the others are from half to all of its length."""
    random = np.random.default_rng([batch, length])
    lengths = np.r_[length, random.integers((length + 1) // 2, length + 1, batch - 1)]
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    mask = mask[:, ::-1].copy() if left else mask
    return {"input_ids": random.integers(1, words, mask.shape) * mask, "attention_mask": mask}


def _nearly_whole(batch: int, length: int) -> Feed:
    """Padding that leaves each window a token. Where it has none, exports differ from PyTorch."""
    mask = np.arange(length) < np.linspace(length, 0.95 * length, batch)[:, None]
    ids = np.random.default_rng([batch, length]).integers(1, 30000, mask.shape)
    return {"input_ids": ids * mask, "attention_mask": mask.astype(np.int64)}


def _noise(*shape: int) -> Feed:
    return {"x": np.random.default_rng(shape).standard_normal(shape, np.float32)}


def text_model(kind: str, attention: str | None = None, **settings) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings)
    auto = transformers.AutoModelForTextEncoding if kind == "t5" else transformers.AutoModel
    model = auto.from_config(config, attn_implementation=attention)
    return Hidden(model, "input_ids", "attention_mask")


def _qwen3() -> nn.Module:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 32000}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    return text_model("qwen3", num_hidden_layers=4, **sizes, **heads)


def _vit() -> nn.Module:
    from transformers import ViTConfig, ViTModel

    return Hidden(ViTModel(ViTConfig(), add_pooling_layer=False), "pixel_values")


def _whisper() -> nn.Module:
    from transformers import WhisperConfig, WhisperModel

    return Hidden(WhisperModel(WhisperConfig()).encoder, "input_features")


def _from_config(kind: str, given: str, **settings) -> nn.Module:
    from transformers import AutoConfig, AutoModel

    return Hidden(AutoModel.from_config(AutoConfig.for_model(kind, **settings)), given)


def _timm(name: str) -> nn.Module:
    """Its BatchNorms get one batch's statistics, which keeps the activations in range."""
    import timm

    model = timm.create_model(name)
    for label, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.data.fill_(0.25 if label.endswith("bn3") else 0.5)
            layer.bias.data.uniform_(0, 1)
        elif isinstance(layer, nn.LayerNorm) and not layer.weight.any():
            layer.weight.data.fill_(0.25)  # Swin V2 starts with its blocks scaled to nothing.
        elif isinstance(getattr(layer, "gamma", None), nn.Parameter):
            layer.gamma.data.fill_(0.25)  # So does ConvNeXt.
    with torch.no_grad():
        if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
            is_fixed = model.pretrained_cfg.get("fixed_input_size")
            model(
                torch.randn(4, *(model.pretrained_cfg["input_size"] if is_fixed else (3, 128, 128)))
            )
    return model


def with_biases(module: nn.Module) -> nn.Module:
    """Biases start at 0, and exporters would drop those. Trained ones are not 0."""
    for name, parameter in module.named_parameters():
        if name.endswith("bias") and not parameter.any():
            parameter.data.normal_(0, 0.02)
    return module


@dataclass(frozen=True)
class Architecture:
    make: Callable[[], nn.Module]
    sample: Callable[..., Feed]
    timed: tuple[int, ...]
    """The sizes that `sample` is given. The profile reaches from `small` to `timed`."""
    small: tuple[int, ...]
    dynamo: bool = False
    is_convolutional: bool = False
    """Whether PyTorch runs it with its channels last."""

    def module(self) -> nn.Module:
        torch.manual_seed(0)
        return with_biases(self.make()).eval().requires_grad_(False)

    def samples(self) -> list[Feed]:
        return [self.sample(*self.timed), self.sample(*self.small)]


def export(module: nn.Module, samples: list[Feed], path: Path, *, dynamo: bool, **options) -> None:
    """From the first sample, with each axis dynamic that differs in the second."""
    axes = {
        name: {
            axis: "batch" if axis == 0 else f"axis{axis}"
            for axis, size in enumerate(array.shape)
            if size != samples[1][name].shape[axis]
        }
        for name, array in samples[0].items()
    }
    if dynamo:
        shapes = tuple(axes.values())
        options["dynamic_shapes"] = (shapes,) if isinstance(module, Hidden) else shapes
    else:
        options = {"dynamic_axes": axes, "opset_version": 17} | options
    with no_warnings(), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(map(torch.from_numpy, samples[0].values())),
            path,
            dynamo=dynamo,
            input_names=list(axes),
            output_names=["y"],
            external_data=False,
            verbose=False,
            **options,
        )


def _text(make: Callable[[], nn.Module], batch: int, length: int, dynamo: bool) -> Architecture:
    return Architecture(make, padded_tokens, (batch, length), (2, 16), dynamo)


def _image(make: Callable[[], nn.Module], *shape: int, dynamo: bool = False) -> Architecture:
    return Architecture(make, _noise, shape, (1, *shape[1:]), dynamo)


def _convolutional(
    name: str, batch: int = 8, size: int = 224, dynamo: bool = False
) -> Architecture:
    image = _image(lambda: _timm(name), batch, 3, size, size, dynamo=dynamo)
    return replace(image, is_convolutional=True)


def _small(kind: str, layers: int, width: int, heads: int, inner: int, **settings) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
    return text_model(kind, num_hidden_layers=layers, **sizes, **settings)


_RELATIVE = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 256,
    "vocab_size": 32000,
}
_WINDOWED = {"sliding_window": 512, "sliding_window_pattern": 3, "vocab_size": 32000}
ORDINARY = {
    "bert": _text(lambda: text_model("bert"), 8, 128, False),
    "gpt2": _text(lambda: text_model("gpt2", n_layer=6), 8, 128, True),
    "qwen3": _text(_qwen3, 4, 512, True),
    "t5": _text(lambda: text_model("t5"), 8, 128, False),
    "vit": _image(_vit, 8, 3, 224, 224),
    "whisper": _image(_whisper, 4, 80, 3000, dynamo=True),
    "resnet50": _convolutional("resnet50"),
    "mobilenetv3": _convolutional("mobilenetv3_large_100"),
    "convnext": _convolutional("convnext_tiny", dynamo=True),
    "crnn": replace(_image(Crnn, 8, 3, 32, 320), is_convolutional=True),
}
"""The ten by which whole-model speed is judged."""
ARCHITECTURES = ORDINARY | {
    "minilm": _text(lambda: _small("bert", 6, 384, 12, 1536), 8, 32, False),
    "llama": _text(lambda: _small("llama", 4, 576, 9, 1536, num_key_value_heads=3), 3, 200, True),
    "wide-llama": _text(
        lambda: _small("llama", 2, 2048, 16, 8192, num_key_value_heads=4), 2, 2048, True
    ),
    "roberta": _text(lambda: _small("roberta", 4, 1024, 16, 4096), 5, 77, False),
    "large-bert": _text(lambda: _small("bert", 3, 1024, 16, 4096), 32, 512, False),
    "mpnet": _text(lambda: _small("mpnet", 4, 768, 12, 3072), 16, 64, False),
    "deberta": _text(lambda: _small("deberta-v2", 3, 768, 12, 3072, **_RELATIVE), 4, 256, False),
    "modernbert": Architecture(
        lambda: _small("modernbert", 4, 768, 12, 1152), _nearly_whole, (2, 1024), (2, 16), True
    ),
    "gemma2": _text(
        lambda: _small("gemma2", 3, 1024, 8, 4096, vocab_size=32000, attention="eager"),
        2, 512, True,
    ),
    "gemma3": _text(
        lambda: _small("gemma3_text", 3, 640, 4, 2048, num_key_value_heads=1, **_WINDOWED),
        2, 700, True,
    ),
    "phi": _text(lambda: _small("phi", 3, 1280, 16, 5120, vocab_size=32000), 2, 384, True),
    "bloom": _text(
        lambda: text_model("bloom", n_layer=3, hidden_size=1024, n_head=16, vocab_size=32000),
        4, 160, False,
    ),
    "swin": _image(lambda: _timm("swin_tiny_patch4_window7_224"), 4, 3, 224, 224),
    "swinv2": _image(lambda: _timm("swinv2_tiny_window8_256"), 4, 3, 256, 256),
    "levit": _convolutional("levit_128s", 16),
    "poolformer": _convolutional("poolformer_s12"),
    "dinov2": _image(lambda: _timm("vit_small_patch14_dinov2"), 2, 3, 518, 518),
    "segformer": _image(lambda: _from_config("segformer", "pixel_values"), 2, 3, 512, 512),
    "wav2vec2": _image(
        lambda: _from_config("wav2vec2", "input_values", num_hidden_layers=3), 2, 80000
    ),
    "mobilevit": _convolutional("mobilevit_s", 4, 256),
    "efficientnet": _convolutional("efficientnet_b0", 4, 256),
    "regnet": _convolutional("regnety_016", 16, 192),
    "resnet18": _convolutional("resnet18", 64),
    "resnext": _convolutional("resnext26ts", 16, 256),
    "resnest": _convolutional("resnest14d"),
    "bit": _convolutional("resnetv2_50x1_bit", 4, 256),
    "mobilenetv2": _convolutional("mobilenetv2_100", 64),
    "convnextv2": _convolutional("convnextv2_nano", 16, 288),
    "densenet": _convolutional("densenet121", 8),
    "inception": _convolutional("inception_v3", 8, 299),
    "vgg": _convolutional("vgg11_bn", 32),
    "lstm": _image(lambda: Tagger(nn.LSTM(256, 1024, 2, batch_first=True)), 16, 100, 256),
    "gru": _image(
        lambda: Tagger(nn.GRU(80, 320, 3, batch_first=True, bidirectional=True)), 32, 150, 80
    ),
}  # fmt: skip
"""With others of their families, at other sizes."""
