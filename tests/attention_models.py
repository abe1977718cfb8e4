"""Attention as people write it, exported by PyTorch."""

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

from tests.models import noise
from trtbuild.quiet import no_warnings

WIDTH, HEADS, SIZE = 64, 2, 32


class Spelling(nn.Module):
    def __init__(self, how):
        super().__init__()
        torch.manual_seed(0)
        self.how = how
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, n != 1) for n in range(4))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.relative = nn.Parameter(torch.randn(HEADS, 64, 64))

    def heads(self, x):
        return x.view(x.shape[0], x.shape[1], HEADS, SIZE).transpose(1, 2)

    def forward(self, x, mask):
        (batch, length, _), how = x.shape, self.how
        if how == "module":
            return self.attention(x, x, x, (1 - mask) * -1e9, need_weights=False)[0]
        q, k, v = self.operands(x)
        hidden = mask[:, None, None] == 0
        if "sdpa" in how:
            given = ~hidden.expand(-1, -1, length, -1) if "masked" in how else None
            y = functional.scaled_dot_product_attention(q, k, v, given, is_causal="causal" in how)
        elif "folded" in how:
            q, k, v = (t.reshape(batch * HEADS, length, SIZE) for t in (q * 0.2, k, v))
            scores = (q @ k.transpose(-1, -2)).view(batch, HEADS, length, length) + hidden * -1e30
            y = scores.view(-1, length, length).softmax(-1) @ v
            y = y.view(batch, HEADS, length, SIZE)
        else:
            scores = (
                (q * 0.4) @ (k.transpose(-1, -2) * 0.5)
                if "split" in how
                else q @ k.transpose(-1, -2) / SIZE**0.5
            )
            if "relative" in how:
                scores = scores + self.relative[:, :length, :length]
            if "triangle" in how:
                scores = scores.masked_fill(torch.ones(length, length).tril() == 0, -1e20)
            if "added" in how:
                scores = scores + (1 - mask[:, None, None]) * torch.finfo(torch.float32).min
            if "filled" in how:
                scores = scores.masked_fill(hidden, -1e4)
            weights = (scores.tanh() if "capped" in how else scores).softmax(3)
            y = weights @ v
            if "shown" in how:
                y = y + weights.amax(-1, keepdim=True)
        if "bare" in how:
            return y
        return self.out(y.transpose(1, 2).reshape(batch, length, WIDTH))

    def operands(self, x):
        (batch, length, _), how = x.shape, self.how
        if "packed" in how:
            return (
                self.qkv(x).reshape(batch, length, 3, HEADS, SIZE).permute(2, 0, 3, 1, 4).unbind()
            )
        if "chunked" in how:
            return map(self.heads, self.qkv(x).chunk(3, -1))
        if "interleaved" in how:
            return self.qkv(x).view(batch, length, HEADS, 3 * SIZE).transpose(1, 2).split(SIZE, -1)
        memory = x[:, 1:].cos() if "cross" in how else x
        q, k, v = self.heads(self.q(x)), self.heads(self.k(memory)), self.heads(self.v(memory))
        return (
            (q.sin(), k.transpose(-1, -2).sin().transpose(-1, -2), v)
            if "rotated" in how
            else (q, k, v)
        )


def export(how, dynamo, opset=18):
    """Returns the samples. One has a row that is masked whole."""
    feeds = []
    for batch, length in ((3, 19), (1, 5), (2, 40)):
        length = 19 if how == "module" and not dynamo else length  # That export fixes it.
        mask = np.float32(np.arange(length) < [[length - 2], [length], [0]])[:batch]
        feeds.append({"x": noise(batch, length, WIDTH), "mask": mask})
    axes = {0: "batch"} if how == "module" and not dynamo else {0: "batch", 1: "length"}
    with no_warnings():
        torch.onnx.export(
            Spelling(how).eval(),
            tuple(map(torch.from_numpy, feeds[0].values())),
            "model.onnx",
            dynamo=dynamo,
            opset_version=opset,
            input_names=["x", "mask"],
            verbose=False,
            **{"dynamic_shapes" if dynamo else "dynamic_axes": {"x": axes, "mask": axes}},
        )
    names = [value.name for value in onnx.load("model.onnx").graph.input]
    return [{name: feed[name] for name in names} for feed in feeds]
