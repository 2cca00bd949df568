"""The parts of the training loop: progress, votes, signals, hooks and metrics."""
