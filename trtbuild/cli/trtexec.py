from __future__ import annotations

import click


@click.command("trtexec", context_settings={"ignore_unknown_options": True})
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def command(flags: tuple[str, ...]) -> None:
    """Build with trtexec's flags, and time the engine.

    \b
    --onnx=FILE  --saveEngine=FILE  --skipInference  --device=N  --verbose
    --minShapes=S  --optShapes=S  --maxShapes=S  --shapes=S  --profile=N
    --fp16  --bf16  --noTF32  --stronglyTyped  --explicitBatch
    --int8  --fp8  --calib=FILE (TensorRT's cache, or a range file from `collect --calibrate`)
    --memPoolSize=workspace:SIZE  --workspace=MIB  --builderOptimizationLevel=N
    --timingCacheFile=FILE  --staticPlugins=FILE  --plugins=FILE
    --versionCompatible  --hardwareCompatibilityLevel=none|ampere+|sameComputeCapability
    """
    from trtbuild.cli.bench import summary
    from trtbuild.cli.summaries import manifest_summary
    from trtbuild.cli.terminal import reporting
    from trtbuild.project.trtexec import execute, parse

    with reporting("--verbose" in flags) as progress:
        request = parse(flags)
        manifest, timed = execute(request, progress)
    click.echo(f"{request.output or 'not saved'}: {manifest_summary(manifest)}")
    if timed:
        click.echo(f"Timed {summary(timed)}")
