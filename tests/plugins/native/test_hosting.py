"""What a session gives the library's core must launch what Python would. No GPU is needed."""

from pathlib import Path

import pytest

from tests.operators import EXAMPLES, tensors
from tests.plugins.native.nodes import FIRSTS, names_only
from tests.plugins.native.test_core import WORKSPACE, expected_steps, placed
from trtbuild.errors import InputError
from trtbuild.plugins.compiler import Device
from trtbuild.plugins.description import record
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.native.core import NativeKernel
from trtbuild.plugins.native.hosting import checked, serialised

H100 = Device(90, 132)


@pytest.mark.parametrize("name", FIRSTS)
def test_the_core_launches_what_python_would_unless_there_is_an_alarm(library, name):
    operator, arrays = EXAMPLES[name]
    inputs, outputs = placed(*tensors(operator, arrays))
    program = operator.variants(inputs, outputs, H100)[0]
    arguments = operator, program, H100, names_only(program, 90)[0], inputs, outputs
    if "kind='alarm'" in repr(record(operator, Launcher(program, 132), inputs, outputs, 0)):
        with pytest.raises(TypeError, match="alarm"):
            serialised(*arguments)
        return
    kernel = NativeKernel(library, serialised(*arguments)[1])
    expected = expected_steps(operator, program, H100, inputs, outputs, 0)
    assert kernel.dry_run(H100, [*inputs, *outputs], WORKSPACE) == expected


def test_only_our_library_is_loaded(library, cli):
    assert checked(str(library))
    Path("other.so").write_bytes(b"\x7fELF")
    for path in ("other.so", "missing.so"):
        with pytest.raises(InputError, match=f"TRTBUILD_LIBRARY names {path}"):
            checked(path)
    assert "no headers" in cli("plugins compile --core-only --include . -o a.so", status=2).stderr
