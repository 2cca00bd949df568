"""The commands that look at a config or a run, and change nothing in it."""
