from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from trtbuild.cli import common

shapes = common.section("Shapes (one source; a static model needs none)")
profiles = common.section("Profiles")
checking = common.section("Checking")
gpu = common.section("With a GPU")
graph = common.section("Graph")
detector = common.section("A raw YOLO-style head")
builder = common.section("Builder")


@click.command("build", cls=common.Sectioned, epilog=common.DATA_HELP)
@click.argument("model", type=common.PATH)
@click.option(
    "-o",
    "--output",
    type=common.PATH,
    required=True,
    help="A plan (.engine, .plan) or a bundle (.trtb).",
)
@common.verbose
@shapes("--ranges", type=common.PATH, help="A range file, from `collect` or from Paddle.")
@shapes("--data", multiple=True, metavar="DATA", help="Collect from these samples. Repeatable.")
@shapes("--min-shapes", metavar="S", help="As in trtexec: ids:1x8,mask:1x8.")
@shapes("--opt-shapes", metavar="S", help="Given alone, it fixes the shapes.")
@shapes("--max-shapes", metavar="S", help="For a shape tensor, S gives its contents.")
@profiles("--profiles", default="1", metavar="N|auto", help="Split the collected shapes among N.")
@profiles(
    "--headroom", default="0%", metavar="SHARE", help="Widen the axes that varied, as in 25%."
)
@profiles("--batch", metavar="[MIN:]MAX", help="Set the batch axis outright.")
@graph(
    "--precision",
    type=click.Choice(["fp32", "fp16", "bf16"], case_sensitive=False),
    default="fp32",
    show_default=True,
    help="Input and output types do not change.",
)
@graph(
    "--plugins",
    default="auto",
    show_default=True,
    metavar="LIST",
    help="Our operators to use: auto, none, all, or some of nms,topk,fpn,attention,conv.",
)
@graph("--keep-fp32", multiple=True, metavar="NODE", help="Keep this node in FP32. Repeatable.")
@common.plugin_library(graph)
@graph("--save-onnx", type=common.PATH, help="Also write the rewritten graph.")
@checking("--no-check", is_flag=True, help="Do not compare with the model on a few of the samples.")
@checking(
    "--check-seconds",
    type=click.FloatRange(0, min_open=True),
    default=120,
    show_default=True,
    help="For each of checking the graph, mending it and running the engine.",
)
@checking("--verify-data", multiple=True, metavar="DATA", help="Check on these, not on --data.")
@checking("--tolerance", type=click.FloatRange(0), help="The relative error allowed.")
@gpu("--tune", is_flag=True, help="Time our operators against TensorRT's, and keep the faster.")
@gpu("--verify", is_flag=True, help="Write the engine only once every sample and corner passes.")
@detector("--append-nms", is_flag=True, help="Add NMS, and output padded detections with a count.")
@detector(
    "--nms-head",
    type=click.Choice(["auto", "yolov5", "yolov8"]),
    default="auto",
    help="auto takes [B,N,5+C] for yolov5 and [B,4+C,N] for yolov8.",
)
@detector("--nms-classes", type=int, metavar="N", help="If other columns follow the N scores.")
@detector("--score-threshold", type=float, default=0.25, show_default=True, help="The least kept.")
@detector(
    "--iou-threshold", type=float, default=0.45, show_default=True, help="The least suppressed."
)
@detector("--max-detections", type=int, default=100, show_default=True, help="For each image.")
@builder(
    "--backend",
    type=click.Choice(["auto", "tensorrt", "rtx"]),
    default="auto",
    show_default=True,
    help="auto takes TensorRT if it and a GPU are present.",
)
@builder("--device", type=click.IntRange(0), default=0, metavar="N", help="The GPU to build on.")
@builder(
    "--builder-timeout",
    type=click.FloatRange(0),
    default=3600,
    show_default=True,
    metavar="SECONDS",
    help="Stop TensorRT if one plan takes longer. 0 sets no limit.",
)
@builder("--workspace", type=common.Size(), help="Scratch memory for a layer, such as 2GiB.")
@builder("--optimization-level", type=click.IntRange(0, 5), help="TensorRT's default is 3.")
@builder("--tf32/--no-tf32", default=True, show_default=True, help="Let FP32 products use TF32.")
@builder(
    "--target",
    "targets",
    multiple=True,
    metavar="SM",
    help="GPUs to build for, such as sm86,sm89 (TensorRT-RTX).",
)
@builder("--timing-cache", type=click.Path(), help="Reuse and extend this file (TensorRT).")
@builder("--version-compatible", is_flag=True, help="Load in later versions too (TensorRT).")
@builder(
    "--hardware-compatibility",
    type=click.Choice(["ampere-plus", "same-compute-capability"]),
    help="Run on other GPUs too (TensorRT).",
)
@common.image_options
def command(model: Path, output: Path, verbose: bool, **options: Any) -> None:
    """Build an engine whose profile fits the collected shapes."""
    from trtbuild.api.build import build
    from trtbuild.cli.summaries import manifest_summary
    from trtbuild.cli.terminal import reporting

    options |= {name: options[name] or None for name in ("data", "verify_data")}
    options["profiles"] = int(n) if (n := options["profiles"]).isdecimal() else n
    options["targets"] = tuple(part for given in options["targets"] for part in given.split(","))
    with reporting(verbose) as progress:
        manifest = build(model, output, progress=progress, **options)
    click.echo(f"{output}: {manifest_summary(manifest)}")
