"""INT8 and FP8: scales from a calibration, and placement by measured error."""
