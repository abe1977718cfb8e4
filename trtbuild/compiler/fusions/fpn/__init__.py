"""A two-stage detector's pooling, mask pasting and resizing."""
