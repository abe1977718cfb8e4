"""NMS, padded so that no size depends on the data."""
