"""Run every kernel: `compute-sanitizer python -m tests.plugins.sanitize [FAMILY...]`."""

import sys

from tests.operators import EXAMPLES, assert_same
from tests.plugins.kernels import can_compile, directly, variants

if __name__ == "__main__":
    sources = set()
    for operator, arrays in EXAMPLES.values():
        if operator.family in sys.argv[1:] or not sys.argv[1:]:
            for program in filter(can_compile, dict.fromkeys(variants(operator, arrays))):
                if program.source not in sources or not program.headers:  # CUTLASS compiles slowly.
                    assert_same(
                        directly(operator, arrays, program), operator.reference(*arrays), operator
                    )
                    sources.add(program.source)
    print("ran", *sorted(sources))
