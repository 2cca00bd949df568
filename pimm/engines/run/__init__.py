"""A run's folder or bucket: its lock, run.json, checkpoints and resuming."""
