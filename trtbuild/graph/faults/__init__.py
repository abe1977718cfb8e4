"""What the back ends miscompute or hang on, and how each is avoided."""
