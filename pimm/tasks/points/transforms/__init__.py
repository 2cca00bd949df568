"""Transforms of point clouds, which hold NumPy arrays with one row per point."""
