"""Narrow versions of transformers' models, with seeded weights."""

from pathlib import Path

import torch

from benchmarks import architectures
from benchmarks.architectures import padded_tokens, text_model
from tests.models import noise

_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 100,
    "pad_token_id": 0,
}
_DECODER = _ENCODER | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TEXT = {
    "bert": _ENCODER,
    "gpt2": _ENCODER,
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": 6},
    "t5": {
        "d_model": 64,
        "d_kv": 32,
        "d_ff": 128,
        "num_layers": 2,
        "num_heads": 2,
        "vocab_size": 100,
    },
    "deberta-v2": _ENCODER
    | {
        "relative_attention": True,
        "position_buckets": 256,
        "share_att_key": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
    },
    "modernbert": _ENCODER | {"local_attention": 8, "global_attn_every_n_layers": 2},
    "bloom": _ENCODER,
    "gpt_neo": _ENCODER
    | {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 6},
}


def text(kind, dynamo, path="model.onnx", attention=None, length=24):
    """Return the samples: padded on the right and on the left, and with one that is all padding."""
    torch.manual_seed(0)
    module = architectures.with_biases(text_model(kind, attention, **TEXT[kind]))
    feeds = [
        padded_tokens(3, length, words=100),
        padded_tokens(2, 5, left=True, words=100),
        padded_tokens(4, length - 5, left=True, words=100),
    ]
    feeds[2]["attention_mask"][-1] = 0
    architectures.export(module, feeds, Path(path), dynamo=dynamo)
    return feeds


class Detector(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        found = self.model(pixel_values=x)
        return torch.cat([found.logits, found.pred_boxes], -1)


def detr(dynamo, path="model.onnx"):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    torch.manual_seed(0)
    backbone = ResNetConfig(
        depths=[1] * 4, hidden_sizes=[16, 16, 32, 32], embedding_size=16, out_features=["stage4"]
    )
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    both = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = DetrConfig(backbone_config=backbone, d_model=64, num_queries=10, **both)
    feeds = [{"x": noise(2, 3, 128, 160)}, {"x": noise(1, 3, 32, 32)}]
    architectures.export(Detector(DetrForObjectDetection(config)), feeds, Path(path), dynamo=dynamo)
    return feeds


def rt_detr(dynamo, path="model.onnx", side=640):
    """At 640, its outermost anchors are FP32's largest number."""
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    torch.manual_seed(0)
    backbone = RTDetrResNetConfig(
        depths=[1] * 4, hidden_sizes=[16, 24, 32, 48], layer_type="basic", out_indices=[2, 3, 4],
        embedding_size=16,
    )  # fmt: skip
    widths = dict.fromkeys(
        ("encoder_hidden_dim", "d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 64
    )
    config = RTDetrConfig(
        backbone_config=backbone, encoder_in_channels=[24, 32, 48], decoder_in_channels=[64] * 3,
        decoder_layers=2, **widths,
    )  # fmt: skip
    feeds = [{"x": noise(batch, 3, side, side)} for batch in (2, 1)]
    module = Detector(RTDetrForObjectDetection(config))
    architectures.export(module, feeds, Path(path), dynamo=dynamo)
    return feeds
