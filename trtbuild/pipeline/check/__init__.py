"""The check that `build` makes by default: the graph on the CPU, and the engine on a GPU."""
