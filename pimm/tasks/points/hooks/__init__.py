"""Hooks that score and draw point clouds."""
