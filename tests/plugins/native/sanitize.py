"""Run every example natively: `compute-sanitizer python -m tests.plugins.native.sanitize`."""

from tests.operators import EXAMPLES, assert_same
from tests.plugins.native.nodes import temporary_library
from tests.plugins.native.running import natively
from trtbuild.plugins import headers

if __name__ == "__main__":
    for name, (operator, arrays) in EXAMPLES.items():
        if name.startswith("Conv") and not headers.has_cutlass():
            print(name, "needs the cutlass extra")
            continue
        for how in ("plain", "captured"):
            results = natively(temporary_library(), operator, arrays, how)
            assert_same(results, operator.reference(*arrays))
        print("ran", name)
