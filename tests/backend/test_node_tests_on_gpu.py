"""ONNX's node tests for the operators in the table of faults, and our sweeps.

`python -m benchmarks.node_tests` runs them all.
"""

import re
from pathlib import Path

import pytest

from benchmarks import node_tests

pytestmark = pytest.mark.gpu

KINDS = ("sweep_(?!loop)", "sweep_loop", ".*pool.*ceil", "triu", "clip", "gru|lstm", ".*(nonpad|robustness)$")  # fmt: skip


@pytest.mark.parametrize("pattern", KINDS)
def test_none_is_wrong_in_silence(pattern):
    names = [name for name in node_tests.cases() if re.match(pattern, name)]
    built = [name for name in names if node_tests.build(name, Path()).startswith("on the")]
    assert built
    assert {name: r for name in built if (r := node_tests.run(name, Path())) != "right"} == {}
