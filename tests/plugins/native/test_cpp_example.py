import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks import detectors
from tests.plugins.native.nodes import headers, needs_headers
from tests.plugins.native.test_library import runtime_library
from tests.plugins.test_operators import needs_plugins
from tests.test_examples import EXAMPLES, shell

pytestmark = [
    pytest.mark.full,
    needs_headers,
    pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("nvcc")), reason="needs CMake and CUDA"),
]  # fmt: skip


def test_it_compiles_and_links():
    if not (tensorrt := runtime_library("lean11")):
        pytest.skip("no lean runtime; `make test` installs one")
    found = f"-DTensorRT_INCLUDE_DIR={headers()}", f"-DTensorRT_LIBRARY={tensorrt}"
    shell("cmake", "-S", EXAMPLES / "cpp", "-B", "out", "-DCMAKE_CXX_FLAGS=-Werror", *found)
    shell("cmake", "--build", "out")
    Path("short.ppm").write_bytes(b"P6 2 2 255\nabc")
    done = subprocess.run(["out/detect", "m.engine", "short.ppm"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "error: short.ppm is cut short\n")


@pytest.mark.gpu
@needs_plugins
@pytest.mark.skipif("TENSORRT_ROOT" not in os.environ, reason="needs TensorRT's C++ package")
def test_it_finds_detections():
    Path("photos").mkdir()
    for name, size in (("a.png", (120, 160)), ("b.png", (150, 100))):
        pixels = np.uint8(255 * detectors.image(*size)).transpose(1, 2, 0)
        Image.fromarray(pixels).save(f"photos/{name}")
    model = detectors.exported("maskrcnn", True, **detectors.SMALL)
    assert re.search(
        r"boxes \[[1-9]\d*,4\]", shell(EXAMPLES / "cpp/run.sh", model, "photos", "out")
    )
