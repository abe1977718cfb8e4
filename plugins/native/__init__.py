"""Our operators with no Python: one C++ library, which runs launch descriptions from the plan."""
