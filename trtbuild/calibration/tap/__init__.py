"""The part of `trtbuild record` that runs inside the recorded program.

That program's Python may be older than ours, and may lack trtbuild. So this package imports only
the standard library, NumPy and its own modules, and those by relative names.
"""

VARIABLE = "TRTBUILD_RECORDING"
"""The environment variable that holds the settings, as JSON."""
