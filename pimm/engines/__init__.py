"""The training loop, its step, its launcher, its testers and its hooks."""
