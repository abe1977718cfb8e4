"""Find attention blocks, however they are spelt, and put our operator in their place."""
