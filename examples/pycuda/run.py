"""Run an engine from PyCUDA code, in its context, on its stream and with its GPUArrays.

python run.py ENGINE SAMPLE.npz
"""

import sys

import numpy as np
import pycuda.driver as cuda
from pycuda import gpuarray

import trtbuild


def infer(engine: str, sample: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    stream = cuda.Stream()
    with trtbuild.GpuSession(engine, stream=stream.handle) as session:
        inputs = {name: gpuarray.to_gpu_async(x, stream=stream) for name, x in sample.items()}
        # The results are views of the session's buffers, so they are read before the next call.
        outputs = {
            name: gpuarray.GPUArray(view.shape, view.dtype, gpudata=view.pointer)
            for name, view in session.run_device(inputs).items()
        }
        results = {name: array.get_async(stream) for name, array in outputs.items()}
        stream.synchronize()
    return results


if __name__ == "__main__":
    cuda.init()
    context = cuda.Device(0).make_context()
    try:
        for name, result in infer(sys.argv[1], dict(np.load(sys.argv[2]))).items():
            print(f"{name}: {result.dtype}{list(result.shape)}, sum {result.sum():.6g}")
    finally:
        context.pop()
