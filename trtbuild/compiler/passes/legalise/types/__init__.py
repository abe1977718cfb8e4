"""The types that the back end lacks."""
