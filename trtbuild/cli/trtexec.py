from __future__ import annotations

import click


@click.command("trtexec", context_settings={"ignore_unknown_options": True})
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def command(flags: tuple[str, ...]) -> None:
    """Build or load an engine with trtexec's flags, and time it.

    \b
    --onnx=FILE  --saveEngine=FILE  --loadEngine=FILE  --skipInference  --device=N  --verbose
    --minShapes=S  --optShapes=S  --maxShapes=S  --shapes=S  --profile=N
    --fp16  --bf16  --noTF32  --stronglyTyped  --explicitBatch
    --int8  --fp8  --calib=FILE (TensorRT's cache, or a range file from `collect --calibrate`)
    --memPoolSize=workspace:SIZE  --workspace=MIB  --builderOptimizationLevel=N
    --timingCacheFile=FILE  --staticPlugins=FILE  --plugins=FILE  --profilingVerbosity=LEVEL
    --versionCompatible  --hardwareCompatibilityLevel=none|ampere+|sameComputeCapability

    \b
    --iterations=N  --warmUp=MS  --duration=S  --avgRuns=N  --percentile=P,P
    --infStreams=N  --threads  --useSpinWait  --useCudaGraph  --noCudaGraph
    --noDataTransfers  --includeDataTransfers  --exposeDMA  --loadInputs=NAME:FILE,...
    --dumpProfile  --separateProfileRun  --dumpLayerInfo
    --exportTimes=FILE  --exportProfile=FILE  --exportLayerInfo=FILE  --exportOutput=FILE
    """
    from trtbuild.cli.summaries import manifest_summary
    from trtbuild.cli.terminal import reporting
    from trtbuild.errors import printable
    from trtbuild.project.trtexec import execute, parse

    with reporting("--verbose" in flags) as progress:
        request = parse(flags)
        manifest, lines = execute(request, progress)
    if request.model:
        click.echo(f"{request.output or 'not saved'}: {manifest_summary(manifest)}")
    for line in lines:
        click.echo(printable(line))
    click.echo(printable(f"&&&& PASSED TensorRT.trtexec # trtbuild trtexec {' '.join(flags)}"))
