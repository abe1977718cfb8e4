"""What a session gives the library's core must launch what Python would. No GPU is needed."""

from pathlib import Path

import pytest

from tests.operators import EXAMPLES, tensors
from tests.plugins.native.nodes import FIRSTS, names_only
from tests.plugins.native.test_core import WORKSPACE, expected_steps, placed
from trtbuild.errors import InputError
from trtbuild.plugins.compiler import Device
from trtbuild.plugins.native.core import NativeKernel
from trtbuild.plugins.native.hosting import checked, serialised

H100 = Device(90, 132)
CHECKING = ("Embedding-0", "ScatterElements-0", "ScatterND-0", "MaxUnpool-0")


def given(name):
    operator, arrays = EXAMPLES[name]
    inputs, outputs = placed(*tensors(operator, arrays))
    program = operator.variants(inputs, outputs, H100)[0]
    return operator, program, H100, names_only(program, 90)[0], inputs, outputs


@pytest.mark.parametrize("name", [name for name in FIRSTS if name not in CHECKING])
def test_the_core_launches_what_python_would(library, name):
    operator, program, _, _, inputs, outputs = arguments = given(name)
    kernel = NativeKernel(library, serialised(*arguments)[1])
    expected = expected_steps(operator, program, H100, inputs, outputs, 0)
    assert kernel.dry_run(H100, [*inputs, *outputs], WORKSPACE) == expected


@pytest.mark.parametrize("name", CHECKING)
def test_a_kernel_that_checks_indices_stays_with_python(name):
    with pytest.raises(TypeError, match="alarm"):
        serialised(*given(name))


def test_only_our_library_is_loaded(library, cli):
    assert checked(str(library))
    Path("other.so").write_bytes(b"\x7fELF")
    for path in ("other.so", "missing.so"):
        with pytest.raises(InputError, match=f"TRTBUILD_LIBRARY names {path}"):
            checked(path)
    assert "no headers" in cli("plugins compile --core-only --include . -o a.so", status=2).stderr
