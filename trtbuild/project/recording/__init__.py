"""`trtbuild record`: run a program under the tap, and make a project of what it fed its models."""

RECORDED_SAMPLES, RECORDED_BYTES = 32, 256 << 20
"""The most that is kept of each model, by default."""
