"""Whether a profile's rows add up to the time that is measured with no tracing.

python -m benchmarks.profiles [NAME...]
"""

import sys
import tempfile
from pathlib import Path

import trtbuild
from trtbuild.runtime.profiling import profile

ALLOWED = 0.1


def report(title: str, session: trtbuild.GpuSession, feed: dict) -> bool:
    found = profile(session, feed)
    kernels = [row for row in found.rows if row.kind == "kernel"]
    named, error = sum(bool(row.nodes) for row in kernels), found.total / found.measured - 1
    print(
        f"{title}: {len(kernels)} kernels, {named} with nodes; the rows add up to "
        f"{found.total:,.1f} µs, and {found.measured:,.1f} is measured: {error:+.1%}",
        flush=True,
    )
    return abs(error) <= ALLOWED


if __name__ == "__main__":
    from benchmarks.architectures import ARCHITECTURES, export

    met = []
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or ("bert", "resnet50"):
            own, model = ARCHITECTURES[name], Path(folder, f"{name}.onnx")
            export(own.module(), samples := own.samples(), model, dynamo=own.dynamo)
            for engine in map(model.with_suffix, (".engine", ".trtb")):
                trtbuild.build(model, engine, data=samples[:1], precision="fp16", no_check=True)
                with trtbuild.GpuSession(engine) as session:
                    met.append(report(engine.name, session, samples[0]))
    sys.exit(not all(met))
