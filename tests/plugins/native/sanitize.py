"""Run every example natively: `compute-sanitizer python -m tests.plugins.native.sanitize`."""

import sys

import pytest

from tests.operators import EXAMPLES, assert_same
from tests.plugins.native.nodes import temporary_library
from tests.plugins.native.running import natively

if __name__ == "__main__":
    for name, (operator, arrays) in EXAMPLES.items():
        if sys.argv[1:] and operator.family not in sys.argv[1:]:
            continue
        try:
            for how in ("plain", "captured"):
                results = natively(temporary_library(), operator, arrays, how)
                assert_same(results, operator.reference(*arrays), operator)
            print("ran", name)
        except pytest.skip.Exception as why:
            print(name, why)
