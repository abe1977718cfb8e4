"""MiniLM at 8x32: our FP16 session against a plain loop on an FP32 engine with a guessed profile.

python -m benchmarks.session [MODEL.onnx]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import trtbuild
from benchmarks import zoo
from trtbuild.gpu.arrays import DeviceArray
from trtbuild.runtime.bench import latency

ITERATIONS = 2000


def plain_loop(trt, model: Path, feed: dict[str, DeviceArray], session: trtbuild.GpuSession):
    """TensorRT alone, with its defaults, except that kernels are specialised before timing."""
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(model))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name in feed:
        profile.set_shape(name, (1, 1), (8, 32), (128, 512))
    config.add_optimization_profile(profile)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
    if session.manifest.backend.is_rtx:
        settings = engine.create_runtime_config()
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        settings.dynamic_shapes_kernel_specialization_strategy = eager
        context = engine.create_execution_context(settings)
    else:
        context = engine.create_execution_context()
    output = DeviceArray.upload(np.zeros((8, 32, 384), np.float32))
    context.set_tensor_address("last_hidden_state", output.pointer)
    for name, array in feed.items():
        context.set_input_shape(name, array.shape)
        context.set_tensor_address(name, array.pointer)

    def call() -> None:
        assert context.execute_async_v3(session.stream.handle)
        session.stream.synchronize()

    return latency(call, ITERATIONS), engine.device_memory_size_v2, output.download(session.stream)


def main(model: Path) -> None:
    shapes = [(1, 8), (8, 32), (8, 32), (8, 128)]
    with tempfile.TemporaryDirectory() as folder:
        engine = Path(folder, "minilm.engine")
        trtbuild.build(model, engine, data=[zoo.tokens(*s) for s in shapes], precision="fp16")
        session = trtbuild.GpuSession(engine)
    with session, session.context:
        feed = {name: DeviceArray.upload(array) for name, array in zoo.tokens(8, 32).items()}

        def call() -> None:
            session.run_device(feed)
            session.stream.synchronize()

        ours, memory = latency(call, ITERATIONS), session.context_memory
        plain, plain_memory, expected = plain_loop(
            session.manifest.backend.module(), model, feed, session
        )
        actual = session.run(feed)["last_hidden_state"]
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert error < 0.02, error
    print(f"{session.gpu}, {session.manifest.backend}; relative difference {error:.4f}")
    print(f"  session  {ours.p50:6.0f} µs  {memory / 2**20:7.1f} MiB")
    print(f"  plain    {plain.p50:6.0f} µs  {plain_memory / 2**20:7.1f} MiB")
    print(f"  ratio    {ours.p50 / plain.p50:6.2f}     1/{plain_memory / memory:.0f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else zoo.minilm())
