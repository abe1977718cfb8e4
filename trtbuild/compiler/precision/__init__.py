"""FP16 and BF16, written into the graph."""
