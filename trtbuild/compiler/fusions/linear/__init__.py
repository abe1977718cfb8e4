"""Linear layers, with what their epilogues can take."""
