"""Timing on the GPU: the median of many calls, each between two CUDA events."""

import statistics
import time

import torch

from tests.plugins.kernels import Staged
from trtbuild.gpu.driver import Graph, Stream, Timer


def median(stream: Stream, call, repeats: int = 200) -> float:
    """Microseconds. The GPU is idle before each call, so the cost of launching is included."""
    timer = Timer()
    times = [timer.microseconds(stream, call) for _ in range(repeats + 5)]
    return statistics.median(times[5:])


def torch_stream() -> Stream:
    torch.cuda.set_stream(torch.cuda.Stream())
    return Stream(torch.cuda.current_stream().cuda_stream)


def replayed(operator, arrays, stream: Stream):
    """An operator's time as one CUDA graph replay, and its results."""
    staged, capture = Staged(operator, arrays), Stream(blocking=False)
    graph = Graph(capture, lambda: staged.enqueue(capture))
    return median(stream, lambda: graph.launch(stream)), staged.results(stream)


def in_one_graph(enqueue, stream: Stream, calls: int = 20) -> float:
    """Microseconds for one of many calls in one CUDA graph. `enqueue` takes the stream to use."""
    capture = Stream(blocking=False)
    graph = Graph(capture, lambda: [enqueue(capture) for _ in range(calls)])
    return median(stream, lambda: graph.launch(stream), 15) / calls


def torch_in_one_graph(call, stream: Stream, calls: int = 20) -> float:
    for _ in range(3):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    return median(stream, graph.replay, 15) / calls


def bare(session, feed):
    """A static engine's own work on `feed`, less the copy of its inputs, for `in_one_graph`."""
    session.run(feed)
    (stage,) = session._stages
    (entry,) = stage._cache.held.values()
    return lambda stream: stage._enqueue(entry, stream)


def readiness(pipes: dict, patience: float) -> dict:
    """What each worker says once it is ready, or its fault. All share `patience` seconds."""
    start, results = time.monotonic(), {}
    for key, pipe in pipes.items():
        try:
            is_late = not pipe.poll(max(start + patience - time.monotonic(), 0))
            results[key] = {"fault": "it was not ready in time"} if is_late else pipe.recv()
        except EOFError:
            results[key] = {"fault": "its process died"}
    print(f"ready after {time.monotonic() - start:.0f} s", flush=True)
    return results
