"""Layer norms, RMS norms and group norms, with the sums and lookups before them."""
