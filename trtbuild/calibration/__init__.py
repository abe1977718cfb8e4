"""Sample sources, and the calibration run over them."""
