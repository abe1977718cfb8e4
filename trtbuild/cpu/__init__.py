"""The CPU executor, which serves calibration, reference results and host segments."""
