"""The plain peer: ONNX Runtime's blanket FP16 conversion, built and run by TensorRT alone."""

from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16

from trtbuild.artifact.backends import choose
from trtbuild.gpu.devices import find_gpu
from trtbuild.quiet import no_warnings


def build(trt, logger, path: Path, samples: list[dict]) -> bytes:
    """The first sample is the profile's opt and max, and the second is its min."""
    with no_warnings():
        model = ir.from_proto(convert_float_to_float16(onnx.load(path), keep_io_types=True))
    model.graph.sort()  # The converter puts its casts last.
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(ir.to_proto(model).SerializeToString()):
        raise RuntimeError(parser.get_error(0).desc())
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, array in samples[0].items():
        profile.set_shape(name, samples[1][name].shape, array.shape, array.shape)
    config.add_optimization_profile(profile)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise RuntimeError("TensorRT could not build it")
    return bytes(plan)


def prepare(path: Path, samples: list[dict]):
    """Return functions that replay the engine on the first sample, and fetch its answer."""
    backend = choose("auto", find_gpu(0))
    trt = backend.module()
    runtime = trt.Runtime(logger := trt.Logger(trt.Logger.ERROR))
    engine = runtime.deserialize_cuda_engine(build(trt, logger, path, samples))
    settings = [engine.create_runtime_config()] if backend.is_rtx else []
    for config in settings:  # As trtbuild does, or it would time the kernels that serve any shape.
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = eager
    context = engine.create_execution_context(*settings)
    tensors = {name: torch.from_numpy(array).cuda() for name, array in samples[0].items()}
    for name, tensor in tensors.items():
        context.set_input_shape(name, tensor.shape)
    tensors["y"] = torch.empty(tuple(context.get_tensor_shape("y")), device="cuda")
    for name, tensor in tensors.items():
        context.set_tensor_address(name, tensor.data_ptr())
    stream, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    context.execute_async_v3(stream.cuda_stream)
    with torch.cuda.graph(graph, stream=stream):
        context.execute_async_v3(stream.cuda_stream)
    return graph.replay, lambda held=(context, engine, runtime): tensors["y"].cpu().numpy()
