"""The parser and the evaluator, on damaged descriptions, under the address sanitizer."""

import subprocess
from pathlib import Path

import pytest

from tests.operators import EXAMPLES
from tests.plugins.native.nodes import without_code
from trtbuild.plugins.native.library import run_compiler


@pytest.mark.parametrize(
    ("names", "rounds", "flags"),
    [
        (["Trim-0", "Conv-0", "MaxUnpool-0"], 1000, ["-O0", "-fsanitize=address"]),
        pytest.param(EXAMPLES, 200_000, ["-fsanitize=address,undefined"], marks=pytest.mark.full),
    ],
    ids=["short", "long"],
)
def test_no_damage_gives_more_than_an_error(names, rounds, flags):
    for name in names:
        Path(name).write_bytes(without_code(name))
    source = Path(__file__).with_name("fuzz.cpp")
    run_compiler([source], Path("fuzz"), [*flags, "-fno-sanitize-recover=all"])
    done = subprocess.run(["./fuzz", str(rounds), "0", *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    refused, read, ran = map(int, done.stdout.split())
    print(refused, "refused,", read, "read,", ran, "launches worked out")
    assert min(refused, read, ran) > rounds // 50
