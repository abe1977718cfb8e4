"""What `trtbuild record` costs a program.

python -m benchmarks.record time [PAIRS]   rapidocr, with and without it, by turns
python -m benchmarks.record growth         memory and disk at ten times the calls
python -m benchmarks.record call           what it adds to one call of a tiny model
python -m benchmarks.record swap [N] [FLAG...]   with a GPU: record, sync, and the swapped program,
                                           on N pictures and with flags for reader.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from PIL import Image

from benchmarks import zoo

ROOT = Path(__file__).parents[1]
READER = [sys.executable, str(ROOT / "benchmarks" / "reader.py")]
TRTBUILD = [sys.executable, "-m", "trtbuild"]
_CALLS = """
import sys, time, numpy, onnxruntime
session, x = onnxruntime.InferenceSession(sys.argv[1]), numpy.ones((4, 32), "f")
start = time.process_time()
for _ in range(100_000):
    session.run(None, {"x": x})
print(10 * (time.process_time() - start))
"""


def pictures(folder: Path) -> list[str]:
    """scikit-image's photograph of a page, whole and in part, and two parts of a screenshot."""

    def fetch(path: Path) -> None:
        with tempfile.TemporaryDirectory() as own:
            pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", own]
            subprocess.run([*pip, "scikit-image"], check=True)
            with zipfile.ZipFile(next(Path(own).glob("*.whl"))) as wheel:
                path.write_bytes(wheel.read("skimage/data/page.png"))

    page, screen = Image.open(zoo.cached("page.png", fetch)), Image.open(ROOT / "docs/report.png")
    parts = (
        page,
        page.crop((0, 0, 320, 90)),
        screen.crop((0, 0, 530, 300)),
        screen.crop((0, 600, 640, 910)),
    )
    for number, part in enumerate(parts):
        part.convert("RGB").save(folder / f"{number}.png")
    return [str(folder / f"{number}.png") for number in range(len(parts))]


def measured(*command: object) -> tuple[float, float, float, bytes]:
    """CPU seconds with all its children, wall seconds, the largest process's MiB, and stdout."""
    start = time.perf_counter()
    with subprocess.Popen([*map(str, command)], stdout=-1, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    cpu = usage.ru_utime + usage.ru_stime
    return cpu, time.perf_counter() - start, usage.ru_maxrss / 1024, output


def timed(folder: Path, pairs: str = "5") -> None:
    program, ratios = [*READER, *pictures(folder)], []
    for pair in range(int(pairs)):
        ways = {
            "plain": program,
            "recorded": [*TRTBUILD, "record", "-o", folder / f"r{pair}", "--", *program],
        }
        runs = {way: measured(*ways[way]) for way in sorted(ways, reverse=pair % 2 == 1)}
        plain, recorded = runs["plain"], runs["recorded"]
        assert plain[3] == recorded[3]
        ratios.append(recorded[0] / plain[0])
        print(
            f"CPU {plain[0]:.2f} and {recorded[0]:.2f} s, "
            f"wall {plain[1]:.2f} and {recorded[1]:.2f} s",
            flush=True,
        )
    print(
        f"recorded / plain: median {statistics.median(ratios):.3f}, "
        f"from {min(ratios):.3f} to {max(ratios):.3f}"
    )


def growth(folder: Path) -> None:
    program = [*READER, "--side", "64", *pictures(folder)[:2], "--repeat"]
    for repeat in (16, 160):
        own = folder / f"r{repeat}"
        plain = measured(*program, repeat)
        recorded = measured(*TRTBUILD, "record", "-o", own, "--", *program, repeat)
        disk = sum(path.stat().st_size for path in own.rglob("*") if path.is_file()) / 2**20
        print(
            f"{2 * repeat} pictures: {plain[2]:.0f} MiB of memory plain, {recorded[2]:.0f} "
            f"recorded, and {disk:.1f} MiB on disk; CPU {plain[0]:.1f} and {recorded[0]:.1f} s",
            flush=True,
        )


def call(folder: Path) -> None:
    from tests import models

    program = [sys.executable, "-c", _CALLS, models.dense(folder / "model.onnx")]
    ways = program, [*TRTBUILD, "record", "-o", folder / "r", "--", *program]
    rounds = [[float(measured(*way)[3]) for way in ways] for _ in range(3)]
    plain, recorded = map(statistics.median, zip(*rounds, strict=True))
    print(f"{plain:.1f} µs of CPU a call, and {recorded:.1f} recorded")


def swap(folder: Path, count: str = "4", *flags: str) -> None:
    program = [*READER, "--repeat", "3", *flags, *pictures(folder)[: int(count)]]
    print("on the CPU:", flush=True)
    expected = subprocess.check_output(program, text=True)
    subprocess.run([*TRTBUILD, "record", "-o", folder, "--", *program], check=True, stdout=-1)
    subprocess.run([*TRTBUILD, "sync", "-j3"], check=True, cwd=folder)
    print("swapped:", flush=True)
    with subprocess.Popen([*program, "--swap"], stdout=-1, stderr=-1, text=True) as swapped:
        said = ""
        for line in swapped.stderr:
            print(line, end="", flush=True)
            said += line
        text = swapped.stdout.read()
    if swapped.returncode or "ONNX Runtime answers" in said:
        sys.exit("the engines did not answer every call")
    if text != expected:
        sys.exit(f"the text differs:\n{expected}\n{text}")
    print(f"the text is the same, in {text.count(chr(10))} readings")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {"time": timed, "growth": growth, "call": call, "swap": swap}
        jobs[sys.argv[1]](Path(scratch), *sys.argv[2:])
