"""The scripts behind docs/benchmarks.md. Run them as `python -m benchmarks.NAME`."""
