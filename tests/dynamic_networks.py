"""Narrow networks with seeded weights, whose shapes depend on each other or on data.

Each function writes model.onnx, and returns the samples for the build and further ones.
"""

import numpy as np
import onnx
from onnx import helper

from benchmarks import zoo
from examples.generation import decoder
from tests.models import noise
from trtbuild.quiet import no_warnings

MODEL = "model.onnx"


def llama():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=1000, num_attention_heads=4, num_key_value_heads=2, **sizes)
    with no_warnings():
        decoder.export(LlamaForCausalLM(config), MODEL)
    steps = [(4, 0), (24, 0), (1, 4), (1, 40)], [(9, 0), (1, 17), (5, 33)]
    return [decoder.samples(MODEL, own) for own in steps]


def merged_llama():
    """Both kinds of step as the branches of an If, which share the weights, as Optimum merges them."""
    feeds, model = llama(), onnx.load(MODEL)
    graph, flag = model.graph, helper.make_tensor_value_info("use_cache_branch", 9, [1])
    branch = helper.make_graph(graph.node, "step", [], graph.output)
    branch = onnx.compose.add_prefix_graph(branch, "step/", rename_inputs=False)
    outer = {f"step/{v.name}": v.name for v in (*graph.input, *graph.initializer)}
    for node in branch.node:
        node.input[:] = [outer.get(name, name) for name in node.input]
    names = [value.name for value in graph.output]
    node = helper.make_node("If", [flag.name], names, then_branch=branch, else_branch=branch)
    model.graph.CopyFrom(
        helper.make_graph([node], "merged", [*graph.input, flag], graph.output, graph.initializer)
    )
    onnx.save(model, MODEL)
    for feed in (feed for own in feeds for feed in own):
        feed[flag.name] = np.array([feed["past_key_values.0.key"].size > 0])
    return feeds


def scripted_decoder():
    """An attention decoder that emits frames until it has passed the end of its input."""
    import torch

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.step = torch.nn.Linear(16, 16), torch.nn.Linear(32, 17)

        def forward(self, memory):
            frames, state, position = memory[:1] * 0, memory[:1], memory.sum() * 0
            while bool(position < memory.size(0)):
                context = (self.query(state) @ memory.T).softmax(-1) @ memory
                result = self.step(torch.cat([state, context], 1))
                state, position = result[:, :16].tanh(), position + result[0, 16].sigmoid()
                frames = torch.cat([frames, state])
            return frames

    torch.manual_seed(0)
    names = {"input_names": ["memory"], "dynamic_axes": {"memory": {0: "length"}}}
    with no_warnings():
        zoo.export(torch.jit.script(Decoder()), (torch.zeros(5, 16),), MODEL, **names)
    return [[{"memory": noise(n, 16, seed=n)} for n in own] for own in ((3, 12), (7, 11))]


def fastspeech():
    """Each token is repeated for as many frames as the model predicts, in a padded batch."""
    import torch

    class Speaker(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.duration = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 1)
            self.decode = torch.nn.Linear(16, 16)
            self.up = torch.nn.ConvTranspose1d(16, 1, 8, 4)

        def forward(self, ids, pace):
            x = self.embed(ids)
            ends = (self.duration(x).exp()[..., 0] * pace).ceil().long().cumsum(1)
            frames = torch.arange(ends.max())
            owner = (frames[None, :, None] >= ends[:, None]).sum(2).clamp(max=ids.size(1) - 1)
            x = x.gather(1, owner[..., None].expand(-1, -1, 16))
            return self.up((self.decode(x).relu() + x).transpose(1, 2))

    def feed(batch, length, pace):
        ids = np.random.default_rng(length).integers(0, 50, (batch, length))
        return {"ids": ids, "pace": np.float32([pace])}

    torch.manual_seed(0)
    names = {"input_names": ["ids", "pace"], "dynamic_axes": {"ids": {0: "batch", 1: "length"}}}
    zoo.export(Speaker(), tuple(map(torch.tensor, feed(2, 5, 2).values())), MODEL, **names)
    return [feed(1, 4, 2), feed(3, 20, 2)], [feed(2, 9, 1), feed(3, 19, 3.5)]


NETWORKS = {each.__name__: each for each in (llama, merged_llama, scripted_decoder, fastspeech)}
