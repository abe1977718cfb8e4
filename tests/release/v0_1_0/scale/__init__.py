from dataclasses import dataclass

import numpy as np

from trtbuild.plugins.compiler import Program
from trtbuild.plugins.spec import Operator


@dataclass(frozen=True)
class Scale(Operator):
    factor: float = 1.0

    family = "scale"

    def output_types(self, dtypes):
        self.require(dtypes[0].name in ("float32", "float16"), "float32 or float16")
        return [dtypes[0]]

    def output_shapes(self, shapes, values):
        return [shapes[0]]

    def reference(self, x):
        return [(x * np.float32(self.factor)).astype(x.dtype)]

    def program(self, inputs, outputs):
        return Program.of("scale/scale.cu", T=inputs[0].dtype)

    def launch(self, gpu, inputs, outputs, scratch):
        size = inputs[0].size
        gpu("scale", -(-size // 256), 256, *inputs, *outputs, size, self.factor)

    @classmethod
    def examples(cls, random):
        yield cls(0.5), [random.random((19, 111), np.float32)]


OPERATORS = (Scale,)
