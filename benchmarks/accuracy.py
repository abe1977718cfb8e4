"""FP16 engines with real weights, against ONNX Runtime.

python -m benchmarks.accuracy prepare minilm|resnet50 FOLDER [PLUGINS]    needs no GPU
python -m benchmarks.accuracy check minilm|resnet50 FOLDER                needs no model
"""

import sys
from pathlib import Path

import numpy as np

import trtbuild
from benchmarks import zoo
from trtbuild.api.run import run_to_folder


def prepare(name: str, folder: Path, plugins: str = "") -> None:
    if name == "minilm":
        from examples.text_embedding.samples import load_data

        model, samples = zoo.minilm(), load_data()
    else:
        model, samples = zoo.resnet50(), zoo.imagenet_batches()
    (folder / "samples").mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples):
        np.savez_compressed(folder / "samples" / f"{number:06}.npz", **sample)
    engine = folder / ("model.trtb" if plugins else "model.engine")
    trtbuild.build(
        model, engine, data=folder / "samples", precision="fp16", plugins=plugins or "auto"
    )
    with trtbuild.load(model) as session:
        run_to_folder(session, folder / "samples", folder / "expected")


def embeddings(hidden: np.ndarray, mask: np.ndarray) -> np.ndarray:
    pooled = (hidden.astype(np.float64) * mask[..., None]).sum(1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def check(name: str, folder: Path) -> bool:
    scores, shapes = [], set()
    engine = min(folder.glob("model.*"))
    with trtbuild.load(engine) as session:
        for path in sorted((folder / "samples").iterdir()):
            sample = dict(np.load(path))
            shapes.add(next(iter(sample.values())).shape)
            (expected,) = np.load(folder / "expected" / path.name).values()
            session.run(sample)
            (actual,) = session.run(sample).values()  # The second call replays a CUDA graph.
            if name == "minilm":
                mask = sample["attention_mask"]
                scores += list((embeddings(actual, mask) * embeddings(expected, mask)).sum(1))
            else:
                scores += list(actual.argmax(1) == expected.argmax(1))
        print(f"{name} on {session.gpu}: {len(shapes)} shapes, {session.graphs} CUDA graphs")
    if name == "minilm":
        print(f"  lowest cosine of {len(scores)} sentence embeddings: {min(scores):.6f}")
    else:
        print(f"  the same top class for {sum(scores)} of {len(scores)} images")
    result = trtbuild.verify(engine, folder / "samples", expected=folder / "expected")
    worst = max(found.error for case in result.cases for found in case.outputs.values())
    print(f"  verify {'passes' if result else 'FAILS'}; worst relative error {worst:.4f}")
    return result.passed and min(scores) >= 0.999


if __name__ == "__main__":
    action, name, folder, *plugins = sys.argv[1:]
    if action == "prepare":
        prepare(name, Path(folder), *plugins)
    else:
        sys.exit(not check(name, Path(folder)))
