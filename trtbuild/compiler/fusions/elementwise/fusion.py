"""What lies between kernels."""

from trtbuild.compiler.unit import Pass

fuse_elementwise = Pass("fuse-elementwise", lambda unit: None, lambda unit: False)
