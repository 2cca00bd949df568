"""The evaluation loop, class counts, and the weights that a run offers as its result."""
