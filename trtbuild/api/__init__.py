"""The public functions, and tuning, repair and rebuilding, which repeat a build."""
