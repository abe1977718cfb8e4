"""Greedy decoding with a KV cache that stays on the GPU.

python decoder.py prepare REPOSITORY FOLDER         writes decoder.onnx and samples/
python decoder.py generate REPOSITORY ENGINE TEXT
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import trtbuild

STEPS = ((4, 0), (64, 0), (1, 16), (1, 64), (1, 256))
"""For each sample, the new tokens and the past ones."""


def greedy(session, prompt: np.ndarray, count: int) -> Iterator[int]:
    cache = empty_cache(session)
    sequence, ids, past = session.feedback(cache_names(len(cache) // 2)), prompt[None], 0
    for _ in range(count):
        logits = sequence.run(step_inputs(ids, past) | cache)["logits"]
        ids, past, cache = logits[:, -1:].argmax(-1), past + ids.shape[1], {}
        yield ids.item()


def cache_names(layers: int) -> dict[str, str]:
    """The input that each output of the cache is fed to."""
    return {
        f"present.{n}.{part}": f"past_key_values.{n}.{part}"
        for n in range(layers)
        for part in ("key", "value")
    }


def empty_cache(session, batch: int = 1) -> dict[str, np.ndarray]:
    return {
        spec.name: np.zeros((batch, spec.shape[1], 0, spec.shape[3]), spec.dtype)
        for spec in session.inputs
        if spec.name.startswith("past")
    }


def step_inputs(ids: np.ndarray, past: int) -> dict[str, np.ndarray]:
    batch, total = len(ids), past + ids.shape[1]
    positions = np.tile(np.arange(past, total), (batch, 1))
    mask = np.ones((batch, total), np.int64)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions}


def samples(model: Path, steps=STEPS) -> list[dict]:
    """Calls with so many new tokens after so many past ones, with the model's own cache."""
    session, feeds = trtbuild.load(model), []
    for new, past in steps:
        ids, cache = (
            np.random.default_rng(past).integers(9, 999, (1, past + new)),
            empty_cache(session),
        )
        if past:
            results = session.run(step_inputs(ids[:, :past], 0) | cache)
            cache = {name: results[key] for key, name in cache_names(len(cache) // 2).items()}
        feeds.append(step_inputs(ids[:, past:], past) | cache)
    return feeds


def export(model, path: Path) -> None:
    """Export a Transformers model with the inputs and outputs that Optimum would give it."""
    import torch
    from transformers import DynamicCache

    config, names = model.config, list(cache_names(model.config.num_hidden_layers).items())

    class WithCache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask, positions, *past):
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = self.model(
                input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache
            )
            return result.logits, *(x for own in cache.layers for x in (own.keys, own.values))

    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    ids = torch.ones(2, 3, dtype=torch.int64)
    example = ids, torch.ones(2, 8, dtype=torch.int64), ids.cumsum(1) + 4
    axes = {name: {0: "batch", 1: "new"} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    for present, past in names:
        axes |= {past: {0: "batch", 2: "past"}, present: {0: "batch", 2: "total"}}
    torch.onnx.export(
        WithCache().eval(),
        (*example, *(torch.zeros(2, heads, 5, size) for _ in names)),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(past for _, past in names)],
        output_names=["logits", *(present for present, _ in names)],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    from transformers import AutoModelForCausalLM, AutoTokenizer

    command, repository, place, *words = sys.argv[1:]
    if command == "prepare":
        Path(place, "samples").mkdir(parents=True, exist_ok=True)
        export(
            AutoModelForCausalLM.from_pretrained(repository).float(), Path(place, "decoder.onnx")
        )
        for number, feed in enumerate(samples(Path(place, "decoder.onnx"))):
            np.savez(Path(place, "samples", f"{number}.npz"), **feed)
    else:
        tokenizer = AutoTokenizer.from_pretrained(repository)
        prompt = tokenizer(" ".join(words))["input_ids"]
        with trtbuild.load(place) as session:
            print(tokenizer.decode([*prompt, *greedy(session, np.array(prompt), 32)]))
